#include <cmath>

#include "pages.h"
#include "quantization/quantize.h"
#include "quantization/tiling.h"

namespace lowbit {
namespace {

// Whether these E8M0 scales keep every element, which is at least 2^-64, from 2^-126 up.
bool none_can_underflow(const uint8_t* scales, size_t count) {
  uint8_t least = UINT8_MAX;
  for (size_t i = 0; i < count; ++i) least = std::min(least, scales[i]);
  return least >= 127 - 62;
}

class Dequantizer {
 public:
  Dequantizer(const Plan& plan, const Grid& grid, const Parts& in, void* out)
      : plan_(plan), tiling_(plan, grid), in_(in), out_(out) {}

  void run(const ParallelFor& threads) const {
    tiling_.for_each_tile(threads, [&](const Tile& tile) { decode(tile); });
  }

 private:
  using Codes = Padded<uint8_t, kScaledPiece>;

  void decode(const Tile& tile) const {
    const float global_scale =
        plan_.rule.has_global_scale ? float_at(in_.global_scales, tile.example) : 1;
    Padded<float, kMostBlocks> scales;
    const uint8_t* stored = bytes_at(in_.scales, tile.block * plan_.scale_bytes());
    decode_scales(plan_, stored, tile.blocks, scales.items);
    const bool exact =
        plan_.scale_kind == ScaleKind::kPowerOfTwo && none_can_underflow(stored, tile.blocks);
    const uint32_t largest = largest_in(Dtype::kFloat32, scales.items, tile.blocks);
    const float top = plan_.rule.element_max * float_at(&largest, 0) * std::abs(global_scale);
    const Products products{exact, top <= plan_.floats_max, plan_.floats_max};
    tiling_.for_each_piece(tile, scales.items,
                           [&](const Piece& piece) { decode(piece, global_scale, products); });
  }

  void decode(Piece piece, float global_scale, Products products) const {
    const uint8_t* codes = bytes_at(in_.codes, piece.code_byte);
    uint8_t* out = bytes_at(out_, piece.element * size_of(plan_.floats));
    Codes unpacked;
    const bool stays_packed = plan_.bits() == 4 && piece.rows == 1;
    if (plan_.bits() < 8 && !stays_packed) codes = unpack(codes, piece, unpacked);

    if (plan_.bits() != 4 || stays_packed) {
      const size_t done = kernels_.decode_and_multiply(
          plan_.decode_elements.encoding.format, plan_.floats, {codes, out, piece.count, false},
          piece.scales, global_scale, products);
      if (done == piece.count) return;
      BlockScales& rest = piece.scales;
      rest = {rest.values + (rest.skip + done) / rest.length, rest.length,
              (rest.skip + done) % rest.length};
      piece.count -= done;
      codes += stays_packed ? done / 2 : done;
      out += done * size_of(plan_.floats);
    }
    if (stays_packed) codes = unpack(codes, piece, unpacked);
    alignas(64) uint32_t values[kScaledPiece];
    plan_.decode_elements({codes, values, piece.count, false}, {});
    kernels_.multiply(plan_.decode_elements.result, plan_.floats, {values, out, piece.count, false},
                      piece.scales, global_scale, products);
  }

  const uint8_t* unpack(const uint8_t* stream, const Piece& piece, Codes& codes) const {
    const auto unpack_run = kernels<PackingKernels>().unpack;
    const int64_t columns = tiling_.grid().columns, padded = tiling_.padded_columns();
    if (piece.rows == 1 || padded == columns) {
      unpack_run(plan_.bits(), stream, piece.count, codes.items);
      return codes.items;
    }
    const int64_t bytes = plan_.code_bytes(columns), padded_bytes = plan_.code_bytes(padded);
    Codes spaced;
    if (bytes != padded_bytes) {
      std::memcpy(spaced.items, stream, piece.rows * bytes);
      respace(spaced.items, bytes, codes.items, padded_bytes, bytes, piece.rows);
      stream = codes.items;
    }
    unpack_run(plan_.bits(), stream, piece.rows * padded, spaced.items);
    respace(spaced.items, padded, codes.items, columns, columns, piece.rows);
    return codes.items;
  }

  const QuantizationKernels& kernels_ = kernels<QuantizationKernels>();
  const Plan& plan_;
  const Tiling tiling_;
  const Parts& in_;
  void* out_;
};

}  // namespace

void dequantize(const Plan& plan, const Grid& grid, const Parts& in, void* out,
                const ParallelFor& threads) {
  ask_for_huge_pages(out, grid.elements() * size_of(plan.floats));
  Dequantizer(plan, grid, in, out).run(threads);
}

}  // namespace lowbit
