// Errors are added in pairs, then pairs of pairs, and so on, as if zeros filled each row of a block
// up to a power of two. So a piece of 2^n elements is a term of that sum, whoever computes it.
#include "quantization/search.h"

#include <array>

namespace lowbit {
namespace {

int64_t power_of_two_from(int64_t count) {
  int64_t power = 1;
  while (power < count) power *= 2;
  return power;
}

// Up to kSearchedBlocks blocks, whose scales are chosen together.
class Contest {
 public:
  Contest(const Plan& plan, void* scales, int64_t blocks, float global_scale)
      : plan_(plan), search_(plan.search), scales_(scales), blocks_(blocks) {
    const size_t padded = (blocks + 15) / 16 * 16;  // Whole vectors.
    with_code_type([&](auto zero) {
      decltype(zero) codes[kSearchedBlocks] = {}, moved[kSearchedBlocks];
      std::memcpy(codes, scales, blocks * sizeof zero);
      for (int32_t each = 0; each < search_.count; ++each) {
        for (size_t i = 0; i < padded; ++i) moved[i] = candidate(codes[i], each);
        Padded<float, kSearchedBlocks> divisors;
        const void* stored = each == 0 ? codes : moved;
        if constexpr (sizeof zero == sizeof(float)) {
          std::memcpy(divisors.items, stored, padded * sizeof zero);
        } else {
          plan.decode_scales({stored, divisors.items, padded, false}, {});
        }
        kernels_.make_divisors(divisors.items, padded, global_scale, false);
        std::copy_n(divisors.items, blocks, candidates_.divisors[each]);
        std::fill_n(candidates_.divisors[each] + blocks, padded - blocks, 1);
      }
    });
    kernels_.find_ratios(search_.count, blocks, candidates_);
  }

  // The sums over `span` elements of each block. fill(uint8_t*) copies those over zeros.
  template <class Fill>
  void measure(int64_t span, const Fill& fill, SearchTable& sums) const {
    alignas(64) uint8_t floats[kSearchedPiece * sizeof(double)];
    const int64_t padded = (blocks_ * span + kSearchedStep - 1) / kSearchedStep * kSearchedStep;
    std::memset(floats, 0, padded * size_of(plan_.floats));
    fill(floats);
    kernels_.sum_errors(search_, plan_.floats, floats, blocks_, span, candidates_, sums);
  }

  // Adds up, in pairs, what term(index, SearchTable&) gives for `count` indices from `first`.
  template <class Term>
  void add_up(int64_t first, int64_t count, const Term& term, SearchTable& sums) const {
    if (count == 1) return term(first, sums);
    const int64_t half = power_of_two_from(count) / 2;
    add_up(first, half, term, sums);
    SearchTable rest;
    add_up(first + half, count - half, term, rest);
    for (int32_t each = 0; each < search_.count; ++each) {
      for (int64_t i = 0; i < blocks_; ++i) sums[each][i] += rest[each][i];
    }
  }

  void store_winners(const SearchTable& sums) const {
    uint32_t best[kSearchedBlocks];
    kernels_.pick_best(search_.count, candidates_, sums, blocks_, best);
    with_code_type([&](auto zero) {
      decltype(zero) codes[kSearchedBlocks];
      std::memcpy(codes, scales_, blocks_ * sizeof zero);
      for (int64_t i = 0; i < blocks_; ++i) {
        const auto moved = static_cast<decltype(zero)>(candidate(codes[i], best[i]));
        codes[i] = best[i] == 0 ? codes[i] : moved;
      }
      std::memcpy(scales_, codes, blocks_ * sizeof zero);
    });
  }

 private:
  template <class Body>
  void with_code_type(const Body& body) const {
    const int64_t bytes = plan_.scale_bytes();
    bytes == 1 ? body(uint8_t{}) : bytes == 2 ? body(uint16_t{}) : body(int32_t{});
  }

  int32_t candidate(int32_t code, size_t each) const {
    const int32_t offset = std::max(search_.offsets[each], search_.lowest_code - code);
    return code + std::min(offset, search_.highest_code - code);
  }

