// What both of the optimizers' loops do to weights and gradients, two vectors of float32 at a time.
//
// Every array is held as its even and its odd elements. That takes no shuffle for bfloat16, and
// lets random bits and 8-bit codes be worked on in 16-bit lanes.
#pragma once

#include "kernels/batches.h"
#include "kernels/encode_wide.h"
#include "kernels/float32.h"
#include "kernels/optimizers/kernels.h"

namespace lowbit::LOWBIT_ISA {

using Pair = EvenAndOdd;
constexpr size_t kPair = 2 * kFloats;

// From the R of one write to that of the next. lowbit/optimizers/_rounding.py explains it.
constexpr uint16_t kNextWrite = 15677;

// Lane i of the result is lane Order::of(i) of `a` and then `b`.
template <class Order, class V, size_t... kLane>
LOWBIT_INLINE V reordered(V a, V b, std::index_sequence<kLane...>) {
  return shuffle<Order::of(kLane)...>(a, b);
}

template <class Order, class V>
LOWBIT_INLINE V reordered(V a, V b) {
  return reordered<Order>(a, b, std::make_index_sequence<kLanes<V>>{});
}

// Of a pair's elements, the even ones and then the odd ones, from the `kFirst` of those.
template <size_t kFirst>
struct Apart {
  static constexpr size_t of(size_t i) {
    return (kFirst + i) % kFloats * 2 + (kFirst + i) / kFloats;
  }
};

// The inverse.
template <size_t kFirst>
struct Together {
  static constexpr size_t of(size_t i) { return (kFirst + i) / 2 + i % 2 * kFloats; }
};

template <class F>
LOWBIT_INLINE Pair load_pair(const void* array, size_t at) {
  const auto* from = static_cast<const typename F::Bits*>(array) + at;
  if constexpr (std::is_same_v<F, Bfloat16>) {
    return Pair::load_from(from);
  } else {
    const F32 a = load_floats<F>(from), b = load_floats<F>(from + kFloats);
    return {reordered<Apart<0>>(a, b), reordered<Apart<kFloats>>(a, b)};
  }
}

// Truncates to bfloat16, and rounds to the nearest float16.
template <class F>
LOWBIT_INLINE void store_pair(void* array, size_t at, Pair x) {
  auto* to = static_cast<typename F::Bits*>(array) + at;
  if constexpr (std::is_same_v<F, Bfloat16>) {
    store(to, x.high_halves());
  } else {
    const U32 a = (U32)reordered<Together<0>>(x.even, x.odd);
    const U32 b = (U32)reordered<Together<kFloats>>(x.even, x.odd);
    if constexpr (std::is_same_v<F, Float16>) {
      store_float16(to, a), store_float16(to + kFloats, b);
    } else {
      store(to, a), store(to + kFloats, b);
    }
  }
}

LOWBIT_INLINE void prefetch_pair_ahead(const void* array, size_t at, size_t size) {
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(array) + at * size + kPrefetchBytes;
  for (size_t i = 0; i < kPair * size; i += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + i));
  }
}

LOWBIT_INLINE U32 evens_of(U16 x) { return (U32)x & 0xFFFF; }
LOWBIT_INLINE U32 odds_of(U16 x) { return (U32)x >> 16; }

// Floats whose high halves are `x` rounded stochastically. A NaN that came of gradients of type G
// may have bits in its low half that would carry it out of the NaNs, unless G is bfloat16.
template <class G>
LOWBIT_INLINE Pair toward_bfloat16(Pair x, U16 random) {
  const auto added = [](F32 value, U32 bits) {
    if constexpr (std::is_same_v<G, Bfloat16>) return (F32)((U32)value + bits);
    return (F32)(value == value ? (U32)value + bits : splat<U32>(Float32::kNan));
  };
  return {added(x.even, evens_of(random)), added(x.odd, odds_of(random))};
}

// Applies a rule to weights of type W with gradients of type G, and writes the weights.
//
// A rule turns (weights, gradients, moments) into new moments, and gives the new weights or, if it
// has kGivesSteps, what to add to them. All are vectors of float32.
template <class W, class G, class Rule>
class WeightStep {
 public:
  static constexpr size_t kOutBytes = (Rule::kGivesSteps ? G::kWidth : W::kWidth) / 8;

  WeightStep(const Rule& rule, const Encoding& float16) : rule_(rule), float16_(float16) {}

  template <size_t kMoments>
  LOWBIT_INLINE void apply(const Parameter& p, size_t at, Pair* moments, U16 random) const {
    const Pair weights = load_pair<W>(p.weights, at), gradients = load_pair<G>(p.gradients, at);
    F32 even[kMostMoments], odd[kMostMoments];
    for (size_t i = 0; i != kMoments; ++i) even[i] = moments[i].even, odd[i] = moments[i].odd;
    const Pair result{rule_.template apply<kMoments>(weights.even, gradients.even, even),
                      rule_.template apply<kMoments>(weights.odd, gradients.odd, odd)};
    for (size_t i = 0; i != kMoments; ++i) moments[i] = {even[i], odd[i]};
    if constexpr (W::kWidth == 32) {
      store_pair<W>(p.out, at, result);
    } else if constexpr (!Rule::kGivesSteps) {
      store_pair<W>(p.out, at, rounded(result, random));
    } else {
      const Pair after = rounded({weights.even + result.even, weights.odd + result.odd}, random);
      store_pair<G>(p.out, at, {update(weights.even, after.even), update(weights.odd, after.odd)});
    }
  }

