#include "bindings/xla/ffi.h"
#include "quantization/quantize.h"

namespace lowbit {
namespace {

using Words = ffi::Span<const int32_t>;
using Sizes = ffi::Span<const int64_t>;

void* data_of(const ffi::AnyBuffer& buffer, int64_t bytes) {
  if (buffer.size_bytes() != size_t(bytes)) {
    throw std::invalid_argument("lowbit's quantization got buffers that do not fit its plan");
  }
  return buffer.untyped_data();
}

// In a scheme without global scales, their buffer is ignored.
Parts parts_of(const Plan& plan, const Grid& grid, const ffi::AnyBuffer& codes,
               const ffi::AnyBuffer& scales, const ffi::AnyBuffer& global_scales) {
  return {data_of(codes, grid.all_rows() * plan.code_bytes(grid.columns)),
          data_of(scales, grid.blocks() * plan.scale_bytes()),
          plan.rule.has_global_scale ? data_of(global_scales, grid.examples * 4) : nullptr};
}

// `keys` holds the high and the low word of each example's key. `peaks` may be empty.
ffi::Error handle_quantize(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::AnyBuffer keys,
                           ffi::AnyBuffer peaks, ffi::Result<ffi::AnyBuffer> codes,
                           ffi::Result<ffi::AnyBuffer> scales,
                           ffi::Result<ffi::AnyBuffer> global_scales, Spare, Words words,
                           Sizes sizes) {
  return run_on(pool, [&](const ParallelFor& threads) {
    const Plan plan = Plan::from_words(words.begin(), words.size());
    const Grid grid = Grid::from_sizes({sizes.begin(), sizes.end()});
    const auto* key = static_cast<const uint32_t*>(data_of(keys, grid.examples * 8));
    std::vector<Stream> streams(grid.examples);
    for (Stream& stream : streams) stream = {uint64_t{key[0]} << 32 | key[1], 0}, key += 2;
    Whole whole;
    if (peaks.size_bytes() > 0) {
      whole.largest = static_cast<const uint32_t*>(data_of(peaks, grid.examples * 4));
    }
    quantize(plan, grid, data_of(x, grid.elements() * size_of(plan.floats)), streams.data(),
             parts_of(plan, grid, *codes, *scales, *global_scales), threads, whole);
  });
}

ffi::Error handle_dequantize(ffi::ThreadPool pool, ffi::AnyBuffer codes, ffi::AnyBuffer scales,
                             ffi::AnyBuffer global_scales, ffi::Result<ffi::AnyBuffer> out, Spare,
                             Words words, Sizes sizes) {
  return run_on(pool, [&](const ParallelFor& threads) {
    const Plan plan = Plan::from_words(words.begin(), words.size());
    const Grid grid = Grid::from_sizes({sizes.begin(), sizes.end()});
    dequantize(plan, grid, parts_of(plan, grid, codes, scales, global_scales),
               data_of(*out, grid.elements() * size_of(plan.floats)), threads);
  });
}

XLA_FFI_DEFINE_HANDLER(kQuantize, handle_quantize,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>()
                           .Attr<Words>("plan")
                           .Attr<Sizes>("grid"));

XLA_FFI_DEFINE_HANDLER(kDequantize, handle_dequantize,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>()
                           .Attr<Words>("plan")
                           .Attr<Sizes>("grid"));

const XlaHandler kQuantizeHandler("lowbit_quantize", kQuantize);
const XlaHandler kDequantizeHandler("lowbit_dequantize", kDequantize);

}  // namespace
}  // namespace lowbit
