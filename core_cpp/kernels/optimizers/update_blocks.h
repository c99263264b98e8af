// The loop around a rule whose two moments are 8-bit codes in scaled blocks.
// lowbit/optimizers/_blocks.py is the specification, and explains the arithmetic.
#pragma once

#include "kernels/optimizers/pairs.h"

namespace lowbit::LOWBIT_ISA {

template <class W, class G, class Rule>
class UpdateBlocks {
 public:
  UpdateBlocks(const Rule& rule, const Parameter& p)
      : step_(rule, *p.float16), random_(p.stream.key) {}

  void run(const Parameter& p) const {
    constexpr Sizes kSizes{W::kWidth / 8, G::kWidth / 8, Step::kOutBytes, {1, 1}};
    // The generator starts at a multiple of kBlock, and a block of moments anywhere.
    alignas(kVectorBytes) uint8_t high[kWindow], low[kWindow];
    size_t column = p.column, block = 0, drawn = kWindow;
    for (size_t at = 0, done; at < p.count; at += done, drawn += done) {
      if (drawn + kScaleBlock > kWindow) {
        drawn = (p.stream.index + at) % kBlock;
        draw(high, low, p.stream.index + at - drawn, drawn + p.count - at + kScaleBlock);
      }
      done = min(min(p.count - at, p.row - column), kWindow - drawn);
      if (done >= kScaleBlock) {
        done -= done % kScaleBlock;
        whole_blocks(step_, p, at, at + done, block, high + drawn, low + drawn);
      } else {
        padded<kScaleBlock, 2>(p, kSizes, at, done, 0, [&](const Parameter& part) {
          whole_blocks(step_, part, 0, kScaleBlock, block, high + drawn, low + drawn);
        });
      }
      block += (done + kScaleBlock - 1) / kScaleBlock;
      column = column + done == p.row ? 0 : column + done;
    }
  }

 private:
  using Step = WeightStep<W, G, Rule>;
  static constexpr size_t kWindow = 1024;  // Random numbers that are drawn at a time.
  static constexpr size_t kPairs = kScaleBlock / kPair;
  static constexpr uint16_t kNanScale = 255, kLeastScale = 4;

  __attribute__((noinline, flatten)) void draw(uint8_t* high, uint8_t* low, uint64_t index,
                                               size_t wanted) const {
    using Batch = uint8_t[kBatch];
    for (size_t at = 0; at < min(wanted, kWindow); at += kBatch) {
      random_.fill(*reinterpret_cast<Batch*>(high + at), index + at, kHighBytes);
      random_.fill(*reinterpret_cast<Batch*>(low + at), index + at, kLowBytes);
    }
  }

  // The weights of all blocks come first and then the codes: a block's one long chain of
  // operations would leave the processor waiting.
  // `step` and `p` are copies, which the compiler knows that no store can change.
  static __attribute__((noinline, flatten)) void whole_blocks(const Step step, const Parameter p,
                                                              size_t begin, size_t end,
                                                              size_t block, const uint8_t* high,
                                                              const uint8_t* low) {
    Pair moments[kWindow / kPair][2];
    U16 randoms[kWindow / kPair];
    U32 peaks[kWindow / kScaleBlock];
    const size_t blocks = (end - begin) / kScaleBlock;
    for (size_t b = 0; b < blocks; ++b) {
      const U32 first_scale = splat<U32>(uint32_t{p.scales[0][block + b]} << 23);
      const U32 second_scale = splat<U32>(uint32_t{p.scales[1][block + b]} << 23);
      U32 peak[2] = {};
      for (size_t i = b * kPairs; i < (b + 1) * kPairs; ++i) {
        const size_t at = begin + i * kPair;
        Step::prefetch(p, at);
        for (size_t m = 0; m < 2; ++m) prefetch_pair_ahead(p.moments[m], at, 1);
        Pair both[2] = {decoded<true>(codes(p, 0) + at, first_scale),
                        decoded<false>(codes(p, 1) + at, second_scale)};
        randoms[i] = (load<U16>(high + i * kPair) << 8) | load<U16>(low + i * kPair);
        step.template apply<2>(p, at, both, randoms[i]);
        for (size_t m = 0; m < 2; ++m) {
          moments[i][m] = both[m];
          peak[m] = max(peak[m], max(magnitude(both[m].even), magnitude(both[m].odd)));
        }
      }
      // Above 1.75 times a power of two, this carries into the exponent.
      peaks[b] = (U32)Pair{(F32)(peak[0] + 0x1FFFFF), (F32)(peak[1] + 0x1FFFFF)}.high_halves();
    }
    for (size_t b = 0; b < blocks; ++b) peaks[b] = scales_for(peaks[b]);
    for (size_t b = 0; b < blocks; ++b) {
      const U32 scales = peaks[b];
      p.scales[0][block + b] = static_cast<uint8_t>(scales[0]);
      p.scales[1][block + b] = static_cast<uint8_t>(scales[0] >> 16);
      for (size_t i = b * kPairs; i < (b + 1) * kPairs; ++i) {
        const size_t at = begin + i * kPair;
        const U16 random = randoms[i] * kNextWrite;
        encode<true>(codes(p, 0) + at, moments[i][0], scales << 23, random);
        encode<false>(codes(p, 1) + at, moments[i][1], scales >> 16 << 23, random * kNextWrite);
      }
    }
  }

