#include "bindings/python/parts.h"

namespace lowbit {
namespace {

// `streams` is the address of a (key, offset) pair of uint64 for each example. `run`, `distance`
// and the address `largest` are the fields of Whole.
void run_quantize(const Plan& plan, const py::tuple& sizes, uintptr_t in, bool transposed,
                  uintptr_t streams, int64_t run, int64_t distance, uintptr_t largest,
                  const std::vector<uintptr_t>& parts, const Threads& threads) {
  const Grid grid = Grid::from_sizes(integers(sizes));
  const void* place = plan.encode_elements.reads_stream() ? memory_at(streams) : nullptr;
  const WithoutGil released(grid.elements());
  quantize(plan, grid, memory_at(in), static_cast<const Stream*>(place), parts_at(plan, parts),
           threads.parallel_for, {run, distance, reinterpret_cast<const uint32_t*>(largest)},
           transposed);
}

uint32_t run_peak(const Plan& plan, const py::tuple& sizes, uintptr_t in, const Threads& threads) {
  const Grid grid = Grid::from_sizes(integers(sizes));
  const WithoutGil released(grid.elements());
  return find_peaks(plan, grid, memory_at(in), threads.parallel_for)[0];
}

void run_dequantize(const Plan& plan, const py::tuple& sizes, const std::vector<uintptr_t>& parts,
                    uintptr_t out, const Threads& threads) {
  const Grid grid = Grid::from_sizes(integers(sizes));
  const WithoutGil released(grid.elements());
  dequantize(plan, grid, parts_at(plan, parts), memory_at(out), threads.parallel_for);
}

const Bindings kQuantizationBindings([](py::module_& module) {
  py::class_<Plan>(module, "Quantization")
      .def(py::init([](const std::vector<int32_t>& words) {
        return Plan::from_words(words.data(), words.size());
      }))
      .def("quantize", run_quantize)
      .def("peak", run_peak)
      .def("dequantize", run_dequantize);
});

}  // namespace
}  // namespace lowbit
