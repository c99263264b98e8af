// Cuts an array into tiles that threads can take in any order, and tiles into pieces that fit L1.
#pragma once

#include <algorithm>
#include <numeric>

#include "float_mode.h"
#include "parallel.h"
#include "quantization/plan.h"

namespace lowbit {

constexpr int64_t kMostBlocks = 1024;  // In a tile.

// Whole blocks side by side, or part of an example that is one block. It starts on a whole byte.
struct Tile {
  int64_t example;
  int64_t row, rows;  // Counted through the whole array.
  int64_t column, columns;
  int64_t block, blocks;  // Counted in the array of scales.
};

// Part of one row of a tile.
struct Piece {
  int64_t element;  // Counted through the whole array.
  int64_t code_byte;
  size_t count;
  BlockScales scales;
};

class Tiling {
 public:
  Tiling(const Plan& plan, const Grid& grid, bool may_join_rows = true)
      : plan_(plan), grid_(may_join_rows ? joined(plan, grid) : grid) {
    const int64_t side = grid_.one_block() ? 1 : grid_.block_columns;
    const int64_t unit = std::lcm(side, plan.bits() < 8 ? 8 : 1);
    int64_t wanted = kScaledTile;
    if (!grid_.one_block()) {
      wanted = std::min(std::max(wanted / grid_.block_rows, kScaledPiece), kMostBlocks * side);
    }
    width_ = std::max(unit, wanted - wanted % unit);
    across_ = (grid_.columns - 1) / width_ + 1;
  }

  const Grid& grid() const { return grid_; }
  int64_t block_length() const { return grid_.one_block() ? width_ : grid_.block_columns; }

  // Calls body(const Tile&) for each tile, in IEEE 754's default float mode.
  template <class Body>
  void for_each_tile(const ParallelFor& threads, const Body& body) const {
    const auto work = [&](int64_t begin, int64_t end) {
      const FloatMode mode;
      for (int64_t number = begin; number < end; ++number) body(tile(number));
    };
    const int64_t count = grid_.examples * grid_.matrices * grid_.bands() * across_;
    const int64_t shares = grid_.elements() / kWorthAThread;
    shares < 2 ? work(0, count) : threads(count, (count - 1) / shares + 1, work);
  }

  // Calls body(const Piece&) for each piece of a tile whose blocks have these `scales`.
  template <class Body>
  void for_each_piece(const Tile& tile, const float* scales, const Body& body) const {
    const int64_t length = block_length(), row_bytes = plan_.code_bytes(grid_.columns);
    for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
      for (int64_t at = 0; at < tile.columns; at += kScaledPiece) {
        const int64_t column = tile.column + at;
        body(Piece{row * grid_.columns + column,
                   row * row_bytes + plan_.code_bytes(column),
                   size_t(std::min(kScaledPiece, tile.columns - at)),
                   {scales + at / length, size_t(length), size_t(at % length)}});
      }
    }
  }

 private:
  static constexpr int64_t kWorthAThread = 1 << 16;  // Elements

  // Each example as one row, where neither blocks nor bytes show the ends of its rows.
  static Grid joined(const Plan& plan, Grid grid) {
    const bool whole_blocks =
        grid.one_block() || (grid.block_rows == 1 && grid.columns % grid.block_columns == 0);
    if (whole_blocks && (plan.bits() >= 8 || grid.columns * plan.bits() % 8 == 0)) {
      grid.columns *= grid.matrices * grid.rows;
      grid.matrices = grid.rows = 1;
    }
    return grid;
  }

  Tile tile(int64_t number) const {
    const int64_t band = number / across_, matrix = band / grid_.bands();
    const int64_t example = matrix / grid_.matrices, column = number % across_ * width_;
    const int64_t columns = std::min(width_, grid_.columns - column);
    if (grid_.one_block()) return {example, band, 1, column, columns, example, 1};
    const int64_t row = band % grid_.bands() * grid_.block_rows;
    return {example,
            matrix * grid_.rows + row,
            std::min(grid_.block_rows, grid_.rows - row),
            column,
            columns,
            band * grid_.blocks_across() + column / grid_.block_columns,
            (columns - 1) / grid_.block_columns + 1};
  }

  const Plan& plan_;
  Grid grid_;
  int64_t width_, across_;
};

}  // namespace lowbit
