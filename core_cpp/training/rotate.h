// Rotates each group of rows of contiguous matrices by a Hadamard matrix with signs.
#pragma once

#include <vector>

#include "format.h"
#include "parallel.h"

namespace lowbit {

struct Rotation {
  Dtype dtype;  // Of the input. The output is float32.
  int64_t matrices;
  int64_t rows;
  int64_t columns;
  int64_t size;  // Of a group.

  // The fields in that order. Throws std::invalid_argument if the kernels can't take them.
  static Rotation from_words(const std::vector<int64_t>& words);

  int64_t groups() const { return (rows + size - 1) / size; }  // In each matrix.
  int64_t item_size() const { return dtype == Dtype::kFloat32 ? 4 : 2; }
};

// Each matrix has `size` signs of its own, and a result of whole groups.
void rotate(const Rotation&, const void* in, const float* signs, float* out, const ParallelFor&);

}  // namespace lowbit
