// Codes to floats. A code with bits above the format's width is NaN.
#pragma once

#include "kernels/batches.h"
#include "kernels/floats.h"

namespace lowbit::LOWBIT_ISA {

// The sign, inf and NaN of a format, in lanes of layout F.
template <class F>
class Specials {
 public:
  using V = Vector<typename F::Bits>;

  explicit Specials(const Format& format)
      : sign_(splat<V>(format.has_sign << (format.bits - 1))),
        max_(splat<V>(format.max_code)),
        inf_(splat<V>(format.has_inf ? format.max_code + 1 : 0)),
        zero_is_nan_(format.has_sign && !format.has_negative_zero) {}

  LOWBIT_INLINE V magnitude(V code) const { return code & ~sign_; }

  // `finite` is the float that the code's magnitude would be if it were no inf or NaN.
  LOWBIT_INLINE V apply(V code, V finite) const {
    const V special = magnitude(code) == inf_ ? splat<V>(F::kInf) : splat<V>(F::kNan);
    V value = greater(magnitude(code), max_) ? special : finite;
    if (zero_is_nan_) value = code == sign_ ? splat<V>(F::kNan) : value;
    return value | ((magnitude(code) - code) & F::kSign);
  }

 private:
  V sign_, max_, inf_;
  bool zero_is_nan_;
};

// Any format to float32 or float64.
template <class F>
class WideDecoder {
 public:
  using Bits = typename F::Bits;
  using V = Vector<Bits>;

  explicit WideDecoder(const Format& format)
      : specials_(format),
        shift_(splat<V>(F::kMantissa - format.mantissa_bits)),
        min_normal_(splat<V>(format.has_sign << format.mantissa_bits)),
        rebias_(splat<V>(Bits(F::kBias - format.bias) * F::kMinNormal)),
        subnormal_scale_(splat<V>(Bits(1 - format.bias - format.mantissa_bits) * F::kMinNormal)),
        reaches_subnormals_(format.bias + format.mantissa_bits - format.has_sign >= F::kBias) {}

  LOWBIT_INLINE V operator()(V code) const {
    const V magnitude = specials_.magnitude(code);
    const auto subnormal = greater(min_normal_, magnitude);
    V value = subnormal ? whole_to_float<F>(magnitude) + subnormal_scale_
                        : (magnitude << shift_) + rebias_;
    if (reaches_subnormals_) {  // Then the exponent field may have gone below 1.
      const V depth = 1 - (V)((Signed<V>)value >> F::kMantissa);
      const V significand = (value & (F::kMinNormal - 1)) | F::kMinNormal;
      value = (Signed<V>)depth > 0 ? significand >> (depth & (F::kWidth - 1)) : value;
    }
    return specials_.apply(code, (subnormal & (magnitude == 0)) ? V{} : value);
  }

 private:
  Specials<F> specials_;
  V shift_, min_normal_, rebias_, subnormal_scale_;
  bool reaches_subnormals_;
};

// A format of up to 8 bits to a 16-bit float that holds all of it: the lowest 16 codes from a
// table, the others by moving their fields.
template <class F>
class NarrowDecoder {
 public:
  static bool serves(const Format& format) {
    const int m = format.mantissa_bits, rebias = F::kBias - format.bias;
    return format.bits <= 8 && format.has_sign && m <= 4 && (16 >> m) + rebias >= 1 &&
           F::kMantissa - m + rebias >= 0 && (format.max_code >> m) + rebias <= 2 * F::kBias;
  }

  explicit NarrowDecoder(const Format& format) : specials_(format) {
    const int m = format.mantissa_bits, rebias = F::kBias - format.bias;
    scale_ = splat<U16>(1 << (F::kMantissa - m));
    rebias_ = splat<U16>(rebias * F::kMinNormal);
    for (int code = 1; code < 16; ++code) {
      const int field = code >> m;
      const int significand = field == 0 ? code : code - ((field - 1) << m);
      // The value is significand * 2^steps times F's smallest subnormal.
      const int steps = (field == 0 ? 1 : field) + rebias - 1 + F::kMantissa - m;
      const int room = F::kMantissa - (31 - __builtin_clz(static_cast<unsigned>(significand)));
      const int shift = steps < room ? steps : room;
      table_[code] =
          static_cast<uint16_t>((significand << shift) + (steps - shift) * F::kMinNormal);
    }
  }

  LOWBIT_INLINE U16 operator()(U16 code) const {
    const U16 magnitude = specials_.magnitude(code);
    const auto listed = greater(splat<U16>(16), magnitude);
    const U16 finite = listed ? look_up(table_, magnitude) : magnitude * scale_ + rebias_;
    return specials_.apply(code, finite);
  }

