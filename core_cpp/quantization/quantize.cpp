#include "quantization/quantize.h"

#include <atomic>
#include <cmath>
#include <cstring>

#include "dispatch.h"
#include "pages.h"
#include "quantization/tiling.h"

namespace lowbit {
namespace {

constexpr uint32_t kInfBits = 0x7F800000;

template <class T, size_t kCount>
struct alignas(64) Padded {
  T items[kCount + kPadding / sizeof(T)];
};

template <class T>
auto* bytes_at(T* data, int64_t offset) {
  return static_cast<std::conditional_t<std::is_const_v<T>, const uint8_t, uint8_t>*>(data) +
         offset;
}

float float_at(const void* data, int64_t index) {
  float value;
  std::memcpy(&value, bytes_at(data, index * sizeof value), sizeof value);
  return value;
}

void decode_scales(const Plan& plan, const void* stored, size_t count, float* scales) {
  if (plan.scale_kind != ScaleKind::kFloat32) {
    return plan.decode_scales({stored, scales, count, false}, {});
  }
  std::memcpy(scales, stored, count * sizeof(float));
}

// Whether these E8M0 scales keep every element, which is at least 2^-64, from 2^-126 up.
bool none_can_underflow(const uint8_t* scales, size_t count) {
  uint8_t least = UINT8_MAX;
  for (size_t i = 0; i < count; ++i) least = std::min(least, scales[i]);
  return least >= 127 - 62;
}

// A block whose scale is not finite gets the code of zero throughout.
void clear_spoilt_blocks(const Piece& piece, size_t item_size, void* quotients) {
  const float* divisor = piece.scales.values;
  size_t end = piece.scales.length - piece.scales.skip;
  for (size_t at = 0; at < piece.count; at = end, end += piece.scales.length) {
    if (std::isfinite(*divisor++)) continue;
    std::memset(bytes_at(quotients, at * item_size), 0,
                (std::min(end, piece.count) - at) * item_size);
  }
}

// The largest magnitude of a run, or of its finite elements.
uint32_t largest_in(Dtype dtype, const void* in, int64_t count, bool finite_only) {
  const QuantizationKernels& k = kernels<QuantizationKernels>();
  Padded<uint32_t, 1> whole{};
  k.measure(dtype, in, count, count, whole.items);
  if (!finite_only || whole.items[0] < kInfBits) return whole.items[0];
  uint32_t largest = 0;
  for (int64_t at = 0; at < count; at += kMostBlocks) {
    Padded<uint32_t, kMostBlocks> each{};
    k.measure(dtype, bytes_at(in, at * size_of(dtype)), std::min(kMostBlocks, count - at), 1,
              each.items);
    for (const uint32_t size : each.items) largest = std::max(largest, size < kInfBits ? size : 0);
  }
  return largest;
}

class Quantizer {
 public:
  Quantizer(const Plan& plan, const Grid& grid, const void* in, const Stream* streams,
            const Parts& out, const Whole& whole)
      : plan_(plan),
        tiling_(plan, grid, whole.distance == 0),
        grid_(tiling_.grid()),
        in_(in),
        streams_(streams),
        out_(out),
        whole_(whole) {}

  void run(const ParallelFor& threads) {
    if (whole_.largest) {
      store_scales_of_examples(whole_.largest);
    } else if (grid_.one_block() || plan_.rule.has_global_scale) {
      store_scales_of_examples(find_peaks(plan_, grid_, in_, threads).data());
    }
    tiling_.for_each_tile(threads, [&](const Tile& tile) { encode(tile); });
  }

 private:
  using Maxima = Padded<uint32_t, kMostBlocks>;

  const void* input(int64_t element) const {
    return bytes_at(in_, element * size_of(plan_.floats));
  }

  void* stored_scales(int64_t block) const {
    return bytes_at(out_.scales, block * plan_.scale_bytes());
  }

  uint64_t index_in_whole(uint64_t index) const {
    return whole_.distance ? index / whole_.run * whole_.distance + index % whole_.run : index;
  }

  void store_scales_of_examples(const uint32_t* peaks) const {
    if (!grid_.one_block() && !plan_.rule.has_global_scale) return;
    const FloatMode mode;
    for (int64_t example = 0; example < grid_.examples; ++example) {
      Padded<uint32_t, 1> largest{{peaks[example]}}, scale;
      if (grid_.one_block()) {
        store_scales(largest.items, 1, 1, stored_scales(example));
        continue;
      }
      const ScaleRule rule{plan_.rule.ceil, false, plan_.global_divisor, 0, 0x1p-126f, 0x1p-149f};
      kernels_.fit_scales(rule, 1, {largest.items, scale.items, 1, false});
      std::memcpy(bytes_at(out_.global_scales, example * sizeof(float)), scale.items,
                  sizeof(float));
    }
  }

