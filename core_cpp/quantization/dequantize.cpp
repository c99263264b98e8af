#include <cmath>

#include "pages.h"
#include "quantization/quantize.h"
#include "quantization/tiling.h"

namespace lowbit {
namespace {

using Codes = Padded<uint8_t, kScaledPiece>;

// What is known of a tile's scales.
struct Scaling {
  float global_scale;
  Products products;
  const ProductTables* tables;  // Null if there are none for it.
  const uint8_t* numbers;       // Of each block's table.
};

// Where it can, it looks products up in a table for each scale: one for every code of 8-bit scales,
// or else one for each of a tile's long blocks. Otherwise it multiplies.
class Dequantizer {
 public:
  Dequantizer(const Plan& plan, const Grid& grid, const Parts& in, void* out)
      : plan_(plan), tiling_(plan, grid), grid_(tiling_.grid()), in_(in), out_(out) {
    const bool to_halves = plan.bits() == 4
                               ? size_of(plan.floats) == 2
                               : plan.floats == Dtype::kBfloat16 && !plan.rule.has_global_scale;
    suits_tables_ = to_halves && plan.bits() >= 4 && plan.bits() <= 8 &&
                    format_.mantissa_bits <= 3 && (plan.bits() == 4 || format_.max_code >= 15) &&
                    tiling_.piece_rows() == 1 && !tiling_.has_short_blocks() &&
                    grid.elements() >= 4 * kScaledPiece;
    has_all_tables_ = suits_tables_ && plan.scale_bytes() == 1 &&
                      (grid.examples == 1 || !plan.rule.has_global_scale);
    if (!suits_tables_) return;
    const FloatMode mode;
    std::iota(numbers_, numbers_ + 256, 0);
    plan.decode_elements({numbers_, elements_, 16, false}, {});
    for (size_t i = 1; i < 256; ++i) std::memcpy(elements_[i], elements_[0], sizeof elements_[0]);
    if (!has_all_tables_) return;
    Padded<float, 256> scales;
    plan.decode_scales({numbers_, scales.items, 256, false}, {});
    fill(all_tables_, scales.items, 256, global_scale_of(0), {false, false, plan.floats_max, 0});
  }

  void run(const ParallelFor& threads) const {
    // The tables of 4-bit codes are complete, so no scale needs a look.
    const bool only_tables = has_all_tables_ && plan_.bits() == 4 && !grid_.one_block() &&
                             grid_.columns % 32 == 0 &&
                             (grid_.block_columns == 16 || grid_.block_columns % 32 == 0);
    tiling_.for_each_tile(threads,
                          [&](const Tile& tile) { only_tables ? look_up(tile) : decode(tile); });
  }

 private:
  float global_scale_of(int64_t example) const {
    return plan_.rule.has_global_scale ? float_at(in_.global_scales, example) : 1;
  }

  void fill(ProductTables& tables, const float* scales, size_t count, float global_scale,
            Products products) const {
    kernels_.multiply(Dtype::kBfloat16, plan_.floats, {elements_, tables, count * 16, false},
                      {scales, 16, 0}, global_scale, products);
  }

  void look_up(const Tile& tile) const {
    const BlockTables blocks{all_tables_, bytes_at(in_.scales, tile.block),
                             size_t(grid_.block_columns), 0};
    for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
      const int64_t at = row * grid_.columns + tile.column;
      const Run run{bytes_at(in_.codes, at / 2), bytes_at(out_, at * 2), size_t(tile.columns),
                    false};
      kernels_.look_up_products(format_, run, blocks);
    }
  }

