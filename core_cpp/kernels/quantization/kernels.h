// The steps of scaled quantization that are compiled once for each instruction set. Each works on
// one contiguous run, on the calling thread, and needs IEEE 754's default float mode.
#pragma once

#include "kernels/packing.h"
#include "kernels/rounding.h"

namespace lowbit {

// The elements whose scales are found together. A run prefetches this far ahead.
constexpr size_t kScaledTile = 8192;
// The elements that pass through one kernel after another, in buffers that stay in L1.
constexpr int64_t kScaledPiece = 4096;

// The scales of a run that starts `skip` elements into a block of `length`.
struct BlockScales {
  const float* values;
  size_t length;
  size_t skip;
};

// What the choice of a scale depends on.
struct ScaleRule {
  int32_t ceil;
  int32_t has_global_scale;
  float element_max;
  float scale_max;
  float scale_min_normal;
  float scale_min_subnormal;
};

// What is known of the products of a run's elements and their scales.
struct Products {
  bool exact;     // There is no global scale, and the elements' own type could hold each of them.
  bool in_range;  // None is above `limit`.
  float limit;    // What the products of finite factors are clamped to.
};

struct QuantizationKernels {
  // Raises each of the padded `maxima` to the largest magnitude in its block, as float32 bits. The
  // run starts with a block, and its last one may be short.
  void (*measure)(Dtype, const void* in, size_t count, size_t block, uint32_t* maxima);
  // Padded maxima to the padded E8M0 codes of their scales.
  void (*fit_exponents)(const ScaleRule&, Run);
  // Padded maxima to their padded scales in float32, yet to be rounded to the scale format.
  void (*fit_scales)(const ScaleRule&, float global_scale, Run);
  // Turns padded scales into what `divide` takes: with the global scale in them, above zero and,
  // for powers of two, `reciprocal`. What is not finite stays so. Returns whether all are finite.
  bool (*make_divisors)(float* scales, size_t count, float global_scale, bool reciprocal);
  // Floats over their divisors: as float32, where only zero gives zero, or rounded to odd in
  // bfloat16, where what lies below the normal range is not exact.
  void (*divide)(Dtype source, Dtype result, Run, BlockScales, bool reciprocal);
  // bfloat16 or float32 times their scales and then the global one, to nearest in `result`.
  void (*multiply)(Dtype source, Dtype result, Run, BlockScales, float global_scale, Products);

  static const QuantizationKernels avx512, avx2, neon, baseline;
};

}  // namespace lowbit
