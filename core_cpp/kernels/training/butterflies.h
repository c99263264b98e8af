// The Hadamard rotation of one group of rows, compiled once for each instruction set.
#pragma once

#include "format.h"

namespace lowbit {

constexpr int64_t kLargestGroup = 1024;

struct RowGroup {
  Dtype dtype;  // Of `in`: bfloat16, float16 or float32.
  const void* in;
  int64_t rows;  // That `in` has. The rest of the group is zeros.
  int64_t size;  // The rows of `out`: a power of two, at most kLargestGroup.
  int64_t columns;
  const float* signs;  // 1 or -1 for each of `size` rows.
  float factor;        // What each result is multiplied by.
  float* out;
};

struct RotationKernels {
  // Needs IEEE 754's default float mode.
  void (*rotate)(const RowGroup&);

  static const RotationKernels avx512, avx2, neon, baseline;
};

}  // namespace lowbit
