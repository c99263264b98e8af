// Vectors of float32, to and from arrays of any float type.
#pragma once

#include "kernels/floats.h"

namespace lowbit::LOWBIT_ISA {

using F32 = Vector<float>;
constexpr size_t kFloats = kLanes<F32>;

LOWBIT_INLINE F32 splat_float(float value) { return value - F32{}; }  // A sum would lose -0.

template <class V>
LOWBIT_INLINE V lane_numbers() {
  V numbers{};
  for (size_t i = 0; i < kLanes<V>; ++i) numbers[i] = i;
  return numbers;
}

// Exact, but for float64: that is rounded to odd, and is not finite from 2^128.
template <class F>
LOWBIT_INLINE F32 load_floats(const typename F::Bits* from) {
  if constexpr (F::kWidth < 64) {
    return (F32)load_wide<F>(from);
  } else {
    using F64 = Vector<double>;
    using Half = Vector<uint32_t, kLanes<F64>>;
    Half halves[2];
    for (size_t i = 0; i < 2; ++i) {
      const U64 x = load<U64>(from + i * kLanes<F64>), size = x & F::kMagnitude;
      const auto near = __builtin_convertvector((F64)x, Vector<float, kLanes<F64>>);
      const U64 near_size = (U64) __builtin_convertvector(near, F64) & F::kMagnitude;
      const auto above = greater(near_size, size) & greater((U64)splat<F64>(0x1p128), size);
      halves[i] = ((Half)near + __builtin_convertvector(above, Half)) |
                  (__builtin_convertvector(near_size != size, Half) & 1);
    }
    F32 both;
    std::memcpy(&both, halves, sizeof both);
    return both;
  }
}

// A vector of bfloat16 as two of float32, which takes no shuffle either way.
struct EvenAndOdd {
  F32 even, odd;

  static LOWBIT_INLINE EvenAndOdd load_from(const uint16_t* from) {
    const U32 both = (U32)load<U16>(from);
    return {(F32)(both << 16), (F32)(both & 0xFFFF0000)};
  }

  // The floats, truncated to bfloat16, and what that leaves out.
  LOWBIT_INLINE U16 high_halves() const { return joined((U32)even >> 16, (U32)odd); }
  LOWBIT_INLINE U16 low_halves() const { return joined((U32)even, (U32)odd << 16); }

 private:
  static LOWBIT_INLINE U16 joined(U32 evens, U32 odds) {
    return joined((U16)evens, (U16)odds, std::make_index_sequence<kLanes<U16>>{});
  }

  template <size_t... kLane>
  static LOWBIT_INLINE U16 joined(U16 evens, U16 odds, std::index_sequence<kLane...>) {
    return shuffle<(kLane + kLane % 2 * kLanes<U16>)...>(evens, odds);
  }
};

// To nearest. Every NaN comes out as the same one.
template <class F>
LOWBIT_INLINE void store_floats(typename F::Bits* to, F32 x) {
  const U32 bits = x == x ? (U32)x : splat<U32>(Float32::kNan);
  if constexpr (std::is_same_v<F, Bfloat16>) {
    store(to, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
  } else if constexpr (std::is_same_v<F, Float16>) {
    store_float16(to, bits);
  } else if constexpr (std::is_same_v<F, Float32>) {
    store(to, bits);
  } else {
    const auto wide = __builtin_convertvector((F32)bits, Vector<double, kFloats>);
    std::memcpy(static_cast<void*>(to), &wide, sizeof wide);
  }
}

}  // namespace lowbit::LOWBIT_ISA
