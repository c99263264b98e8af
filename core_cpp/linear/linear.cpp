#include "linear/linear.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <stdexcept>

#include "dispatch.h"
#include "float_mode.h"
#include "kernels/linear/kernels.h"

namespace lowbit {
namespace {

constexpr int64_t kWorthAThread = 1 << 17;  // Multiplications.
constexpr int64_t kRowsAtOnce = 48;         // They stay in cache while the tiles of tokens pass.
constexpr int64_t kPanel = 1 << 17;         // Elements that are dequantized at a time.
constexpr int64_t kWholeRow = 62;           // As a block_shift.

int64_t pieces_in(int64_t count, int64_t piece) { return (count + piece - 1) / piece; }
int64_t padded(int64_t count) { return pieces_in(count, kLinearPadding) * kLinearPadding; }

// Zeros, aligned for the kernels.
class Floats {
 public:
  explicit Floats(int64_t count) : room_(count + kLinearPadding) {}
  float* at(int64_t index) {
    const uintptr_t past = reinterpret_cast<uintptr_t>(room_.data()) / 4 % kLinearPadding;
    return room_.data() + (kLinearPadding - past) + index;
  }

 private:
  std::vector<float> room_;
};

// The first `count` codes as float32.
void list_values(Conversion decode, size_t count, float* values) {
  static constexpr auto kCodes = [] {
    std::array<uint8_t, 256> codes{};
    for (size_t code = 0; code < codes.size(); ++code) codes[code] = code;
    return codes;
  }();
  decode.result = Dtype::kFloat32;
  decode({kCodes.data(), values, count, false}, {});
}

// Whether these float32 scales can multiply a row's sum in place of its values, and lose nothing.
// 2^-126 is the scale of a row of zeros, and takes no E4M3 value out of float32.
bool are_moderate(const void* scales, int64_t count) {
  int extreme = 0;
  for (int64_t i = 0; i < count; ++i) {
    float scale;
    std::memcpy(&scale, static_cast<const char*>(scales) + i * sizeof scale, sizeof scale);
    extreme |= (scale != 0x1p-126f) & ((scale < 0x1p-100f) | (scale > 0x1p16f));
  }
  return !extreme;
}

// How the kernels can read this matrix as it is stored, if they can.
std::optional<Decoding> decoding_of(const Plan& plan, const Grid& grid, const Parts& weight) {
  const Format& format = plan.decode_elements.encoding.format;
  const int64_t side = grid.block_columns, scale_bytes = plan.scale_bytes();
  const bool by_row = grid.blocks_across() == 1, global = plan.rule.has_global_scale;
  const bool fits = by_row || (side >= (format.bits == 4 ? 16 : 32) && (side & (side - 1)) == 0);
  if (!fits || format.has_inf || !format.has_negative_zero) return {};
  if (!format.has_nan && scale_bytes == 1) {
    if (format.bits == 4) return Decoding::kFourBits;
    if (format.bits == 6 && !global) return Decoding::kSixBits;
  }
  if (format.bits == 8 && format.mantissa_bits == 3 && format.bias == 7 &&
      format.max_code == 0x7E && !global) {
    if (scale_bytes == 1) return Decoding::kE4M3ByByte;
    if (scale_bytes == 2) return {};
    const bool afterwards = by_row && are_moderate(weight.scales, grid.blocks());
    return afterwards ? Decoding::kE4M3ByRow : Decoding::kE4M3ByFloat;
  }
  return {};
}

// The sums of one product, in float32. They start as the bias.
class Sums {
 public:
  Sums(const Grid& grid, const Product& product, const ParallelFor& threads)
      : product_(product),
        threads_(threads),
        inputs_(product.transposed ? grid.rows : grid.columns),
        outputs_(product.transposed ? grid.columns : grid.rows),
        x_(room_for_tokens() * padded(inputs_)),
        sums_(room_for_tokens() * padded(outputs_)) {
    for (int64_t token = 0; product.bias && token < product.tokens; ++token) {
      kernels_.arrange(Decoding::kFloat32, product.bias_dtype, product.bias, outputs_, 0, 1,
                       sums_of(token));
    }
  }

