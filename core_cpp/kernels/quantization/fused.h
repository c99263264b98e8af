// Codes to scaled floats in one step, for the usual formats and blocks.
#pragma once

#include "kernels/decode.h"
#include "kernels/quantization/scaling.h"
#include "kernels/quantization/transpose.h"

namespace lowbit::LOWBIT_ISA {

// Codes of 4 bits, two in a byte, to bfloat16.
class FromNibbles {
 public:
  static constexpr size_t kBytes = kBothVectors / 2;

  explicit FromNibbles(const Format& format) {
    const NarrowDecoder<Bfloat16> decoder(format);
    uint16_t values[16 + kLanes<U16>];
    for (uint16_t code = 0; code < 16; code += kLanes<U16>) {
      store(values + code, decoder(lane_numbers<U16>() + code));
    }
    std::memcpy(table_, values, sizeof table_);
  }

  LOWBIT_INLINE U16 operator()(const uint8_t* in) const {
    const U32 pairs = load<U32>(in);
    return look_up(table_, (U16)((pairs | pairs << 12) & 0x000F000F));
  }

 private:
  uint16_t table_[16];
};

// A code in each byte to bfloat16.
struct FromBytes {
  static constexpr size_t kBytes = kBothVectors;
  NarrowDecoder<Bfloat16> decoder;

  LOWBIT_INLINE U16 operator()(const uint8_t* in) const { return decoder(load<U16>(in)); }
};

// Calls write(Out*, bfloat16 values, their scales) for each whole step of the run.
template <class Out, class Source, class Write>
__attribute__((noinline, flatten)) void for_each_decoded(const Source source, Run run,
                                                         BlockScales blocks, const Write write) {
  auto* in = static_cast<const uint8_t*>(run.in);
  auto* out = static_cast<Out*>(run.out);
  const float* scale = blocks.values;
  const auto step = [&](F32 scales) __attribute__((always_inline)) {
    for (size_t at = 0; at < kBothVectors; at += kCacheLine / sizeof(Out)) {
      prefetch(out + at, kPrefetchBytes / sizeof(Out));
    }
    write(out, source(in), scales);
    in += Source::kBytes, out += kBothVectors;
  };
  size_t steps = run.count / kBothVectors;
  if (blocks.length == kFloats) {
    for (; steps > 0; --steps, scale += 2) step(two_scales(scale));
  } else if (blocks.length == kBothVectors) {
    for (; steps > 0; --steps) step(splat_float(*scale++));
  }
  for (size_t length = blocks.length - blocks.skip; steps > 0; length = blocks.length) {
    const F32 scales = splat_float(*scale++);
    for (; length > 0 && steps > 0; --steps, length -= kBothVectors) step(scales);
  }
}

template <class Result, class Source>
void multiply_decoded(const Source& source, Run run, BlockScales blocks, float global_scale,
                      bool exact) {
  using Out = typename Result::Bits;
  if constexpr (std::is_same_v<Result, Bfloat16>) {
    if (exact) {
      return for_each_decoded<Out>(source, run, blocks, [](Out* out, U16 x, F32 by) {
        store(out, bfloat16_products<true>(x, by, 1));
      });
    }
    for_each_decoded<Out>(source, run, blocks, [=](Out* out, U16 x, F32 by) {
      store(out, bfloat16_products<false>(x, by, global_scale));
    });
  } else {
    for_each_decoded<Out>(source, run, blocks, [=](Out* out, U16 x, F32 by) {
      constexpr std::make_index_sequence<kFloats> kAll;
      const auto values = EvenAndOdd::of(x);
      const F32 even = values.even * by * global_scale, odd = values.odd * by * global_scale;
      store_floats<Result>(out, interleave<0, 1, kFloats>(even, odd, kAll));
      store_floats<Result>(out + kFloats, interleave<1, 1, kFloats>(even, odd, kAll));
    });
  }
}

inline size_t decode_and_multiply(const Format& format, Dtype result, Run run, BlockScales blocks,
                                  float global_scale, Products products) {
  const bool whole_steps =
      (blocks.length | blocks.skip) % kBothVectors == 0 ||
      (blocks.length == kFloats && blocks.skip == 0) ||
      (blocks.length > kBothVectors && blocks.skip + run.count <= blocks.length);
  if (!whole_steps || !products.in_range || !NarrowDecoder<Bfloat16>::serves(format)) return 0;
  with_layout(result, [&](auto layout) {
    const auto from = [&](const auto& source) {
      multiply_decoded<decltype(layout)>(source, run, blocks, global_scale, products.exact);
    };
    format.bits == 4 ? from(FromNibbles(format)) : from(FromBytes{NarrowDecoder<Bfloat16>(format)});
  });
  return run.count - run.count % kBothVectors;
}

}  // namespace lowbit::LOWBIT_ISA
