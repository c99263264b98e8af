// The arrays of a QTensor, from XLA's buffers.
#pragma once

#include "bindings/xla/ffi.h"
#include "quantization/quantize.h"

namespace lowbit {

using Words = ffi::Span<const int32_t>;
using Sizes = ffi::Span<const int64_t>;

inline void* data_of(const ffi::AnyBuffer& buffer, int64_t bytes) {
  if (buffer.size_bytes() != size_t(bytes)) {
    throw std::invalid_argument("lowbit's core got buffers that do not fit its plan");
  }
  return buffer.untyped_data();
}

// In a scheme without global scales, their buffer is ignored.
inline Parts parts_of(const Plan& plan, const Grid& grid, const ffi::AnyBuffer& codes,
                      const ffi::AnyBuffer& scales, const ffi::AnyBuffer& global_scales) {
  return {data_of(codes, grid.all_rows() * plan.code_bytes(grid.columns)),
          data_of(scales, grid.blocks() * plan.scale_bytes()),
          plan.rule.has_global_scale ? data_of(global_scales, grid.examples * 4) : nullptr};
}

}  // namespace lowbit