  static LOWBIT_INLINE uint8_t* codes(const Parameter& p, size_t moment) {
    return static_cast<uint8_t*>(p.moments[moment]);
  }

  static LOWBIT_INLINE U32 magnitude(F32 x) { return (U32)x & Float32::kMagnitude; }

  template <size_t kDistance>
  struct Swapped {
    static constexpr size_t of(size_t i) { return i ^ kDistance; }
  };

  // Every lane gets the largest of all low halves, and the largest of all high halves.
  template <size_t kDistance = kLanes<U32> / 2>
  static LOWBIT_INLINE U32 largest_halves(U32 x) {
    x = (U32)max((U16)x, (U16)reordered<Swapped<kDistance>>(x, x));
    if constexpr (kDistance > 1) return largest_halves<kDistance / 2>(x);
    return x;
  }

  // The first moment is in the low half of each lane, and the second in the high half.
  static LOWBIT_INLINE U32 scales_for(U32 peaks) {
    const U16 exponents = (U16)largest_halves(peaks) >> 7;
    const U16 binades = (U16)splat<U32>(30 << 16 | 14);
    const U16 scales = max(exponents, binades + kLeastScale) - binades;
    return (U32)(greater(exponents, splat<U16>(253)) ? splat<U16>(kNanScale) : scales);
  }

  template <bool kSigned>
  static LOWBIT_INLINE Pair decoded(const uint8_t* from, U32 scale) {
    const U16 both = load<U16>(from), fields = (kSigned ? both & 0x7F : both) << 4;
    const auto value = [&](U32 field, U32 sign) {
      const F32 lifted = (F32)(field + scale);
      const F32 size = lifted - max(lifted * 0.5f, (F32)scale);
      return kSigned ? (F32)((U32)size | (sign & Float32::kSign)) : size;
    };
    return {value((U32)fields << 16, (U32)both << 24),
            value((U32)fields & 0xFFFF0000, (U32)both << 8)};
  }

  template <bool kSigned>
  static LOWBIT_INLINE void encode(uint8_t* to, Pair x, U32 scale, U16 random) {
    const auto code_on_top = [&](F32 value, U32 bits) {
      const F32 size = (F32)magnitude(value), lifted = size + max(size, (F32)scale);
      return (F32)((((U32)lifted - (scale - 8)) >> 4) + bits);
    };
    const Pair wide{code_on_top(x.even, evens_of(random)), code_on_top(x.odd, odds_of(random))};
    const U16 top = x.high_halves();
    const U16 both = kSigned ? wide.high_halves() | (top >> 15 << 7)
                             : max(wide.high_halves(), min(top, splat<U16>(1)));
    store(to, (U16)(scale == Float32::kInf ? U32{} : (U32)both));
  }

  Step step_;
  RandomBytes random_;
};

template <class Rule>
void update_blocks(const Rule& rule, const Parameter& p) {
  with_layouts(p, [&](auto weight, auto gradient) {
    UpdateBlocks<decltype(weight), decltype(gradient), Rule>(rule, p).run(p);
  });
}

}  // namespace lowbit::LOWBIT_ISA
