// Cuts an array into tiles that threads can take in any order, and tiles into pieces that fit L1.
//
// A call of a kernel costs as much as a thousand elements do, so short rows are never taken one by
// one. Where their ends show in neither the blocks nor the bytes, they are joined into one long
// row. Otherwise the array is "narrow", and its tiles and pieces hold many whole rows.
#pragma once

#include <algorithm>
#include <numeric>

#include "float_mode.h"
#include "parallel.h"
#include "quantization/buffers.h"

namespace lowbit {

constexpr int64_t kMostBlocks = 1024;       // In a tile.
constexpr int64_t kWorthAThread = 1 << 16;  // Elements

// Whole blocks, or part of an example that is one block. It starts on a whole byte. Its blocks lie
// side by side, unless it holds whole rows.
struct Tile {
  int64_t example;
  int64_t row, rows;  // Counted through the whole array.
  int64_t column, columns;
  int64_t block, blocks;  // Counted in the array of scales.
};

// Part of one row of a tile, or several whole rows.
struct Piece {
  int64_t element;  // Counted through the whole array.
  int64_t code_byte;
  size_t count;
  int64_t rows;
  BlockScales scales;
  int64_t row_in_tile;
};

// Calls work(begin, end) for `count` items of so many `elements` in all, in IEEE 754's default
// float mode.
template <class Body>
void share_out(const ParallelFor& threads, int64_t count, int64_t elements, const Body& body) {
  const auto work = [&](int64_t begin, int64_t end) {
    const FloatMode mode;
    body(begin, end);
  };
  const int64_t shares = elements / kWorthAThread;
  shares < 2 ? work(0, count) : threads(count, (count - 1) / shares + 1, work);
}

class Tiling {
 public:
  Tiling(const Plan& plan, const Grid& grid) : plan_(plan), grid_(joined(plan, grid)) {
    const int64_t side = grid_.one_block() ? 1 : grid_.block_columns;
    const int64_t unit = std::lcm(side, plan.bits() < 8 ? 8 : 1);
    int64_t wanted = kScaledTile;
    if (!grid_.one_block()) {
      wanted = std::min(std::max(wanted / grid_.block_rows, kScaledPiece), kMostBlocks * side);
    }
    width_ = std::max(unit, wanted - wanted % unit);
    height_ = std::max<int64_t>(grid_.block_rows, 1);
    if (grid_.rows > 1 && grid_.columns <= std::min(width_, kScaledPiece / 2)) {
      const int64_t bands = std::min(int64_t{kScaledTile} / (height_ * grid_.columns),
                                     kMostBlocks / grid_.blocks_across());
      height_ *= std::max<int64_t>(bands, 1);
      piece_rows_ = kScaledPiece / padded_columns();
    }
    across_ = (grid_.columns - 1) / width_ + 1;
    down_ = (grid_.rows - 1) / height_ + 1;
  }

  const Grid& grid() const { return grid_; }
  int64_t piece_rows() const { return piece_rows_; }

  // Whether the kernels do better with a copy of the scale for each element.
  bool has_short_blocks() const {
    return grid_.block_columns > 1 && grid_.block_columns < 32 && grid_.block_columns != 16;
  }

  // Whether a call for each row of a piece costs less than such copies do.
  bool suits_rows() const {
    return piece_rows_ > 1 && grid_.columns >= 192 && !grid_.one_block() && !has_short_blocks();
  }

  // The length of a row, with as many more codes as fill its last byte exactly.
  int64_t padded_columns() const {
    const int64_t grain = 8 / std::gcd<int64_t>(std::min<int64_t>(plan_.bits(), 8), 8);
    return (grid_.columns + grain - 1) / grain * grain;
  }

  // Calls body(const Tile&) for each tile, in IEEE 754's default float mode.
  template <class Body>
  void for_each_tile(const ParallelFor& threads, const Body& body) const {
    share_out(threads, count(), grid_.elements(), [&](int64_t begin, int64_t end) {
      for (int64_t number = begin; number < end; ++number) body(tile(number));
    });
  }