  static LOWBIT_INLINE void prefetch(const Parameter& p, size_t at) {
    prefetch_pair_ahead(p.weights, at, W::kWidth / 8);
    prefetch_pair_ahead(p.gradients, at, G::kWidth / 8);
    if constexpr (Rule::kGivesSteps) prefetch_pair_ahead(p.out, at, kOutBytes);
  }

 private:
  // What `store_pair` takes.
  LOWBIT_INLINE Pair rounded(Pair x, U16 random) const {
    if constexpr (std::is_same_v<W, Bfloat16>) {
      return toward_bfloat16<G>(x, random);
    } else {
      // From float16's smallest normal value up to infinity, it is float32 less 13 bits.
      constexpr uint16_t kLeast = 113 << 7, kSpan = (255 << 7) - kLeast;
      const U16 excess =
          subtract_or_zero((x.high_halves() & 0x7FFF) - kLeast, splat<U16>(kSpan - 1));
      if (__builtin_expect(any(excess), 0)) {
        return {any_to_float16(x.even, evens_of(random)), any_to_float16(x.odd, odds_of(random))};
      }
      random >>= 3;
      return {(F32)(((U32)x.even + evens_of(random)) & ~0x1FFFu),
              (F32)(((U32)x.odd + odds_of(random)) & ~0x1FFFu)};
    }
  }

  LOWBIT_INLINE F32 any_to_float16(F32 x, U32 random) const {
    uint16_t codes[kFloats];
    store(codes, float16_((U32)x, random));
    return load_floats<Float16>(codes);
  }

  // What leads from one weight to the other, such that `store_pair` rounds it to nearest.
  static LOWBIT_INLINE F32 update(F32 before, F32 after) {
    if constexpr (std::is_same_v<W, Bfloat16>) after = (F32)((U32)after & 0xFFFF0000);
    U32 bits = ((U32)before & Float32::kMagnitude) == Float32::kInf ? U32{} : (U32)(after - before);
    if constexpr (std::is_same_v<G, Bfloat16>) bits += 0x7FFF + ((bits >> 16) & 1);
    return (F32)bits;
  }

  Rule rule_;
  WideEncoder<Float32, Threshold::kRandom, Known::kPlain> float16_;
};

// The bytes of one element of a parameter's arrays.
struct Sizes {
  size_t weight, gradient, out, moments[kMostMoments];
};

// Calls body(const Parameter&) on copies of `count` elements from `at`, which lie from `skip` in
// arrays of kCount that are otherwise zero, and copies back what it writes.
template <size_t kCount, size_t kMoments, class Body>
LOWBIT_INLINE void padded(const Parameter& p, const Sizes& sizes, size_t at, size_t count,
                          size_t skip, Body body) {
  alignas(kVectorBytes) char room[2 + kMostMoments][kCount * sizeof(float)];
  alignas(kVectorBytes) char out[kCount * sizeof(float)];
  const auto copy_in = [&](char* to, const void* from, size_t size) {
    std::memset(to, 0, kCount * size);
    std::memcpy(to + skip * size, static_cast<const char*>(from) + at * size, count * size);
    return to;
  };
  const auto copy_out = [&](void* to, const char* from, size_t size) {
    std::memcpy(static_cast<char*>(to) + at * size, from + skip * size, count * size);
  };
  Parameter part = p;
  part.weights = copy_in(room[0], p.weights, sizes.weight);
  part.gradients = copy_in(room[1], p.gradients, sizes.gradient);
  part.out = out;
  for (size_t i = 0; i != kMoments; ++i) {
    part.moments[i] = copy_in(room[2 + i], p.moments[i], sizes.moments[i]);
  }
  body(part);
  copy_out(p.out, out, sizes.out);
  for (size_t i = 0; i != kMoments; ++i) copy_out(p.moments[i], room[2 + i], sizes.moments[i]);
}

// Calls body(W{}, G{}) with the layouts of the weights and of the gradients.
template <class Body>
void with_layouts(const Parameter& p, Body body) {
  const auto of = [&](auto layout) {
    p.gradient_dtype == Dtype::kFloat32 ? body(layout, Float32{}) : body(layout, layout);
  };
  if (p.dtype == Dtype::kBfloat16) return of(Bfloat16{});
  return p.dtype == Dtype::kFloat16 ? of(Float16{}) : of(Float32{});
}

}  // namespace lowbit::LOWBIT_ISA
