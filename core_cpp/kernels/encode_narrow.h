// 16-bit floats to codes of up to 8 bits in 16-bit lanes, to nearest or stochastically.
//
// A magnitude becomes a fixed-point number with its code in the high byte, so only the high byte of
// R is needed. That settles the result unless bits were lost below the fraction and the sum ends
// one short of a carry. Those rare lanes are reported, for the wide encoder to redo.
#pragma once

#include "kernels/floats.h"

namespace lowbit::LOWBIT_ISA {

template <class F, bool kStochastic>
class NarrowEncoder {
 public:
  static constexpr uint16_t kUndecided = 0x100;

  // The format's codes, up to the one after max, must be a coarser copy of a stretch of F's.
  static bool serves(const Format& format) {
    return format.bits <= 8 && format.has_sign && format.bias <= F::kBias &&
           bits_of(format, format.max_code + 1) <= F::kInf;
  }

  // Whether every code, of zero and of NaN too, takes the sign of the input.
  static bool has_plain_sign(const Format& format) {
    return format.has_nan && format.has_negative_zero;
  }

  explicit NarrowEncoder(const Encoding& encoding) {
    const Format& format = encoding.format;
    const int discard = F::kMantissa - format.mantissa_bits;
    const int top = encoding.saturate ? encoding.saturated_code : format.max_code + 1;
    top_ = splat<U16>(bits_of(format, top));
    rebias_ = splat<U16>(bits_of(format, 0));
    subnormal_top_ = rebias_ + static_cast<uint16_t>(2 * F::kMinNormal - 1);
    scale_ = splat<U16>(discard < 8 ? 1 << (8 - discard) : 1);
    extra_shift_ = splat<U16>(discard > 8 ? discard - 8 : 0);
    sign_ = splat<U16>(0x80 << format.bits);
    nan_ = splat<U16>(format.nan_code << 8);
    // Where code 128 is NaN, what is certain to reach it is too large for `shift_right`.
    nan_above_ = top == 128 ? top_ - 1 : splat<U16>(F::kInf);
    signed_zero_ = format.has_negative_zero;
  }

  // Encodes two vectors. Sets kUndecided in some lane of `undecided` if they can't be trusted.
  template <bool kPlainSign>
  LOWBIT_INLINE U8 encode(const uint16_t* in, const uint8_t* random, U16& undecided) const {
    constexpr size_t kHalf = kLanes<U16>;
    return high_bytes(encoded<kPlainSign>(load<U16>(in), random, undecided),
                      encoded<kPlainSign>(load<U16>(in + kHalf), random + kHalf, undecided));
  }

 private:
  static int64_t bits_of(const Format& format, int64_t code) {
    return (code << (F::kMantissa - format.mantissa_bits)) +
           int64_t{F::kBias - format.bias} * F::kMinNormal;
  }

  // The code, in the high byte.
  template <bool kPlainSign>
  LOWBIT_INLINE U16 encoded(U16 x, const uint8_t* random, U16& undecided) const {
    const auto nan = greater(x & F::kMagnitude, nan_above_);
    const U16 code = nan ? nan_ : rounded(x, random, undecided);
    U16 sign = (U16)((Signed<U16>)x >> 15) & sign_;
    if constexpr (!kPlainSign) sign = (signed_zero_ ? nan : code < 0x100) ? U16{} : sign;
    return code | sign;
  }

  LOWBIT_INLINE U16 rounded(U16 x, const uint8_t* random, U16& undecided) const {
    const U16 magnitude = min(x & F::kMagnitude, top_);
    // How many binades the value lies below the format's normals, in the exponent's place.
    const U16 depth =
        subtract_or_zero(subnormal_top_, max(magnitude, splat<U16>(F::kMinNormal))) & F::kInf;
    U16 shift = depth >> F::kMantissa;
    if constexpr (F::kMantissa > 8) shift += extra_shift_;
    const Shifted fixed = shift_right((magnitude + depth - rebias_) * scale_, shift);

    const U16 threshold = kStochastic ? load<U16>(random) : ((fixed.kept >> 8) & 1) + 0x7F;
    const U16 sum = fixed.kept + threshold;
    // A significand of 8 bits loses some only when it is below half a step, and no tie.
    if constexpr (kStochastic || F::kMantissa >= 8) {
      undecided |= sum ^ (sum + min(fixed.lost, splat<U16>(1)));
    }
    return sum;
  }

  U16 top_, rebias_, subnormal_top_, scale_, extra_shift_, sign_, nan_, nan_above_;
  bool signed_zero_;
};

}  // namespace lowbit::LOWBIT_ISA
