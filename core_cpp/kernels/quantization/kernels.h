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

// The search for a better scale, as lowbit/quantization/_search.py describes its fields.
constexpr size_t kMostCandidates = 10;
struct Search {
  int32_t lowest_code, highest_code;
  uint32_t least_quotient;
  float max, min_normal;
  uint32_t lift;
  int32_t count;  // Of the candidates: 1 if there is no search.
  int32_t offsets[kMostCandidates];
};

// How many blocks, and how many elements of theirs, are searched at once.
constexpr size_t kSearchedBlocks = 128, kSearchedPiece = 2048;
constexpr size_t kSearchedStep = 256;  // The elements are padded with zeros to a multiple of it.
using SearchTable = float[kMostCandidates][kSearchedBlocks];

struct Candidates {
  SearchTable divisors;
  SearchTable ratios;  // The first candidate's divisor over each one's.
};

struct Extremes {
  float least, largest;
};

// What is known of the products of a run's elements and their scales.
struct Products {
  bool exact;     // There is no global scale, and the elements' own type could hold each of them.
  bool in_range;  // None is above `limit`.
  float limit;    // What the products of finite factors are clamped to.
  float largest_scale;
};

// For each of some scales, its products with an element's lowest 16 codes, as 16-bit floats.
using ProductTables = uint16_t[256][16];

// As BlockScales, with the number of each block's table.
struct BlockTables {
  const ProductTables& tables;
  const uint8_t* numbers;
  size_t length;
  size_t skip;
};

struct QuantizationKernels {
  // Raises each of the padded `maxima` to the largest magnitude in its block, as float32 bits. Each
  // `row` elements start with a block, and their last one may be short.
  void (*measure)(Dtype, const void* in, size_t count, size_t row, size_t block, uint32_t* maxima);
  // Padded maxima to the padded E8M0 codes of their scales.
  void (*fit_exponents)(const ScaleRule&, Run);
  // Padded maxima to their padded scales in float32, yet to be rounded to the scale format.
  void (*fit_scales)(const ScaleRule&, float global_scale, Run);
  // Turns padded scales into what `divide` takes: with the global scale in them, above zero and,
  // for powers of two, `reciprocal`. What is not finite stays so. Returns whether all are finite.
  bool (*make_divisors)(float* scales, size_t count, float global_scale, bool reciprocal);
  // Those of the magnitudes of one or more padded scales. NaN is the largest.
  Extremes (*extremes)(float* scales, size_t count);
  // Floats over their divisors: as float32, where only zero gives zero, or rounded to odd in
  // bfloat16, where what lies below the normal range is not exact.
  void (*divide)(Dtype source, Dtype result, Run, BlockScales, bool reciprocal);
  // bfloat16 or float32 times their scales and then the global one, to nearest in `result`.
  void (*multiply)(Dtype source, Dtype result, Run, BlockScales, float global_scale, Products);
  // Codes, two in a byte if they have 4 bits and else one, to their products. With more bits than 4
  // those are bfloat16, and the products of normal elements must be normal. Returns how many it has
  // done from the start, which may be none.
  size_t (*look_up_products)(const Format&, Run, BlockTables);
  // Decodes a code from each byte, and does as `multiply`. Returns how many it has done from the
  // start, which may be none.
  size_t (*decode_and_multiply)(const Format&, Dtype result, Run, BlockScales, float global_scale,
                                Products);
  // Writes a scale for each element of some rows to a padded buffer. Each row's blocks lie `pitch`
  // after those of the row before.
  void (*spread)(BlockScales, size_t rows, size_t columns, size_t pitch, float* each);
  // Copies a matrix whose rows lie `pitch` elements of `size` bytes apart into its transpose.
  // Returns false, having done nothing, if it is too small.
  bool (*transpose)(size_t size, const void* from, size_t pitch, void* to, size_t to_pitch,
                    size_t rows, size_t columns);

  // Sets the ratios of `count` candidates, for the blocks and the rest of their last vector.
  void (*find_ratios)(size_t count, size_t blocks, Candidates&);
  // Each candidate's squared error in each block of `span` elements, which is a power of two.
  void (*sum_errors)(const Search&, Dtype, const void* in, size_t blocks, size_t span,
                     const Candidates&, SearchTable& sums);
  // The number of each block's best candidate.
  void (*pick_best)(size_t count, const Candidates&, const SearchTable& sums, size_t blocks,
                    uint32_t* best);

  static const QuantizationKernels avx512, avx2, neon, baseline;
};

}  // namespace lowbit
