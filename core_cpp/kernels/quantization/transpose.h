// Transposes a matrix in squares whose rows are whole vectors.
#pragma once

#include "kernels/batches.h"

namespace lowbit::LOWBIT_ISA {

// Groups of kGroup lanes of `a` and `b` in turn, from the low or high half of each kSpan lanes.
template <size_t kHalf, size_t kGroup, size_t kSpan, class V, size_t... kLane>
LOWBIT_INLINE V interleave(V a, V b, std::index_sequence<kLane...>) {
  constexpr auto source = [](size_t lane) {
    const size_t group = lane % kSpan / kGroup;
    return group % 2 * kLanes<V> + lane / kSpan * kSpan + kHalf * kSpan / 2 + group / 2 * kGroup +
           lane % kGroup;
  };
  return shuffle<source(kLane)...>(a, b);
}

// Transposes the squares of kSide x kSide groups that lie side by side in `rows`.
template <size_t kGroup, size_t kSide, class V>
LOWBIT_INLINE void transpose_squares(V (&rows)[kSide]) {
  constexpr std::make_index_sequence<kLanes<V>> kAll;
#pragma GCC unroll 4
  for (size_t pass = 1; pass < kSide; pass *= 2) {
    V next[kSide];
    for (size_t i = 0; i < kSide / 2; ++i) {
      next[2 * i] = interleave<0, kGroup, kGroup * kSide>(rows[i], rows[i + kSide / 2], kAll);
      next[2 * i + 1] = interleave<1, kGroup, kGroup * kSide>(rows[i], rows[i + kSide / 2], kAll);
    }
    for (size_t i = 0; i < kSide; ++i) rows[i] = next[i];
  }
}

// First within 128-bit columns, which is cheap, and then whole columns.
template <class T>
LOWBIT_INLINE void transpose_square(const T* from, size_t from_pitch, T* to, size_t to_pitch) {
  constexpr size_t kInColumn = 16 / sizeof(T), kColumns = kVectorBytes / 16;
  U64 halfway[kInColumn][kColumns];
  for (size_t group = 0; group < kColumns; ++group) {
    Vector<T> rows[kInColumn];
    for (auto& row : rows) row = load<Vector<T>>(from), from += from_pitch;
    transpose_squares<1>(rows);
    for (size_t i = 0; i < kInColumn; ++i) halfway[i][group] = (U64)rows[i];
  }
  for (size_t i = 0; i < kInColumn; ++i) {
    if constexpr (kColumns > 1) transpose_squares<2>(halfway[i]);
    for (size_t column = 0; column < kColumns; ++column) {
      store(to + (column * kInColumn + i) * to_pitch, (Vector<T>)halfway[i][column]);
    }
  }
}

// Rows whose distance is a power of two evict one another from L1. So a tile is first copied, a row
// at a time, to where they don't. It is tall, so that whole lines are written.
template <class T>
__attribute__((flatten)) bool transpose_matrix(const T* from, size_t pitch, T* to, size_t to_pitch,
                                               size_t rows, size_t columns) {
  constexpr size_t kSide = kLanes<Vector<T>>, kInLine = kCacheLine / sizeof(T);
  constexpr size_t kHeight = 128, kWidth = 4 * kInLine, kAhead = 8;
  if (rows < kSide || columns < kSide) return false;
  // Calls body(at, length) for steps that cover `size`. The last may overlap the one before.
  const auto in_steps = [](size_t size, size_t step, const auto& body) {
    for (size_t next = 0; next < size; next += step) {
      const size_t at = next + kSide < size ? next : size - kSide;
      body(at, at + step < size ? step : size - at);
    }
  };
  alignas(kCacheLine) T tile[kHeight][kWidth + kInLine];
  in_steps(columns, kWidth, [&](size_t left, size_t width) {
    in_steps(rows, kHeight, [&](size_t top, size_t height) {
      for (size_t row = 0; row < height; ++row) {
        const T* in = from + (top + row) * pitch + left;
        const T* ahead = top + row + kAhead < rows ? in + kAhead * pitch : in;
        for (size_t at = 0; at < width; at += kInLine) __builtin_prefetch(ahead + at);
        __builtin_prefetch(ahead + width - 1);
        in_steps(width, kSide,
                 [&](size_t at, size_t) { store(tile[row] + at, load<Vector<T>>(in + at)); });
      }
      in_steps(width, kSide, [&](size_t column, size_t) {
        in_steps(height, kSide, [&](size_t row, size_t) {
          transpose_square(tile[row] + column, kWidth + kInLine,
                           to + (left + column) * to_pitch + top + row, to_pitch);
        });
      });
    });
  });
  return true;
}

}  // namespace lowbit::LOWBIT_ISA
