// Floats to codes in 32- or 64-bit lanes: every format, input and mode.
//
// A magnitude is rewritten as its code followed by the bits to discard. Every mode then adds a
// fraction of one step, its threshold, and truncates. A carry runs from the mantissa into the
// exponent, from the subnormals into the normals and from max into the overflow code by itself.
#pragma once

#include "kernels/floats.h"

namespace lowbit::LOWBIT_ISA {

// Where the threshold comes from.
enum class Threshold { kParity, kSign, kRandom };

// What is known of the format when compiling. A plain one has a sign, a negative zero and no normal
// values below the input's. An aligned one is plain and has the input's bias, as bfloat16 does.
enum class Known { kNothing, kPlain, kAligned };

template <class F>
Known known_of(const Format& format) {
  if (!format.has_sign || !format.has_negative_zero || format.bias > F::kBias)
    return Known::kNothing;
  return format.bias == F::kBias ? Known::kAligned : Known::kPlain;
}

template <class F, Threshold kThreshold, Known kKnown = Known::kNothing>
class WideEncoder {
 public:
  using Bits = typename F::Bits;
  using V = Vector<Bits>;

  explicit WideEncoder(const Encoding& encoding) {
    const Format& format = encoding.format;
    const int normal_field = format.has_sign ? 1 : 0;
    unsigned_ = !format.has_sign;
    zero_has_no_sign_ = format.has_sign && !format.has_negative_zero;
    normalise_ = F::kBias - format.bias + normal_field < 1;
    const int min_normal = F::kBias + (normalise_ ? F::kMantissa : 0) - format.bias + normal_field;
    min_normal_ = splat<V>(min_normal);
    restored_field_ = splat<V>(normal_field * F::kMinNormal);
    shift_base_ = splat<V>(min_normal + F::kMantissa - format.mantissa_bits);
    sign_ = splat<V>(format.has_sign << (format.bits - 1));
    nan_ = splat<V>(format.nan_code);
    nan_sign_ = format.has_nan ? sign_ : V{};

    const Rounding mode = encoding.rounding;
    const int overflow = encoding.saturate ? encoding.saturated_code : format.max_code + 1;
    overflow_ = splat<V>(overflow);
    for (int negative = 0; negative < 2; ++negative) {
      const bool away = mode == (negative ? Rounding::kDown : Rounding::kUp);
      const bool nearest = mode == Rounding::kNearestAway;
      thresholds_[negative] = splat<V>(nearest ? F::kSign : away ? ~Bits{0} : 0);
      finite_overflows_[negative] = splat<V>(nearest || away ? overflow : encoding.saturated_code);
    }
  }

  // `random` holds R, and is read only by Threshold::kRandom.
  LOWBIT_INLINE V operator()(V x, V random) const {
    const V magnitude = x & F::kMagnitude;
    const auto negative = top_bit_set(x);
    V value = kAny && normalise_ ? normalised(magnitude) : magnitude;
    if (kAny && unsigned_) value = max(value, min_normal_ << F::kMantissa);

    // Each binade below the format's smallest normal value discards one more bit.
    V exponent = min_normal_;
    if constexpr (kKnown != Known::kAligned) {
      exponent = min(max(value >> F::kMantissa, splat<V>(1)), exponent);
      value += restored_field_ - (exponent << F::kMantissa);
    }
    const V discard = shift_base_ - exponent;
    const V shift = min(discard, splat<V>(F::kWidth - 1));

    V threshold, overflow = overflow_;
    if constexpr (kThreshold == Threshold::kParity) {
      threshold = ((value >> shift) & 1) + F::kMagnitude;
    } else if constexpr (kThreshold == Threshold::kSign) {
      threshold = negative ? thresholds_[1] : thresholds_[0];
      const V finite_overflow = negative ? finite_overflows_[1] : finite_overflows_[0];
      overflow = magnitude == F::kInf ? overflow : finite_overflow;
    } else {
      threshold = (random << (F::kWidth - 16)) | (Bits{1} << (F::kWidth - 17));
      // In the other modes, all that counts of a value this small is that it is not zero.
      if (kKnown != Known::kAligned) value >>= min(discard - shift, splat<V>(F::kWidth - 1));
    }
    const V code = min((value + (threshold >> (F::kWidth - shift))) >> shift, overflow);

    V sign = (V)negative & sign_;
    if (kAny && zero_has_no_sign_) sign = code == 0 ? V{} : sign;
    V result = greater(magnitude, splat<V>(F::kInf)) ? nan_ | (sign & nan_sign_) : code | sign;
    if (kAny && unsigned_) result = (Signed<V>)x > 0 ? result : nan_;
    return result;
  }

 private:
  static constexpr bool kAny = kKnown == Known::kNothing;

  // For a format whose normal values reach below F's: the bias grows by kMantissa, which gives
  // every subnormal an exponent of its own. The sign bit's place takes the overflow.
  static LOWBIT_INLINE V normalised(V magnitude) {
    const V tiny = whole_to_float<F>(magnitude) - (F::kBias - 1) * F::kMinNormal;
    const V normal = magnitude + F::kMantissa * F::kMinNormal;
    return magnitude == 0 ? V{} : magnitude < F::kMinNormal ? tiny : normal;
  }

  V min_normal_, restored_field_, shift_base_, sign_, nan_, nan_sign_, overflow_;
  V thresholds_[2], finite_overflows_[2];  // For positive and for negative input.
  bool unsigned_, zero_has_no_sign_, normalise_;
};

}  // namespace lowbit::LOWBIT_ISA
