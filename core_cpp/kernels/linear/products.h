// Multiplies a few tokens by a packed matrix, a few of its rows at a time.
//
// Each pair of vectors is decoded once, and meets every token of the tile while it is in registers.
// A tile holds the first pair of each token, then the second pair of each, and so on.
#pragma once

#include "kernels/linear/decoders.h"

namespace lowbit::LOWBIT_ISA {

#define LOWBIT_UNROLLED _Pragma("GCC unroll 8")

// Pairs that are summed before they join the total, which keeps a long row's rounding error small.
constexpr int64_t kLongestRun = 64;

template <int kRows>
struct Rows {
  Row each[kRows];
};

// kRows rows from `first`. Where `end` comes sooner, the last one is repeated.
template <int kRows>
LOWBIT_INLINE Rows<kRows> rows_at(const PackedMatrix& m, int64_t first, int64_t end) {
  Rows<kRows> rows;
  LOWBIT_UNROLLED for (int r = 0; r < kRows; ++r) {
    const int64_t row = min(first + r, end - 1);
    const int64_t band = m.block_rows == 1 ? row : row / m.block_rows;
    rows.each[r] = {m.codes + row * m.row_bytes, m.scales + band * m.scale_row_bytes};
  }
  return rows;
}

// A padded copy of one pair of each row, for the end of the rows, where reading on is not safe.
template <class D, int kRows>
class RowEnds {
 public:
  __attribute__((noinline)) Rows<kRows> copy(const PackedMatrix& m, const Rows<kRows>& rows,
                                             int64_t pair) {
    const int64_t start = pair * kPairBytes, count = min(kPairBytes, m.row_bytes - start);
    Rows<kRows> copies;
    for (int r = 0; r < kRows; ++r) {
      std::memset(codes_[r], 0, sizeof codes_[r]);
      std::memcpy(codes_[r], rows.each[r].codes + start, count);
      for (int64_t half = 0; half < 2 && D::kScaleBytes; ++half) {
        const int64_t block = min(pair * kPair + half * kPair / 2, m.columns - 1) >> m.block_shift;
        std::memcpy(scales_[r] + half * D::kScaleBytes,
                    rows.each[r].scales + block * D::kScaleBytes, D::kScaleBytes);
      }
      copies.each[r] = {codes_[r], scales_[r]};
    }
    return copies;
  }

 private:
  static constexpr int64_t kPairBytes = kPair * D::kBits / 8;
  uint8_t codes_[kRows][kPairBytes + D::kReadsPast], scales_[kRows][2 * sizeof(float)];
};

// Calls body(rows, begin, end, pair) for runs that cover the rows from `first`. The run is the
// pairs [begin, end) of those `rows`, and starts at `pair` in the matrix.
template <class D, int kRows, class Body>
LOWBIT_INLINE void for_each_run(const PackedMatrix& m, int64_t first, int64_t end, Body body) {
  const int64_t readable = max(m.row_bytes - D::kReadsPast, int64_t{0}) * 8 / D::kBits;
  const int64_t whole = min(readable, m.columns) / kPair;
  RowEnds<D, kRows> ends;
  for (int64_t pair = 0; pair * kPair < m.columns;) {
    Rows<kRows> rows = rows_at<kRows>(m, first, end);
    int64_t begin = pair, count = min(kLongestRun, whole - pair);
    if (pair >= whole)
      rows = ends.copy(m, rows_at<kRows>(m, first, end), pair), begin = 0, count = 1;
    body(rows, begin, begin + count, pair);
    pair += count;
  }
}

// Asks for the rows that come next, front to back, at the pace at which these ones are read.
template <class D, int kRows>
class Prefetcher {
 public:
  Prefetcher(const PackedMatrix& m, int64_t row, int64_t pair)
      : next_(reinterpret_cast<uintptr_t>(m.codes) + row * m.row_bytes +
              max(kRows * m.row_bytes, int64_t{4096}) + pair * kStep) {}

  LOWBIT_INLINE void step() {
    for (int64_t at = 0; at < kStep; at += 64) __builtin_prefetch((const void*)(next_ + at), 0, 2);
    next_ += kStep;
  }

