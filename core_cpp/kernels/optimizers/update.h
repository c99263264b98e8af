// The loop around every rule: it loads floats, draws the random bits and rounds each write.
#pragma once

#include "kernels/batches.h"
#include "kernels/encode_wide.h"
#include "kernels/float32.h"
#include "kernels/optimizers/kernels.h"

namespace lowbit::LOWBIT_ISA {

// From the R of one write to that of the next. lowbit/optimizers/_rounding.py explains it.
constexpr uint16_t kNextWrite = 15677;

// A rule turns (weights, gradients, moments) into new weights and moments, all vectors of float32.
template <class W, class G, size_t kMoments, class Rule>
class Update {
 public:
  Update(const Rule& rule, const Parameter& parameter)
      : rule_(rule), random_(parameter.stream.key), float16_(*parameter.float16) {}

  void run(const Parameter& parameter) const {
    Arrays at{static_cast<Weight*>(parameter.weights),
              static_cast<const Gradient*>(parameter.gradients),
              {}};
    for (size_t i = 0; i != kMoments; ++i)
      at.moments[i] = static_cast<Moment*>(parameter.moments[i]);
    uint64_t index = parameter.stream.index;
    for (size_t left = parameter.count, done; left > 0; left -= done, index += done) {
      const size_t skip = index % kBlock;
      if (skip == 0 && left >= kBatch) {
        done = left - left % kBatch;
        whole_batches(*this, at, done, index);
      } else {
        done = left < kBatch - skip ? left : kBatch - skip;
        part_of_a_batch(at, skip, done, index - skip);
      }
      at.advance(done);
    }
  }

 private:
  using M = std::conditional_t<W::kWidth == 16, Bfloat16, Float32>;
  using Weight = typename W::Bits;
  using Gradient = typename G::Bits;
  using Moment = typename M::Bits;

  struct Arrays {
    Weight* weights;
    const Gradient* gradients;
    Moment* moments[kMostMoments];

    LOWBIT_INLINE void advance(size_t count) {
      weights += count, gradients += count;
      for (size_t i = 0; i != kMoments; ++i) moments[i] += count;
    }
  };

  // `self` is a copy, which the compiler knows that no store can change.
  static __attribute__((noinline, flatten)) void whole_batches(const Update self, Arrays at,
                                                               size_t count, uint64_t index) {
    for (; count > 0; count -= kBatch, index += kBatch, at.advance(kBatch)) {
      RandomBatch random;
      if constexpr (W::kWidth == 16) random.fill(self.random_, index);
      for (size_t i = 0; i < kBatch; i += 2 * kFloats) {
        if constexpr (std::is_same_v<G, Bfloat16>) {
          self.even_and_odd(at, i, random.bits<U16>(i));
        } else {
          for (size_t j = i; j < i + 2 * kFloats; j += kFloats) {
            self.vector(at, j, W::kWidth == 16 ? random.bits<U32>(j) : U32{});
          }
        }
      }
    }
  }

  void part_of_a_batch(const Arrays& at, size_t skip, size_t count, uint64_t index) const {
    Weight weights[kBatch] = {};
    Gradient gradients[kBatch] = {};
    Moment moments[kMostMoments][kBatch] = {};
    const auto copy = [count](auto* to, const void* from) {
      std::memcpy(static_cast<void*>(to), from, count * sizeof *to);
    };
    copy(weights + skip, at.weights);
    copy(gradients + skip, at.gradients);
    for (size_t i = 0; i != kMoments; ++i) copy(moments[i] + skip, at.moments[i]);
    whole_batches(*this, {weights, gradients, {moments[0], moments[1], moments[2]}}, kBatch, index);
    copy(at.weights, weights + skip);
    for (size_t i = 0; i != kMoments; ++i) copy(at.moments[i], moments[i] + skip);
  }

  LOWBIT_INLINE void vector(const Arrays& at, size_t first, U32 random) const {
    F32 weights = load_floats<W>(at.weights + first), moments[kMostMoments];
    for (size_t i = 0; i != kMoments; ++i) moments[i] = load_floats<M>(at.moments[i] + first);
    rule_.template apply<kMoments>(weights, load_floats<G>(at.gradients + first), moments);
    write<W>(at.weights + first, weights, random);
    for (size_t i = 0; i != kMoments; ++i) {
      if (i < 2) random = (U32)((U16)random * (U16)splat<U32>(kNextWrite));
      write<M>(at.moments[i] + first, moments[i], random);
    }
  }

  // All in bfloat16, where no NaN has bits in its low half that could carry it out of the NaNs.
  LOWBIT_INLINE void even_and_odd(const Arrays& at, size_t first, U16 random) const {
    auto weights = EvenAndOdd::load_from(at.weights + first);
    const auto gradients = EvenAndOdd::load_from(at.gradients + first);
    F32 even[kMostMoments], odd[kMostMoments];
    for (size_t i = 0; i != kMoments; ++i) {
      const auto moments = EvenAndOdd::load_from(at.moments[i] + first);
      even[i] = moments.even, odd[i] = moments.odd;
    }
    rule_.template apply<kMoments>(weights.even, gradients.even, even);
    rule_.template apply<kMoments>(weights.odd, gradients.odd, odd);
    const auto rounded = [](EvenAndOdd x, U16 bits) {
      const U32 low = (U32)x.even + ((U32)bits & 0xFFFF), high = (U32)x.odd + ((U32)bits >> 16);
      return EvenAndOdd{(F32)low, (F32)high}.high_halves();
    };
    store(at.weights + first, rounded(weights, random));
    for (size_t i = 0; i != kMoments; ++i) {
      if (i < 2) random *= kNextWrite;
      store(at.moments[i] + first, rounded({even[i], odd[i]}, random));
    }
  }

  template <class F>
  LOWBIT_INLINE void write(typename F::Bits* to, F32 x, U32 random) const {
    if constexpr (std::is_same_v<F, Bfloat16>) {
      store(to, (x == x ? (U32)x + random : splat<U32>(Float32::kNan)) >> 16);
    } else if constexpr (std::is_same_v<F, Float16>) {
      store(to, float16_((U32)x, random));
    } else {
      store(to, (U32)x);
    }
  }

  Rule rule_;
  RandomBytes random_;
  WideEncoder<Float32, Threshold::kRandom, Known::kPlain> float16_;
};

template <size_t kMoments, class Rule>
void update(const Rule& rule, const Parameter& parameter) {
  const auto of = [&](auto layout) {
    using W = decltype(layout);
    if (parameter.gradient_dtype == Dtype::kFloat32) {
      return Update<W, Float32, kMoments, Rule>(rule, parameter).run(parameter);
    }
    return Update<W, W, kMoments, Rule>(rule, parameter).run(parameter);
  };
  if (parameter.dtype == Dtype::kBfloat16) return of(Bfloat16{});
  return parameter.dtype == Dtype::kFloat16 ? of(Float16{}) : of(Float32{});
}

}  // namespace lowbit::LOWBIT_ISA
