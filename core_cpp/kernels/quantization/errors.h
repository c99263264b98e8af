// The squared errors that candidates for a scale leave. lowbit/quantization/_search.py is the
// specification, down to the order of each sum.
#pragma once

#include "kernels/quantization/reduce.h"
#include "kernels/quantization/scaling.h"

namespace lowbit::LOWBIT_ISA {

// A value for each block of `span` elements, as the lanes of the elements see them.
template <bool kShort>
class PerElement {
 public:
  PerElement(const float* values, size_t count, size_t span)
      : values_(values), shift_(__builtin_ctzll(span)) {
    if constexpr (kShort) spread({values, span, 0}, 1, count, 0, spread_);
  }

  LOWBIT_INLINE F32 at(size_t element) const {
    return kShort ? load<F32>(spread_ + element) : splat_float(values_[element >> shift_]);
  }

 private:
  const float* values_;
  size_t shift_;
  float spread_[kShort ? kSearchedPiece + kFloats : 1];
};

template <class F, bool kShort>
void sum_errors(const Search& search, const typename F::Bits* in, size_t blocks, size_t span,
                const Candidates& candidates, SearchTable& sums) {
  constexpr size_t kStep = kShort ? kFloats : kFloats * kFloats;
  const size_t count = (blocks * span + kStep - 1) / kStep * kStep;
  const auto add = [](F32 a, F32 b) { return a + b; };

  alignas(64) float sizes[kSearchedPiece];
  const PerElement<kShort> divisors(candidates.divisors[0], count, span);
  const U32 least = splat<U32>(search.least_quotient), most = least + (28 << Float32::kMantissa);
  for (size_t at = 0; at < count; at += kFloats) {
    const U32 quotient = (U32)(load_floats<F>(in + at) / divisors.at(at)) & Float32::kMagnitude;
    const U32 size = min(quotient, most) - least + (U32)splat_float(1);
    store(sizes + at, (F32)(greater(least, quotient) ? U32{} : size));
  }

  const F32 top = splat_float(search.max), min_normal = splat_float(search.min_normal);
  const U32 lift = splat<U32>(search.lift);
  for (int32_t each = 0; each < search.count; ++each) {
    const PerElement<kShort> ratios(candidates.ratios[each], count, span);
    const auto squares = [&](size_t vector) __attribute__((always_inline)) {
      const F32 x = load<F32>(sizes + vector * kFloats) * ratios.at(vector * kFloats);
      const F32 big =
          (F32)((U32)max((Signed<U32>)((U32)x & Float32::kInf), (Signed<U32>)min_normal) + lift);
      const F32 error = x - (F32)min((Signed<U32>)((x + big) - big), (Signed<U32>)top);
      return error * error;
    };
    alignas(64) float partial[kSearchedPiece + 2 * kFloats];
    size_t left = 0;
    for (size_t at = 0; at < count; at += kStep, left += kFloats) {
      store(partial + left, tree<kStep / kFloats>(at / kFloats, squares, add));
    }
    for (size_t per_block = span / (kStep / kFloats); per_block > 1; per_block /= 2) {
      store(partial + left, F32{});
      const size_t before = left;
      left = 0;
      for (size_t at = 0; at < before; at += 2 * kFloats, left += kFloats) {
        store(partial + left,
              fold(load<F32>(partial + at), load<F32>(partial + at + kFloats), add));
      }
    }
    for (size_t at = 0; at < blocks; at += kFloats) store(sums[each] + at, load<F32>(partial + at));
  }
}

inline void find_ratios(size_t count, size_t blocks, Candidates& candidates) {
  for (size_t each = 0; each < count; ++each) {
    for (size_t at = 0; at < blocks; at += kFloats) {
      store(candidates.ratios[each] + at,
            load<F32>(candidates.divisors[0] + at) / load<F32>(candidates.divisors[each] + at));
    }
  }
}

inline void pick_best(size_t count, const Candidates& candidates, const SearchTable& sums,
                      size_t blocks, uint32_t* best) {
  for (size_t at = 0; at < blocks; at += kFloats) {
    const auto is_finite = [&](size_t each) {
      return (U32)load<F32>(candidates.divisors[each] + at) < Float32::kInf;
    };
    F32 least = load<F32>(sums[0] + at);
    U32 chosen{};
    for (size_t each = 1; each < count; ++each) {
      const F32 ratio = load<F32>(candidates.ratios[each] + at);
      const F32 error = load<F32>(sums[each] + at) / ratio / ratio;
      const auto better = (error < least) & is_finite(each) & is_finite(0);
      least = better ? error : least;
      chosen = better ? splat<U32>(each) : chosen;
    }
    store(best + at, chosen);
  }
}

}  // namespace lowbit::LOWBIT_ISA
