// Threefry4x32 (Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3",
// 2011), one counter in each vector lane.
#pragma once

#include "simd/simd.h"

namespace lowbit::LOWBIT_ISA {

template <int Rounds>
class Threefry4x32 {
 public:
  // The generator's key is (low half, high half, 0, 0).
  explicit Threefry4x32(uint64_t key) {
    const auto low = static_cast<uint32_t>(key), high = static_cast<uint32_t>(key >> 32);
    const uint32_t schedule[5] = {low, high, 0, 0, 0x1BD11BDA ^ low ^ high};
    for (uint32_t count = 0; count <= Rounds / 4; ++count) {
      for (uint32_t i = 0; i < 4; ++i) {
        subkeys_[count][i] = splat<U32>(schedule[(count + i) % 5] + (i == 3 ? count : 0));
      }
    }
  }

  // Turns counters into random words, or takes them through the rounds from kBegin up to kEnd.
  template <int kBegin = 0, int kEnd = Rounds>
  LOWBIT_INLINE void operator()(U32 (&x)[4]) const {
    if constexpr (kBegin == 0) inject(x, 0);
    mix<kBegin>(x);
    if constexpr (kBegin + 1 < kEnd) operator()<kBegin + 1, kEnd>(x);
  }

 private:
  LOWBIT_INLINE void inject(U32 (&x)[4], uint32_t count) const {
    for (uint32_t i = 0; i < 4; ++i) {
      const bool no_key = (count + i) % 5 == 2 || (count + i) % 5 == 3;
      if (!no_key || (i == 3 && count > 0)) x[i] += subkeys_[count][i];
    }
  }

  template <int Round>
  LOWBIT_INLINE void mix(U32 (&x)[4]) const {
    constexpr int kRotations[8][2] = {{10, 26}, {11, 21}, {13, 27}, {23, 5},
                                      {6, 20},  {17, 11}, {25, 10}, {18, 20}};
    U32& first = x[Round % 2 ? 3 : 1];
    U32& second = x[Round % 2 ? 1 : 3];
    x[0] += first;
    first = rotate_left<kRotations[Round % 8][0]>(first) ^ x[0];
    x[2] += second;
    second = rotate_left<kRotations[Round % 8][1]>(second) ^ x[2];
    if constexpr (Round % 4 == 3) inject(x, Round / 4 + 1);
  }

  U32 subkeys_[Rounds / 4 + 1][4];
};

}  // namespace lowbit::LOWBIT_ISA
