#include "quantization/quantize.h"

#include <atomic>
#include <cmath>

#include "pages.h"
#include "quantization/panels.h"
#include "quantization/search.h"

namespace lowbit {
namespace {

constexpr uint32_t kInfBits = 0x7F800000;

using Maxima = Padded<uint32_t, kMostBlocks>;

uint32_t largest_finite_in(Dtype dtype, const void* in, int64_t count) {
  uint32_t largest = 0;
  for (int64_t at = 0; at < count; at += kMostBlocks) {
    const int64_t now = std::min(kMostBlocks, count - at);
    Maxima each{};
    kernels<QuantizationKernels>().measure(dtype, bytes_at(in, at * size_of(dtype)), now, now, 1,
                                           each.items);
    for (const uint32_t size : each.items) largest = std::max(largest, size < kInfBits ? size : 0);
  }
  return largest;
}

// The default scales of blocks with these padded maxima.
void store_scales(const Plan& plan, const uint32_t* maxima, size_t count, float global_scale,
                  void* to) {
  Maxima fitted;
  const Run run{maxima, fitted.items, count, false};
  if (plan.scale_kind == ScaleKind::kPowerOfTwo) {
    kernels<QuantizationKernels>().fit_exponents(plan.rule, run);
  } else {
    kernels<QuantizationKernels>().fit_scales(plan.rule, global_scale, run);
  }
  if (plan.scale_kind == ScaleKind::kRounded) {
    return plan.encode_scales({fitted.items, to, count, false}, {});
  }
  std::memcpy(to, fitted.items, count * plan.scale_bytes());
}

// Each example's single or global scale.
void store_scales_of_examples(const Plan& plan, const Grid& grid, const void* in,
                              const uint32_t* peaks, const Parts& out, const ParallelFor& threads) {
  const FloatMode mode;
  const int64_t count = grid.elements() / grid.examples;
  for (int64_t example = 0; example < grid.examples; ++example) {
    Padded<uint32_t, 1> largest{{peaks[example]}}, scale;
    if (grid.one_block()) {
      void* stored = bytes_at(out.scales, example * plan.scale_bytes());
      store_scales(plan, largest.items, 1, 1, stored);
      const void* floats = bytes_at(in, example * count * size_of(plan.floats));
      if (plan.search.count > 1) search_scale(plan, floats, count, stored, threads);
      continue;
    }
    const ScaleRule rule{plan.rule.ceil, false, plan.global_divisor, 0, 0x1p-126f, 0x1p-149f};
    kernels<QuantizationKernels>().fit_scales(rule, 1, {largest.items, scale.items, 1, false});
    std::memcpy(bytes_at(out.global_scales, example * sizeof(float)), scale.items, sizeof(float));
  }
}

// A block whose scale is not finite gets the code of zero throughout.
void clear_spoilt_blocks(Run run, BlockScales divisors, size_t item_size) {
  size_t end = divisors.length - divisors.skip;
  for (size_t at = 0; at < run.count; at = end, end += divisors.length) {
    if (std::isfinite(*divisors.values++)) continue;
    std::memset(bytes_at(run.out, at * item_size), 0, (std::min(end, run.count) - at) * item_size);
  }
}

// Writes the codes and the blocks' scales of a contiguous array whose examples have their scales.
class Quantizer {
 public:
  Quantizer(const Plan& plan, const Grid& grid, const void* in, const Stream* streams,
            const Parts& out, const Whole& whole)
      : plan_(plan),
        tiling_(plan, grid),
        grid_(tiling_.grid()),
        in_(in),
        streams_(streams),
        out_(out),
        whole_(whole) {}

  void run(const ParallelFor& threads) const {
    tiling_.for_each_tile(threads, [&](const Tile& tile) { encode(tile); });
  }

  // On this thread, which must be in IEEE 754's default float mode.
  void run() const {
    tiling_.for_each_tile([&](const Tile& tile) { encode(tile); });
  }

 private:
  using Codes = Padded<uint8_t, kScaledPiece>;

