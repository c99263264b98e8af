#include "linear/linear.h"

#include "bindings/python/parts.h"

namespace lowbit {
namespace {

// A packed weight at known addresses.
struct PackedWeight {
  Plan plan;
  Grid grid;
  Parts parts;

  // x has so many `elements`. The address `bias` may be 0.
  void multiply(bool transposed, int64_t elements, uintptr_t x, int32_t dtype, uintptr_t bias,
                int32_t bias_dtype, uintptr_t out, const Threads& threads) const {
    const int64_t tokens = elements / (transposed ? grid.rows : grid.columns);
    const Product product{transposed,        tokens,       Dtype(dtype),
                          Dtype(bias_dtype), memory_at(x), reinterpret_cast<const void*>(bias),
                          memory_at(out)};
    const WithoutGil released(grid.elements() * tokens / 16);
    linear(plan, grid, parts, product, threads.parallel_for);
  }
};

const Bindings kLinearBindings([](py::module_& module) {
  py::class_<PackedWeight>(module, "PackedWeight")
      .def(py::init([](const Plan& plan, const py::tuple& sizes, std::vector<uintptr_t> parts) {
        return PackedWeight{plan, Grid::from_sizes(integers(sizes)), parts_at(plan, parts)};
      }))
      .def("multiply", &PackedWeight::multiply);
});

}  // namespace
}  // namespace lowbit
