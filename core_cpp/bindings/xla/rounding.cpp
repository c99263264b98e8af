#include "arrays.h"
#include "bindings/xla/ffi.h"

namespace lowbit {
namespace {

// `words` holds (key high, key low, offset high, offset low) along its last axis, for each example.
void convert_buffers(const Conversion& conversion, ffi::AnyBuffer x, ffi::Buffer<ffi::U32> words,
                     ffi::AnyBuffer out, const ParallelFor& threads) {
  const auto shape = out.dimensions(), examples = words.dimensions();
  const size_t elements = out.element_count();
  if (examples.size() == 0 || examples.back() != 4 ||
      out.size_bytes() != elements * size_of(conversion.result) ||
      (conversion.reads_input() && x.size_bytes() != elements * size_of(conversion.source))) {
    throw std::invalid_argument("lowbit_convert got buffers that do not fit its conversion");
  }
  std::vector<Stream> streams(words.element_count() / 4);
  const uint32_t* word = words.typed_data();
  for (Stream& stream : streams) {
    stream = {uint64_t{word[0]} << 32 | word[1], uint64_t{word[2]} << 32 | word[3]};
    word += 4;
  }
  const auto axes = contiguous_axes(conversion, {shape.begin(), shape.end()},
                                    {examples.begin(), examples.end() - 1});
  convert(conversion, {x.untyped_data(), out.untyped_data(), streams.data(), axes, true}, threads);
}

ffi::Error handle_convert(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::Buffer<ffi::U32> streams,
                          ffi::Result<ffi::AnyBuffer> out, Spare, ffi::Span<const int32_t> words) {
  return run_on(pool, [&](const ParallelFor& threads) {
    convert_buffers(Conversion::from_words(words.begin(), words.size()), x, streams, *out, threads);
  });
}

XLA_FFI_DEFINE_HANDLER(kConvert, handle_convert,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::Buffer<ffi::U32>>()
                           .Ret<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>()
                           .Attr<ffi::Span<const int32_t>>("conversion"));

const XlaHandler kConvertHandler("lowbit_convert", kConvert);

}  // namespace
}  // namespace lowbit
