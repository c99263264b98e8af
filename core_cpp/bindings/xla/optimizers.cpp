#include <cstring>

#include "bindings/xla/ffi.h"
#include "conversion.h"
#include "optimizers/step.h"

namespace lowbit {
namespace {

// `state` holds the two moments and, if they are 8-bit codes in rows of `row`, their scales.
// `results` holds the updates, the new state and the spare one.
ffi::Error handle_update(ffi::ThreadPool pool, ffi::Buffer<ffi::F32> numbers,
                         ffi::Buffer<ffi::U32> words, ffi::AnyBuffer weights,
                         ffi::AnyBuffer gradients, ffi::RemainingArgs state,
                         ffi::RemainingRets results, int32_t dtype, int32_t gradient_dtype,
                         int64_t row, ffi::Span<const int32_t> to_float16) {
  return run_on(pool, [&](const ParallelFor& threads) {
    const auto require = [](bool holds) {
      if (!holds) throw std::invalid_argument("lowbit_update got buffers that do not fit");
    };
    const size_t count = weights.element_count();
    require(dtype >= 0 && dtype <= 2 && gradient_dtype >= 0 && gradient_dtype <= 2 && row >= 0 &&
            numbers.size_bytes() == sizeof(OptaxAdamRule) && words.element_count() == 4 &&
            state.size() == (row ? 4 : 2) && results.size() == state.size() + 2);
    const ffi::AnyBuffer updates = *results.get<ffi::AnyBuffer>(0).value();
    require(weights.size_bytes() == count * size_of(Dtype{dtype}) &&
            gradients.size_bytes() == count * size_of(Dtype{gradient_dtype}) &&
            updates.size_bytes() == gradients.size_bytes());

    uint8_t* written[4] = {};
    for (size_t i = 0; i < state.size(); ++i) {
      const ffi::AnyBuffer before = state.get<ffi::AnyBuffer>(i).value();
      const ffi::AnyBuffer after = *results.get<ffi::AnyBuffer>(i + 1).value();
      const size_t bytes = !row    ? weights.size_bytes()
                           : i < 2 ? count
                                   : count / row * ((row - 1) / kScaleBlock + 1);
      require(before.size_bytes() == bytes && after.size_bytes() == bytes);
      written[i] = static_cast<uint8_t*>(after.untyped_data());
      if (written[i] != before.untyped_data())
        std::memcpy(written[i], before.untyped_data(), bytes);
    }

    OptaxAdamRule rule;
    std::memcpy(&rule, numbers.typed_data(), sizeof rule);
    const Conversion conversion = Conversion::from_words(to_float16.begin(), to_float16.size());
    const uint32_t* word = words.typed_data();
    const Parameter parameter{
        Dtype{dtype},
        Dtype{gradient_dtype},
        &conversion.encoding,
        weights.untyped_data(),
        gradients.untyped_data(),
        updates.untyped_data(),
        {written[0], written[1], nullptr},
        count,
        {uint64_t{word[0]} << 32 | word[1], uint64_t{word[2]} << 32 | word[3]},
        {written[2], written[3]},
        static_cast<size_t>(row),
        0};
    step(rule, {{parameter, count, 0}}, threads);
  });
}

XLA_FFI_DEFINE_HANDLER(kUpdate, handle_update,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Arg<ffi::Buffer<ffi::F32>>()
                           .Arg<ffi::Buffer<ffi::U32>>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::AnyBuffer>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attr<int32_t>("dtype")
                           .Attr<int32_t>("gradient_dtype")
                           .Attr<int64_t>("row")
                           .Attr<ffi::Span<const int32_t>>("to_float16"));

const XlaHandler kUpdateHandler("lowbit_update", kUpdate);

}  // namespace
}  // namespace lowbit
