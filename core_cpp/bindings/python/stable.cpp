#include <stdexcept>

#include "bindings/python/module.h"
#include "stable/operations.h"

namespace lowbit {
namespace {

// One operation on operands of fixed shapes.
class StableKernel {
 public:
  // An elementwise operation has the sizes of its result and its two operands. A product has those
  // of ProductShape, and then the batch, row and column strides of each side.
  StableKernel(int32_t operation, bool wide, const py::tuple& sizes)
      : operation_(operation), wide_(wide), sizes_(integers(sizes)) {
    if (operation < 0 || operation > kMatmul || sizes_.size() != (operation == kMatmul ? 10 : 3)) {
      throw std::invalid_argument("StableKernel got sizes that do not suit its operation");
    }
  }

  // Each array is the address of its mantissas, then that of its exponents or 0.
  bool run(uintptr_t a, uintptr_t a_exponents, uintptr_t b, uintptr_t b_exponents, uintptr_t out,
           uintptr_t out_exponents, const Threads& threads) const {
    const auto typed = [&](auto zero) {
      using T = decltype(zero);
      return run_on<T>({reinterpret_cast<T*>(a), reinterpret_cast<int32_t*>(a_exponents)},
                       {reinterpret_cast<T*>(b), reinterpret_cast<int32_t*>(b_exponents)},
                       {reinterpret_cast<T*>(out), reinterpret_cast<int32_t*>(out_exponents)},
                       threads.parallel_for);
    };
    return wide_ ? typed(0.0) : typed(0.0f);
  }

 private:
  template <class T>
  bool run_on(Numbers<T> a, Numbers<T> b, Results<T> out, const ParallelFor& threads) const {
    const int64_t* const n = sizes_.data();
    const int64_t work = operation_ == kMatmul ? n[0] * n[1] * n[2] * n[3] : n[0];
    const bool binary = operation_ > static_cast<int32_t>(Elementwise::kToPlain);
    if (work > 0 && (!a.mantissas || !out.mantissas || (binary && !b.mantissas))) {
      throw std::invalid_argument("got an array that has elements but no memory to hold them");
    }
    const WithoutGil released(operation_ == kMatmul ? work / 16 : work);
    if (operation_ == kMatmul) {
      return matmul<T>({n[0], n[1], n[2], n[3]}, {{a, n[5], n[6]}, n[4]}, {{b, n[8], n[9]}, n[7]},
                       out, threads);
    }
    return elementwise<T>(static_cast<Elementwise>(operation_), {a, n[1]}, {b, n[2]}, out, work,
                          threads);
  }

  int32_t operation_;
  bool wide_;
  std::vector<int64_t> sizes_;
};

const Bindings kStableBindings([](py::module_& module) {
  py::class_<StableKernel>(module, "StableKernel")
      .def(py::init<int32_t, bool, const py::tuple&>())
      .def("run", &StableKernel::run);
});

}  // namespace
}  // namespace lowbit
