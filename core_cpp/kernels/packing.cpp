// Codes of under 8 bits to a little-endian bit stream and back. Eight codes fill whole bytes.
#include "kernels/packing.h"

#include "simd/simd.h"

namespace lowbit::LOWBIT_ISA {
namespace {

// `bits` ones at the bottom of each group of `period` bits.
constexpr uint64_t low_bits_of_each(size_t period, size_t bits) {
  return (period == 64 ? 1 : ~uint64_t{0} / ((uint64_t{1} << period) - 1)) *
         ((uint64_t{1} << bits) - 1);
}

LOWBIT_INLINE void pack_any(size_t bits, uint8_t* codes, size_t count, uint8_t* stream) {
  if (bits == 4) {
    const auto joined = [](const uint8_t* from) { return (U16)load<U8>(from) * 0x0110; };
    constexpr size_t kStep = 2 * kVectorBytes;
    for (; count >= kStep; count -= kStep, codes += kStep, stream += kVectorBytes) {
      store(stream, high_bytes(joined(codes), joined(codes + kVectorBytes)));
    }
  }
  store(codes + count, U8{});
  const uint64_t masks[] = {low_bits_of_each(16, bits), low_bits_of_each(32, 2 * bits),
                            low_bits_of_each(64, 4 * bits)};
  for (size_t at = 0; at < count; at += kVectorBytes) {
    U64 v = (U64)load<U8>(codes + at);
    for (size_t i = 0; i < 3; ++i) v = (v & masks[i]) | (v & ~masks[i]) >> ((8 - bits) << i);
    store(codes + at, (U8)v);
  }
  size_t left = (count * bits + 7) / 8;
#pragma GCC unroll 4
  for (; left >= 8; left -= bits, codes += 8, stream += bits) std::memcpy(stream, codes, 8);
  for (size_t i = 0; i < left; ++i) stream[i] = codes[i / bits * 8 + i % bits];
}

// Three bytes to each 32-bit lane: first twelve to each 128-bit column, and then within it.
template <size_t... kWord, size_t... kByte>
LOWBIT_INLINE U32 in_threes(U8 bytes, std::index_sequence<kWord...>,
                            std::index_sequence<kByte...>) {
  const U8 columns = (U8)shuffle<(kWord - kWord / 4)...>((U32)bytes, (U32)bytes);
  return (U32)shuffle<(kByte - kByte % 16 / 4)...>(columns, columns);
}

LOWBIT_INLINE void unpack_any(size_t bits, const uint8_t* stream, size_t count, uint8_t* codes) {
  if (bits == 4) {
    for (; count >= kVectorBytes; count -= kVectorBytes, codes += kVectorBytes) {
      const U16 both = load<U16>(stream);
      store(codes, (U8)((both | both << 4) & 0x0F0F));
      stream += kLanes<U16>;
    }
  }
  if (bits == 6 && kVectorBytes > 16) {  // SSE2 can't shuffle bytes.
    for (; count * 3 / 4 >= kVectorBytes; count -= kVectorBytes, codes += kVectorBytes) {
      const U32 four = in_threes(load<U8>(stream), std::make_index_sequence<kLanes<U32>>{},
                                 std::make_index_sequence<kVectorBytes>{});
      const U32 twos = (four & 0xFFF) | ((four << 4) & 0x0FFF0000);
      store(codes, (U8)((twos & 0x003F003F) | ((twos << 2) & 0x3F003F00)));
      stream += kVectorBytes * 3 / 4;
    }
  }
  uint8_t* eight = codes;
  size_t left = (count * bits + 7) / 8;
#pragma GCC unroll 4
  for (; left >= 8; left -= bits, eight += 8, stream += bits) std::memcpy(eight, stream, 8);
  store(eight, U8{});
  for (size_t i = 0; i < left; ++i) eight[i / bits * 8 + i % bits] = stream[i];
  const uint64_t masks[] = {low_bits_of_each(16, bits), low_bits_of_each(32, 2 * bits),
                            low_bits_of_each(64, 4 * bits)};
  for (size_t at = 0; at < count; at += kVectorBytes) {
    U64 v = (U64)load<U8>(codes + at);
    for (size_t i = 3; i-- > 0;) v = (v & masks[i]) | ((v >> (bits << i)) & masks[i]) << (8 << i);
    store(codes + at, (U8)v);
  }
}

// With a constant width, the loops unroll and the shifts take no register.
void pack(size_t bits, uint8_t* codes, size_t count, uint8_t* stream) {
  bits == 6 ? pack_any(6, codes, count, stream) : pack_any(bits, codes, count, stream);
}

void unpack(size_t bits, const uint8_t* stream, size_t count, uint8_t* codes) {
  bits == 6 ? unpack_any(6, stream, count, codes) : unpack_any(bits, stream, count, codes);
}

constexpr PackingKernels kPacking = {pack, unpack};

}  // namespace
}  // namespace lowbit::LOWBIT_ISA

const lowbit::PackingKernels lowbit::PackingKernels::LOWBIT_ISA = lowbit::LOWBIT_ISA::kPacking;