  // Lays out x for matrices of this decoding.
  void arrange(Decoding decoding) {
    for (int64_t token = 0; token < product_.tokens; ++token) {
      const int64_t tiled = product_.transposed ? 0 : token % kernels_.most_tokens;
      const int64_t first = token - tiled;
      const char* x = static_cast<const char*>(product_.x);
      kernels_.arrange(product_.transposed ? Decoding::kFloat32 : decoding, product_.dtype,
                       x + token * inputs_ * size_of(product_.dtype), inputs_, tiled,
                       product_.transposed ? 1 : tile_at(first), x_of(first));
    }
  }

  // Adds the share of the weight's rows that `m` holds, from `row` on.
  void add(const PackedMatrix& m, int64_t row) {
    product_.transposed ? add_transposed(m, row) : add_products(m, row);
  }

  // Returns whether all were finite.
  bool write() {
    bool finite = true;
    for (int64_t token = 0; token < product_.tokens; ++token) {
      char* out = static_cast<char*>(product_.out) + token * outputs_ * size_of(product_.dtype);
      finite &= kernels_.finish(sums_of(token), outputs_, product_.dtype, out);
    }
    return finite;
  }

 private:
  // The size of the tile that starts with this token. The last one may be filled up with zeros.
  int64_t tile_at(int64_t token) const {
    const int64_t left = product_.tokens - token;
    if (product_.transposed) return left == 1 ? 1 : 4;
    return left <= 2 ? left : left <= 4 ? 4 : kernels_.most_tokens;
  }

  int64_t room_for_tokens() const {
    int64_t room = 0;
    while (room < product_.tokens) room += tile_at(room);
    return room;
  }

  float* x_of(int64_t token) { return x_.at(token * padded(inputs_)); }
  float* sums_of(int64_t token) { return sums_.at(token * padded(outputs_)); }

  // Calls body(item) for `count` items, which take `work` multiplications in all.
  template <class Body>
  void share(int64_t count, int64_t work, const Body& body) const {
    if (work < 2 * kWorthAThread) {
      for (int64_t item = 0; item < count; ++item) body(item);
      return;
    }
    threads_(count, pieces_in(count, work / kWorthAThread), [&](int64_t begin, int64_t end) {
      const FloatMode mode;
      for (int64_t item = begin; item < end; ++item) body(item);
    });
  }

  void add_products(const PackedMatrix& m, int64_t row) {
    share(pieces_in(m.rows, kRowsAtOnce), m.rows * m.columns * product_.tokens, [&](int64_t item) {
      const int64_t begin = item * kRowsAtOnce, end = std::min(begin + kRowsAtOnce, m.rows);
      for (int64_t token = 0; token < product_.tokens; token += tile_at(token)) {
        kernels_.multiply(m, begin, end, x_of(token), tile_at(token), sums_of(token) + row,
                          padded(outputs_));
      }
    });
  }

  // Each group of rows has sums of its own, which are then added in order.
  void add_transposed(const PackedMatrix& m, int64_t row) {
    const int64_t group = std::max<int64_t>(128, padded(m.rows / 32));
    const int64_t groups = pieces_in(m.rows, group);
    for (int64_t token = 0; token < product_.tokens; token += tile_at(token)) {
      const int64_t tokens = tile_at(token), size = tokens * padded(outputs_);
      Floats tiles(groups * size);
      share(groups, m.rows * m.columns * tokens, [&](int64_t item) {
        kernels_.multiply_transposed(m, item * group, std::min((item + 1) * group, m.rows),
                                     x_of(token) + row, padded(inputs_), tokens,
                                     tiles.at(item * size));
      });
      for (int64_t item = 0; item < groups; ++item) {
        for (int64_t each = 0; each < tokens; ++each) {
          kernels_.collect(m.decoding, tiles.at(item * size), outputs_, each, tokens,
                           sums_of(token + each));
        }
      }
    }
  }

