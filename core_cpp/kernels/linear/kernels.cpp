// Compiled once for each instruction set: see CMakeLists.txt.
#include "kernels/linear/kernels.h"

#include "kernels/linear/products.h"

namespace lowbit::LOWBIT_ISA {
namespace {

constexpr bool kManyRegisters = kFloats == 16;
constexpr int kRowsAtOnce = kManyRegisters ? 4 : 2;  // More would not stay in registers.

template <size_t... kLane>
LOWBIT_INLINE F32 in_turns(F32 x, std::index_sequence<kLane...>) {
  return shuffle<(kLane % 2 * kFloats / 2 + kLane / 2)...>(x, x);
}

template <size_t... kLane>
LOWBIT_INLINE F32 in_order(F32 x, std::index_sequence<kLane...>) {
  return shuffle<(kLane % (kFloats / 2) * 2 + kLane / (kFloats / 2))...>(x, x);
}

// Where the vector that starts at `column` lies in a tile.
LOWBIT_INLINE int64_t place(int64_t column, int64_t token, int64_t tokens) {
  return (column / kPair * tokens + token) * kPair + column % kPair;
}

void arrange(Decoding decoding, Dtype dtype, const void* in, int64_t count, int64_t token,
             int64_t tokens, float* tile) {
  with_layout(dtype, [&](auto layout) {
    using F = decltype(layout);
    using Bits = typename F::Bits;
    for (int64_t at = 0; at < count; at += kFloats) {
      const Bits* from = static_cast<const Bits*>(in) + at;
      Bits last[kFloats] = {};
      if (count - at < int64_t{kFloats}) {
        std::memcpy(last, static_cast<const void*>(from), (count - at) * sizeof(Bits));
        from = last;
      }
      const F32 x = load_floats<F>(from);
      store(tile + place(at, token, tokens),
            takes_turns(decoding) ? in_turns(x, std::make_index_sequence<kFloats>{}) : x);
    }
  });
}

void collect(Decoding decoding, const float* tile, int64_t count, int64_t token, int64_t tokens,
             float* sums) {
  for (int64_t at = 0; at < count; at += kFloats) {
    F32 x = load<F32>(tile + place(at, token, tokens));
    if (takes_turns(decoding)) x = in_order(x, std::make_index_sequence<kFloats>{});
    store(sums + at, load<F32>(sums + at) + x);
  }
}

bool finish(const float* sums, int64_t count, Dtype dtype, void* out) {
  U32 largest{};
  with_layout(dtype, [&](auto layout) {
    using F = decltype(layout);
    using Bits = typename F::Bits;
    for (int64_t at = 0; at < count; at += kFloats) {
      const F32 x = load<F32>(sums + at);
      largest = max(largest, (U32)x & Float32::kMagnitude);
      Bits *to = static_cast<Bits*>(out) + at, last[kFloats];
      const bool whole = count - at >= int64_t{kFloats};
      store_floats<F>(whole ? to : last, x);
      if (!whole) std::memcpy(static_cast<void*>(to), last, (count - at) * sizeof(Bits));
    }
  });
  return !any((U16)(largest >= Float32::kInf));
}

void multiply_any(const PackedMatrix& m, int64_t begin, int64_t end, const float* tile,
                  int64_t tokens, float* sums, int64_t stride) {
  with_decoder(m, [&](auto decoder) {
    if (tokens == 1) return multiply<kRowsAtOnce, 1>(m, decoder, begin, end, tile, sums, stride);
    if (tokens == 2) return multiply<kRowsAtOnce, 2>(m, decoder, begin, end, tile, sums, stride);
    if constexpr (kManyRegisters) {
      if (tokens == 8) return multiply<3, 8>(m, decoder, begin, end, tile, sums, stride);
    }
    multiply<kRowsAtOnce, 4>(m, decoder, begin, end, tile, sums, stride);
  });
}

void multiply_any_transposed(const PackedMatrix& m, int64_t begin, int64_t end, const float* x,
                             int64_t stride, int64_t tokens, float* tile) {
  with_decoder(m, [&](auto decoder) {
    if (tokens == 1) return multiply_transposed<4, 1>(m, decoder, begin, end, x, stride, tile);
    multiply_transposed<4, 4>(m, decoder, begin, end, x, stride, tile);
  });
}

constexpr LinearKernels kLinear = {kManyRegisters ? 8 : 4,
                                   FourBitDecoder::tabulate,
                                   arrange,
                                   multiply_any,
                                   multiply_any_transposed,
                                   collect,
                                   finish};

}  // namespace
}  // namespace lowbit::LOWBIT_ISA

const lowbit::LinearKernels lowbit::LinearKernels::LOWBIT_ISA = lowbit::LOWBIT_ISA::kLinear;
