// Vector types, and the operations on them that compiler vector extensions can spell.
//
// Everything here is a template, so that an instruction set's header replaces an operation just by
// declaring a plain overload. Include simd.h, which picks that header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#define LOWBIT_INLINE inline __attribute__((always_inline))

namespace lowbit::LOWBIT_ISA {

template <class T, size_t N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, size_t N = kVectorBytes / sizeof(T)>
using Vector = typename VectorOf<T, N>::type;

using U8 = Vector<uint8_t>;
using U16 = Vector<uint16_t>;
using U32 = Vector<uint32_t>;
using U64 = Vector<uint64_t>;

template <class V>
using Lane = std::decay_t<decltype(std::declval<V>()[0])>;
template <class V>
constexpr size_t kLanes = sizeof(V) / sizeof(Lane<V>);
template <class V>
using Signed = Vector<std::make_signed_t<Lane<V>>>;

template <class V, class T>
LOWBIT_INLINE V splat(T value) {
  return V{} + static_cast<Lane<V>>(value);
}

template <class V>
LOWBIT_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

template <class V>
LOWBIT_INLINE V max(V a, V b) {
  return a > b ? a : b;
}

// The lanes of `a` and then of `b`, picked by their numbers.
template <size_t... kLane, class V>
LOWBIT_INLINE V shuffle(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kLane...);
#else
  using Numbers = decltype(a == b);
  return __builtin_shuffle(a, b, Numbers{kLane...});
#endif
}

// For lanes whose top bit is clear: x86 before AVX-512 compares only signed integers.
template <class V>
LOWBIT_INLINE auto greater(V a, V b) {
  return (Signed<V>)a > (Signed<V>)b;
}

template <class V>
LOWBIT_INLINE auto top_bit_set(V a) {
  return (Signed<V>)a < 0;
}

template <class V>
LOWBIT_INLINE V subtract_or_zero(V a, V b) {
  return max(a, b) - b;
}

template <class V>
LOWBIT_INLINE bool any(V v) {
  uint64_t all = 0;
  for (size_t i = 0; i < kLanes<U64>; ++i) all |= ((U64)v)[i];
  return all != 0;
}

template <class V>
LOWBIT_INLINE V square_root(V v) {
  for (size_t i = 0; i < kLanes<V>; ++i) v[i] = __builtin_sqrtf(v[i]);
  return v;
}

template <int Bits, class V>
LOWBIT_INLINE V rotate_left(V v) {
  return (v << Bits) | (v >> (32 - Bits));
}

// Fills the lanes of `v` from as many elements, zero-extended. No pointer needs any alignment.
template <class V, class T>
LOWBIT_INLINE void load_into(V& v, const T* from) {
  Vector<T, kLanes<V>> narrow;
  std::memcpy(&narrow, static_cast<const void*>(from), sizeof narrow);
  v = __builtin_convertvector(narrow, V);
}

// Fills the lanes from as many bytes, sign-extended.
template <class T>
LOWBIT_INLINE Signed<U16> load_signed(const T* from) {
  Signed<U16> v;
  load_into(v, reinterpret_cast<const int8_t*>(from));
  return v;
}

// The same 16 bytes in each 128-bit column.
template <class T>
LOWBIT_INLINE U8 repeat_16_bytes(const T* from) {
  U8 v{};
  for (size_t i = 0; i < kVectorBytes; ++i) v[i] = from[i % 16];
  return v;
}

// a * b + c, rounded once where the instruction set can.
template <class V>
LOWBIT_INLINE V multiply_add(V a, V b, V c) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
  for (size_t i = 0; i < kLanes<V>; ++i) {
    if constexpr (sizeof(Lane<V>) == 4) {
      c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    } else {
      c[i] = __builtin_fma(a[i], b[i], c[i]);
    }
  }
  return c;
#else
  return a * b + c;
#endif
}

