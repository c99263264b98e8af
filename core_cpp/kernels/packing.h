// The packing of codes, compiled once for each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lowbit {

// How many bytes past its last item a kernel may read or write in a buffer that is called padded.
constexpr size_t kPadding = 128;

// Codes of under 8 bits, one in each byte of a padded buffer that these use up, to and from a bit
// stream. The count is that of the codes.
struct PackingKernels {
  void (*pack)(size_t bits, uint8_t* codes, size_t count, uint8_t* stream);
  void (*unpack)(size_t bits, const uint8_t* stream, size_t count, uint8_t* codes);

  static const PackingKernels avx512, avx2, neon, baseline;
};

}  // namespace lowbit
