// Walks strided arrays in pieces that the kernels can take.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "aligned_buffer.h"
#include "arrays.h"
#include "strided_copy.h"

namespace lowbit {

constexpr int64_t kDenseTile = 1 << 14;  // Elements in a tile that needs no copying.
constexpr int64_t kTileBytes = 1 << 18;  // The buffers that strided tiles are copied through.
constexpr int64_t kTileColumns = 1024;   // The width of a tile that spans several rows.
constexpr int64_t kShortRow = 256;

inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Cuts the arrays into tiles of rows x columns. The columns run along the stream, so that each row
// of a tile is one run for the kernels. The rows run along the axis that is nearest in memory, so
// that a transposed array is still read in whole cache lines.
class Tiles {
 public:
  Tiles(const Conversion& conversion, const Arrays& arrays, bool bypass_cache)
      : conversion_(conversion),
        origin_{static_cast<const char*>(arrays.in), static_cast<char*>(arrays.out), arrays.streams,
                0},
        in_size_(size_of(conversion.source)),
        out_size_(size_of(conversion.result)),
        outer_(arrays.axes),
        columns_{1, in_size_, out_size_, 1, 0},
        rows_{1, 0, 0, 0, 0} {
    const auto take_nearest = [&](Axis& taken, auto eligible) {
      auto best = outer_.end();
      for (auto axis = outer_.begin(); axis != outer_.end(); ++axis) {
        if (eligible(*axis) && (best == outer_.end() || cost(*axis) <= cost(*best))) best = axis;
      }
      if (best == outer_.end()) return;
      taken = *best;
      outer_.erase(best);
    };
    take_nearest(columns_, [&](const Axis& axis) {
      return !conversion.reads_stream() || axis.index_stride == 1;
    });
    // Short rows are cheaper to join in a buffer than to convert one by one.
    const bool join = columns_.size < kShortRow && !outer_.empty();
    gather_ = conversion.reads_input() && (join || columns_.in_stride != in_size_);
    scatter_ = join || columns_.out_stride != out_size_;
    bypass_cache_ = bypass_cache && !scatter_;
    width_ = kDenseTile;
    if (gather_ || scatter_) {
      take_nearest(rows_, [](const Axis&) { return true; });
      const int64_t capacity = kTileBytes / std::max(in_size_, out_size_);
      width_ = std::min(columns_.size, std::max(kTileColumns, capacity / rows_.size));
      height_ = std::min(rows_.size, capacity / width_);
    }
    across_ = divide_up(columns_.size, width_);
    down_ = divide_up(rows_.size, height_);
  }

  int64_t count() const {
    int64_t tiles = across_ * down_;
    for (const Axis& axis : outer_) tiles *= axis.size;
    return tiles;
  }

  void convert(int64_t begin, int64_t end) const {
    const AlignedBuffer in_buffer(gather_ ? height_ * pitch(width_, in_size_) : 0);
    const AlignedBuffer out_buffer(scatter_ ? height_ * pitch(width_, out_size_) : 0);
    while (begin < end) {
      Place place = origin_;
      int64_t rest = begin / across_ / down_;
      for (auto axis = outer_.rbegin(); axis != outer_.rend(); rest /= axis->size, ++axis) {
        place.step(*axis, rest % axis->size);
      }
      const int64_t column = begin % across_ * width_, row = begin / across_ % down_ * height_;
      place.step(columns_, column);
      place.step(rows_, row);
      const int64_t tiles =
          gather_ || scatter_ ? 1 : std::min(end - begin, across_ - begin % across_);
      convert(place, std::min(height_, rows_.size - row),
              std::min(tiles * width_, columns_.size - column), in_buffer.data, out_buffer.data);
      begin += tiles;
    }
  }

 private:
  struct Place {
    const char* in;
    char* out;
    const Stream* stream;
    uint64_t index;  // From where the stream starts.

    void step(const Axis& axis, int64_t steps) {
      in += steps * axis.in_stride;
      out += steps * axis.out_stride;
      stream += steps * axis.stream_stride;
      index += steps * axis.index_stride;
    }
  };

  // Low for an axis along which the input, or else the output, is contiguous.
  static int64_t cost(const Axis& axis) {
    return std::min(std::abs(axis.in_stride ? axis.in_stride : axis.out_stride),
                    std::abs(axis.out_stride));
  }

  // From one row of a buffer to the next. Long rows are padded, or all would share a cache set.
  static int64_t pitch(int64_t columns, int64_t size) {
    return columns * size + (columns >= kTileColumns ? kLine : 0);
  }

  void convert(Place place, int64_t rows, int64_t columns, char* in_buffer,
               char* out_buffer) const {
    const Strides in_dense{pitch(columns, in_size_), in_size_};
    const Strides out_dense{pitch(columns, out_size_), out_size_};
    Place from = place;
    Axis next_row = rows_;
    if (gather_) {
      strided_copy(in_size_, place.in, {rows_.in_stride, columns_.in_stride}, in_buffer, in_dense,
                   rows, columns);
      from.in = in_buffer;
      next_row.in_stride = in_dense.row;
    }
    if (scatter_) {
      from.out = out_buffer;
      next_row.out_stride = out_dense.row;
    }
    // Short rows that follow each other everywhere make one run.
    const bool joined = next_row.in_stride == columns * in_size_ &&
                        next_row.out_stride == columns * out_size_ &&
                        (!conversion_.reads_stream() || next_row.index_stride == uint64_t(columns));
    for (int64_t row = 0; row < (joined ? 1 : rows); ++row) {
      Place at = from;
      at.step(next_row, row);
      const size_t count = joined ? rows * columns : columns;
      conversion_({at.in, at.out, count, bypass_cache_ && count >= kDenseTile},
                  {at.stream->key, at.stream->index + at.index});
    }
    if (scatter_) {
      strided_copy(out_size_, out_buffer, out_dense, place.out,
                   {rows_.out_stride, columns_.out_stride}, rows, columns);
    }
  }

  const Conversion& conversion_;
  Place origin_;
  int64_t in_size_, out_size_;
  std::vector<Axis> outer_;
  Axis columns_, rows_;
  int64_t width_, height_ = 1, across_, down_;
  bool gather_, scatter_, bypass_cache_;
};

}  // namespace lowbit
