// The random stream, which can never change. docs/random-stream.md is its specification.
//
// Elements 16b to 16b + 15 form block b. The 16 little-endian bytes of Threefry4x32-12 at the
// counter (b, plane) are the high bytes of their R in plane 0, and the low bytes in plane 1.
#pragma once

#include "kernels/threefry.h"

namespace lowbit::LOWBIT_ISA {

constexpr size_t kBlock = 16;
// The elements that one pass of the generator serves: a block for each lane.
constexpr size_t kBatch = kBlock * kLanes<U32>;

// The elements of an era share the second word of their counters.
constexpr uint64_t kEra = uint64_t{kBlock} << 32;

enum Plane : uint32_t { kHighBytes, kLowBytes };

class RandomBytes {
 public:
  explicit RandomBytes(uint64_t key) : generator_(key) {
    // The order that the transposition turns into consecutive blocks.
    for (uint32_t lane = 0; lane < kLanes<U32>; ++lane) {
      blocks_[lane] = lane % 4 * (kLanes<U32> / 4) + lane / 4;
    }
  }

  // One byte for each element of the batch that starts at `index`, a multiple of kBlock.
  LOWBIT_INLINE void fill(uint8_t (&bytes)[kBatch], uint64_t index, Plane plane) const {
    Draft draft = start(index, plane);
    generator_(draft.words);
    finish(draft, bytes);
  }

  // `fill` in steps: `start`, `advance` for each quarter from 0 to 3, and `finish`. The rounds wait
  // for one another, so a kernel gains by doing other work in between.
  struct Draft {
    U32 words[4];
  };

  LOWBIT_INLINE Draft start(uint64_t index, Plane plane) const {
    const uint64_t block = index / kBlock;
    const U32 low = blocks_ + static_cast<uint32_t>(block);
    U32 high = splat<U32>(block >> 32);
    if (__builtin_expect(static_cast<uint32_t>(block) > UINT32_MAX - kLanes<U32>, 0)) {
      high = (high - (U32)(low < blocks_)) & 0x0FFFFFFF;  // Indices wrap at 2^64.
    }
    return {{low, high, splat<U32>(plane), U32{}}};
  }

  // As `start`, but only for the lanes within `era`. A loop then does its share of the first round
  // once.
  LOWBIT_INLINE Draft start_within(uint32_t era, uint64_t index, Plane plane) const {
    return {{blocks_ + static_cast<uint32_t>(index / kBlock), splat<U32>(era), splat<U32>(plane),
             U32{}}};
  }

  template <int kQuarter>
  LOWBIT_INLINE void advance(Draft& draft) const {
    generator_.operator()<3 * kQuarter, 3 * kQuarter + 3>(draft.words);
  }

  static LOWBIT_INLINE void finish(Draft draft, uint8_t (&bytes)[kBatch]) {
    transpose(draft.words);
    for (size_t i = 0; i < 4; ++i) store(bytes + i * kVectorBytes, (U8)draft.words[i]);
  }

 private:
  Threefry4x32<12> generator_;
  U32 blocks_{};
};

// Both planes of one batch.
struct RandomBatch {
  alignas(kVectorBytes) uint8_t high[kBatch];
  alignas(kVectorBytes) uint8_t low[kBatch];

  LOWBIT_INLINE void fill(const RandomBytes& random, uint64_t index) {
    random.fill(high, index, kHighBytes);
    random.fill(low, index, kLowBytes);
  }

  // R for the elements from `at` on.
  template <class V>
  LOWBIT_INLINE V bits(size_t at) const {
    return (load<V>(high + at) << 8) | load<V>(low + at);
  }
};

}  // namespace lowbit::LOWBIT_ISA
