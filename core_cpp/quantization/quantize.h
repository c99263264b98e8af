// Scaled quantization of whole arrays, on many threads, with no memory that grows with an example.
#pragma once

#include "parallel.h"
#include "quantization/plan.h"

namespace lowbit {

// The contiguous arrays of a QTensor. `global_scales` may be null if the scheme has none.
struct Parts {
  void* codes;
  void* scales;
  void* global_scales;
};

// What a shard must know of the whole array, to get the bytes that it would have there.
struct Whole {
  // Runs of whole rows of the shard lie `distance` apart in the random stream. 0 if it is one run.
  int64_t run = 0, distance = 0;
  // For each example, the float32 bits of the magnitude that sets its single or global scale.
  const uint32_t* largest = nullptr;
};

// For each example, the float32 bits of its largest magnitude. A global scale ignores what is not
// finite, which then spoils only its own block.
std::vector<uint32_t> find_peaks(const Plan& plan, const Grid& grid, const void* in,
                                 const ParallelFor& threads);

// `streams` has one for each example, and may be null unless the rounding is stochastic.
// If `transposed`, each matrix lies in `in` column by column. Then the rows must be one run of the
// stream, and no single scale may be searched for.
void quantize(const Plan& plan, const Grid& grid, const void* in, const Stream* streams,
              const Parts& out, const ParallelFor& threads, const Whole& whole = {},
              bool transposed = false);

void dequantize(const Plan& plan, const Grid& grid, const Parts& in, void* out,
                const ParallelFor& threads);

}  // namespace lowbit
