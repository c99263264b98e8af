#include "packing.h"

#include <algorithm>
#include <cstring>

#include "dispatch.h"
#include "kernels/packing.h"
#include "pages.h"

namespace lowbit {
namespace {

constexpr int64_t kPiece = 4096;     // Codes that pass through a padded buffer at a time.
constexpr int64_t kGrain = 1 << 18;  // Codes that are worth waking a thread for.

int64_t row_bytes(const PackedRows& shape) { return (shape.count * shape.bits + 7) / 8; }

// Calls body(buffer, index of the first code, index of the first packed byte, number of codes).
template <class Body>
void for_each_piece(PackedRows shape, const ParallelFor& threads, Body body) {
  if (shape.rows == 0 || shape.count == 0) return;
  if (shape.count * shape.bits % 8 == 0) shape = {shape.bits, 1, shape.rows * shape.count};
  const int64_t across = (shape.count + kPiece - 1) / kPiece;
  const auto work = [&](int64_t begin, int64_t end) {
    alignas(64) uint8_t buffer[kPiece + kPadding] = {};
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t row = piece / across, at = piece % across * kPiece;
      body(buffer, row * shape.count + at, row * row_bytes(shape) + at / 8 * shape.bits,
           std::min(kPiece, shape.count - at));
    }
  };
  threads(shape.rows * across, kGrain / std::min(kPiece, shape.count), work);
}

}  // namespace

void pack(PackedRows shape, const uint8_t* codes, uint8_t* packed, const ParallelFor& threads) {
  ask_for_huge_pages(packed, shape.rows * row_bytes(shape));
  for_each_piece(shape, threads, [&](uint8_t* buffer, int64_t code, int64_t byte, int64_t count) {
    std::memcpy(buffer, codes + code, count);
    kernels<PackingKernels>().pack(shape.bits, buffer, count, packed + byte);
  });
}

void unpack(PackedRows shape, const uint8_t* packed, uint8_t* codes, const ParallelFor& threads) {
  ask_for_huge_pages(codes, shape.rows * shape.count);
  for_each_piece(shape, threads, [&](uint8_t* buffer, int64_t code, int64_t byte, int64_t count) {
    kernels<PackingKernels>().unpack(shape.bits, packed + byte, count, buffer);
    std::memcpy(codes + code, buffer, count);
  });
}

}  // namespace lowbit
