#include "arrays.h"
#include "bindings/python/module.h"
#include "packing.h"

namespace lowbit {
namespace {

void run_checked(const Conversion& conversion, Arrays arrays, int64_t elements,
                 const Threads& threads) {
  if (elements > 0 && (!arrays.out || (!arrays.in && conversion.reads_input()) ||
                       (!arrays.streams && conversion.reads_stream()))) {
    throw std::invalid_argument("got an array that has elements but no memory to hold them");
  }
  const WithoutGil released(elements);
  convert(conversion, std::move(arrays), threads.parallel_for);
}

void run_contiguous(const Conversion& conversion, int64_t elements, uintptr_t in, uintptr_t out,
                    bool out_is_new, uint64_t key, uint64_t offset, const Threads& threads) {
  const Stream stream{key, offset};
  run_checked(conversion,
              {reinterpret_cast<const void*>(in), reinterpret_cast<void*>(out), &stream,
               contiguous_axes(conversion, {elements}, {}), out_is_new},
              elements, threads);
}

// A function from a contiguous array, a key and an offset to a new array. It calls a framework's
// functions from here, which spares a small array a tenth of its time.
py::cpp_function of_arrays(const Conversion& conversion, py::object size, py::object address,
                           py::object empty_like, py::object threads) {
  return py::cpp_function([=](py::handle x, uint64_t key, uint64_t offset) {
    const py::object result = empty_like(x);
    const auto elements = size(x).cast<int64_t>();
    const auto in = address(x).cast<uintptr_t>(), out = address(result).cast<uintptr_t>();
    if (in && out && elements < WithoutGil::kWorthIt) {  // Too few for tiles and threads.
      conversion({reinterpret_cast<const void*>(in), reinterpret_cast<void*>(out), size_t(elements),
                  false},
                 {key, offset});
    } else {
      run_contiguous(conversion, elements, in, out, true, key, offset, threads().cast<Threads>());
    }
    return result;
  });
}

// The strides of `in` and `out` are in bytes, or else in elements. `streams` is the address of a
// (key, offset) pair of uint64 for each of the `examples`. `index_strides`, if there are any, place
// the last axes in a larger array of which this one is a shard.
void run_strided(const Conversion& conversion, const py::tuple& shape, uintptr_t in,
                 const py::tuple& in_strides, uintptr_t out, const py::tuple& out_strides,
                 bool strides_in_bytes, bool out_is_new, uintptr_t streams,
                 const py::tuple& examples, const py::tuple& index_strides,
                 const Threads& threads) {
  Arrays arrays{reinterpret_cast<const void*>(in), reinterpret_cast<void*>(out),
                reinterpret_cast<const Stream*>(streams),
                contiguous_axes(conversion, integers(shape), integers(examples)), out_is_new};
  const int64_t in_unit = strides_in_bytes ? 1 : size_of(conversion.source);
  const int64_t out_unit = strides_in_bytes ? 1 : size_of(conversion.result);
  int64_t elements = 1;
  for (size_t i = 0; i < shape.size(); ++i) {
    Axis& axis = arrays.axes[i];
    axis.in_stride = in_strides[i].cast<int64_t>() * in_unit;
    axis.out_stride = out_strides[i].cast<int64_t>() * out_unit;
    if (i >= examples.size() && !index_strides.empty()) {
      axis.index_stride = index_strides[i - examples.size()].cast<uint64_t>();
    }
    elements *= axis.size;
  }
  run_checked(conversion, std::move(arrays), elements, threads);
}

void repack(bool packing, int64_t bits, int64_t rows, int64_t count, uintptr_t in, uintptr_t out,
            const Threads& threads) {
  const WithoutGil released(rows * count);
  (packing ? pack : unpack)({bits, rows, count}, reinterpret_cast<const uint8_t*>(in),
                            reinterpret_cast<uint8_t*>(out), threads.parallel_for);
}

const Bindings kRoundingBindings([](py::module_& module) {
  py::class_<Conversion>(module, "Conversion")
      .def(py::init([](const std::vector<int32_t>& words) {
        return Conversion::from_words(words.data(), words.size());
      }))
      .def("run", run_strided)
      .def("of_arrays", of_arrays)
      .def("run_contiguous", run_contiguous);
  module.def("repack", repack);
});

}  // namespace
}  // namespace lowbit
