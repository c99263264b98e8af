// The steps of a product with a packed matrix that are compiled once for each instruction set.
// Each runs on the calling thread, and needs IEEE 754's default float mode.
#pragma once

#include "format.h"

namespace lowbit {

// The kinds of matrix that the kernels decode in registers.
enum class Decoding : int32_t {
  kFloat32,      // Plain values.
  kE4M3ByRow,    // E4M3, with one float32 scale for each row at most, which multiplies its sum.
  kE4M3ByFloat,  // E4M3, with float32 scales.
  kE4M3ByByte,   // E4M3. This and the rest have scales of one byte.
  kFourBits,     // A format of 4 bits, with neither inf nor NaN.
  kSixBits,      // The same, of 6 bits.
};

// A row-major matrix, as it is stored.
struct PackedMatrix {
  Decoding decoding;
  const uint8_t* codes;
  int64_t rows, columns, row_bytes;

  // The scale of [row, column] is number `column >> block_shift` in scale row `row / block_rows`.
  // A block spans at least 32 columns, or 16 for kFourBits.
  const uint8_t* scales;
  int64_t block_rows, block_shift, scale_row_bytes;
  const float* scale_values;  // For each of the 256 bytes.
  float global_scale;         // Only kFourBits has one.

  // For kFourBits and kSixBits.
  Format format;
  const float* products;  // What `tabulate` wrote, aligned to 64 bytes.
};

// Rows of floats in the kernels are padded with zeros to a multiple of this, and aligned to it.
constexpr int64_t kLinearPadding = 32;

struct LinearKernels {
  // The largest tile of tokens that `multiply` takes. The other sizes are 1, 2 and 4.
  int64_t most_tokens;

  // For kFourBits, writes the value of each of the 16 codes under each of the 256 scales.
  void (*tabulate)(const PackedMatrix&, const float* code_values, float* products);
  // Writes `count` floats as float32, for the place `token` in a tile of `tokens`, in the order in
  // which that decoding gives its columns. With kFloat32 and one token that is a plain copy.
  void (*arrange)(Decoding, Dtype, const void* in, int64_t count, int64_t token, int64_t tokens,
                  float* tile);
  // sums[token * stride + row] += the product of that row and token, for rows in [begin, end).
  void (*multiply)(const PackedMatrix&, int64_t begin, int64_t end, const float* tile,
                   int64_t tokens, float* sums, int64_t stride);
  // tile += x[token * stride + row] times that row, for rows in [begin, end) and 1 or 4 tokens.
  void (*multiply_transposed)(const PackedMatrix&, int64_t begin, int64_t end, const float* x,
                              int64_t stride, int64_t tokens, float* tile);
  // sums += one token of a tile, put back in order.
  void (*collect)(Decoding, const float* tile, int64_t count, int64_t token, int64_t tokens,
                  float* sums);
  // Rounds `count` padded sums to nearest. Returns whether all of them were finite.
  bool (*finish)(const float* sums, int64_t count, Dtype, void* out);

  static const LinearKernels avx512, avx2, neon, baseline;
};

}  // namespace lowbit
