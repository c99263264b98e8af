// One quantization and its inverse, as lowbit/quantization/_native.py describes them.
#pragma once

#include <vector>

#include "conversion.h"
#include "kernels/quantization/kernels.h"

namespace lowbit {

enum class ScaleKind : int32_t { kFloat32, kPowerOfTwo, kRounded };

struct Plan {
  Dtype floats;
  ScaleKind scale_kind;
  ScaleRule rule;
  float global_divisor;  // The largest finite magnitude over this is the global scale.
  float floats_max;      // What dequantizing clamps finite products to.
  Conversion encode_elements, decode_elements;
  Conversion encode_scales, decode_scales;  // Unused for float32 scales.
  Search search;

  // Reads the fields above, in order. Throws std::invalid_argument if they make no sense.
  static Plan from_words(const int32_t* words, size_t count);

  int64_t bits() const { return encode_elements.encoding.format.bits; }
  int64_t scale_bytes() const {
    return scale_kind == ScaleKind::kFloat32 ? 4 : size_of(encode_scales.result);
  }
  // For `count` codes from the start of a row.
  int64_t code_bytes(int64_t count) const {
    return bits() < 8 ? (count * bits() + 7) / 8 : count * size_of(encode_elements.result);
  }
};

// A contiguous array as examples x matrices x rows x columns, and its blocks. Each example has its
// own random stream and global scale.
struct Grid {
  int64_t examples, matrices, rows, columns;
  int64_t block_rows, block_columns;  // Both 0 if an example is one block.

  // Reads the fields above, in order. Throws std::invalid_argument unless there are elements.
  static Grid from_sizes(const std::vector<int64_t>& sizes);

  bool one_block() const { return block_rows == 0; }
  int64_t all_rows() const { return examples * matrices * rows; }
  int64_t elements() const { return all_rows() * columns; }
  int64_t bands() const { return one_block() ? rows : (rows - 1) / block_rows + 1; }
  int64_t blocks_across() const { return one_block() ? 1 : (columns - 1) / block_columns + 1; }
  int64_t blocks() const {
    return one_block() ? examples : examples * matrices * bands() * blocks_across();
  }
};

}  // namespace lowbit