  void decode(const Tile& tile) const {
    Padded<float, kMostBlocks> scales;
    const uint8_t* stored = bytes_at(in_.scales, tile.block * plan_.scale_bytes());
    decode_scales(plan_, stored, tile.blocks, scales.items);
    const Extremes sizes = kernels_.extremes(scales.items, tile.blocks);
    const float global_scale = global_scale_of(tile.example);
    const float top = plan_.rule.element_max * sizes.largest * std::abs(global_scale);
    // No element but zero is below 2^-64.
    const bool all_normal = sizes.least >= 0x1p-62f, in_range = top <= plan_.floats_max;
    const bool exact = all_normal && plan_.scale_kind == ScaleKind::kPowerOfTwo;
    Scaling scaling{
        global_scale, {exact, in_range, plan_.floats_max, sizes.largest}, nullptr, stored};

    alignas(64) ProductTables of_blocks;
    if (suits_tables_ && (plan_.bits() == 4 || (all_normal && in_range))) {
      if (has_all_tables_) {
        scaling.tables = &all_tables_;
      } else if (tile.blocks <= 256 && tile.blocks * 128 <= tile.rows * tile.columns) {
        fill(of_blocks, scales.items, tile.blocks, global_scale, scaling.products);
        scaling.tables = &of_blocks, scaling.numbers = numbers_;
      }
    }
    tiling_.for_each_piece(tile, scales.items, false,
                           [&](const Piece& piece) { decode(piece, scaling, scales.items); });
  }

  // Each way takes what it can from the start, and leaves the rest to the next.
  void decode(Piece piece, const Scaling& scaling, const float* first_scale) const {
    Run run{bytes_at(in_.codes, piece.code_byte),
            bytes_at(out_, piece.element * size_of(plan_.floats)), piece.count, false};
    BlockScales& blocks = piece.scales;
    const auto is_finished_by = [&](size_t done, size_t bits) {
      if (done == 0 || done == run.count) return done > 0;
      run = {bytes_at(run.in, done * bits / 8), bytes_at(run.out, done * size_of(plan_.floats)),
             piece.count -= done, false};
      blocks.values += (blocks.skip + done) / blocks.length;
      blocks.skip = (blocks.skip + done) % blocks.length;
      return false;
    };
    const auto is_looked_up = [&](size_t bits) {
      if (!scaling.tables) return false;
      const BlockTables tables{*scaling.tables, scaling.numbers + (blocks.values - first_scale),
                               blocks.length, blocks.skip};
      return is_finished_by(kernels_.look_up_products(format_, run, tables), bits);
    };

    if (plan_.bits() == 4 && is_looked_up(4)) return;
    Codes unpacked;
    if (plan_.bits() < 8) run.in = unpack(bytes_at(run.in, 0), piece, unpacked);
    if (plan_.bits() != 4 && is_looked_up(8)) return;
    const size_t done = kernels_.decode_and_multiply(format_, plan_.floats, run, blocks,
                                                     scaling.global_scale, scaling.products);
    if (is_finished_by(done, 8)) return;
    alignas(64) uint32_t values[kScaledPiece];
    plan_.decode_elements({run.in, values, run.count, false}, {});
    kernels_.multiply(plan_.decode_elements.result, plan_.floats,
                      {values, run.out, run.count, false}, blocks, scaling.global_scale,
                      scaling.products);
  }

  const uint8_t* unpack(const uint8_t* stream, const Piece& piece, Codes& codes) const {
    const auto unpack_run = kernels<PackingKernels>().unpack;
    const int64_t columns = grid_.columns, padded = tiling_.padded_columns();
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
  const Format& format_ = plan_.decode_elements.encoding.format;
  const Tiling tiling_;
  const Grid& grid_;
  const Parts& in_;
  void* out_;
  bool suits_tables_, has_all_tables_;
  uint8_t numbers_[256];
  alignas(64) ProductTables elements_, all_tables_;  // The first as if every scale were 1.
};

}  // namespace

void dequantize(const Plan& plan, const Grid& grid, const Parts& in, void* out,
                const ParallelFor& threads) {
  ask_for_huge_pages(out, grid.elements() * size_of(plan.floats));
  Dequantizer(plan, grid, in, out).run(threads);
}

}  // namespace lowbit
