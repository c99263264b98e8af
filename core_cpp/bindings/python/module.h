// The extension module lowbit._core. It takes raw addresses and trusts them: the Python package
// checks every argument first.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>

#include "parallel.h"

namespace lowbit {

namespace py = pybind11;

// A static one of these adds a capability's functions to the module.
struct Bindings {
  explicit Bindings(void (*bind)(py::module_&));
};

// The threads that the caller lends, as a Python object.
struct Threads {
  ParallelFor parallel_for;
};

// Gives up the GIL while it lives, unless that would cost more than the work on so few elements.
class WithoutGil {
 public:
  static constexpr int64_t kWorthIt = 1 << 12;

  explicit WithoutGil(int64_t elements) {
    if (elements >= kWorthIt) released_.emplace();
  }

 private:
  std::optional<py::gil_scoped_release> released_;
};

inline std::vector<int64_t> integers(const py::tuple& tuple) {
  std::vector<int64_t> values(tuple.size());
  for (size_t i = 0; i < values.size(); ++i) values[i] = tuple[i].cast<int64_t>();
  return values;
}

}  // namespace lowbit
