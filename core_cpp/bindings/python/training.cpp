#include "bindings/python/module.h"
#include "training/rotate.h"

namespace lowbit {
namespace {

void run_rotate(const std::vector<int64_t>& words, uintptr_t in, uintptr_t signs, uintptr_t out,
                const Threads& threads) {
  const Rotation plan = Rotation::from_words(words);
  if (in == 0 || signs == 0 || out == 0) {
    throw std::invalid_argument("got an array that has no memory");
  }
  const WithoutGil released(plan.matrices * plan.rows * plan.columns);
  rotate(plan, reinterpret_cast<const void*>(in), reinterpret_cast<const float*>(signs),
         reinterpret_cast<float*>(out), threads.parallel_for);
}

const Bindings kTrainingBindings([](py::module_& module) { module.def("rotate", run_rotate); });

}  // namespace
}  // namespace lowbit
