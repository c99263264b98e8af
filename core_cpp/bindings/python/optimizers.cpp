#include <array>
#include <cstring>

#include "bindings/python/module.h"
#include "conversion.h"
#include "optimizers/step.h"

namespace lowbit {
namespace {

// `numbers` are the rule's fields, and `arrays` the addresses of the weights, the gradients and the
// moments. `place` is the key, the first element's index, and the fields of ShardRows.
template <class Rule>
void run_step(const std::array<float, sizeof(Rule) / sizeof(float)>& numbers, int32_t dtype,
              int32_t gradient_dtype, const Conversion& to_float16,
              const std::vector<uintptr_t>& arrays, size_t count,
              const std::array<uint64_t, 4>& place, const Threads& threads) {
  Rule rule;
  std::memcpy(&rule, numbers.data(), sizeof rule);
  const auto at = [&](size_t i) {
    return i < arrays.size() ? reinterpret_cast<void*>(arrays[i]) : nullptr;
  };
  const Parameter parameter{Dtype{dtype},
                            Dtype{gradient_dtype},
                            &to_float16.encoding,
                            at(0),
                            at(1),
                            {at(2), at(3), at(4)},
                            count,
                            {place[0], place[1]}};
  const WithoutGil released(count);
  step(rule, parameter, {place[2], place[3]}, threads.parallel_for);
}

const Bindings kOptimizersBindings([](py::module_& module) {
  module.def("adam_step", run_step<AdamRule>);
  module.def("sgd_step", run_step<SgdRule>);
});

}  // namespace
}  // namespace lowbit
