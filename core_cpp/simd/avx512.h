// AVX-512 (F, BW, DQ, VL) overloads of the operations in generic.h.
#pragma once

// GCC 12 takes the deliberately undefined operands inside its own intrinsics for mistakes.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

namespace lowbit::LOWBIT_ISA {

LOWBIT_INLINE __m256i load_half(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

LOWBIT_INLINE void load_into(U16& v, const uint8_t* from) {
  v = (U16)_mm512_cvtepu8_epi16(load_half(from));
}

LOWBIT_INLINE void load_into(U32& v, const uint8_t* from) {
  v = (U32)_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

LOWBIT_INLINE void load_into(U32& v, const uint16_t* from) {
  v = (U32)_mm512_cvtepu16_epi32(load_half(from));
}

LOWBIT_INLINE void load_into(U64& v, const uint8_t* from) {
  v = (U64)_mm512_cvtepu8_epi64(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
}

LOWBIT_INLINE U32 load_float16(const uint16_t* from) {
  return (U32)_mm512_cvtph_ps(load_half(from));
}

LOWBIT_INLINE U32 widen_float16(U16 v, bool second) {
  const __m512i both = (__m512i)v;
  return (U32)_mm512_cvtph_ps(second ? _mm512_extracti64x4_epi64(both, 1)
                                     : _mm512_castsi512_si256(both));
}

LOWBIT_INLINE Signed<U16> load_signed(const uint8_t* from) {
  return (Signed<U16>)_mm512_cvtepi8_epi16(load_half(from));
}

LOWBIT_INLINE U8 repeat_16_bytes(const uint8_t* from) {
  return (U8)_mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

LOWBIT_INLINE Vector<float> multiply_add(Vector<float> a, Vector<float> b, Vector<float> c) {
  return (Vector<float>)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c);
}

// Lane i is lane `index[i] % 16` of `table`.
LOWBIT_INLINE Vector<float> pick(Vector<float> table, U32 index) {
  return (Vector<float>)_mm512_permutexvar_ps((__m512i)index, (__m512)table);
}

LOWBIT_INLINE void store_float16(uint16_t* to, U32 bits) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtps_ph((__m512)bits, 0));
}

LOWBIT_INLINE void store(uint8_t* to, U32 v) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtepi32_epi8((__m512i)v));
}

LOWBIT_INLINE void store(uint16_t* to, U32 v) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtepi32_epi16((__m512i)v));
}

LOWBIT_INLINE void store(uint8_t* to, U64 v) {
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm512_cvtepi64_epi8((__m512i)v));
}

LOWBIT_INLINE U8 high_bytes(U16 first, U16 second) {
  const __m512i columns = _mm512_packus_epi16((__m512i)(first >> 8), (__m512i)(second >> 8));
  return (U8)_mm512_permutexvar_epi64((__m512i)U64{0, 2, 4, 6, 1, 3, 5, 7}, columns);
}

LOWBIT_INLINE void stream(void* to, U8 v) {
  _mm512_stream_si512(static_cast<__m512i*>(to), (__m512i)v);
}

LOWBIT_INLINE void finish_streaming() { _mm_sfence(); }

LOWBIT_INLINE U16 subtract_or_zero(U16 a, U16 b) {
  return (U16)_mm512_subs_epu16((__m512i)a, (__m512i)b);
}

LOWBIT_INLINE Vector<float> square_root(Vector<float> v) {
  return (Vector<float>)_mm512_sqrt_ps((__m512)v);
}

LOWBIT_INLINE bool any(U16 v) { return _mm512_test_epi32_mask((__m512i)v, (__m512i)v) != 0; }

LOWBIT_INLINE Shifted shift_right(U16 v, U16 count) {
  const __m512i kept = _mm512_srlv_epi16((__m512i)v, (__m512i)count);
  return {(U16)kept, v - (U16)_mm512_sllv_epi16(kept, (__m512i)count)};
}

LOWBIT_INLINE U16 look_up(const uint16_t (&table)[16], U16 index) {
  return (U16)_mm512_permutexvar_epi16((__m512i)index, _mm512_zextsi256_si512(load_half(table)));
}

LOWBIT_INLINE void transpose(U32 (&rows)[4]) {
  for (int pass = 0; pass < 2; ++pass) {
    const __m512i a = (__m512i)rows[0], b = (__m512i)rows[1];
    const __m512i c = (__m512i)rows[2], d = (__m512i)rows[3];
    rows[0] = (U32)_mm512_unpacklo_epi32(a, c);
    rows[1] = (U32)_mm512_unpackhi_epi32(a, c);
    rows[2] = (U32)_mm512_unpacklo_epi32(b, d);
    rows[3] = (U32)_mm512_unpackhi_epi32(b, d);
  }
}

}  // namespace lowbit::LOWBIT_ISA
