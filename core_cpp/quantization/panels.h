// Cuts a transposed array into panels, and copies each into a buffer that stays in the caches.
//
// Memory is read in runs of a few cache lines, which makes a panel 128 rows of bfloat16 high. Its
// width is no power of two, or all its rows would fall into the same sets of the caches.
#pragma once

#include "aligned_buffer.h"
#include "quantization/tiling.h"
#include "strided_copy.h"

namespace lowbit {

// Calls quantize(grid, floats, stream, parts, whole) for contiguous pieces that cover the array.
template <class Quantize>
class Panels {
 public:
  Panels(const Plan& plan, const Grid& grid, const void* in, const Stream* streams,
         const Parts& out, const Quantize& quantize)
      : plan_(plan),
        grid_(grid),
        in_(in),
        streams_(streams),
        out_(out),
        quantize_(quantize),
        size_(size_of(plan.floats)),
        side_(std::max<int64_t>(grid.block_rows, 1)) {
    const int64_t unit = std::lcm(std::max<int64_t>(grid.block_columns, 1), 8);
    width_ = unit > kWidth ? grid.columns : std::min(kWidth - kWidth % unit, grid.columns);
    // Rows that are too long to cut are spaced out, and quantized one by one.
    pitch_ =
        width_ > kWidth && side_ == 1 ? ((width_ * size_ / kLine + 1) | 1) * kLine / size_ : width_;
    const int64_t lines = std::max(kLines, kLines * kWidth / width_);
    height_ = std::min((lines * kLine / size_ + side_ - 1) / side_ * side_, grid.rows);
    down_ = (grid.rows - 1) / height_ + 1;
    across_ = (grid.columns - 1) / width_ + 1;
  }

  void run(const ParallelFor& threads) const {
    const int64_t count = grid_.examples * grid_.matrices * down_ * across_;
    share_out(threads, count, grid_.elements(), [&](int64_t begin, int64_t end) {
      const Grid largest = grid_of(height_, width_);
      const AlignedBuffer floats(height_ * pitch_ * size_);
      const AlignedBuffer codes(across_ > 1 ? height_ * plan_.code_bytes(width_) : 0);
      const AlignedBuffer scales(across_ > 1 ? largest.blocks() * plan_.scale_bytes() : 0);
      for (int64_t number = begin; number < end; ++number) {
        quantize(number / across_ / down_, number / across_ % down_ * height_,
                 number % across_ * width_, floats.data, {codes.data, scales.data, nullptr});
      }
    });
  }

 private:
  static constexpr int64_t kWidth = 1280, kLines = 4;

  Grid grid_of(int64_t rows, int64_t columns) const {
    return {1,
            1,
            rows,
            columns,
            std::min(grid_.block_rows, rows),
            std::min(grid_.block_columns, columns)};
  }

  // Where the results from this corner on belong.
  Parts parts_at(int64_t matrix, int64_t row, int64_t column) const {
    const int64_t example = matrix / grid_.matrices, band = matrix * grid_.bands() + row / side_;
    const int64_t block =
        grid_.one_block() ? example : band * grid_.blocks_across() + column / grid_.block_columns;
    const int64_t code_byte =
        (matrix * grid_.rows + row) * plan_.code_bytes(grid_.columns) + plan_.code_bytes(column);
    return {bytes_at(out_.codes, code_byte), bytes_at(out_.scales, block * plan_.scale_bytes()),
            plan_.rule.has_global_scale ? bytes_at(out_.global_scales, example * 4) : nullptr};
  }

  Stream stream_at(int64_t matrix, int64_t row, int64_t column) const {
    if (!plan_.encode_elements.reads_stream()) return {};
    const Stream first = streams_[matrix / grid_.matrices];
    const int64_t index = (matrix % grid_.matrices * grid_.rows + row) * grid_.columns + column;
    return {first.key, first.index + index};
  }

  void quantize(int64_t matrix, int64_t row, int64_t column, char* floats, Parts staged) const {
    const Grid panel =
        grid_of(std::min(height_, grid_.rows - row), std::min(width_, grid_.columns - column));
    const int64_t pitch = pitch_ > width_ ? pitch_ : panel.columns;
    const int64_t first = (matrix * grid_.columns + column) * grid_.rows + row;
    const char* from = static_cast<const char*>(in_) + first * size_;
    if (!kernels<QuantizationKernels>().transpose(size_, from, grid_.rows, floats, pitch,
                                                  panel.columns, panel.rows)) {
      strided_copy(size_, from, {size_, grid_.rows * size_}, floats, {pitch * size_, size_},
                   panel.rows, panel.columns);
    }
    if (across_ == 1) {
      const int64_t step = pitch > width_ ? 1 : panel.rows;
      for (int64_t at = 0; at < panel.rows; at += step) {
        quantize_(grid_of(step, width_), floats + at * pitch * size_,
                  stream_at(matrix, row + at, 0), parts_at(matrix, row + at, 0), Whole{});
      }
      return;
    }
    const Parts parts = parts_at(matrix, row, column);
    staged.global_scales = parts.global_scales;
    if (grid_.one_block()) staged.scales = parts.scales;
    quantize_(panel, floats, stream_at(matrix, row, column), staged,
              Whole{panel.columns, grid_.columns});
    scatter(staged.codes, panel.rows, plan_.code_bytes(panel.columns), parts.codes,
            plan_.code_bytes(grid_.columns));
    if (grid_.one_block()) return;
    scatter(staged.scales, panel.bands(), panel.blocks_across() * plan_.scale_bytes(), parts.scales,
            grid_.blocks_across() * plan_.scale_bytes());
  }

  static void scatter(const void* from, int64_t rows, int64_t bytes, void* to, int64_t pitch) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t at = 0; row + 2 < rows && at < bytes; at += kLine) {
        __builtin_prefetch(bytes_at(to, (row + 2) * pitch + at), 1);
      }
      std::memcpy(bytes_at(to, row * pitch), bytes_at(from, row * bytes), bytes);
    }
  }

  const Plan& plan_;
  const Grid& grid_;
  const void* in_;
  const Stream* streams_;
  const Parts& out_;
  const Quantize& quantize_;
  int64_t size_, side_;  // Of an element in bytes, and of a block in rows.
  int64_t width_, pitch_, height_, down_, across_;
};

}  // namespace lowbit
