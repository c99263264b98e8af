// The product of a few tokens and a packed matrix, on many threads. The matrix is never whole in
// float32, and no result depends on the number of threads.
#pragma once

#include "quantization/quantize.h"

namespace lowbit {

// out = x @ weight.T + bias, or if `transposed` x @ weight + bias. The arrays are contiguous.
struct Product {
  bool transposed;
  int64_t tokens;  // Rows of x and of out: at least one.
  Dtype dtype, bias_dtype;
  const void* x;
  const void* bias;  // May be null.
  void* out;
};

// `plan` dequantizes to float32, and `grid` is one matrix. Throws std::invalid_argument if not.
void linear(const Plan& plan, const Grid& grid, const Parts& weight, const Product& product,
            const ParallelFor& threads);

}  // namespace lowbit