 private:
  static constexpr int64_t kStep = kRows * kPair * D::kBits / 8;
  uintptr_t next_;
};

template <size_t kCount>
LOWBIT_INLINE float sum_of_lanes(Vector<float, kCount> v) {
  if constexpr (kCount == 4) {
    return (v[0] + v[2]) + (v[1] + v[3]);
  } else {
    Vector<float, kCount / 2> halves[2];
    std::memcpy(halves, &v, sizeof v);
    return sum_of_lanes<kCount / 2>(halves[0] + halves[1]);
  }
}

template <int kRows, int kTokens, class D>
__attribute__((noinline)) void multiply(const PackedMatrix& matrix, const D decode, int64_t first,
                                        int64_t last, const float* tile, float* sums,
                                        int64_t stride) {
  // With few sums, each vector of a pair has its own, so that no addition waits for another.
  constexpr int kSecond = kRows * kTokens <= 4;
  const PackedMatrix m = matrix;
  for (int64_t row = first; row < last; row += kRows) {
    F32 totals[kRows][kTokens] = {};
    const auto add_run = [&](const Rows<kRows> rows, int64_t begin, int64_t end,
                             int64_t start) __attribute__((always_inline)) {
      F32 run[1 + kSecond][kRows][kTokens] = {};
      Prefetcher<D, kRows> prefetcher(m, row, start);
      const float* x = tile + start * kTokens * kPair;
      for (int64_t pair = begin; pair < end; ++pair, x += kTokens * kPair) {
        prefetcher.step();
        Pair weights[kRows];
        LOWBIT_UNROLLED for (int r = 0; r < kRows; ++r) weights[r] = decode(rows.each[r], pair);
        LOWBIT_UNROLLED for (int t = 0; t < kTokens; ++t) {
          const F32 xs = load<F32>(x + t * kPair);
          LOWBIT_UNROLLED for (int r = 0; r < kRows; ++r) {
            run[0][r][t] = multiply_add(weights[r].first, xs, run[0][r][t]);
          }
        }
        LOWBIT_UNROLLED for (int t = 0; t < kTokens; ++t) {
          const F32 xs = load<F32>(x + t * kPair + kFloats);
          LOWBIT_UNROLLED for (int r = 0; r < kRows; ++r) {
            run[kSecond][r][t] = multiply_add(weights[r].second, xs, run[kSecond][r][t]);
          }
        }
      }
      LOWBIT_UNROLLED for (int r = 0; r < kRows; ++r) {
        LOWBIT_UNROLLED for (int t = 0; t < kTokens; ++t) {
          totals[r][t] += kSecond ? run[0][r][t] + run[kSecond][r][t] : run[0][r][t];
        }
      }
    };
    for_each_run<D, kRows>(m, row, last, add_run);
    for (int r = 0; r < min(int64_t{kRows}, last - row); ++r) {
      for (int t = 0; t < kTokens; ++t) {
        sums[t * stride + row + r] += sum_of_lanes<kFloats>(totals[r][t]);
      }
    }
  }
}

template <int kRows, int kTokens, class D>
__attribute__((noinline)) void multiply_transposed(const PackedMatrix& matrix, const D decode,
                                                   int64_t first, int64_t last, const float* x,
                                                   int64_t stride, float* tile) {
  const PackedMatrix m = matrix;
  for (int64_t row = first; row < last; row += kRows) {
    F32 xs[kRows][kTokens];
    LOWBIT_UNROLLED for (int r = 0; r < kRows; ++r) {
      LOWBIT_UNROLLED for (int t = 0; t < kTokens; ++t) {
        xs[r][t] = splat_float(row + r < last ? x[t * stride + row + r] : 0);
      }
    }
    const auto add_run = [&](const Rows<kRows> rows, int64_t begin, int64_t end,
                             int64_t start) __attribute__((always_inline)) {
      Prefetcher<D, kRows> prefetcher(m, row, start);
      float* sums = tile + start * kTokens * kPair;
      for (int64_t pair = begin; pair < end; ++pair) {
        prefetcher.step();
        Pair weights[kRows];
        LOWBIT_UNROLLED for (int r = 0; r < kRows; ++r) weights[r] = decode(rows.each[r], pair);
        LOWBIT_UNROLLED for (int t = 0; t < kTokens; ++t, sums += kPair) {
          Pair sum{load<F32>(sums), load<F32>(sums + kFloats)};
          LOWBIT_UNROLLED for (int r = 0; r < kRows; ++r) {
            sum.first = multiply_add(weights[r].first, xs[r][t], sum.first);
            sum.second = multiply_add(weights[r].second, xs[r][t], sum.second);
          }
          store(sums, sum.first);
          store(sums + kFloats, sum.second);
        }
      }
    };
    for_each_run<D, kRows>(m, row, last, add_run);
  }
}

}  // namespace lowbit::LOWBIT_ISA
