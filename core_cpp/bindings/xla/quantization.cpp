#include "bindings/xla/parts.h"

namespace lowbit {
namespace {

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
