// Codes to scaled floats in one step, for the usual formats and blocks.
#pragma once

#include "kernels/batches.h"
#include "kernels/quantization/scaling.h"

namespace lowbit::LOWBIT_ISA {

#ifdef LOWBIT_INTRINSICS
constexpr bool kConvertsFloat16 = true;
#else
constexpr bool kConvertsFloat16 = false;
#endif

// Whether each vector of a run's floats lies within one block, and each pair within one or two.
inline bool has_whole_steps(size_t count, size_t length, size_t skip) {
  return (length | skip) % kBothVectors == 0 || (length == kFloats && skip == 0) ||
         (length > kBothVectors && skip + count <= length);
}

// Calls step(first, second) for each kStep elements, with what next() gave for the blocks of their
// two halves.
template <size_t kStep = kBothVectors, class Next, class Step>
LOWBIT_INLINE void for_each_pair(size_t count, size_t length, size_t skip, Next next, Step step) {
  size_t left = count / kStep;
  for (; length == kStep / 2 && left > 0; --left) {
    const auto first = next();
    step(first, next());
  }
  for (; length == kStep && left > 0; --left) {
    const auto both = next();
    step(both, both);
  }
  for (; left > 0; skip = 0) {
    const auto both = next();
    const size_t in_block = (length - skip) / kStep, now = in_block < left ? in_block : left;
    for (size_t i = 0; i < now; ++i) step(both, both);
    left -= now;
  }
}

// Whether whole vectors of codes hold neither inf nor NaN.
inline bool are_finite(const Format& format, Run run) {
  if (!format.has_nan) return true;
  const U8 magnitude = splat<U8>((1 << (format.bits - 1)) - 1);
  U8 largest{};
  for (size_t at = 0; at < run.count; at += kVectorBytes) {
    largest = max(largest, load<U8>(static_cast<const uint8_t*>(run.in) + at) & magnitude);
  }
  return format.has_negative_zero && !any((U16)(largest > splat<U8>(format.max_code)));
}

// Stores what products(in, look) gives, where look(index) reads the table of each lane's block.
template <size_t kBits, class Compute>
__attribute__((noinline, flatten)) void for_each_table(Run run, BlockTables blocks,
                                                       const Compute products) {
  using Table = uint16_t[16];
  auto* in = static_cast<const uint8_t*>(run.in);
  auto* out = static_cast<uint16_t*>(run.out);
  const auto is_first = lane_numbers<U16>() < splat<U16>(kFloats);
  const bool has_two = blocks.length == kFloats;
  const auto next = [&]() -> const Table* { return blocks.tables + *blocks.numbers++; };
  const auto step = [&](const Table* first, const Table* second) {
    prefetch(out, kPrefetchBytes / sizeof *out);
    store(out, products(in, [&](U16 index) {
            const U16 found = look_up(*first, index);
            if (!has_two) return found;
            const U16 other = look_up(*second, index);
            return is_first ? found : other;
          }));
    in += kBothVectors * kBits / 8, out += kBothVectors;
  };
  for_each_pair(run.count, blocks.length, blocks.skip, next, step);
}

__attribute__((flatten)) inline size_t look_up_products(const Format& format, Run run,
                                                        BlockTables blocks) {
  run.count -= run.count % (format.bits == 4 ? kBothVectors : kVectorBytes);
  if (!has_whole_steps(run.count, blocks.length, blocks.skip)) return 0;
  if (format.bits == 4) {
    for_each_table<4>(run, blocks, [](const uint8_t* in, const auto& look) {
      const U32 pairs = load<U32>(in);
      return look((U16)((pairs | pairs << 12) & 0x000F000F));
    });
    return run.count;
  }
  if (!are_finite(format, run)) return 0;
  // A larger code is one of the table's last binade, times a power of two.
  const int binade = 1 << format.mantissa_bits, sign = 1 << (format.bits - 1);
  const U16 magnitude = splat<U16>(sign - 1), exponent = splat<U16>(sign - binade);
  const U16 last_binade = splat<U16>(16 - binade);
  const U16 to_exponent = splat<U16>(Bfloat16::kMinNormal / binade);
  const U16 to_sign = splat<U16>(Bfloat16::kSign / sign);
#ifdef LOWBIT_BYTE_LANES
  if ((blocks.length | blocks.skip) % kVectorBytes == 0) {
    auto* in = static_cast<const uint8_t*>(run.in);
    auto* out = static_cast<uint16_t*>(run.out);
    const U8 magnitudes = splat<U8>(magnitude[0]), exponents = splat<U8>(exponent[0]);
    const U8 last = splat<U8>(last_binade[0]);
    const U16 to_top_bit = to_sign >> 8;
    const auto next = [&] { return load_tables(load<U16>(blocks.tables[*blocks.numbers++])); };
    for_each_pair<kVectorBytes>(
        run.count, blocks.length, blocks.skip, next, [&](Bytes table, Bytes) {
          prefetch(out, kPrefetchBytes / sizeof *out);
          const U8 code = load_for_words(in), above = subtract_or_zero(code & exponents, last);
          const U8 index = (code & magnitudes) - above, signs = (U8)((U16)code * to_top_bit) & 0x80;
          const Words found = join({look_up(table.low, index), look_up(table.high, index) ^ signs});
          const Words binades = join({above, U8{}});
          store(out, (U16)found.first + (U16)binades.first * to_exponent);
          store(out + kLanes<U16>, (U16)found.second + (U16)binades.second * to_exponent);
          in += kVectorBytes, out += kVectorBytes;
        });
    return run.count;
  }
#endif
  for_each_table<8>(run, blocks, [=](const uint8_t* in, const auto& look) {
    const U16 code = load<U16>(in), above = subtract_or_zero(code & exponent, last_binade);
    const U16 size = look((code & magnitude) - above) + above * to_exponent;
    return size ^ (code * to_sign & Bfloat16::kSign);
  });
  return run.count;
}

// A code's fields, moved to those of float16, are its value over a power of two, subnormals too.
// E4M3's 1.0101.110 becomes 1.00101.1100000000, which is -0.4375 / 2^8.
class ThroughFloat16 {
 public:
  static bool serves(const Format& format) {
    return format.bits <= 8 && format.has_negative_zero && exponent_bits(format) <= 5 &&
           format.max_code >> format.mantissa_bits < 31 && format.bias <= Float16::kBias;
  }

