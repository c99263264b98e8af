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
  __attribute__((noinline)) const Rows<kRows>& copy(const PackedMatrix& m, const Rows<kRows>& rows,
                                                    int64_t pair) {
    const int64_t start = pair * kPairBytes, count = min(kPairBytes, m.row_bytes - start);
    for (int r = 0; r < kRows; ++r) {
      std::memset(codes_[r], 0, sizeof codes_[r]);
      std::memcpy(codes_[r], rows.each[r].codes + start, count);
      for (int64_t half = 0; half < 2 && D::kScaleBytes; ++half) {
        const int64_t block = min(pair * kPair + half * kPair / 2, m.columns - 1) >> m.block_shift;
        std::memcpy(scales_[r] + half * D::kScaleBytes,
                    rows.each[r].scales + block * D::kScaleBytes, D::kScaleBytes);
      }
      copies_.each[r] = {codes_[r], scales_[r]};
    }
    return copies_;
  }

 private:
  static constexpr int64_t kPairBytes = kPair * D::kBits / 8;
  Rows<kRows> copies_;
  uint8_t codes_[kRows][kPairBytes + D::kReadsPast], scales_[kRows][2 * sizeof(float)];
};

// Calls body(rows, begin, end, pair) for runs that cover the `stored` rows. The run is the
// pairs [begin, end) of those `rows`, and starts at `pair` in the matrix.
template <class D, int kRows, class Body>
LOWBIT_INLINE void for_each_run(const PackedMatrix& m, const Rows<kRows>& stored, Body body) {
  const int64_t readable = max(m.row_bytes - D::kReadsPast, int64_t{0}) * 8 / D::kBits;
  const int64_t whole = min(readable, m.columns) / kPair;
  RowEnds<D, kRows> ends;
  for (int64_t pair = 0; pair * kPair < m.columns;) {
    const bool is_end = pair >= whole;
    const int64_t begin = is_end ? 0 : pair, count = is_end ? 1 : min(kLongestRun, whole - pair);
    body(is_end ? ends.copy(m, stored, pair) : stored, begin, begin + count, pair);
    pair += count;
  }
}

// Asks for the rows that come next, front to back, at the pace at which these ones are read.
template <class D, int kRows>
class Prefetcher {
 public:
  Prefetcher(const PackedMatrix& m, int64_t row, int64_t pair)
      : next_(reinterpret_cast<uintptr_t>(m.codes) + (row + kRows) * m.row_bytes + 8192 +
              pair * kStep) {}

  LOWBIT_INLINE void step() {
    for (int64_t at = 0; at < kStep; at += 64) __builtin_prefetch((const void*)(next_ + at));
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

// Without this, gcc reads the vector from memory again for each use.
LOWBIT_INLINE F32 in_register(F32 v) {
#if LOWBIT_VECTOR_BYTES > 16
  asm("" : "+v"(v));
#endif
  return v;
}

template <int kRows, int kTokens, class D>
__attribute__((noinline)) void multiply(const PackedMatrix& matrix, const D decode, int64_t first,
                                        int64_t last, const float* tile, float* sums,
                                        int64_t stride) {
  // With few sums, each vector of a pair has its own, so that no addition waits for another.
  constexpr int kSecond = kRows * kTokens <= 4;
  F32 totals[kRows][kTokens] = {};
  const PackedMatrix m = matrix;
  for (int64_t row = first; row < last; row += kRows) {
    const Rows<kRows> stored = rows_at<kRows>(m, row, last);
    const auto add_run = [&](const Rows<kRows>& rows, int64_t begin, int64_t end,
                             int64_t start) __attribute__((always_inline)) {
      F32 run[1 + kSecond][kRows][kTokens] = {};
      Prefetcher<D, kRows> prefetcher(m, row, start);
      const float* x = tile + start * kTokens * kPair;
      for (int64_t pair = begin; pair < end; ++pair, x += kTokens * kPair) {
        prefetcher.step();
        LOWBIT_UNROLLED for (int half = 0; half < 2; ++half) {
          F32 weights[kRows];
          LOWBIT_UNROLLED for (int r = 0; r < kRows; ++r) {
            const Pair both = decode(rows.each[r], pair);
            weights[r] = half ? both.second : both.first;
          }
          LOWBIT_UNROLLED for (int t = 0; t < kTokens; ++t) {
            const F32 xs = in_register(load<F32>(x + t * kPair + half * kFloats));
            LOWBIT_UNROLLED for (int r = 0; r < kRows; ++r) {
              F32& sum = run[half * kSecond][r][t];
              sum = multiply_add(weights[r], xs, sum);
            }
          }
        }
      }
      LOWBIT_UNROLLED for (int r = 0; r < kRows; ++r) {
        LOWBIT_UNROLLED for (int t = 0; t < kTokens; ++t) {
          const F32 sum = kSecond ? run[0][r][t] + run[kSecond][r][t] : run[0][r][t];
          totals[r][t] = start == 0 ? sum : totals[r][t] + sum;
        }
      }
    };
    for_each_run<D, kRows>(m, stored, add_run);
    LOWBIT_UNROLLED for (int r = 0; r < kRows; ++r) {
      for (int t = 0; t < kTokens && row + r < last; ++t) {
        const float sum = sum_of_lanes<kFloats>(totals[r][t]);
        sums[t * stride + row + r] += sum * D::factor_of(stored.each[r]);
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
    const Rows<kRows> stored = rows_at<kRows>(m, row, last);
    F32 xs[kRows][kTokens];
    LOWBIT_UNROLLED for (int r = 0; r < kRows; ++r) {
      LOWBIT_UNROLLED for (int t = 0; t < kTokens; ++t) {
        xs[r][t] = splat_float(
            row + r < last ? x[t * stride + row + r] * D::factor_of(stored.each[r]) : 0);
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
    for_each_run<D, kRows>(m, stored, add_run);
  }
}

}  // namespace lowbit::LOWBIT_ISA
