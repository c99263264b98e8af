// The arrays of a QTensor, from their addresses.
#pragma once

#include "bindings/python/module.h"
#include "quantization/quantize.h"

namespace lowbit {

inline void* memory_at(uintptr_t address) {
  if (address == 0) throw std::invalid_argument("got an array that has no memory");
  return reinterpret_cast<void*>(address);
}

inline Parts parts_at(const Plan& plan, const std::vector<uintptr_t>& addresses) {
  return {memory_at(addresses.at(0)), memory_at(addresses.at(1)),
          plan.rule.has_global_scale ? memory_at(addresses.at(2)) : nullptr};
}

}  // namespace lowbit
