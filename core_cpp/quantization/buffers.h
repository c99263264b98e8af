// What the steps of quantization share: their buffers, and the way to the stored scales' values.
#pragma once

#include <cstring>
#include <type_traits>

#include "dispatch.h"
#include "quantization/plan.h"

namespace lowbit {

template <class T, size_t kCount>
struct alignas(64) Padded {
  T items[kCount + kPadding / sizeof(T)];
};

template <class T>
auto* bytes_at(T* data, int64_t offset) {
  return static_cast<std::conditional_t<std::is_const_v<T>, const uint8_t, uint8_t>*>(data) +
         offset;
}

inline float float_at(const void* data, int64_t index) {
  float value;
  std::memcpy(&value, bytes_at(data, index * sizeof value), sizeof value);
  return value;
}

inline void decode_scales(const Plan& plan, const void* stored, size_t count, float* scales) {
  if (plan.scale_kind != ScaleKind::kFloat32) {
    return plan.decode_scales({stored, scales, count, false}, {});
  }
  std::memcpy(scales, stored, count * sizeof(float));
}

// Copies rows of `length` bytes between padded buffers, and puts 8 zeros after each.
inline void respace(const uint8_t* from, int64_t from_pitch, uint8_t* to, int64_t to_pitch,
                    int64_t length, int64_t rows) {
  for (; rows > 0; --rows, from += from_pitch, to += to_pitch) {
    int64_t at = 0;
    do {
      std::memcpy(to + at, from + at, 16);
    } while ((at += 16) < length);
    std::memset(to + length, 0, 8);
  }
}

}  // namespace lowbit