  const void* input(int64_t element) const {
    return bytes_at(in_, element * size_of(plan_.floats));
  }

  void measure(const Tile& tile, uint32_t* maxima) const {
    const auto raise = [&](int64_t row, int64_t rows, uint32_t* each) {
      kernels_.measure(plan_.floats, input((tile.row + row) * grid_.columns + tile.column),
                       rows * tile.columns, tile.columns, grid_.block_columns, each);
    };
    std::memset(maxima, 0, tile.blocks * sizeof(uint32_t) + kPadding);
    if (grid_.block_rows == 1) return raise(0, tile.rows, maxima);
    const int64_t step = tiling_.piece_rows(), across = grid_.blocks_across();
    if (step == 1) {
      for (int64_t row = 0; row < tile.rows; ++row) raise(row, 1, maxima);
      return;
    }
    if (across == 1) {  // Each block is one run.
      const int64_t count = tile.rows * tile.columns;
      return kernels_.measure(plan_.floats, input(tile.row * grid_.columns), count, count,
                              grid_.block_rows * tile.columns, maxima);
    }
    for (int64_t first = 0, left_in_band = grid_.block_rows; first < tile.rows; first += step) {
      const int64_t rows = std::min(step, tile.rows - first);
      Padded<uint32_t, kScaledPiece> of_rows;
      std::memset(of_rows.items, 0, rows * across * sizeof(uint32_t) + kPadding);
      raise(first, rows, of_rows.items);
      for (const uint32_t* row = of_rows.items; row < of_rows.items + rows * across;
           row += across) {
        for (int64_t i = 0; i < across; ++i) maxima[i] = std::max(maxima[i], row[i]);
        if (--left_in_band == 0) left_in_band = grid_.block_rows, maxima += across;
      }
    }
  }

  void encode(const Tile& tile) const {
    const float global_scale =
        plan_.rule.has_global_scale ? float_at(out_.global_scales, tile.example) : 1;
    void* stored = bytes_at(out_.scales, tile.block * plan_.scale_bytes());
    if (!grid_.one_block()) {
      Maxima maxima;
      measure(tile, maxima.items);
      store_scales(plan_, maxima.items, tile.blocks, global_scale, stored);
      if (plan_.search.count > 1) search_scales(plan_, grid_, tile, in_, global_scale, stored);
    }
    Padded<float, kMostBlocks> divisors;
    decode_scales(plan_, stored, tile.blocks, divisors.items);
    const bool reciprocal = plan_.scale_kind == ScaleKind::kPowerOfTwo;
    const bool finite =
        kernels_.make_divisors(divisors.items, tile.blocks, global_scale, reciprocal);

    const Dtype dtype = plan_.encode_elements.source;
    const size_t size = size_of(dtype);
    const auto divide = [&](Run run, BlockScales blocks) {
      kernels_.divide(plan_.floats, dtype, run, blocks, reciprocal);
      if (!finite) clear_spoilt_blocks(run, blocks, size);
    };
    const bool packs = plan_.bits() < 8 && grid_.columns > 1;  // One code is its own byte.
    const bool by_rows = tiling_.suits_rows();
    tiling_.for_each_piece(tile, divisors.items, by_rows, [&](const Piece& piece) {
      alignas(64) uint8_t quotients[kScaledPiece * sizeof(float)];
      Codes unpacked;
      uint8_t* codes = bytes_at(out_.codes, piece.code_byte);
      if (!by_rows) divide({input(piece.element), quotients, piece.count, false}, piece.scales);
      for (int64_t row = 0, at = 0; by_rows && row < piece.rows; ++row, at += tile.columns) {
        const Run run{input(piece.element + at), quotients + at * size, size_t(tile.columns),
                      false};
        divide(run, tiling_.scales_of_row(piece, row));
      }
      round(tile.example, piece, quotients, packs ? unpacked.items : codes);
      if (packs) pack(unpacked, piece, codes);
    });
  }

