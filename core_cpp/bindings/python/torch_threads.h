// torch's intra-op pool, through its stable C ABI: the extension does not link against torch.
#pragma once

#include <stdexcept>

#include "parallel.h"

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#endif

namespace lowbit {

// OpenMP orders a loop's start and end where ThreadSanitizer can't see it. These tell it.
#ifdef __SANITIZE_THREAD__
inline void happens_before(void* event) { __tsan_release(event); }
inline void happens_after(void* event) { __tsan_acquire(event); }
#else
inline void happens_before(void*) {}
inline void happens_after(void*) {}
#endif

// `address` is that of torch_parallel_for, which torch exports from version 2.10.
inline ParallelFor on_torch_threads(uintptr_t address) {
  using Callback = void (*)(int64_t begin, int64_t end, void* context);
  using TorchParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, Callback, void*);
  return [address](int64_t count, int64_t grain, const Work& work) {
    struct Loop {
      const Work& work;
      char start, end;  // Events, known by their addresses.
    } loop{work, 0, 0};
    const Callback callback = [](int64_t begin, int64_t end, void* context) {
      Loop* const shared = static_cast<Loop*>(context);
      happens_after(&shared->start);
      shared->work(begin, end);
      happens_before(&shared->end);
    };
    const auto parallel_for = reinterpret_cast<TorchParallelFor>(address);
    happens_before(&loop.start);
    const int32_t status = parallel_for(0, count, grain, callback, &loop);
    happens_after(&loop.end);
    if (status != 0) throw std::runtime_error("torch's thread pool failed to run lowbit's kernel");
  };
}

}  // namespace lowbit
