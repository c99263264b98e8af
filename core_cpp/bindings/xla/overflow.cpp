#include <algorithm>

#include "bindings/xla/ffi.h"
#include "overflow/survey.h"

namespace lowbit {
namespace {

// `out` is int32 or int64. It has an answer for each example, which the first axes of `x` count.
void survey_buffer(const Survey& survey, ffi::AnyBuffer x, ffi::AnyBuffer out,
                   const ParallelFor& threads) {
  const size_t words = survey.answer_size(), examples = out.element_count() / words;
  const bool wide = out.element_type() == ffi::S64;
  if (out.element_count() == 0) return;
  if ((!wide && out.element_type() != ffi::S32) || out.element_count() % words != 0 ||
      x.element_count() % examples != 0 ||
      x.size_bytes() != x.element_count() * survey.element_size()) {
    throw std::invalid_argument("lowbit_survey got buffers that do not fit its question");
  }
  const Span each{int64_t(x.element_count() / examples), survey.element_size()};
  for (size_t i = 0; i < examples; ++i) {
    const char* data = static_cast<const char*>(x.untyped_data()) + i * each.size * each.stride;
    const std::vector<int64_t> answer = survey(data, {each}, threads);
    if (wide) {
      std::copy(answer.begin(), answer.end(),
                static_cast<int64_t*>(out.untyped_data()) + i * words);
    } else {
      std::copy(answer.begin(), answer.end(),
                static_cast<int32_t*>(out.untyped_data()) + i * words);
    }
  }
}

ffi::Error handle_survey(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::Result<ffi::AnyBuffer> out,
                         Spare, ffi::Span<const int64_t> words) {
  return run_on(pool, [&](const ParallelFor& threads) {
    survey_buffer(Survey({words.begin(), words.end()}), x, *out, threads);
  });
}

XLA_FFI_DEFINE_HANDLER(kSurvey, handle_survey,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Arg<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>()
                           .Attr<ffi::Span<const int64_t>>("question"));

const XlaHandler kSurveyHandler("lowbit_survey", kSurvey);

}  // namespace
}  // namespace lowbit
