// bfloat16 to codes of up to 8 bits in byte lanes, to nearest or stochastically. This is for AVX2,
// which lacks the 16-bit shift by lane that the narrow encoder rests on.
//
// In 256ths of a step, the significand S is worth S * p / q, where p and q are powers of two that
// the exponent looks up. With N the complement of R's high byte, one multiply-add gives
// w = S * p - N * q, and the significand rounds to ceil(w / 256) steps. Only where 0 < w < q does
// R's low byte matter. Those rare lanes are reported, for the wide encoder to redo.
#pragma once

#include "kernels/encode_narrow.h"

#ifdef LOWBIT_BYTE_LANES
namespace lowbit::LOWBIT_ISA {

template <bool kStochastic>
class ByteEncoder {
 public:
  static constexpr uint16_t kUndecided = 0x8080;

  // p must fit a signed byte, and bfloat16's subnormals must lie too low ever to round up.
  static bool serves(const Format& format) {
    return NarrowEncoder<Bfloat16, kStochastic>::serves(format) && format.mantissa_bits <= 5 &&
           format.bias < 64;
  }

  // Whether every code, of zero and of NaN too, takes the input's sign as its top bit.
  static bool has_plain_sign(const Format& format) {
    return format.bits == 8 && format.has_nan && format.has_negative_zero;
  }

  explicit ByteEncoder(const Encoding& encoding) {
    const Format& format = encoding.format;
    const int m = format.mantissa_bits, min_normal = Bfloat16::kBias + 1 - format.bias;
    const int top = encoding.saturate ? encoding.saturated_code : format.max_code + 1;
    // The tables by the power of two that p / q is, from -15 up. Where the true q is too large for
    // a byte, every w above 0 is in doubt.
    static constexpr uint8_t kP[] = {0, 0, 0, 0, 0,  0,  0, 0, 0, 0, 0, 0, 0, 0, 0,  //
                                     1, 2, 4, 8, 16, 32, 64};
    static constexpr uint8_t kQ[] = {128, 128, 128, 128, 128, 128, 128, 128, 128, 64, 32,
                                     16,  8,   4,   2,   1,   1,   1,   1,   1,   1,  1};
    p_ = max(load_table(kP + m + 1), splat<U8>(kStochastic));
    minus_q_ = -load_table(kQ + m + 1);
    lowest_ = splat<U8>(min_normal - 15);
    min_normal_ = splat<U8>(min_normal);
    top_binade_ = splat<U8>(top >> m);
    binade_ = splat<U16>(1 << m);
    top_ = splat<U8>(top);
    sign_ = splat<U8>(1 << (format.bits - 1));
    nan_ = splat<U8>(format.nan_code);
    nan_overflows_ = format.has_nan && format.nan_code == top;
    signed_zero_ = format.has_negative_zero;
    signed_nan_ = format.has_nan;
  }

  // Encodes two vectors. Sets a bit of kUndecided in `undecided` if the result can't be trusted.
  template <bool kPlainSign>
  LOWBIT_INLINE U8 encode(const uint16_t* in, const uint8_t* random, U16& undecided) const {
    const Bytes x = load_bytes(in);
    const U8 exponent = x.high + x.high - (U8)top_bit_set(x.low), significand = x.low | top_bit_;
    const U8 row = min(subtract_or_zero(exponent, lowest_), last_row_);
    const U8 binades = min(subtract_or_zero(exponent, min_normal_), top_binade_);
    U8 code = (U8)((U16)binades * binade_);
    if constexpr (kStochastic) {
      const U8 p = min(look_up(p_, row), exponent);  // Zero has no implicit bit.
      const U8 minus_q = look_up(minus_q_, row);
      const Words w = multiply_add(significand, p, ~load<U8>(random), minus_q);
      const U8 minus_steps = (U8)min(high_products(w, minus_256_), Signed<U8>{});
      code -= minus_steps;
      undecided = (U16)(minus_steps & ((U8)clamped_to_bytes(w) + minus_q));  // Both are negative.
    } else {
      const Bytes w = split(multiply_add(significand, look_up(p_, row), U8{}, U8{}));
      code += w.high;
      code -= (U8)((Signed<U8>)((w.low | (code & one_)) ^ top_bit_) > 0);
    }
    code = min(code, top_);

    U8 sign = (kPlainSign ? x.high : (U8)top_bit_set(x.high)) & sign_;
    if (!nan_overflows_) {
      const auto nan = (Signed<U8>)((U8)(exponent == 255) & (significand ^ top_bit_)) > 0;
      code = nan ? nan_ : code;
      if (!kPlainSign && !signed_nan_) sign &= ~(U8)nan;
    }
    if (!kPlainSign && !signed_zero_) sign &= ~(U8)(code == 0);
    return code | sign;
  }

 private:
  U8 p_, minus_q_;  // For the 16 binades up to the format's lowest normal one.
  U8 lowest_, min_normal_, top_binade_, top_, sign_, nan_;
  U16 binade_;
  bool nan_overflows_, signed_zero_, signed_nan_;
  // As literals, GCC 12 would build these anew at each use.
  U8 top_bit_ = splat<U8>(128), last_row_ = splat<U8>(15), one_ = splat<U8>(1);
  U16 minus_256_ = splat<U16>(-256);
};

}  // namespace lowbit::LOWBIT_ISA
#endif
