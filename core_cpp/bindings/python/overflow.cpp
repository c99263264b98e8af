#include "bindings/python/module.h"
#include "overflow/survey.h"

namespace lowbit {
namespace {

// `strides` are in bytes, or else in elements.
std::vector<int64_t> run_survey(const Survey& survey, uintptr_t data, const py::tuple& shape,
                                const py::tuple& strides, bool strides_in_bytes,
                                const Threads& threads) {
  const int64_t unit = strides_in_bytes ? 1 : survey.element_size();
  std::vector<Span> axes(shape.size());
  int64_t elements = 1;
  for (size_t i = 0; i < axes.size(); ++i) {
    axes[i] = {shape[i].cast<int64_t>(), strides[i].cast<int64_t>() * unit};
    elements *= axes[i].size;
  }
  if (elements > 0 && data == 0) {
    throw std::invalid_argument("got an array that has elements but no memory to hold them");
  }
  const WithoutGil released(elements / 16);  // An element here takes a fraction of a conversion.
  return survey(reinterpret_cast<const void*>(data), std::move(axes), threads.parallel_for);
}

const Bindings kOverflowBindings([](py::module_& module) {
  py::class_<Survey>(module, "Survey")
      .def(py::init<std::vector<uint64_t>>())
      .def("run", run_survey);
});

}  // namespace
}  // namespace lowbit
