// Counts what a contiguous run of floats holds. Compiled once for each instruction set.
//
// Floats are read as integers. Without its sign, a float's code grows with its magnitude, so one
// loop serves every format, and the processor's treatment of subnormals does not matter.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lowbit {

// How to read the elements, and the magnitudes to count up to. lowbit/overflow/_ops.py fills it.
struct Question {
  uint64_t bytes;      // Of one element: 1, 2, 4 or 8.
  uint64_t magnitude;  // The mask that drops the sign.
  uint64_t max_code;   // Of the largest finite value.
  bool has_inf;        // Its code follows `max_code`. Those above it are NaN.
  bool negative_zero_is_nan;
  const uint64_t* edges;  // Codes, in rising order.
  size_t edge_count;
};

struct Tally {
  int64_t nan, positive_inf, negative_inf, zero;
  int64_t far_negative;  // Finite elements below zero whose magnitudes reach the last edge.
  uint64_t largest;      // The code of the largest finite magnitude.
  uint64_t smallest;  // One less than that of the smallest finite one above zero. All ones if none.
  int64_t* passed;    // [i]: how many finite magnitudes reach exactly i of the edges.
};

struct TallyKernels {
  // Adds `count` elements, at any alignment, to the tally.
  void (*add)(const Question&, const void* data, size_t count, Tally&);

  static const TallyKernels avx512, avx2, neon, baseline;
};

}  // namespace lowbit
