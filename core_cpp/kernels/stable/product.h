// The exact matrix product, a panel of columns at a time.
//
// Each row and each column first shares one exponent, and an ordinary product runs on those floats.
// Sharing drops entries far below their largest neighbour. A result stands if nothing was dropped
// or if it dwarfs all that could have been; the others are summed again, each at its own exponent.
#pragma once

#include "kernels/stable/lanes.h"

namespace lowbit::LOWBIT_ISA {

template <class T>
class Product {
  using L = Lanes<T>;
  using F = typename L::F;
  using I = typename L::I;
  using Int = typename L::Int;

  static constexpr size_t kVectors = 2, kRows = 6;
  // Sums restart after this many terms, so that their rounding errors grow slowly.
  static constexpr size_t kBlock = 256;
  // Shared floats have exponents from kLowest to kHighest: their products are normal floats.
  static constexpr Int kHighest = L::kBias / 2 - 13, kLowest = 3 - L::kBias / 2;

  struct __attribute__((packed, may_alias)) Line {
    F shared[kVectors];
  };
  struct __attribute__((packed, may_alias)) ExactLine {
    F mantissa[kVectors];
    I exponent[kVectors];
  };

 public:
  static constexpr size_t kWidth = kVectors * L::kCount;
  static constexpr size_t kScratchPerDepth = sizeof(Line) + sizeof(ExactLine) + sizeof(size_t);

  static void prepare_row(Numbers<T> from, int64_t stride, size_t depth, Row<T>& row) {
    I tops = L::all(kZeroExponent), lost{};
    for (size_t k = 0; k < depth; k += L::kCount) {
      const L x = L::gather(from, static_cast<int64_t>(k) * stride, stride, depth - k);
      x.write({row.mantissas, row.exponents}, k);
      tops = max(tops, x.exponent);
    }
    Int top = kZeroExponent;
    for (size_t i = 0; i < L::kCount; ++i) top = tops[i] > top ? tops[i] : top;
    for (size_t k = 0; k < depth; k += L::kCount) {
      store(row.shared + k, share(L::read({row.mantissas, row.exponents}, k), L::all(top), lost));
    }
    row.exponent = static_cast<int32_t>(top < kMinExponent ? 0 : top - kHighest);
    row.lossy = L::some(lost);
    row.finite = top <= kMaxExponent;
  }

  static bool multiply_panel(const Row<T>* rows, size_t count, size_t depth, Matrix<T> columns,
                             size_t width, Results<T> out, size_t stride, void* scratch) {
    Product panel(depth, columns, width, scratch);
    if (columns.numbers.exponents || !panel.share_plain_columns()) panel.share_columns();
    size_t i = 0;
    for (; i + kRows <= count && count - i != kRows + 2; i += kRows) {
      panel.template tile<kRows>(rows, i, out, stride);
    }
    for (; i + 4 <= count; i += 4) panel.template tile<4>(rows, i, out, stride);
    for (; i < count; ++i) panel.template tile<1>(rows, i, out, stride);
    return L::some(panel.overflowed_);
  }

 private:
  Product(size_t depth, Matrix<T> columns, size_t width, void* scratch)
      : depth_(depth),
        width_(width),
        columns_(columns),
        lines_(static_cast<Line*>(scratch)),
        exact_(reinterpret_cast<ExactLine*>(lines_ + depth)),
        places_(reinterpret_cast<size_t*>(exact_ + depth)) {}

  static LOWBIT_INLINE F share(L x, I top, I& lost) {
    const I power = x.exponent - top + kHighest;
    lost |= (power < kLowest) & (x.exponent != kZeroExponent);
    return x.mantissa * L::power_of_two(power, kLowest);
  }

  // Unlike an addition to zero, this costs nothing.
  static LOWBIT_INLINE F broadcast(T x) { return x - F{}; }

