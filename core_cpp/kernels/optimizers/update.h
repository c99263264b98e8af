// The loop around a rule whose moments are floats: it draws the random bits and rounds each write.
#pragma once

#include "kernels/optimizers/pairs.h"

namespace lowbit::LOWBIT_ISA {

template <class W, class G, size_t kMoments, class Rule>
class Update {
 public:
  Update(const Rule& rule, const Parameter& p) : step_(rule, *p.float16), random_(p.stream.key) {}

  void run(const Parameter& p) const {
    constexpr Sizes kSizes{W::kWidth / 8,
                           G::kWidth / 8,
                           Step::kOutBytes,
                           {moment_bytes(0), moment_bytes(1), moment_bytes(2)}};
    for (size_t at = 0, done; at < p.count; at += done) {
      const uint64_t index = p.stream.index + at;
      const size_t skip = index % kBlock, left = p.count - at;
      if (skip == 0 && left >= kBatch) {
        done = left - left % kBatch;
        whole_batches(*this, p, at, at + done, index);
      } else {
        done = left < kBatch - skip ? left : kBatch - skip;
        padded<kBatch, kMoments>(p, kSizes, at, done, skip, [&](const Parameter& part) {
          whole_batches(*this, part, 0, kBatch, index - skip);
        });
      }
    }
  }

 private:
  using Step = WeightStep<W, G, Rule>;

  static constexpr size_t moment_bytes(size_t i) {
    return W::kWidth == 32 || (kMoments == 3 && i > 0) ? 4 : 2;
  }

  // `self` and `p` are copies, which the compiler knows that no store can change.
  static __attribute__((noinline, flatten)) void whole_batches(const Update self, const Parameter p,
                                                               size_t at, size_t end,
                                                               uint64_t index) {
    RandomBatch randoms[2];
    if constexpr (W::kWidth == 16) randoms[0].fill(self.random_, index);
    for (size_t now = 0; at < end; at += kBatch, now ^= 1) {
      index += kBatch;
      // The generator's rounds wait for one another, so the next batch's run beside this batch.
      if (W::kWidth == 16 && at + kBatch < end) self.draw(randoms[now ^ 1], index);
      for (size_t i = 0; i < kBatch; i += kPair) {
        self.pair(p, at + i, W::kWidth == 16 ? randoms[now].template bits<U16>(i) : U16{});
      }
    }
  }

  LOWBIT_INLINE void draw(RandomBatch& batch, uint64_t index) const {
    auto high = random_.start(index, kHighBytes), low = random_.start(index, kLowBytes);
    random_.advance<0>(high), random_.advance<0>(low);
    random_.advance<1>(high), random_.advance<1>(low);
    random_.advance<2>(high), random_.advance<2>(low);
    random_.advance<3>(high), random_.advance<3>(low);
    RandomBytes::finish(high, batch.high), RandomBytes::finish(low, batch.low);
  }

  LOWBIT_INLINE void pair(const Parameter& p, size_t at, U16 random) const {
    Pair moments[kMostMoments];
    Step::prefetch(p, at);
#pragma GCC unroll 3
    for (size_t i = 0; i != kMoments; ++i) {
      prefetch_pair_ahead(p.moments[i], at, moment_bytes(i));
      moments[i] = moment_bytes(i) == 2 ? load_pair<Bfloat16>(p.moments[i], at)
                                        : load_pair<Float32>(p.moments[i], at);
    }
    step_.template apply<kMoments>(p, at, moments, random);
#pragma GCC unroll 3
    for (size_t i = 0; i != kMoments; ++i) {
      random *= kNextWrite;
      if (moment_bytes(i) == 2) {
        store_pair<Bfloat16>(p.moments[i], at, toward_bfloat16<G>(moments[i], random));
      } else {
        store_pair<Float32>(p.moments[i], at, moments[i]);
      }
    }
  }

  Step step_;
  RandomBytes random_;
};

template <size_t kMoments, class Rule>
void update(const Rule& rule, const Parameter& p) {
  with_layouts(p, [&](auto weight, auto gradient) {
    Update<decltype(weight), decltype(gradient), kMoments, Rule>(rule, p).run(p);
  });
}

}  // namespace lowbit::LOWBIT_ISA
