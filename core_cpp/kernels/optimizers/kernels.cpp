// Compiled once for each instruction set: see CMakeLists.txt.
#include "kernels/optimizers/kernels.h"

#include "kernels/optimizers/update.h"
#include "kernels/optimizers/update_blocks.h"

namespace lowbit::LOWBIT_ISA {
namespace {

struct Adam : AdamRule {
  static constexpr bool kGivesSteps = false;

  template <size_t kMoments>
  LOWBIT_INLINE F32 apply(F32 weights, F32 gradients, F32* moments) const {
    gradients *= gradient_factor;
    const F32 first = moments[0] = moments[0] * beta1 + gradients * rest1;
    F32 second = moments[1] = moments[1] * beta2 + gradients * rest2 * gradients;
    if constexpr (kMoments == 3) {  // As integers, so that NaN is the largest.
      second = moments[2] = (F32)max((U32)second, (U32)moments[2]);
    }
    return weights * kept - first * step_size / (square_root(second) * root_correction + eps);
  }
};

struct Sgd : SgdRule {
  static constexpr bool kGivesSteps = false;
  bool decays = weight_decay != 0, looks_ahead = look_ahead != 0;
  // A step is so short that products with 1 would take a tenth of it.
  bool is_plain = gradient_factor == 1 && rest == 1 && !looks_ahead;

  template <size_t kMoments>
  LOWBIT_INLINE F32 apply(F32 weights, F32 gradients, F32* moments) const {
    if (!is_plain) gradients *= gradient_factor;
    if (decays) gradients += weights * weight_decay;
    if constexpr (kMoments == 1) {
      moments[0] = moments[0] * momentum + (is_plain ? gradients : gradients * rest);
      gradients = !is_plain && looks_ahead ? gradients + moments[0] * look_ahead : moments[0];
    }
    return weights - gradients * step_size;
  }
};

struct OptaxAdam : OptaxAdamRule {
  static constexpr bool kGivesSteps = true;

  template <size_t kMoments>
  LOWBIT_INLINE F32 apply(F32 weights, F32 gradients, F32* moments) const {
    const F32 first = moments[0] = moments[0] * beta1 + gradients * rest1;
    const F32 second = moments[1] = moments[1] * beta2 + gradients * gradients * rest2;
    const F32 root = square_root(second * of_second + eps_root) + eps;
    const F32 direction = (first * of_first + gradients * of_gradient) / root;
    return (direction + weights * weight_decay) * step_size;
  }
};

void adam(const AdamRule& rule, const Parameter& p) {
  if (p.scales[0]) return update_blocks(Adam{rule}, p);
  p.moments[2] ? update<3>(Adam{rule}, p) : update<2>(Adam{rule}, p);
}

void sgd(const SgdRule& rule, const Parameter& p) {
  p.moments[0] ? update<1>(Sgd{rule}, p) : update<0>(Sgd{rule}, p);
}

void optax_adam(const OptaxAdamRule& rule, const Parameter& p) {
  p.scales[0] ? update_blocks(OptaxAdam{rule}, p) : update<2>(OptaxAdam{rule}, p);
}

constexpr OptimizerKernels kOptimizers = {adam, sgd, optax_adam};

}  // namespace
}  // namespace lowbit::LOWBIT_ISA

const lowbit::OptimizerKernels lowbit::OptimizerKernels::LOWBIT_ISA =
    lowbit::LOWBIT_ISA::kOptimizers;
