#include "optimizers/step.h"

#include <algorithm>
#include <stdexcept>
#include <type_traits>

#include "conversion.h"
#include "dispatch.h"
#include "float_mode.h"

namespace lowbit {
namespace {

constexpr size_t kShare = 1 << 14;  // Elements that are worth a thread.

template <class Rule>
bool makes_sense(const Shard& shard) {
  const Parameter& p = shard.parameter;
  const bool has_two_moments = p.moments[0] && p.moments[1];
  const bool blocks_fit = has_two_moments && !p.moments[2] && p.scales[1] && p.row != 0 &&
                          shard.length % p.row == 0 && p.count % p.row == 0;
  return p.dtype >= Dtype::kBfloat16 && p.dtype <= Dtype::kFloat32 &&
         (p.gradient_dtype == p.dtype || p.gradient_dtype == Dtype::kFloat32) && p.weights &&
         p.gradients && p.out && shard.length != 0 &&
         (std::is_same_v<Rule, SgdRule> ? !p.moments[1] : has_two_moments) &&
         (!p.scales[0] || blocks_fit);
}

template <class Rule>
Parameter part_of(const Shard& shard, size_t first, size_t count) {
  Parameter p = shard.parameter;
  const size_t size = size_of(p.dtype), gradient_size = size_of(p.gradient_dtype);
  p.weights = static_cast<const char*>(p.weights) + first * size;
  p.gradients = static_cast<const char*>(p.gradients) + first * gradient_size;
  p.out = static_cast<char*>(p.out) +
          first * (std::is_same_v<Rule, OptaxAdamRule> ? gradient_size : size);
  for (size_t i = 0; i < kMostMoments && p.moments[i]; ++i) {
    const size_t moment_size = p.scales[0] ? 1 : i > 0 && p.moments[2] ? sizeof(float) : size;
    p.moments[i] = static_cast<char*>(p.moments[i]) + first * moment_size;
  }
  if (p.scales[0]) {
    p.column = first % p.row;
    const size_t in_a_row = (p.row - 1) / kScaleBlock + 1;
    for (uint8_t*& scales : p.scales) scales += first / p.row * in_a_row + p.column / kScaleBlock;
    if (p.row % kScaleBlock == 0) p.row = count, p.column = 0;  // The rows' ends cut no block.
  }
  p.count = count;
  p.stream.index += first / shard.length * shard.stride + first % shard.length;
  return p;
}

// Where a thread's share begins: never inside a block.
size_t start_of_share(const Parameter& p, size_t share) {
  const size_t first = std::min(p.count, share * kShare);
  return p.scales[0] ? first - first % p.row % kScaleBlock : first;
}

template <class Rule>
void run(void (*kernel)(const Rule&, const Parameter&), const Rule& rule,
         const std::vector<Shard>& shards, const ParallelFor& threads) {
  for (const Shard& shard : shards) {
    if (shard.parameter.count != 0 && !makes_sense<Rule>(shard)) {
      throw std::invalid_argument("got a parameter that the optimizer's kernel does not take");
    }
  }
  const auto work = [&](const Shard& shard, size_t begin, size_t end) {
    const size_t last = start_of_share(shard.parameter, end);
    for (size_t first = start_of_share(shard.parameter, begin), n; first < last; first += n) {
      n = std::min<size_t>(last - first, shard.length - first % shard.length);
      kernel(rule, part_of<Rule>(shard, first, n));
    }
  };
  const FloatMode mode;
  for (const Shard& shard : shards) {
    const size_t shares = (shard.parameter.count + kShare - 1) / kShare;
    if (shares > 2) {
      threads(shares, 1, [&](int64_t begin, int64_t end) {
        const FloatMode of_this_thread;
        work(shard, begin, end);
      });
    } else if (shares > 0) {
      work(shard, 0, shares);
    }
  }
}

}  // namespace

void step(const AdamRule& rule, const std::vector<Shard>& shards, const ParallelFor& threads) {
  run(kernels<OptimizerKernels>().adam, rule, shards, threads);
}

void step(const SgdRule& rule, const std::vector<Shard>& shards, const ParallelFor& threads) {
  run(kernels<OptimizerKernels>().sgd, rule, shards, threads);
}

void step(const OptaxAdamRule& rule, const std::vector<Shard>& shards, const ParallelFor& threads) {
  run(kernels<OptimizerKernels>().optax_adam, rule, shards, threads);
}

}  // namespace lowbit