  // The same on this thread, which is in that mode already.
  template <class Body>
  void for_each_tile(const Body& body) const {
    for (int64_t number = 0; number < count(); ++number) body(tile(number));
  }

  // Calls body(const Piece&) for each piece of a tile whose blocks have these padded `scales`.
  // If `by_rows`, a piece gets the scales of the tile's first row, and `scales_of_row` the others.
  template <class Body>
  void for_each_piece(const Tile& tile, const float* scales, bool by_rows, const Body& body) const {
    const int64_t length = grid_.one_block() ? kScaledTile : grid_.block_columns;
    const int64_t row_bytes = plan_.code_bytes(grid_.columns);
    Padded<float, kScaledPiece> each;
    for (int64_t done = 0; done < tile.rows; done += piece_rows_) {
      const int64_t row = tile.row + done, rows = std::min(piece_rows_, tile.rows - done);
      for (int64_t at = 0; at < tile.columns; at += kScaledPiece) {
        const int64_t column = tile.column + at, count = std::min(kScaledPiece, tile.columns - at);
        BlockScales blocks{scales + at / length, size_t(length), size_t(at % length)};
        if (!by_rows && !grid_.one_block() && (piece_rows_ > 1 || has_short_blocks())) {
          spread(blocks, done, rows, count, each.items);
          blocks = {each.items, 1, 0};
        }
        body(Piece{row * grid_.columns + column, row * row_bytes + plan_.code_bytes(column),
                   size_t(rows * count), rows, blocks, done});
      }
    }
  }

  BlockScales scales_of_row(const Piece& piece, int64_t row) const {
    const int64_t band = (piece.row_in_tile + row) / grid_.block_rows;
    return {piece.scales.values + band * grid_.blocks_across(), piece.scales.length, 0};
  }

 private:
  int64_t count() const { return grid_.examples * grid_.matrices * down_ * across_; }

  // As few matrices and rows as neither blocks nor bytes tell from the real ones.
  static Grid joined(const Plan& plan, Grid grid) {
    if (!grid.one_block() && grid.rows % grid.block_rows != 0) return grid;
    grid.rows *= grid.matrices;
    grid.matrices = 1;
    const bool whole_blocks =
        grid.one_block() || (grid.block_rows == 1 && grid.columns % grid.block_columns == 0);
    if (whole_blocks && (plan.bits() >= 8 || grid.columns * plan.bits() % 8 == 0)) {
      grid.columns *= grid.rows;
      grid.rows = 1;
    }
    return grid;
  }

  // A scale for each element of some rows of a tile, from its row `first` on.
  void spread(BlockScales blocks, int64_t first, int64_t rows, int64_t columns, float* each) const {
    const QuantizationKernels& k = kernels<QuantizationKernels>();
    const int64_t side = grid_.block_rows, across = grid_.blocks_across();
    blocks.values += first / side * across;
    if (side == 1) return k.spread(blocks, rows, columns, across, each);
    for (int64_t now = side - first % side; rows > 0; now = side, blocks.values += across) {
      now = std::min(now, rows);
      k.spread(blocks, now, columns, 0, each);
      rows -= now, each += now * columns;
    }
  }

  Tile tile(int64_t number) const {
    const int64_t strip = number / across_, matrix = strip / down_;
    const int64_t row = strip % down_ * height_, column = number % across_ * width_;
    Tile tile{matrix / grid_.matrices,
              matrix * grid_.rows + row,
              std::min(height_, grid_.rows - row),
              column,
              std::min(width_, grid_.columns - column),
              matrix / grid_.matrices,
              1};
    if (grid_.one_block()) return tile;
    const int64_t band = matrix * grid_.bands() + row / grid_.block_rows;
    tile.block = band * grid_.blocks_across() + column / grid_.block_columns;
    tile.blocks =
        ((tile.rows - 1) / grid_.block_rows + 1) * ((tile.columns - 1) / grid_.block_columns + 1);
    return tile;
  }

  const Plan& plan_;
  Grid grid_;
  int64_t width_, height_, across_, down_, piece_rows_ = 1;
};

}  // namespace lowbit