  const QuantizationKernels& kernels_ = kernels<QuantizationKernels>();
  const Plan& plan_;
  const Search& search_;
  void* scales_;
  int64_t blocks_;
  Candidates candidates_;
};

}  // namespace

void search_scales(const Plan& plan, const Grid& grid, const Tile& tile, const void* in,
                   float global_scale, void* scales) {
  const int64_t size = size_of(plan.floats), length = grid.block_columns;
  // Shorter pieces waste less on the zeros that fill the last one.
  int64_t span = std::min<int64_t>(power_of_two_from(length), kSearchedPiece);
  while (span > int64_t{kSearchedStep} && (span - length % span) % span > length / 8) span /= 2;
  const int64_t most = std::min<int64_t>(kSearchedPiece / span, kSearchedBlocks);
  const int64_t across = (tile.columns - 1) / length + 1, pieces = (length - 1) / span + 1;
  for (int64_t first = 0; first < tile.blocks; first += most) {
    const int64_t blocks = std::min(most, tile.blocks - first);
    const Contest contest(plan, bytes_at(scales, first * plan.scale_bytes()), blocks, global_scale);
    // One piece of one row of each block. Blocks that need no padding are copied together.
    const auto copy = [&](int64_t row, int64_t piece, uint8_t* to) {
      row += first / across * grid.block_rows;
      for (int64_t done = 0, block = first % across; done < blocks && row < tile.rows;) {
        const int64_t now = span == length ? std::min(blocks - done, across - block) : 1;
        const int64_t begin = block * length + piece * span;
        const int64_t end = std::min({begin + now * span, (block + now) * length, tile.columns});
        const int64_t element = (tile.row + row) * grid.columns + tile.column + begin;
        if (begin < end) {
          std::memcpy(to + done * span * size, bytes_at(in, element * size), (end - begin) * size);
        }
        done += now, block += now;
        if (block == across) block = 0, row += grid.block_rows;
      }
    };
    const auto of_row = [&](int64_t row, SearchTable& row_sums) {
      const auto of_piece = [&](int64_t piece, SearchTable& piece_sums) {
        contest.measure(span, [&](uint8_t* to) { copy(row, piece, to); }, piece_sums);
      };
      contest.add_up(0, pieces, of_piece, row_sums);
    };
    SearchTable sums;
    contest.add_up(0, std::min(grid.block_rows, tile.rows), of_row, sums);
    contest.store_winners(sums);
  }
}

void search_scale(const Plan& plan, const void* in, int64_t count, void* scale,
                  const ParallelFor& threads) {
  constexpr int64_t kPiece = kSearchedPiece, kPiecesInShare = kWorthAThread / kPiece;
  const int64_t size = size_of(plan.floats), pieces = (count - 1) / kPiece + 1;
  const int64_t shares = (pieces - 1) / kPiecesInShare + 1;
  const Contest contest(plan, scale, 1, 1);
  const auto of_piece = [&](int64_t piece, SearchTable& sums) {
    const int64_t bytes = std::min(kPiece, count - piece * kPiece) * size;
    const uint8_t* from = bytes_at(in, piece * kPiece * size);
    contest.measure(kPiece, [&](uint8_t* to) { std::memcpy(to, from, bytes); }, sums);
  };

  std::vector<std::array<float, kMostCandidates>> of_shares(shares);
  share_out(threads, shares, count, [&](int64_t begin, int64_t end) {
    for (int64_t share = begin; share < end; ++share) {
      const int64_t first = share * kPiecesInShare;
      SearchTable sums;
      contest.add_up(first, std::min(kPiecesInShare, pieces - first), of_piece, sums);
      for (int32_t each = 0; each < plan.search.count; ++each)
        of_shares[share][each] = sums[each][0];
    }
  });
  const auto of_share = [&](int64_t share, SearchTable& sums) {
    for (size_t each = 0; each < kMostCandidates; ++each) sums[each][0] = of_shares[share][each];
  };
  SearchTable sums{};
  contest.add_up(0, shares, of_share, sums);
  contest.store_winners(sums);
}

}  // namespace lowbit
