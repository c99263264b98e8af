// What every XLA custom call needs: the pool's threads, and errors in place of exceptions.
#pragma once

#include <exception>

#include "bindings/xla/handlers.h"
#include "parallel.h"
#include "xla/ffi/api/ffi.h"

namespace lowbit {

namespace ffi = xla::ffi;

// A last result that is not written. `launch` in lowbit/jax_backend/_xla.py tells why it is there.
using Spare = ffi::Result<ffi::AnyBuffer>;

// Calls body(const ParallelFor&).
template <class Body>
ffi::Error run_on(ffi::ThreadPool& pool, Body body) {
  try {
    const auto schedule = [&](std::function<void()> task) { pool.Schedule(std::move(task)); };
    body(on_task_pool(pool.num_threads(), schedule));
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(error.what());
  }
}

}  // namespace lowbit
