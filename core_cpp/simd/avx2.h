// AVX2 and F16C overloads of the operations in generic.h.
#pragma once

#include <immintrin.h>

namespace lowbit::LOWBIT_ISA {

LOWBIT_INLINE __m128i load_half(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}

LOWBIT_INLINE void load_into(U16& v, const uint8_t* from) {
  v = (U16)_mm256_cvtepu8_epi16(load_half(from));
}

LOWBIT_INLINE void load_into(U32& v, const uint8_t* from) {
  v = (U32)_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
}

LOWBIT_INLINE void load_into(U32& v, const uint16_t* from) {
  v = (U32)_mm256_cvtepu16_epi32(load_half(from));
}

LOWBIT_INLINE U32 load_float16(const uint16_t* from) {
  return (U32)_mm256_cvtph_ps(load_half(from));
}

LOWBIT_INLINE U32 widen_float16(U16 v, bool second) {
  const __m256i both = (__m256i)v;
  return (U32)_mm256_cvtph_ps(second ? _mm256_extracti128_si256(both, 1)
                                     : _mm256_castsi256_si128(both));
}

LOWBIT_INLINE Signed<U16> load_signed(const uint8_t* from) {
  return (Signed<U16>)_mm256_cvtepi8_epi16(load_half(from));
}

LOWBIT_INLINE U8 repeat_16_bytes(const uint8_t* from) {
  return (U8)_mm256_broadcastsi128_si256(load_half(from));
}

LOWBIT_INLINE Vector<float> multiply_add(Vector<float> a, Vector<float> b, Vector<float> c) {
  return (Vector<float>)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)c);
}

// Lane i is lane `index[i] % 8` of `table`.
LOWBIT_INLINE Vector<float> pick(Vector<float> table, U32 index) {
  return (Vector<float>)_mm256_permutevar8x32_ps((__m256)table, (__m256i)index);
}

LOWBIT_INLINE void store_float16(uint16_t* to, U32 bits) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph((__m256)bits, 0));
}

LOWBIT_INLINE __m128i low_halves(U32 v) {
  return _mm_packus_epi32(_mm256_castsi256_si128((__m256i)v),
                          _mm256_extracti128_si256((__m256i)v, 1));
}

LOWBIT_INLINE void store(uint8_t* to, U32 v) {
  const __m128i halves = low_halves(v);
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packus_epi16(halves, halves));
}

LOWBIT_INLINE void store(uint16_t* to, U32 v) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), low_halves(v));
}

LOWBIT_INLINE U8 high_bytes(U16 first, U16 second) {
  const __m256i columns = _mm256_packus_epi16((__m256i)(first >> 8), (__m256i)(second >> 8));
  return (U8)_mm256_permute4x64_epi64(columns, 0b11'01'10'00);
}

LOWBIT_INLINE void stream(void* to, U8 v) {
  _mm256_stream_si256(static_cast<__m256i*>(to), (__m256i)v);
}

LOWBIT_INLINE void finish_streaming() { _mm_sfence(); }

LOWBIT_INLINE U16 subtract_or_zero(U16 a, U16 b) {
  return (U16)_mm256_subs_epu16((__m256i)a, (__m256i)b);
}

LOWBIT_INLINE Vector<float> square_root(Vector<float> v) {
  return (Vector<float>)_mm256_sqrt_ps((__m256)v);
}

LOWBIT_INLINE bool any(U16 v) { return !_mm256_testz_si256((__m256i)v, (__m256i)v); }

// AVX2 has no such shift, so multiply 2v by 2^(15 - count): the product's halves are the results.
LOWBIT_INLINE Shifted shift_right(U16 v, U16 count) {
  constexpr U64 kPowers = {0x8040201008040201, 0, 0x8040201008040201, 0};
  const U16 exponent = subtract_or_zero(splat<U16>(15), count);
  // The low byte looks up the exponent and the high byte 8 less.
  const __m256i twice = _mm256_mullo_epi16((__m256i)exponent, _mm256_set1_epi16(0x0101));
  const __m256i factor = _mm256_shuffle_epi8((__m256i)kPowers, (__m256i)((U16)twice + 0x6870));
  return {(U16)_mm256_mulhi_epu16((__m256i)(v + v), factor), (v + v) * (U16)factor};
}

LOWBIT_INLINE U16 look_up(const uint16_t (&table)[16], U16 index) {
  const __m256i bytes = (__m256i)((index & 7) * 0x0202 + 0x0100);
  const auto from = [&](const uint16_t* eight) {
    return (U16)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_half(eight)), bytes);
  };
  return greater(index, splat<U16>(7)) ? from(table + 8) : from(table);
}