  LOWBIT_INLINE size_t lanes_in(size_t v) const {
    return width_ > v * L::kCount ? width_ - v * L::kCount : 0;
  }

  LOWBIT_INLINE int64_t place(size_t k, size_t v) const {
    return static_cast<int64_t>(k) * columns_.row_stride +
           static_cast<int64_t>(v * L::kCount) * columns_.column_stride;
  }

  // Reads the lines that are not all zeros, which are few in a banded matrix.
  void read_exactly() {
    size_t kept = 0;
    I tops[kVectors];
    for (I& top : tops) top = L::all(kZeroExponent);
    for (size_t k = 0; k < depth_; ++k) {
      I nonzero{};
      for (size_t v = 0; v < kVectors; ++v) {
        const L x = L::gather(columns_.numbers, place(k, v), columns_.column_stride, lanes_in(v));
        exact_[kept].mantissa[v] = x.mantissa;
        exact_[kept].exponent[v] = x.exponent;
        tops[v] = max(tops[v], x.exponent);
        nonzero |= x.exponent != kZeroExponent;
      }
      places_[kept] = k;
      kept += L::some(nonzero);
    }
    for (size_t v = 0; v < kVectors; ++v) tops_[v] = tops[v];
    kept_ = kept;
    read_ = true;
  }

  void share_columns() {
    read_exactly();
    if (kept_ < depth_) std::memset(static_cast<void*>(lines_), 0, depth_ * sizeof(Line));
    for (size_t v = 0; v < kVectors; ++v) {
      const I top = tops_[v];
      I lost{};
      for (size_t n = 0; n < kept_; ++n) {
        const L x{exact_[n].mantissa[v], exact_[n].exponent[v]};
        lines_[places_[n]].shared[v] = share(x, top, lost);
      }
      exponents_[v] = top < kMinExponent ? I{} : top - kHighest;
      lossy_[v] = lost;
      finite_ &= !L::some(top > kMaxExponent);
    }
  }

  // The same for ordinary floats, in fewer steps. Returns false if they are not so ordinary.
  bool share_plain_columns() {
    const T* const from = columns_.numbers.mantissas;
    const size_t depth = depth_;
    Line* const lines = lines_;
    I largest[kVectors] = {}, least[kVectors];
    for (I& each : least) each = L::all(L::kMagnitude);
    const auto take = [&](size_t k, size_t v, F x) __attribute__((always_inline)) {
      lines[k].shared[v] = x;
      largest[v] = max(largest[v], L::magnitude(x));
      least[v] = min(least[v], (L::magnitude(x) - 1) & L::kMagnitude);  // Zeros come last.
    };
    const int64_t step = columns_.row_stride, across = columns_.column_stride;
    if (across == 1 && width_ == kWidth) {
      const T* line = from;
      for (size_t k = 0; k < depth; ++k, line += step) {
        __builtin_prefetch(line + kWidth);
        for (size_t v = 0; v < kVectors; ++v) take(k, v, load<F>(line + v * L::kCount));
      }
    } else {
      for (size_t k = 0; k < depth; ++k) {
        for (size_t v = 0; v < kVectors; ++v) {
          F x{};
          const size_t count = lanes_in(v);
          for (size_t i = 0; i < count && i < L::kCount; ++i) {
            x[i] = from[place(k, v) + static_cast<int64_t>(i) * across];
          }
          take(k, v, x);
        }
      }
    }
    I unfit{};
    for (size_t v = 0; v < kVectors; ++v) {
      unfit |= largest[v] >= (L::kBias - 1 + kHighest) << L::kFractionBits;
      unfit |= least[v] < (L::kBias - 1 + kLowest) << L::kFractionBits;
      exponents_[v] = lossy_[v] = I{};
    }
    return !L::some(unfit);
  }