  void store_scales(const uint32_t* maxima, size_t count, float global_scale, void* to) const {
    Maxima fitted;
    const Run run{maxima, fitted.items, count, false};
    if (plan_.scale_kind == ScaleKind::kPowerOfTwo) {
      kernels_.fit_exponents(plan_.rule, run);
    } else {
      kernels_.fit_scales(plan_.rule, global_scale, run);
    }
    if (plan_.scale_kind == ScaleKind::kRounded) {
      return plan_.encode_scales({fitted.items, to, count, false}, {});
    }
    std::memcpy(to, fitted.items, count * plan_.scale_bytes());
  }

  void encode(const Tile& tile) const {
    const float global_scale =
        plan_.rule.has_global_scale ? float_at(out_.global_scales, tile.example) : 1;
    if (!grid_.one_block()) {
      Maxima maxima;
      std::memset(maxima.items, 0, tile.blocks * sizeof(uint32_t) + kPadding);
      for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
        kernels_.measure(plan_.floats, input(row * grid_.columns + tile.column), tile.columns,
                         grid_.block_columns, maxima.items);
      }
      store_scales(maxima.items, tile.blocks, global_scale, stored_scales(tile.block));
    }
    Padded<float, kMostBlocks> divisors;
    decode_scales(plan_, stored_scales(tile.block), tile.blocks, divisors.items);
    const bool reciprocal = plan_.scale_kind == ScaleKind::kPowerOfTwo;
    const bool finite =
        kernels_.make_divisors(divisors.items, tile.blocks, global_scale, reciprocal);

    const Conversion& elements = plan_.encode_elements;
    const Stream stream = elements.reads_stream() ? streams_[tile.example] : Stream{};
    const int64_t origin = tile.example * grid_.matrices * grid_.rows * grid_.columns;
    tiling_.for_each_piece(tile, divisors.items, [&](const Piece& piece) {
      alignas(64) uint32_t quotients[kScaledPiece];
      Padded<uint8_t, kScaledPiece> unpacked;
      uint8_t* codes = bytes_at(out_.codes, piece.code_byte);
      kernels_.divide(plan_.floats, elements.source,
                      {input(piece.element), quotients, piece.count, false}, piece.scales,
                      reciprocal);
      if (!finite) clear_spoilt_blocks(piece, size_of(elements.source), quotients);
      elements({quotients, plan_.bits() < 8 ? unpacked.items : codes, piece.count, false},
               {stream.key, stream.index + index_in_whole(piece.element - origin)});
      if (plan_.bits() < 8)
        kernels<PackingKernels>().pack(plan_.bits(), unpacked.items, piece.count, codes);
    });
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
    const int64_t first = tile.row * flat.columns + tile.column;
    const uint32_t largest = largest_in(plan.floats, bytes_at(in, first * size_of(plan.floats)),
                                        tile.columns, plan.rule.has_global_scale);
    std::atomic<uint32_t>& shared = peaks[tile.example];
    for (uint32_t seen = shared; seen < largest && !shared.compare_exchange_weak(seen, largest);) {
    }
  });
  return {peaks.begin(), peaks.end()};
}

void quantize(const Plan& plan, const Grid& grid, const void* in, const Stream* streams,
              const Parts& out, const ParallelFor& threads, const Whole& whole) {
  ask_for_huge_pages(out.codes, grid.all_rows() * plan.code_bytes(grid.columns));
  Quantizer(plan, grid, in, streams, out, whole).run(threads);
}

void dequantize(const Plan& plan, const Grid& grid, const Parts& in, void* out,
                const ParallelFor& threads) {
  const QuantizationKernels& k = kernels<QuantizationKernels>();
  const int64_t size = size_of(plan.floats);
  ask_for_huge_pages(out, grid.elements() * size);
  const Tiling tiling(plan, grid);
  tiling.for_each_tile(threads, [&](const Tile& tile) {
    const float global_scale =
        plan.rule.has_global_scale ? float_at(in.global_scales, tile.example) : 1;
    alignas(64) float scales[kMostBlocks];
    const uint8_t* stored = bytes_at(in.scales, tile.block * plan.scale_bytes());
    decode_scales(plan, stored, tile.blocks, scales);
    const bool exact =
        plan.scale_kind == ScaleKind::kPowerOfTwo && none_can_underflow(stored, tile.blocks);
    const uint32_t largest = largest_in(Dtype::kFloat32, scales, tile.blocks, false);
    const float top = plan.rule.element_max * float_at(&largest, 0) * std::abs(global_scale);
    const Products products{exact, top <= plan.floats_max, plan.floats_max};
    tiling.for_each_piece(tile, scales, [&](const Piece& piece) {
      alignas(64) uint32_t values[kScaledPiece];
      Padded<uint8_t, kScaledPiece> unpacked;
      const uint8_t* codes = bytes_at(in.codes, piece.code_byte);
      if (plan.bits() < 8)
        kernels<PackingKernels>().unpack(plan.bits(), codes, piece.count, unpacked.items);
      plan.decode_elements({plan.bits() < 8 ? unpacked.items : codes, values, piece.count, false},
                           {});
      k.multiply(plan.decode_elements.result, plan.floats,
                 {values, bytes_at(out, piece.element * size), piece.count, false}, piece.scales,
                 global_scale, products);
    });
  });
}

}  // namespace lowbit
