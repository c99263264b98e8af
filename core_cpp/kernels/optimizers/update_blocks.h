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
  static constexpr size_t kPairs = kScaleBlock / kPair, kBlocks = kWindow / kScaleBlock;
  static constexpr uint16_t kNanScale = 255, kLeastScale = 4;

  __attribute__((noinline, flatten)) void draw(uint8_t* high, uint8_t* low, uint64_t index,
                                               size_t wanted) const {
    using Batch = uint8_t[kBatch];
    for (size_t at = 0; at < min(wanted, kWindow); at += kBatch) {
      random_.fill(*reinterpret_cast<Batch*>(high + at), index + at, kHighBytes);
      random_.fill(*reinterpret_cast<Batch*>(low + at), index + at, kLowBytes);
    }
  }

  // First the weights of all blocks, then their scales, a block to a lane, and then their codes.
  // `step` and `p` are copies, which the compiler knows that no store can change.
  static __attribute__((noinline, flatten)) void whole_blocks(const Step step, const Parameter p,
                                                              size_t begin, size_t end,
                                                              size_t block, const uint8_t* high,
                                                              const uint8_t* low) {
    Pair moments[kWindow / kPair][2];
    U16 randoms[kWindow / kPair];
    U32 peaks[kBlocks];
    uint32_t least[2][kBlocks];  // The bits of each block's smallest normal value.
    const size_t blocks = min((end - begin) / kScaleBlock, kBlocks);
    for (size_t m = 0; m < 2; ++m) {
      for (size_t b = 0; b < blocks; ++b) least[m][b] = uint32_t{p.scales[m][block + b]} << 23;
    }
    for (size_t b = 0; b < blocks; ++b) {
      U32 first{}, second{};
#pragma GCC unroll 4
      for (size_t j = 0; j < kPairs; ++j) {
        const size_t i = b * kPairs + j, at = begin + i * kPair;
        Step::prefetch(p, at);
        for (size_t m = 0; m < 2; ++m) prefetch_pair_ahead(p.moments[m], at, 1);
        Pair both[2] = {decoded<true>(codes(p, 0) + at, splat<U32>(least[0][b])),
                        decoded<false>(codes(p, 1) + at, splat<U32>(least[1][b]))};
        randoms[i] = (load<U16>(high + i * kPair) << 8) | load<U16>(low + i * kPair);
        step.template apply<2>(p, at, both, randoms[i]);
        moments[i][0] = both[0], moments[i][1] = both[1];
        first = max(first, max(magnitude(both[0].even), magnitude(both[0].odd)));
        second = max(second, max((U32)both[1].even, (U32)both[1].odd));
      }
      // Above 1.75 times a power of two, this carries into the exponent.
      const Pair raised{(F32)(first + 0x1FFFFF), (F32)(magnitude((F32)second) + 0x1FFFFF)};
      peaks[b] = (U32)raised.high_halves();
    }
    for (size_t b = blocks; b % kFloats != 0; ++b) peaks[b] = U32{};
    for (size_t b = 0; b < blocks; b += kFloats) {
      const U32 scales = scales_for(largest_halves<kFloats>(peaks + b));
      store(least[0] + b, scales << 23), store(least[1] + b, scales >> 16 << 23);
    }
    for (size_t m = 0; m < 2; ++m) {
      for (size_t b = 0; b < blocks; ++b) p.scales[m][block + b] = least[m][b] >> 23;
    }
    for (size_t i = 0; i < blocks * kPairs; ++i) {
      const size_t at = begin + i * kPair;
      const U16 random = randoms[i] * kNextWrite;
      encode<true>(codes(p, 0) + at, moments[i][0], least[0][i / kPairs], random);
      encode<false>(codes(p, 1) + at, moments[i][1], least[1][i / kPairs], random * kNextWrite);
    }
  }

  static LOWBIT_INLINE uint8_t* codes(const Parameter& p, size_t moment) {
    return static_cast<uint8_t*>(p.moments[moment]);
  }

  static LOWBIT_INLINE U32 magnitude(F32 x) { return (U32)x & Float32::kMagnitude; }

  // Each of kCount vectors shrinks to kFloats / kCount lanes, which hold the largest of its low
  // halves and the largest of its high halves.
  template <size_t kCount>
  static LOWBIT_INLINE U32 largest_halves(const U32* vectors) {
    if constexpr (kCount == 1) {
      return vectors[0];
    } else {
      const U32 a = largest_halves<kCount / 2>(vectors);
      const U32 b = largest_halves<kCount / 2>(vectors + kCount / 2);
      return (U32)max((U16)reordered<Apart<0>>(a, b), (U16)reordered<Apart<kFloats>>(a, b));
    }
  }

  // The first moment is in the low half of each lane, and the second in the high half.
  static LOWBIT_INLINE U32 scales_for(U32 peaks) {
    const U16 exponents = (U16)peaks >> 7;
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
  static LOWBIT_INLINE void encode(uint8_t* to, Pair x, uint32_t least, U16 random) {
    if (__builtin_expect(least == Float32::kInf, 0)) return store(to, U16{});
    const auto code_on_top = [&](F32 value, U32 bits) {
      const F32 size = kSigned ? (F32)magnitude(value) : value;
      const F32 lifted = size + (F32)max((U32)size, splat<U32>(least));
      return (F32)((((U32)lifted - (splat<U32>(least) - 8)) >> 4) + bits);
    };
    const Pair wide{code_on_top(x.even, evens_of(random)), code_on_top(x.odd, odds_of(random))};
    const U16 top = x.high_halves();
    store(to, kSigned ? wide.high_halves() | (top >> 8 & 0x80)
                      : max(wide.high_halves(), min(top, splat<U16>(1))));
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
