// Choosing scales, and applying them. lowbit/quantization/_portable.py is the specification.
#pragma once

#include "kernels/quantization/kernels.h"
#include "kernels/quantization/reduce.h"

namespace lowbit::LOWBIT_ISA {

inline void fit_exponents(const ScaleRule& rule, Run run) {
  using I32 = Signed<U32>;
  const U32 top = (U32)splat_float(rule.element_max);
  // What carries into the exponent exactly when the significand is above that of the element max.
  const U32 carry = rule.ceil ? ~top & (Float32::kMinNormal - 1) : U32{};
  const I32 shift = Float32::kBias - (I32)(top >> Float32::kMantissa);
  for (size_t at = 0; at < run.count; at += kFloats) {
    const U32 largest = load<U32>(static_cast<const uint32_t*>(run.in) + at);
    const I32 lifted = (I32) __builtin_convertvector((I32)largest, F32) - (149 << 23);
    const U32 normal = (I32)largest < int32_t{Float32::kMinNormal} ? (U32)lifted : largest;
    const I32 exponent = ((I32)(normal + carry) >> Float32::kMantissa) + shift;
    const I32 nan = splat<I32>(0xFF), code = min(max(exponent, I32{}), nan);
    store(static_cast<uint8_t*>(run.out) + at,
          (U32)((I32)largest < int32_t{Float32::kInf} ? code : nan));
  }
}

// a / b rounded up, for magnitudes. Doubles hold the quotient's product with b exactly.
LOWBIT_INLINE F32 divide_up(F32 a, float b) {
  using Doubles = Vector<double, kFloats>;
  const F32 near = a / b;
  const Doubles excess =
      __builtin_convertvector(near, Doubles) * double{b} - __builtin_convertvector(a, Doubles);
  const U32 is_short = (U32) __builtin_convertvector(excess, F32) >> 31;
  return (F32)((U32)near + ((U32)near < Float32::kInf ? is_short : U32{}));
}

inline void fit_scales(const ScaleRule& rule, float global_scale, Run run) {
  for (size_t at = 0; at < run.count; at += kFloats) {
    const F32 largest = load<F32>(static_cast<const float*>(run.in) + at);
    F32 scale;
    if (rule.ceil) {
      scale = rule.has_global_scale ? divide_up(largest, global_scale) : largest;
      scale = divide_up(scale, rule.element_max);
    } else {
      scale = largest / rule.element_max;
      scale = scale < 0x1p-126f ? (F32)((U32)scale + 1) : scale;
      if (rule.has_global_scale) scale /= global_scale;
    }
    const auto finite = [](F32 x) { return greater(splat<U32>(Float32::kInf), (U32)x); };
    if (rule.has_global_scale) scale = min(scale, splat_float(rule.scale_max));
    scale = max(scale, splat_float(rule.scale_min_subnormal));
    scale = largest == 0 ? splat_float(rule.scale_min_normal) : scale;
    store(static_cast<uint32_t*>(run.out) + at,
          finite(largest) & finite(scale) ? (U32)scale : splat<U32>(Float32::kNan));
  }
}

inline bool make_divisors(float* scales, size_t count, float global_scale, bool reciprocal) {
  U32 largest{};
  store(scales + count, splat_float(1));
  for (size_t at = 0; at < count; at += kFloats) {
    const U32 divisors = max((U32)(load<F32>(scales + at) * global_scale), splat<U32>(1));
    largest = max(largest, divisors);
    const F32 one = splat_float(1);
    store(scales + at,
          reciprocal && divisors < Float32::kInf ? one / (F32)divisors : (F32)divisors);
  }
  return !any((U16)(largest >= Float32::kInf));
}

inline Extremes extremes(float* scales, size_t count) {
  using I32 = Signed<U32>;
  store(scales + count, splat_float(scales[0]));
  I32 least = splat<I32>(Float32::kMagnitude), largest{};
  for (size_t at = 0; at < count; at += kFloats) {
    const I32 sizes = (I32)((U32)load<F32>(scales + at) & Float32::kMagnitude);
    least = min(least, sizes), largest = max(largest, sizes);
  }
  for (size_t left = kFloats; left > 1; left /= 2) {
    least = fold(least, least, [](I32 a, I32 b) { return min(a, b); });
    largest = fold(largest, largest, [](I32 a, I32 b) { return max(a, b); });
  }
  return {((F32)least)[0], ((F32)largest)[0]};
}

inline void spread(BlockScales blocks, size_t rows, size_t columns, size_t pitch, float* each) {
  // Each store may run over into what the next ones write.
  const auto fill = [&](float scale, size_t length) __attribute__((always_inline)) {
    size_t at = 0;
    do {
      store(each + at, splat_float(scale));
    } while ((at += kFloats) < length);
    each += length;
  };
  if (blocks.length == 1 && pitch == columns) {
    std::memcpy(each, blocks.values, rows * columns * sizeof(float));
    return;
  }
  if (blocks.skip + columns <= blocks.length) {
    for (; rows > 0; --rows, blocks.values += pitch) fill(*blocks.values, columns);
  }
  for (; rows > 0; --rows, blocks.values += pitch) {
    const float* scale = blocks.values;
    if (blocks.length == 1) {
      std::memcpy(each, scale, columns * sizeof(float));
      each += columns;
      continue;
    }
    size_t left = columns;
    for (size_t length = blocks.length - blocks.skip; length < left; length = blocks.length) {
      fill(*scale++, length);
      left -= length;
    }
    fill(*scale, left);
  }
}

// Calls body(const In*, Out*, F32 scales) for steps of kStep elements that cover the run. Some may
// overlap. A step of two vectors is laid out as EvenAndOdd.
template <size_t kStep, class In, class Out, class Body>
__attribute__((noinline, flatten)) void for_each_step(Run run, BlockScales blocks,
                                                      const Body body) {
  auto* in = static_cast<const In*>(run.in);
  auto* out = static_cast<Out*>(run.out);
  const float* scale = blocks.values;
  size_t left = run.count;
  const auto whole_blocks_of = [&](size_t length) __attribute__((always_inline)) {
    for (; left >= length; left -= length, in += length, out += length, ++scale) {
      const F32 scales = splat_float(*scale);
      for (size_t at = 0; at < length; at += kStep) body(in + at, out + at, scales);
    }
  };
  if (blocks.length == 1 && kStep == kFloats) {
    for (; left >= kStep; left -= kStep, in += kStep, out += kStep, scale += kStep) {
      body(in, out, load<F32>(scale));
    }
  } else if (blocks.length == 16 && blocks.skip == 0 && kStep == 32) {
    const auto is_first = lane_numbers<U32>() < splat<U32>(kFloats / 2);
    for (; left >= kStep; left -= kStep, in += kStep, out += kStep, scale += 2) {
      body(in, out, is_first ? splat_float(scale[0]) : splat_float(scale[1]));
    }
  } else if (blocks.length == 16 && blocks.skip == 0) {
    whole_blocks_of(16);
  } else if (blocks.length == 32 && blocks.skip == 0) {
    whole_blocks_of(32);
  }
  for (size_t length = blocks.length - blocks.skip; left > 0; length = blocks.length) {
    if (length > left) length = left;
    const F32 scales = splat_float(*scale++);
    if (length >= kStep) {
      for (size_t at = 0; at + kStep < length; at += kStep) body(in + at, out + at, scales);
      body(in + length - kStep, out + length - kStep, scales);
    } else {
      In padded_in[kStep] = {};
      Out padded_out[kStep];
      std::memcpy(padded_in, static_cast<const void*>(in), length * sizeof(In));
      body(padded_in, padded_out, scales);
      std::memcpy(static_cast<void*>(out), padded_out, length * sizeof(Out));
    }
    left -= length, in += length, out += length;
  }
}

constexpr size_t kBothVectors = 2 * kFloats;

inline bool suits_both_vectors(BlockScales blocks) {
  return blocks.length >= kBothVectors || blocks.length == 16;
}

template <class T>
LOWBIT_INLINE void prefetch(const T* at, size_t elements_ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(at) + elements_ahead * sizeof(T)));
}