 private:
  Specials<F> specials_;
  U16 scale_, rebias_;
  uint16_t table_[16] = {};
};

#ifdef LOWBIT_BYTE_LANES
// The same in byte lanes, for at most 3 mantissa bits. A value is its code's magnitude, shifted,
// plus a term that differs only for the subnormals and for the codes above max.
template <class F>
class ByteDecoder {
 public:
  // Of the formats that the narrow decoder serves.
  static bool serves(const Format& format) {
    const int m = format.mantissa_bits;
    return m <= 3 && format.max_code >= 1 << m && format.bias <= F::kBias;
  }

  ByteDecoder(const Format& format, const NarrowDecoder<F>& narrow)
      : sign_(splat<U8>(1 << (format.bits - 1))),
        max_(splat<U8>(format.max_code)),
        scale_(splat<U16>(1 << (F::kMantissa - format.mantissa_bits))),
        zero_is_nan_(!format.has_negative_zero) {
    // A row for each code up to the first normal one, and for the two after max.
    last_row_ = splat<U8>(1 << format.mantissa_bits);
    const U16 rows = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10}, last = splat<U16>(last_row_[0]);
    const U16 codes = rows > last ? rows - last + static_cast<uint16_t>(format.max_code) : rows;
    const U16 special = format.has_inf ? splat<U16>(F::kInf) : splat<U16>(F::kNan);
    const U16 values = rows > last + 1 ? splat<U16>(F::kNan)
                       : rows > last   ? special
                                       : narrow(codes);
    terms_ = load_tables(values - codes * scale_);
  }

  LOWBIT_INLINE void operator()(const uint8_t* in, uint16_t* out) const {
    const U8 code = load_for_words(in), sign = (U8)((code & sign_) == sign_) & top_bit_;
    U8 magnitude = code & ~sign_;
    if (zero_is_nan_) magnitude |= (U8)(code == sign_);
    const U8 beyond = min(subtract_or_zero(magnitude, max_), two_);
    const U8 row = min(magnitude, last_row_) + beyond;
    const Words terms = join({look_up(terms_.low, row), look_up(terms_.high, row) ^ sign});
    const Words magnitudes = join({min(magnitude, max_ + two_), U8{}});
    store(out, (U16)magnitudes.first * scale_ + (U16)terms.first);
    store(out + kLanes<U16>, (U16)magnitudes.second * scale_ + (U16)terms.second);
  }

 private:
  U8 sign_, max_, last_row_, top_bit_ = splat<U8>(128), two_ = splat<U8>(2);
  Bytes terms_;
  U16 scale_;
  bool zero_is_nan_;
};
#endif

template <class F, class Code, class Decoder>
void decode_with(const Decoder& decoder, Run run) {
  using Bits = typename F::Bits;
  using V = Vector<Bits>;
  for_each_batch<Code, Bits>(run, 0, [decoder](const Code* in, Bits* out, uint64_t) {
    for (size_t at = 0; at < kBatch; at += kLanes<V>) store(out + at, decoder(load<V>(in + at)));
  });
}

inline void decode(const Format& format, Dtype result, Run run) {
  const auto to = [&](auto layout) {
    using F = decltype(layout);
    if (format.bits <= 8) return decode_with<F, uint8_t>(WideDecoder<F>(format), run);
    return decode_with<F, uint16_t>(WideDecoder<F>(format), run);
  };
  result == Dtype::kFloat64 ? to(Float64{}) : to(Float32{});
}

inline bool decode_narrow(const Format& format, Dtype result, Run run) {
  const auto to = [&](auto layout) {
    using F = decltype(layout);
    if (!NarrowDecoder<F>::serves(format)) return false;
    const NarrowDecoder<F> narrow(format);
#ifdef LOWBIT_BYTE_LANES
    if (ByteDecoder<F>::serves(format)) {
      const ByteDecoder<F> decoder(format, narrow);
      for_each_batch<uint8_t, uint16_t>(run, 0, [decoder](auto* in, uint16_t* out, uint64_t) {
        for (size_t at = 0; at < kBatch; at += kVectorBytes) decoder(in + at, out + at);
      });
      return true;
    }
#endif
    decode_with<F, uint8_t>(narrow, run);
    return true;
  };
  return result == Dtype::kBfloat16 ? to(Bfloat16{}) : to(Float16{});
}

}  // namespace lowbit::LOWBIT_ISA