  void round(int64_t example, const Piece& piece, const void* quotients, void* codes) const {
    const Conversion& elements = plan_.encode_elements;
    if (!elements.reads_stream()) return elements({quotients, codes, piece.count, false}, {});
    const int64_t per_example = grid_.elements() / grid_.examples;
    const int64_t first = piece.element - example * per_example;
    const int64_t run = whole_.distance ? whole_.run : per_example;
    for (size_t at = 0, count; at < piece.count; at += count) {
      const uint64_t index = first + at;
      count = std::min<size_t>(piece.count - at, run - index % run);
      elements({bytes_at(quotients, at * size_of(elements.source)),
                bytes_at(codes, at * size_of(elements.result)), count, false},
               {streams_[example].key,
                streams_[example].index + index / run * whole_.distance + index % run});
    }
  }

  void pack(Codes& codes, const Piece& piece, uint8_t* stream) const {
    const auto pack_run = kernels<PackingKernels>().pack;
    const int64_t columns = grid_.columns, padded = tiling_.padded_columns();
    if (piece.rows == 1 || padded == columns) {
      return pack_run(plan_.bits(), codes.items, piece.count, stream);
    }
    Codes spaced;
    respace(codes.items, columns, spaced.items, padded, columns, piece.rows);
    const int64_t bytes = plan_.code_bytes(columns), padded_bytes = plan_.code_bytes(padded);
    pack_run(plan_.bits(), spaced.items, piece.rows * padded,
             bytes == padded_bytes ? stream : codes.items);
    if (bytes == padded_bytes) return;
    respace(codes.items, padded_bytes, spaced.items, bytes, bytes, piece.rows);
    std::memcpy(stream, spaced.items, piece.rows * bytes);
  }

  const QuantizationKernels& kernels_ = kernels<QuantizationKernels>();
  const Plan& plan_;
  const Tiling tiling_;
  const Grid& grid_;
  const void* in_;
  const Stream* streams_;
  const Parts& out_;
  const Whole& whole_;
};

}  // namespace

std::vector<uint32_t> find_peaks(const Plan& plan, const Grid& grid, const void* in,
                                 const ParallelFor& threads) {
  const Grid flat{grid.examples, 1, 1, grid.elements() / grid.examples, 0, 0};
  std::vector<std::atomic<uint32_t>> peaks(grid.examples);
  Tiling(plan, flat).for_each_tile(threads, [&](const Tile& tile) {
    const void* run = bytes_at(in, (tile.row * flat.columns + tile.column) * size_of(plan.floats));
    Padded<uint32_t, 1> all{};
    kernels<QuantizationKernels>().measure(plan.floats, run, tile.columns, tile.columns,
                                           tile.columns, all.items);
    uint32_t largest = all.items[0];
    if (largest >= kInfBits && plan.rule.has_global_scale) {
      largest = largest_finite_in(plan.floats, run, tile.columns);
    }
    std::atomic<uint32_t>& shared = peaks[tile.example];
    for (uint32_t seen = shared; seen < largest && !shared.compare_exchange_weak(seen, largest);) {
    }
  });
  return {peaks.begin(), peaks.end()};
}

void quantize(const Plan& plan, const Grid& grid, const void* in, const Stream* streams,
              const Parts& out, const ParallelFor& threads, const Whole& whole, bool transposed) {
  ask_for_huge_pages(out.codes, grid.all_rows() * plan.code_bytes(grid.columns));
  if (grid.one_block() || plan.rule.has_global_scale) {
    const auto found =
        whole.largest ? std::vector<uint32_t>{} : find_peaks(plan, grid, in, threads);
    store_scales_of_examples(plan, grid, in, whole.largest ? whole.largest : found.data(), out,
                             threads);
  }
  if (!transposed) return Quantizer(plan, grid, in, streams, out, whole).run(threads);
  const auto of_panel = [&](Grid panel, const void* floats, Stream stream, Parts parts,
                            Whole runs) {
    Quantizer(plan, panel, floats, &stream, parts, runs).run();
  };
  Panels(plan, grid, in, streams, out, of_panel).run(threads);
}

}  // namespace lowbit
