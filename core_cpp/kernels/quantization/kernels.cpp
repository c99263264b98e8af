// Compiled once for each instruction set: see CMakeLists.txt.
#include "kernels/quantization/kernels.h"

#include "kernels/quantization/errors.h"
#include "kernels/quantization/fused.h"
#include "kernels/quantization/measure.h"
#include "kernels/quantization/transpose.h"

namespace lowbit::LOWBIT_ISA {
namespace {

void measure(Dtype dtype, const void* in, size_t count, size_t row, size_t block,
             uint32_t* maxima) {
  with_layout(dtype, [&](auto layout) {
    using F = decltype(layout);
    Maxima<F>::raise(static_cast<const typename F::Bits*>(in), count, row, block, maxima);
  });
}

void divide_any(Dtype source, Dtype result, Run run, BlockScales blocks, bool reciprocal) {
  with_layout(source, [&](auto layout) {
    using F = decltype(layout);
    reciprocal ? divide<F, true>(result, run, blocks) : divide<F, false>(result, run, blocks);
  });
}

void multiply_any(Dtype source, Dtype result, Run run, BlockScales blocks, float global_scale,
                  Products products) {
  with_layout(result, [&](auto layout) {
    using Result = decltype(layout);
    if (source == Dtype::kBfloat16)
      return multiply<Bfloat16, Result>(run, blocks, global_scale, products);
    return multiply<Float32, Result>(run, blocks, global_scale, products);
  });
}

bool transpose_any(size_t size, const void* from, size_t pitch, void* to, size_t to_pitch,
                   size_t rows, size_t columns) {
  const auto of = [&](auto zero) {
    using T = decltype(zero);
    return transpose_matrix(static_cast<const T*>(from), pitch, static_cast<T*>(to), to_pitch, rows,
                            columns);
  };
  return size == 2 ? of(uint16_t{}) : size == 4 ? of(uint32_t{}) : of(uint64_t{});
}

void sum_any_errors(const Search& search, Dtype dtype, const void* in, size_t blocks, size_t span,
                    const Candidates& candidates, SearchTable& sums) {
  with_layout(dtype, [&](auto layout) {
    using F = decltype(layout);
    const auto sum = span < kFloats ? sum_errors<F, true> : sum_errors<F, false>;
    sum(search, static_cast<const typename F::Bits*>(in), blocks, span, candidates, sums);
  });
}

constexpr QuantizationKernels kQuantization = {
    measure,        fit_exponents,    fit_scales,
    make_divisors,  extremes,         divide_any,
    multiply_any,   look_up_products, decode_and_multiply,
    spread,         transpose_any,    find_ratios,
    sum_any_errors, pick_best};

}  // namespace
}  // namespace lowbit::LOWBIT_ISA

const lowbit::QuantizationKernels lowbit::QuantizationKernels::LOWBIT_ISA =
    lowbit::LOWBIT_ISA::kQuantization;
