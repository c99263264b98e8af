#include <array>
#include <cstring>

#include "bindings/python/module.h"
#include "conversion.h"
#include "optimizers/step.h"

namespace lowbit {
namespace {

// `Task` in lowbit/optimizers/_ops.py.
struct StepTask {
  uint64_t dtype, gradient_dtype, count, row, index, length, stride;
  uint64_t weights, moments[kMostMoments], scales[2];
};

Shard shard_of(const StepTask& task, uintptr_t gradients, uint64_t key, const Encoding& float16) {
  const auto at = [](uint64_t address) { return reinterpret_cast<uint8_t*>(address); };
  const Parameter parameter{static_cast<Dtype>(task.dtype),
                            static_cast<Dtype>(task.gradient_dtype),
                            &float16,
                            at(task.weights),
                            at(gradients),
                            at(task.weights),
                            {at(task.moments[0]), at(task.moments[1]), at(task.moments[2])},
                            task.count,
                            {key, task.index},
                            {at(task.scales[0]), at(task.scales[1])},
                            task.row,
                            0};
  return {parameter, task.length, task.stride};
}

// `numbers` are the rule's fields. `tasks` holds a StepTask for each address in `gradients`.
template <class Rule>
void run_steps(const std::array<float, sizeof(Rule) / sizeof(float)>& numbers, uint64_t key,
               const Conversion& to_float16, const std::string& tasks,
               const std::vector<uintptr_t>& gradients, const Threads& threads) {
  if (tasks.size() != gradients.size() * sizeof(StepTask)) {
    throw std::invalid_argument("each of the gradients needs one task");
  }
  Rule rule;
  std::memcpy(&rule, numbers.data(), sizeof rule);
  std::vector<Shard> shards(gradients.size());
  int64_t elements = 0;
  for (size_t i = 0; i < shards.size(); ++i) {
    StepTask task;
    std::memcpy(&task, tasks.data() + i * sizeof task, sizeof task);
    shards[i] = shard_of(task, gradients[i], key, to_float16.encoding);
    elements += task.count;
  }
  const WithoutGil released(elements);
  step(rule, shards, threads.parallel_for);
}

const Bindings kOptimizersBindings([](py::module_& module) {
  module.def("adam_steps", run_steps<AdamRule>);
  module.def("sgd_steps", run_steps<SgdRule>);
  module.def("count_steps", [](const std::vector<uintptr_t>& counters) {
    for (const uintptr_t address : counters) *reinterpret_cast<double*>(address) += 1;
  });
});

}  // namespace
}  // namespace lowbit
