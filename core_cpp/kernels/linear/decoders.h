// Turns stored codes into the float32 values that dequantizing would give, two vectors at a time.
//
// A decoder is called with a row's codes and scales and the number of a pair of vectors in it. With
// AVX-512, pair 3 of an MXFP4 row is the 16 bytes from 48 on and the scale byte 3. That byte picks
// 16 ready products, and each nibble picks one of those.
#pragma once

#include "kernels/float32.h"
#include "kernels/linear/kernels.h"

namespace lowbit::LOWBIT_ISA {

constexpr int64_t kPair = 2 * kFloats;  // Columns.

struct Pair {
  F32 first, second;
};

struct Row {
  const uint8_t* codes;
  const uint8_t* scales;
};

template <class T>
LOWBIT_INLINE T read(const uint8_t* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// The vector whose lane i is function(i), as a constant.
template <class Function>
LOWBIT_INLINE U32 for_each_lane(Function function) {
  U32 lanes{};
#pragma GCC unroll 16
  for (uint32_t i = 0; i < kFloats; ++i) lanes[i] = function(i);
  return lanes;
}

class Decoder {
 public:
  static constexpr int64_t kScaleBytes = 1;
  static constexpr int64_t kReadsPast = 0;  // Bytes after a pair's own.

  explicit Decoder(const PackedMatrix& m) : shift_(m.block_shift), values_(m.scale_values) {}

  LOWBIT_INLINE int64_t block_of(int64_t column) const { return column >> shift_; }

  // What the values of a row are still to be multiplied by.
  static LOWBIT_INLINE float factor_of(Row) { return 1; }

 protected:
  LOWBIT_INLINE float byte_scale(Row row, int64_t pair) const {
    return values_[row.scales[block_of(pair * kPair)]];
  }

 private:
  int64_t shift_;
  const float* values_;
};

struct PlainDecoder : Decoder {
  static constexpr int64_t kBits = 32, kScaleBytes = 0;
  using Decoder::Decoder;

  LOWBIT_INLINE Pair operator()(Row row, int64_t pair) const {
    const uint8_t* from = row.codes + pair * sizeof(Pair);
    return {read<F32>(from), read<F32>(from + sizeof(F32))};
  }
};

// An E4M3 code, shifted, is the float16 of its value over 256, subnormals included.
template <Decoding kDecoding>
struct E4M3Decoder : Decoder {
  static constexpr int64_t kBits = 8, kScaleBytes = kDecoding == Decoding::kE4M3ByByte ? 1 : 4;
  using Decoder::Decoder;

  LOWBIT_INLINE Pair operator()(Row row, int64_t pair) const {
    const U16 shifted = (U16)load_signed(row.codes + pair * kPair) << 7;
    // Bit 14 is a copy of the sign. It must be clear but in a NaN, which alone carries into it.
    const U16 halves = shifted ^ ((shifted + 0x80) & 0x4000);
    const Pair values{(F32)widen_float16(halves, false), (F32)widen_float16(halves, true)};
    if (kDecoding == Decoding::kE4M3ByRow) return values;
    const float scale = kDecoding == Decoding::kE4M3ByByte
                            ? byte_scale(row, pair)
                            : read<float>(row.scales + block_of(pair * kPair) * sizeof(float));
    return {values.first * (scale * 256), values.second * (scale * 256)};
  }

  static LOWBIT_INLINE float factor_of(Row row) {
    return kDecoding == Decoding::kE4M3ByRow ? read<float>(row.scales) * 256 : 1;
  }
};

// Moves a code's fields into a float32, as though no code were subnormal, and then mends those.
template <int64_t Bits>
class FieldDecoder : public Decoder {
 public:
  static constexpr int64_t kBits = Bits, kVectorCodeBytes = kFloats * kBits / 8;
  static constexpr int64_t kReadsPast = (kFloats == 4 ? 4 : 16) - kVectorCodeBytes;

  explicit FieldDecoder(const PackedMatrix& m)
      : Decoder(m),
        down_(9 + m.format.mantissa_bits - kBits),
        rebias_(splat<U32>((Float32::kBias - m.format.bias) << Float32::kMantissa)),
        min_normal_((F32)(rebias_ + Float32::kMinNormal)),
        global_scale_(splat_float(m.global_scale)) {}

  LOWBIT_INLINE Pair operator()(Row row, int64_t pair) const {
    const uint8_t* from = row.codes + pair * 2 * kVectorCodeBytes;
    const float scale = byte_scale(row, pair);
    return {values(from, scale), values(from + kVectorCodeBytes, scale)};
  }

 private:
  LOWBIT_INLINE F32 values(const uint8_t* from, float scale) const {
    constexpr uint32_t kCode = ~uint32_t{0} << (32 - kBits);
    const U32 top = fours(from) << for_each_lane([](int i) { return 32 - kBits * (i % 4 + 1); });
    const F32 normal = (F32)(((top & kCode & Float32::kMagnitude) >> down_) + rebias_);
    const F32 size = min(normal, normal + normal - min_normal_);
    const F32 value = (F32)((U32)size | (top & Float32::kSign)) * scale;
    return kBits == 4 ? value * global_scale_ : value;
  }

  // Each four lanes start with the bytes of their own four codes.
  static LOWBIT_INLINE U32 fours(const uint8_t* from) {
    if constexpr (kFloats == 4) {
      return splat<U32>(read<uint32_t>(from));
    } else {
      return fours(repeat_16_bytes(from), std::make_index_sequence<kVectorBytes>{});
    }
  }

  template <size_t... kByte>
  static LOWBIT_INLINE U32 fours(U8 bytes, std::index_sequence<kByte...>) {
    return (U32)shuffle<(kByte / 16 * (16 + kBits / 2) + kByte % 4)...>(bytes, bytes);
  }

  int down_;
  U32 rebias_;
  F32 min_normal_, global_scale_;
};

#if LOWBIT_VECTOR_BYTES > 16
// Picks each value of 4 bits from a vector of those that its block can have.
class TableDecoder : public Decoder {
 public:
  static constexpr int64_t kBits = 4;

  explicit TableDecoder(const PackedMatrix& m) : Decoder(m), products_(m.products) {}

  // Eight lanes hold only the magnitudes. `values` flips the sign by an xor with the whole code,
  // whose other three bits are flipped here beforehand.
  static void tabulate(const PackedMatrix& m, const float* code_values, float* products) {
    const U32 flips = for_each_lane([](uint32_t code) { return kFloats == 8 ? code << 28 : 0; });
    const F32 values = load<F32>(code_values);
    for (int scale = 0; scale < 256; ++scale) {
      const F32 scaled = values * m.scale_values[scale] * m.global_scale;
      store(products + scale * kFloats, (F32)((U32)scaled ^ flips));
    }
  }

  LOWBIT_INLINE Pair operator()(Row row, int64_t pair) const {
    const uint8_t* from = row.codes + pair * kFloats;
    const uint8_t first = row.scales[block_of(pair * kPair)];
    const uint8_t second = kPair > 16 ? row.scales[block_of(pair * kPair + kFloats)] : first;
    return {values(from, first), values(from + kFloats / 2, second)};
  }

 private:
  LOWBIT_INLINE F32 values(const uint8_t* from, size_t scale) const {
    const F32 table = load<F32>(products_ + scale * kFloats);
    if constexpr (kFloats == 16) {  // The lanes take turns between columns 0 to 7 and 8 to 15.
      const U32 words = (U32)splat<U64>(read<uint64_t>(from));
      return pick(table, words >> for_each_lane([](int i) { return i / 2 * 4; }));
    } else {
      const U32 words = splat<U32>(read<uint32_t>(from));
      const U32 codes = words >> for_each_lane([](int i) { return i * 4; });
      return (F32)((U32)pick(table, codes) ^ (codes << 28));
    }
  }

  const float* products_;
};
using FourBitDecoder = TableDecoder;
#else
struct FourBitDecoder : FieldDecoder<4> {
  using FieldDecoder::FieldDecoder;
  static void tabulate(const PackedMatrix&, const float*, float*) {}
};
#endif

// Whether a vector's lanes take turns between its two halves.
LOWBIT_INLINE bool takes_turns(Decoding decoding) {
  return kFloats == 16 && decoding == Decoding::kFourBits;
}

// Calls `body` with the matrix's decoder.
template <class Body>
LOWBIT_INLINE void with_decoder(const PackedMatrix& m, Body body) {
  switch (m.decoding) {
    case Decoding::kFloat32:
      return body(PlainDecoder(m));
    case Decoding::kE4M3ByRow:
      return body(E4M3Decoder<Decoding::kE4M3ByRow>(m));
    case Decoding::kE4M3ByFloat:
      return body(E4M3Decoder<Decoding::kE4M3ByFloat>(m));
    case Decoding::kE4M3ByByte:
      return body(E4M3Decoder<Decoding::kE4M3ByByte>(m));
    case Decoding::kFourBits:
      return body(FourBitDecoder(m));
    case Decoding::kSixBits:
      return body(FieldDecoder<6>(m));
  }
}

}  // namespace lowbit::LOWBIT_ISA
