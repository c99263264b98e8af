// AArch64 NEON overloads of the operations in generic.h.
#pragma once

#include <arm_neon.h>

namespace lowbit::LOWBIT_ISA {

LOWBIT_INLINE uint8x8_t load_half(const void* from) {
  return vld1_u8(static_cast<const uint8_t*>(from));
}

LOWBIT_INLINE void load_into(U16& v, const uint8_t* from) { v = (U16)vmovl_u8(load_half(from)); }

LOWBIT_INLINE void load_into(U32& v, const uint8_t* from) {
  uint32_t four;
  std::memcpy(&four, from, sizeof four);
  v = (U32)vmovl_u16(vget_low_u16(vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(four)))));
}

LOWBIT_INLINE void load_into(U32& v, const uint16_t* from) {
  v = (U32)vmovl_u16(vreinterpret_u16_u8(load_half(from)));
}

LOWBIT_INLINE U32 load_float16(const uint16_t* from) {
  return (U32)vcvt_f32_f16(vreinterpret_f16_u8(load_half(from)));
}

LOWBIT_INLINE U32 widen_float16(U16 v, bool second) {
  const float16x8_t both = vreinterpretq_f16_u16((uint16x8_t)v);
  return (U32)(second ? vcvt_high_f32_f16(both) : vcvt_f32_f16(vget_low_f16(both)));
}

LOWBIT_INLINE Signed<U16> load_signed(const uint8_t* from) {
  return (Signed<U16>)vmovl_s8(vreinterpret_s8_u8(load_half(from)));
}

LOWBIT_INLINE Vector<float> multiply_add(Vector<float> a, Vector<float> b, Vector<float> c) {
  return (Vector<float>)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

LOWBIT_INLINE void store_float16(uint16_t* to, U32 bits) {
  vst1_u8(reinterpret_cast<uint8_t*>(to), vreinterpret_u8_f16(vcvt_f16_f32((float32x4_t)bits)));
}

LOWBIT_INLINE void store(uint8_t* to, U32 v) {
  const uint16x4_t halves = vmovn_u32((uint32x4_t)v);
  const uint8x8_t bytes = vmovn_u16(vcombine_u16(halves, halves));
  std::memcpy(to, &bytes, 4);
}

LOWBIT_INLINE U8 high_bytes(U16 first, U16 second) {
  return (U8)vuzp2q_u8((uint8x16_t)first, (uint8x16_t)second);
}

LOWBIT_INLINE U16 subtract_or_zero(U16 a, U16 b) {
  return (U16)vqsubq_u16((uint16x8_t)a, (uint16x8_t)b);
}

LOWBIT_INLINE Vector<float> square_root(Vector<float> v) {
  return (Vector<float>)vsqrtq_f32((float32x4_t)v);
}

LOWBIT_INLINE bool any(U16 v) { return vmaxvq_u32((uint32x4_t)v) != 0; }

template <int Bits>
LOWBIT_INLINE U32 rotate_left(U32 v) {
  return (U32)vsriq_n_u32((uint32x4_t)(v << Bits), (uint32x4_t)v, 32 - Bits);
}

LOWBIT_INLINE Shifted shift_right(U16 v, U16 count) {
  const int16x8_t left = (int16x8_t)min(count, splat<U16>(16));  // Only its low byte is read.
  const uint16x8_t kept = vshlq_u16((uint16x8_t)v, vnegq_s16(left));
  return {(U16)kept, v - (U16)vshlq_u16(kept, left)};
}

LOWBIT_INLINE U16 look_up(const uint16_t (&table)[16], U16 index) {
  const uint8_t* bytes = reinterpret_cast<const uint8_t*>(table);
  const uint8x16x2_t entries = {{vld1q_u8(bytes), vld1q_u8(bytes + 16)}};
  return (U16)vqtbl2q_u8(entries, (uint8x16_t)(index * 0x0202 + 0x0100));
}

LOWBIT_INLINE void transpose(U32 (&rows)[4]) {
  for (int pass = 0; pass < 2; ++pass) {
    const uint32x4x2_t even = vzipq_u32((uint32x4_t)rows[0], (uint32x4_t)rows[2]);
    const uint32x4x2_t odd = vzipq_u32((uint32x4_t)rows[1], (uint32x4_t)rows[3]);
    rows[0] = (U32)even.val[0];
    rows[1] = (U32)even.val[1];
    rows[2] = (U32)odd.val[0];
    rows[3] = (U32)odd.val[1];
  }
}

}  // namespace lowbit::LOWBIT_ISA
