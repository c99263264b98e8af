// One optimizer step for whole contiguous parameters, in place, on many threads.
#pragma once

#include <vector>

#include "kernels/optimizers/kernels.h"
#include "parallel.h"

namespace lowbit {

// A parameter, or a shard of one: that lies in the random stream in runs of `length` elements,
// which start `stride` apart. A run is whole rows of blocks.
struct Shard {
  Parameter parameter;
  uint64_t length, stride;
};

// Steps them in turn. Throws std::invalid_argument, having written nothing, if one makes no sense.
void step(const AdamRule& rule, const std::vector<Shard>& shards, const ParallelFor& threads);
void step(const SgdRule& rule, const std::vector<Shard>& shards, const ParallelFor& threads);
void step(const OptaxAdamRule& rule, const std::vector<Shard>& shards, const ParallelFor& threads);

}  // namespace lowbit