template <class F, bool kReciprocal>
void divide(Dtype result, Run run, BlockScales blocks) {
  using In = typename F::Bits;
  const auto over = [](F32 x, F32 divisors) { return kReciprocal ? x * divisors : x / divisors; };
  if (result == Dtype::kFloat32) {
    return for_each_step<kFloats, In, uint32_t>(run, blocks, [=](auto* in, auto* out, F32 by) {
      prefetch(in, kScaledTile);
      const U32 x = (U32)load_floats<F>(in), size = x & Float32::kMagnitude;
      store(out, max((U32)over((F32)size, by), min(size, splat<U32>(1))) | (x ^ size));
    });
  }
  if constexpr (std::is_same_v<F, Bfloat16>) {
    if (suits_both_vectors(blocks)) {
      return for_each_step<kBothVectors, In, In>(run, blocks, [=](auto* in, auto* out, F32 by) {
        prefetch(in, kScaledTile);
        const auto x = EvenAndOdd::load_from(in);
        const EvenAndOdd quotients{over(x.even, by), over(x.odd, by)};
        const U16 inexact = kReciprocal ? U16{} : min(quotients.low_halves(), splat<U16>(1));
        store(out, quotients.high_halves() | inexact);
      });
    }
  }
  for_each_step<kFloats, In, uint16_t>(run, blocks, [=](auto* in, auto* out, F32 by) {
    prefetch(in, kScaledTile);
    const U32 quotients = (U32)over(load_floats<F>(in), by);
    store(out, (quotients | ((quotients & 0xFFFF) + 0xFFFF)) >> 16);
  });
}

