#include <stdexcept>

#include "bindings/xla/ffi.h"
#include "stable/operations.h"

namespace lowbit {
namespace {

// Exponents that have no elements stand for none at all.
struct Operand {
  ffi::AnyBuffer mantissas, exponents;

  int64_t count() const { return mantissas.element_count(); }

  template <class T>
  Numbers<T> numbers() const {
    const size_t size = mantissas.element_count(), bytes = exponents.size_bytes();
    if (mantissas.size_bytes() != size * sizeof(T) || (bytes && bytes != size * sizeof(int32_t))) {
      throw std::invalid_argument("lowbit_stable got mantissas and exponents that do not match");
    }
    return {size ? static_cast<const T*>(mantissas.untyped_data()) : nullptr,
            bytes ? static_cast<const int32_t*>(exponents.untyped_data()) : nullptr};
  }

  template <class T>
  Matrices<T> matrices() const {
    const auto shape = mantissas.dimensions();
    return {{numbers<T>(), shape[2], 1}, shape[0] == 1 ? 0 : shape[1] * shape[2]};
  }
};

template <class T>
void run(int32_t operation, Operand a, Operand b, Operand result, const ParallelFor& threads) {
  const Numbers<T> room = result.numbers<T>();
  const Results<T> out{const_cast<T*>(room.mantissas), const_cast<int32_t*>(room.exponents)};
  if (operation == kMatmul) {
    const auto shape = result.mantissas.dimensions();
    matmul<T>({shape[0], shape[1], a.mantissas.dimensions()[2], shape[2]}, a.matrices<T>(),
              b.matrices<T>(), out, threads);
  } else {
    elementwise<T>(static_cast<Elementwise>(operation), {a.numbers<T>(), a.count()},
                   {b.numbers<T>(), b.count()}, out, result.count(), threads);
  }
}

ffi::Error handle_stable(ffi::ThreadPool pool, ffi::AnyBuffer a, ffi::AnyBuffer a_exponents,
                         ffi::AnyBuffer b, ffi::AnyBuffer b_exponents,
                         ffi::Result<ffi::AnyBuffer> out, ffi::Result<ffi::AnyBuffer> out_exponents,
                         Spare, int32_t operation) {
  return run_on(pool, [&](const ParallelFor& threads) {
    const auto typed = a.element_type() == ffi::F64 ? run<double> : run<float>;
    typed(operation, {a, a_exponents}, {b, b_exponents}, {*out, *out_exponents}, threads);
  });
}

XLA_FFI_DEFINE_HANDLER(kStable, handle_stable,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>()
                           .Attr<int32_t>("operation"));

const XlaHandler kStableHandler("lowbit_stable", kStable);

}  // namespace
}  // namespace lowbit
