#include "bindings/xla/ffi.h"
#include "training/rotate.h"

namespace lowbit {
namespace {

ffi::Error handle_rotate(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::Buffer<ffi::F32> signs,
                         ffi::ResultBuffer<ffi::F32> out, Spare, ffi::Span<const int64_t> words) {
  return run_on(pool, [&](const ParallelFor& threads) {
    const Rotation plan = Rotation::from_words({words.begin(), words.end()});
    const int64_t lines = plan.matrices * plan.columns;
    if (int64_t(x.size_bytes()) != lines * plan.rows * plan.item_size() ||
        int64_t(signs.element_count()) != plan.matrices * plan.size ||
        int64_t(out->element_count()) != lines * plan.groups() * plan.size) {
      throw std::invalid_argument("lowbit_rotate got buffers that do not fit its plan");
    }
    rotate(plan, x.untyped_data(), signs.typed_data(), out->typed_data(), threads);
  });
}

XLA_FFI_DEFINE_HANDLER(kRotate, handle_rotate,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::Buffer<ffi::F32>>()
                           .Ret<ffi::Buffer<ffi::F32>>()
                           .Ret<ffi::AnyBuffer>()
                           .Attr<ffi::Span<const int64_t>>("plan"));

const XlaHandler kRotateHandler("lowbit_rotate", kRotate);

}  // namespace
}  // namespace lowbit