  const LinearKernels& kernels_ = kernels<LinearKernels>();
  const Product& product_;
  const ParallelFor& threads_;
  const int64_t inputs_, outputs_;
  Floats x_, sums_;
};

void add_as_stored(Sums& sums, const Plan& plan, const Grid& grid, const Parts& weight,
                   Decoding decoding) {
  alignas(64) float code_values[16], scale_values[256], products[256 * 16];
  PackedMatrix m{decoding,
                 static_cast<const uint8_t*>(weight.codes),
                 grid.rows,
                 grid.columns,
                 plan.code_bytes(grid.columns),
                 static_cast<const uint8_t*>(weight.scales),
                 grid.one_block() ? 1 : grid.block_rows,
                 grid.blocks_across() == 1 ? kWholeRow : __builtin_ctzll(grid.block_columns),
                 grid.one_block() ? 0 : grid.blocks_across() * plan.scale_bytes(),
                 scale_values,
                 1,
                 plan.decode_elements.encoding.format,
                 products};
  if (plan.rule.has_global_scale) std::memcpy(&m.global_scale, weight.global_scales, sizeof(float));
  if (plan.scale_bytes() == 1) list_values(plan.decode_scales, 256, scale_values);
  if (decoding == Decoding::kFourBits) {
    list_values(plan.decode_elements, 16, code_values);
    kernels<LinearKernels>().tabulate(m, code_values, products);
  }
  sums.arrange(decoding);
  sums.add(m, 0);
}

// For any scheme: dequantizes a panel of rows at a time, of whole bands of blocks or within one.
void add_dequantized(Sums& sums, const Plan& plan, const Grid& grid, const Parts& weight,
                     const ParallelFor& threads) {
  const int64_t band = grid.one_block() ? grid.rows : grid.block_rows;
  const int64_t most = std::min(grid.rows, std::max<int64_t>(4, kPanel / grid.columns));
  Floats values(most * grid.columns);
  sums.arrange(Decoding::kFloat32);
  for (int64_t row = 0; row < grid.rows;) {
    Grid panel = grid;
    const int64_t wanted = most < band ? std::min(most, band - row % band) : most - most % band;
    panel.rows = std::min(wanted, grid.rows - row);
    panel.block_rows = std::min(grid.block_rows, panel.rows);
    const int64_t scales = row / band * grid.blocks_across() * plan.scale_bytes();
    const Parts parts{static_cast<char*>(weight.codes) + row * plan.code_bytes(grid.columns),
                      static_cast<char*>(weight.scales) + scales, weight.global_scales};
    dequantize(plan, panel, parts, values.at(0), threads);
    PackedMatrix m{};
    m.codes = m.scales = reinterpret_cast<const uint8_t*>(values.at(0));
    m.rows = panel.rows, m.columns = grid.columns, m.row_bytes = grid.columns * sizeof(float);
    m.block_rows = 1;
    sums.add(m, row);
    row += panel.rows;
  }
}

}  // namespace

void linear(const Plan& plan, const Grid& grid, const Parts& weight, const Product& product,
            const ParallelFor& threads) {
  const auto is_narrow = [](Dtype dtype) {
    return dtype >= Dtype::kBfloat16 && dtype <= Dtype::kFloat32;
  };
  if (plan.floats != Dtype::kFloat32 || grid.all_rows() != grid.rows || product.tokens < 1 ||
      !is_narrow(product.dtype) || !is_narrow(product.bias_dtype)) {
    throw std::invalid_argument("lowbit's linear kernel got arguments that do not fit its plan");
  }
  const FloatMode mode;
  if (const auto decoding = decoding_of(plan, grid, weight)) {
    Sums sums(grid, product, threads);
    add_as_stored(sums, plan, grid, weight, *decoding);
    if (sums.write()) return;
    // Near float32's largest value, a decoder overflows where dequantizing does not.
  }
  Sums sums(grid, product, threads);
  add_dequantized(sums, plan, grid, weight, threads);
  sums.write();
}

}  // namespace lowbit
