// The largest magnitude in each block. Magnitudes are compared as integers, so NaN is the largest.
#pragma once

#include "kernels/quantization/reduce.h"

namespace lowbit::LOWBIT_ISA {

template <class F>
class Maxima {
 public:
  using Bits = typename F::Bits;

  static void raise(const Bits* in, size_t count, size_t row, size_t block, uint32_t* maxima) {
    const auto larger = [](V a, V b) { return max(a, b); };
    const auto raise_next = [&](U32 largest) {
      store(maxima, max(load<U32>(maxima), largest));
      maxima += kFloats;
    };
    const auto of_length = [&](auto length) {
      for (; count >= length() * kFloats; count -= length() * kFloats, in += length() * kFloats) {
        if constexpr (length() < kStep) {
          const auto leaf = [&](size_t i) { return sizes(in + i * kStep); };
          raise_next(widened(tree<kFloats * length() / kStep>(0, leaf, larger)));
        } else {
          const auto leaf = [&](size_t i) { return across(in + i * length(), length()); };
          raise_next(widened(tree<kFloats>(0, leaf, larger)));
        }
      }
    };
    if (row >= count || row % block == 0) {
      row = count;
      if (block == 1) {
        for (; count >= kFloats; count -= kFloats, in += kFloats) {
          raise_next((U32)load_floats<F>(in) & Float32::kMagnitude);
        }
      } else if (block == 8) {
        of_length(std::integral_constant<size_t, 8>{});
      } else if (block == 16) {
        of_length(std::integral_constant<size_t, 16>{});
      } else if (block == 32) {
        of_length(std::integral_constant<size_t, 32>{});
      } else if (block < kStep) {
        const size_t group = block * kFloats;
        const auto leaf = [&](size_t i) { return first_sizes(in + i * block, block, kStep); };
        for (; count >= group + kStep; count -= group, in += group) {
          raise_next(widened(tree<kFloats>(0, leaf, larger)));
        }
      }
    }
    for (size_t left_in_row = row; count > 0;) {
      V each[kFloats];
      for (V& largest : each) {
        size_t length = left_in_row < block ? left_in_row : block;
        if (length > count) length = count;
        largest = length >= kStep ? across(in, length) : first_sizes(in, length, count);
        count -= length, in += length, left_in_row -= length;
        if (left_in_row == 0) left_in_row = row;
      }
      raise_next(widened(tree<kFloats>(0, [&](size_t i) { return each[i]; }, larger)));
    }
  }

 private:
  // 16-bit floats stay as they are until the end. Signed lanes, whose maximum every x86 has.
  using V = Signed<std::conditional_t<F::kWidth == 16, U16, U32>>;
  static constexpr size_t kStep = kLanes<V>;

  static LOWBIT_INLINE V sizes(const Bits* in) {
    if constexpr (F::kWidth == 16) {
      return (V)(load<U16>(in) & F::kMagnitude);
    } else {
      return (V)((U32)load_floats<F>(in) & Float32::kMagnitude);
    }
  }

  // Lane by lane, over at least one vector.
  static LOWBIT_INLINE V across(const Bits* in, size_t length) {
    V largest = sizes(in + length - kStep);
    for (size_t at = 0; at + kStep < length; at += kStep) largest = max(largest, sizes(in + at));
    return largest;
  }

  // Less than a vector of the `readable` elements, and then zeros.
  static LOWBIT_INLINE V first_sizes(const Bits* in, size_t length, size_t readable) {
    if (readable >= kStep) return sizes(in) & (lane_numbers<V>() < splat<V>(length));
    if (length == 0) return V{};
    Bits padded[kStep] = {};
    std::memcpy(padded, static_cast<const void*>(in), length * sizeof(Bits));
    return sizes(padded);
  }

  // The float32 bits of the largest magnitude in each 32-bit lane.
  static LOWBIT_INLINE U32 widened(V v) {
    if constexpr (F::kWidth == 16) {
      Bits larger[kFloats];
      store(larger, (U32)max(v, (V)((U32)v << 16)) >> 16);
      return load_wide<F>(larger);
    } else {
      return (U32)v;
    }
  }
};

}  // namespace lowbit::LOWBIT_ISA