LOWBIT_INLINE void transpose(U32 (&rows)[4]) {
  for (int pass = 0; pass < 2; ++pass) {
    const __m256i a = (__m256i)rows[0], b = (__m256i)rows[1];
    const __m256i c = (__m256i)rows[2], d = (__m256i)rows[3];
    rows[0] = (U32)_mm256_unpacklo_epi32(a, c);
    rows[1] = (U32)_mm256_unpackhi_epi32(a, c);
    rows[2] = (U32)_mm256_unpacklo_epi32(b, d);
    rows[3] = (U32)_mm256_unpackhi_epi32(b, d);
  }
}

// What the kernels in byte lanes need, which only AVX2 has.
#define LOWBIT_BYTE_LANES

LOWBIT_INLINE U8 subtract_or_zero(U8 a, U8 b) {
  return (U8)_mm256_subs_epu8((__m256i)a, (__m256i)b);
}

// 16 entries, for `look_up`.
LOWBIT_INLINE U8 load_table(const uint8_t* from) { return repeat_16_bytes(from); }

// An index is read modulo 16, and gives 0 from 128.
LOWBIT_INLINE U8 look_up(U8 table, U8 index) {
  return (U8)_mm256_shuffle_epi8((__m256i)table, (__m256i)index);
}

// A 16-bit number for each byte lane: as its two bytes, or whole and in an order of their own.
struct Bytes {
  U8 low, high;
};
struct Words {
  __m256i first, second;
};

LOWBIT_INLINE Bytes split(Words words) {
  constexpr uint64_t kEven = 0x0E0C0A0806040200, kOdd = 0x0F0D0B0907050301;
  constexpr U64 kApart = {kEven, kOdd, kEven, kOdd};
  const __m256i a = _mm256_shuffle_epi8(words.first, (__m256i)kApart);
  const __m256i b = _mm256_shuffle_epi8(words.second, (__m256i)kApart);
  return {(U8)_mm256_unpacklo_epi64(a, b), (U8)_mm256_unpackhi_epi64(a, b)};
}

LOWBIT_INLINE Bytes load_bytes(const uint16_t* from) {
  return split({_mm256_set_m128i(load_half(from + 16), load_half(from)),
                _mm256_set_m128i(load_half(from + 24), load_half(from + 8))});
}

LOWBIT_INLINE Words join(Bytes bytes) {
  return {_mm256_unpacklo_epi8((__m256i)bytes.low, (__m256i)bytes.high),
          _mm256_unpackhi_epi8((__m256i)bytes.low, (__m256i)bytes.high)};
}

// Bytes in the order that `join` turns into consecutive words.
LOWBIT_INLINE U8 load_for_words(const uint8_t* from) {
  return (U8)_mm256_permute4x64_epi64(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)),
                                      0b11'01'10'00);
}

// 16 entries of 16 bits, as a table of each byte.
LOWBIT_INLINE Bytes load_tables(U16 entries) {
  return split({_mm256_permute2x128_si256((__m256i)entries, (__m256i)entries, 0x00),
                _mm256_permute2x128_si256((__m256i)entries, (__m256i)entries, 0x11)});
}

// a * b + c * d, with b and d signed.
LOWBIT_INLINE Words multiply_add(U8 a, U8 b, U8 c, U8 d) {
  const Words left = join({a, c}), right = join({b, d});
  return {_mm256_maddubs_epi16(left.first, right.first),
          _mm256_maddubs_epi16(left.second, right.second)};
}

LOWBIT_INLINE Signed<U8> clamped_to_bytes(Words words) {
  return (Signed<U8>)_mm256_packs_epi16(words.first, words.second);
}

// floor(words * factor / 2^16), all signed, clamped to a byte.
LOWBIT_INLINE Signed<U8> high_products(Words words, U16 factor) {
  return (Signed<U8>)_mm256_packs_epi16(_mm256_mulhi_epi16(words.first, (__m256i)factor),
                                        _mm256_mulhi_epi16(words.second, (__m256i)factor));
}

}  // namespace lowbit::LOWBIT_ISA
