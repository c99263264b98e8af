// Working memory that is too large for the stack.
#pragma once

#include <cstdint>
#include <memory>

namespace lowbit {

constexpr int64_t kLine = 64;  // Bytes in a cache line.

struct AlignedBuffer {
  std::unique_ptr<char[]> memory;
  char* data;  // At the start of a cache line.

  explicit AlignedBuffer(int64_t bytes)
      : memory(bytes > 0 ? new char[bytes + kLine] : nullptr),
        data(bytes > 0 ? memory.get() + -reinterpret_cast<uintptr_t>(memory.get()) % kLine
                       : nullptr) {}
};

}  // namespace lowbit
