// Compiled once for each instruction set: see CMakeLists.txt.
#include "kernels/quantization/kernels.h"

#include "kernels/quantization/measure.h"
#include "kernels/quantization/scaling.h"

namespace lowbit::LOWBIT_ISA {
namespace {

void measure(Dtype dtype, const void* in, size_t count, size_t block, uint32_t* maxima) {
  with_layout(dtype, [&](auto layout) {
    using F = decltype(layout);
    Maxima<F>::raise(static_cast<const typename F::Bits*>(in), count, block, maxima);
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

constexpr QuantizationKernels kQuantization = {measure,       fit_exponents, fit_scales,
                                               make_divisors, divide_any,    multiply_any};

}  // namespace
}  // namespace lowbit::LOWBIT_ISA

const lowbit::QuantizationKernels lowbit::QuantizationKernels::LOWBIT_ISA =
    lowbit::LOWBIT_ISA::kQuantization;
