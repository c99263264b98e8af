// The optimizers' steps, compiled once for each instruction set. Each updates one contiguous run in
// place, on the calling thread, and needs IEEE 754's default float mode.
// lowbit/optimizers/_rules.py is the specification, and names the same numbers.
#pragma once

#include "format.h"

namespace lowbit {

struct AdamRule {
  float gradient_factor, beta1, rest1, beta2, rest2, root_correction, eps, step_size, kept;
};

struct SgdRule {
  float gradient_factor, weight_decay, momentum, rest, look_ahead, step_size;
};

struct OptaxAdamRule {
  float beta1, rest1, beta2, rest2, of_first, of_gradient, of_second, eps_root, eps, weight_decay,
      step_size;
};

constexpr size_t kMostMoments = 3;
constexpr size_t kScaleBlock = 32;  // Elements of an 8-bit moment that share a scale.

// The moments of float32 weights are float32. Those of 16-bit weights are bfloat16, but for
// AMSGrad's two second ones. With `scales` they are codes, as lowbit/optimizers/_blocks.py has
// them.
struct Parameter {
  Dtype dtype;              // bfloat16, float16 or float32.
  Dtype gradient_dtype;     // The same, or float32.
  const Encoding* float16;  // Stochastic rounding to float16.
  const void* weights;
  const void* gradients;
  void* out;  // The weights again. For OptaxAdamRule their updates, in the gradients' dtype.
  void* moments[kMostMoments];  // Those that the rule has no use for are null.
  size_t count;
  Stream stream;
  uint8_t* scales[2];
  size_t row;     // Blocks start anew after this many elements.
  size_t column;  // The first element's place in its row, which is the start of a block.
};

struct OptimizerKernels {
  // The moments are the first, the second and, for AMSGrad, the largest second.
  void (*adam)(const AdamRule&, const Parameter&);
  // The moment, if there is one, is the momentum.
  void (*sgd)(const SgdRule&, const Parameter&);
  void (*optax_adam)(const OptaxAdamRule&, const Parameter&);

  static const OptimizerKernels avx512, avx2, neon, baseline;
};

}  // namespace lowbit
