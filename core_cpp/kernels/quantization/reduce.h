// Reduces neighbouring lanes of several vectors, always in pairs: ((a + b) + (c + d)) + ...
#pragma once

#include "kernels/float32.h"

namespace lowbit::LOWBIT_ISA {

// Every other group of kGroup lanes of `a` and then of `b`, from group kFirst on, within each span
// of kSpan lanes.
template <size_t kFirst, size_t kGroup, size_t kSpan, class V, size_t... kLane>
LOWBIT_INLINE V alternate(V a, V b, std::index_sequence<kLane...>) {
  constexpr auto source = [](size_t lane) {
    const size_t at = (lane % kSpan / kGroup * 2 + kFirst) * kGroup + lane % kGroup;
    return at / kSpan * kFloats + lane / kSpan * kSpan + at % kSpan;
  };
  return (V)shuffle<source(kLane)...>((F32)a, (F32)b);
}

// Combines each two neighbouring 32-bit lanes of `a` and then of `b`.
template <size_t kGroup = 1, size_t kSpan = kFloats, class V, class Combine>
LOWBIT_INLINE V fold(V a, V b, const Combine& combine) {
  constexpr std::make_index_sequence<kFloats> kAll;
  return combine(alternate<0, kGroup, kSpan>(a, b, kAll), alternate<1, kGroup, kSpan>(a, b, kAll));
}

// Reduces each kCount neighbouring 32-bit lanes of the kCount vectors leaf(first), ... to one.
// Where those are whole vectors, most steps can stay within 128-bit columns, which is cheaper.
template <size_t kCount, size_t kLevel = kCount, class Leaf, class Combine>
LOWBIT_INLINE auto tree(size_t first, const Leaf& leaf, const Combine& combine) {
  if constexpr (kLevel == 1) {
    return leaf(first);
  } else {
    const auto a = tree<kCount, kLevel / 2>(first, leaf, combine);
    const auto b = tree<kCount, kLevel / 2>(first + kLevel / 2, leaf, combine);
    if constexpr (kCount < kFloats) {
      return fold(a, b, combine);
    } else if constexpr (kLevel <= 4) {
      return fold<1, 4>(a, b, combine);
    } else {
      return fold<4>(a, b, combine);
    }
  }
}

}  // namespace lowbit::LOWBIT_ISA