  template <size_t Rows>
  void tile(const Row<T>* rows, size_t first, Results<T> out, size_t stride) {
    F totals[Rows][kVectors] = {};
    for (size_t k = 0; k < depth_; k += kBlock) {
      add_block<Rows>(rows + first, k, depth_ - k < kBlock ? depth_ : k + kBlock, totals);
    }
    for (size_t r = 0; r < Rows; ++r) finish(rows[first + r], totals[r], out, (first + r) * stride);
  }

  template <size_t Rows>
  __attribute__((noinline)) void add_block(const Row<T>* rows, size_t begin, size_t end,
                                           F (&totals)[Rows][kVectors]) const {
    F sums[Rows][kVectors] = {};
    const T* shared[Rows];
    for (size_t r = 0; r < Rows; ++r) shared[r] = rows[r].shared;
    const Line* const lines = lines_;
    for (size_t k = begin; k < end; ++k) {
      const F left = lines[k].shared[0], right = lines[k].shared[1];
#pragma GCC unroll 8
      for (size_t r = 0; r < Rows; ++r) {
        const F x = broadcast(shared[r][k]);
        sums[r][0] = multiply_add(x, left, sums[r][0]);
        sums[r][1] = multiply_add(x, right, sums[r][1]);
      }
    }
#pragma GCC unroll 8
    for (size_t r = 0; r < Rows; ++r) {
      totals[r][0] += sums[r][0];
      totals[r][1] += sums[r][1];
    }
  }

  LOWBIT_INLINE void finish(const Row<T>& row, const F (&totals)[kVectors], Results<T> out,
                            size_t at) {
    const F enough = (F)L::to_field(L::all(L::kBias + kHighest + kLowest + L::kFractionBits + 3)) *
                     static_cast<T>(depth_);
    for (size_t v = 0; v < kVectors && lanes_in(v) > 0; ++v) {
      const I size = L::magnitude(totals[v]), lossy = row.lossy ? L::all(-1) : lossy_[v];
      const I doubtful = (lossy & (size < (I)enough)) | (size >= L::kInf);
      const L x = row.finite && finite_ && !L::some(doubtful)
                      ? L::from(totals[v], exponents_[v] + row.exponent)
                      : exactly(row, v);
      overflowed_ |= x.overflowed();
      x.write(out, at + v * L::kCount, lanes_in(v));
    }
  }

  __attribute__((noinline)) L exactly(const Row<T>& row, size_t v) {
    if (!read_) read_exactly();
    constexpr Int kReach = L::kBias - 8;
    I top = L::all(kZeroExponent);
    for (size_t n = 0; n < kept_; ++n) {
      top = max(top, exact_[n].exponent[v] + row.exponents[places_[n]]);
    }
    const I floor = top - (kReach + 1);
    F total{};
    for (size_t begin = 0; begin < kept_; begin += kBlock) {
      F sum{};
      for (size_t n = begin; n < kept_ && n < begin + kBlock; ++n) {
        const I power = max(exact_[n].exponent[v] + row.exponents[places_[n]], floor) - top;
        sum += exact_[n].mantissa[v] * row.mantissas[places_[n]] * L::power_of_two(power, -kReach);
      }
      total += sum;
    }
    if (row.finite && finite_) return L::from(total, top);
    // The mantissas alone tell which sums are inf or NaN. The others met no such number.
    F special{};
    for (size_t k = 0; k < depth_; ++k) {
      const L x = L::gather(columns_.numbers, place(k, v), columns_.column_stride, lanes_in(v));
      special += x.mantissa * row.mantissas[k];
    }
    return L::from(L::magnitude(special) >= L::kInf ? special : total, top);
  }

  const size_t depth_, width_;
  const Matrix<T> columns_;
  Line* const lines_;
  ExactLine* const exact_;
  size_t* const places_;  // Of the exact lines, of which there are `kept_`.
  size_t kept_ = 0;
  bool read_ = false, finite_ = true;
  I tops_[kVectors], exponents_[kVectors], lossy_[kVectors], overflowed_{};
};

}  // namespace lowbit::LOWBIT_ISA