// Stores each lane as a T, which must be able to hold it.
template <class T, class V>
LOWBIT_INLINE void store(T* to, V v) {
  const auto narrow = __builtin_convertvector(v, Vector<T, kLanes<V>>);
  std::memcpy(static_cast<void*>(to), &narrow, sizeof narrow);
}

// The high byte of each 16-bit lane of `first`, then of `second`.
template <class V>
LOWBIT_INLINE U8 high_bytes(V first, V second) {
  uint8_t bytes[kVectorBytes];
  store(bytes, first >> 8);
  store(bytes + kLanes<V>, second >> 8);
  U8 both;
  load_into(both, bytes);
  return both;
}

// Stores past the caches, to an address aligned to the vector. `finish_streaming` must follow.
template <class V>
LOWBIT_INLINE void stream(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

template <class = void>
LOWBIT_INLINE void finish_streaming() {}

// The float32 bits of float16 values. No step meets a subnormal float, so flush-to-zero is
// harmless.
template <class T>
LOWBIT_INLINE U32 load_float16(const T* from) {
  U32 half;
  load_into(half, from);
  const U32 magnitude = half & 0x7FFF;
  const U32 tiny = (U32)(__builtin_convertvector((Signed<U32>)magnitude, Vector<float>) * 0x1p-24f);
  const U32 normal = (magnitude << 13) + (112u << 23);
  const U32 wide = magnitude < 0x0400 ? tiny : magnitude < 0x7C00 ? normal : normal | 0x7F800000;
  return wide | ((half ^ magnitude) << 16);
}

// The same, of the first or the second half of `v`.
template <class V>
LOWBIT_INLINE U32 widen_float16(V v, bool second) {
  uint16_t lanes[kLanes<V>];
  store(lanes, v);
  return load_float16(lanes + (second ? kLanes<U32> : 0));
}

// float32 bits to the nearest float16, in IEEE 754's default float mode. NaN may lose its payload.
template <class T>
LOWBIT_INLINE void store_float16(T* to, U32 bits) {
  // Adding 2^13 times the binade, which is at least 2^-14, leaves the result in the last bits.
  const U32 size = bits & 0x7FFFFFFF, finite = min(size, splat<U32>(143 << 23));
  const U32 binade = max(finite & 0x7F800000, splat<U32>(113 << 23)), big = binade + (13 << 23);
  const U32 sum = (U32)((Vector<float>)finite + (Vector<float>)big);
  const U32 code =
      size > 0x7F800000 ? splat<U32>(0x7E00) : sum - big + (binade >> 13) - (113 << 10);
  store(to, code | (bits ^ size) >> 16);
}

struct Shifted {
  U16 kept;
  U16 lost;  // Not zero where a set bit fell off.
};

// Shifts each 16-bit lane, whose top bit is clear, right by its own count, which may exceed 15.
template <class V>
LOWBIT_INLINE Shifted shift_right(V v, V count) {
  V kept = count > 15 ? V{} : v;
  V lost = v ^ kept;
  for (int step = 8; step > 0; step /= 2) {
    const V taken = (V)((count & splat<V>(step)) != 0);
    lost |= kept & splat<V>((1 << step) - 1) & taken;
    kept = ((kept >> step) & taken) | (kept & ~taken);
  }
  return {kept, lost};
}

// table[index] in the lanes whose index is below 16; anything in the others.
template <class V>
LOWBIT_INLINE V look_up(const uint16_t (&table)[16], V index) {
  V found{};
  for (size_t i = 0; i < kLanes<V>; ++i) found[i] = table[index[i] % 16];
  return found;
}

// Transposes the 4x4 words that the four vectors hold in each 128-bit column.
template <class V>
LOWBIT_INLINE void transpose(V (&rows)[4]) {
  const V before[4] = {rows[0], rows[1], rows[2], rows[3]};
  for (size_t row = 0; row < 4; ++row) {
    for (size_t i = 0; i < kLanes<V>; ++i) rows[row][i] = before[i % 4][i / 4 * 4 + row];
  }
}

}  // namespace lowbit::LOWBIT_ISA