template <bool kExact>
void multiply_in_bfloat16(Run run, BlockScales blocks, float global_scale) {
  const auto body = [=](const uint16_t* in, uint16_t* out, F32 by) {
    prefetch(out, kScaledPiece);
    const auto x = EvenAndOdd::load_from(in);
    const auto times = [=](F32 values) {
      return kExact ? values * by : values * by * global_scale;
    };
    const EvenAndOdd products{times(x.even), times(x.odd)};
    const U16 high = products.high_halves();
    const U16 up = (U16)((Signed<U16>)((products.low_halves() | (high & 1)) ^ 0x8000) > 0);
    // A product's NaN is quiet, which shows in its high half.
    const auto nan = greater(high & Bfloat16::kMagnitude, splat<U16>(Bfloat16::kInf));
    store(out, nan ? splat<U16>(Bfloat16::kNan) : kExact ? high : high - up);
  };
  for_each_step<kBothVectors, uint16_t, uint16_t>(run, blocks, body);
}

template <class F, class Result>
void multiply(Run run, BlockScales blocks, float global_scale, Products products) {
  using In = typename F::Bits;
  using Out = typename Result::Bits;
  if (!products.in_range) {
    return for_each_step<kFloats, In, Out>(run, blocks, [=](auto* in, auto* out, F32 by) {
      const auto size = [](F32 x) { return (U32)x & Float32::kMagnitude; };
      const F32 x = load_floats<F>(in), product = x * by * global_scale;
      const U32 largest_factor = max(max(size(x), size(by)), size(splat_float(global_scale)));
      const F32 limit = splat_float(products.limit), clamped = max(min(product, limit), -limit);
      store_floats<Result>(out, largest_factor < Float32::kInf ? clamped : product);
    });
  }
  if (std::is_same_v<F, Bfloat16> && std::is_same_v<Result, F> && suits_both_vectors(blocks)) {
    if (products.exact) return multiply_in_bfloat16<true>(run, blocks, 1);
    return multiply_in_bfloat16<false>(run, blocks, global_scale);
  }
  for_each_step<kFloats, In, Out>(run, blocks, [=](auto* in, auto* out, F32 by) {
    prefetch(out, kScaledPiece);
    store_floats<Result>(out, load_floats<F>(in) * by * global_scale);
  });
}

}  // namespace lowbit::LOWBIT_ISA