  explicit ThroughFloat16(const Format& format)
      : to_top_(splat<U16>(1 << (16 - format.bits))),
        kept_(splat<U16>(Float16::kSign | Float16::kMagnitude >> (5 - exponent_bits(format)))),
        shift_(5 - exponent_bits(format)),
        factor_(((F32)splat<U32>((Float32::kBias + Float16::kBias - format.bias) << 23))[0]) {}

  float factor() const { return factor_; }

  // Two vectors of finite codes.
  LOWBIT_INLINE void operator()(const uint8_t* in, F32& first, F32& second) const {
    uint16_t halves[kBothVectors];
    store(halves, (U16)((Signed<U16>)(load<U16>(in) * to_top_) >> shift_) & kept_);
    first = (F32)load_float16(halves), second = (F32)load_float16(halves + kFloats);
  }

 private:
  static int exponent_bits(const Format& format) { return format.bits - 1 - format.mantissa_bits; }

  U16 to_top_, kept_;
  int shift_;
  float factor_;
};

template <class Result, bool kHasGlobalScale>
__attribute__((noinline, flatten)) void multiply_codes(const ThroughFloat16 decoder, Run run,
                                                       BlockScales blocks, float global_scale) {
  auto* in = static_cast<const uint8_t*>(run.in);
  auto* out = static_cast<typename Result::Bits*>(run.out);
  const auto next = [&] { return splat_float(*blocks.values++) * decoder.factor(); };
  const auto write = [&](F32 products) {
    if (kHasGlobalScale) products *= global_scale;
    if constexpr (std::is_same_v<Result, Float32>) {
      store(out, (U32)products);  // None is NaN.
    } else {
      store_floats<Result>(out, products);
    }
    out += kFloats;
  };
  for_each_pair(run.count, blocks.length, blocks.skip, next,
                [&](F32 first_scale, F32 second_scale) {
                  for (size_t at = 0; at < kBothVectors; at += kCacheLine / sizeof *out) {
                    prefetch(out + at, kPrefetchBytes / sizeof *out);
                  }
                  F32 first, second;
                  decoder(in, first, second);
                  write(first * first_scale), write(second * second_scale);
                  in += kBothVectors;
                });
}

inline size_t decode_and_multiply(const Format& format, Dtype result, Run run, BlockScales blocks,
                                  float global_scale, Products products) {
  run.count -= run.count % kVectorBytes;
  // Without instructions for float16, and for a bfloat16 result, two steps are faster.
  if (!kConvertsFloat16 || result == Dtype::kBfloat16 || !ThroughFloat16::serves(format)) return 0;
  const ThroughFloat16 decoder(format);
  if (!has_whole_steps(run.count, blocks.length, blocks.skip) || !products.in_range ||
      products.largest_scale * decoder.factor() == __builtin_inff() || !are_finite(format, run)) {
    return 0;
  }
  with_layout(result, [&](auto layout) {
    using F = decltype(layout);
    const auto multiply = global_scale == 1 ? multiply_codes<F, false> : multiply_codes<F, true>;
    multiply(decoder, run, blocks, global_scale);
  });
  return run.count;
}

}  // namespace lowbit::LOWBIT_ISA
