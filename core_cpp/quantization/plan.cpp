#include "quantization/plan.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace lowbit {
namespace {

constexpr const char* kMismatch = "lowbit's core and its Python package disagree: reinstall lowbit";

bool is_valid(const Conversion& encode, const Conversion& decode) {
  for (const Conversion* conversion : {&encode, &decode}) {
    Conversion::from_words(reinterpret_cast<const int32_t*>(conversion), sizeof(Conversion) / 4);
  }
  return encode.operation == Operation::kEncode && decode.operation == Operation::kDecode &&
         encode.result == decode.source;
}

bool is_valid(const Plan& plan) {
  const Dtype quotients = plan.encode_elements.source, values = plan.decode_elements.result;
  return plan.floats >= Dtype::kBfloat16 && plan.floats <= Dtype::kFloat64 &&
         is_valid(plan.encode_elements, plan.decode_elements) &&
         is_valid(plan.encode_scales, plan.decode_scales) &&
         (quotients == Dtype::kFloat32 || quotients == Dtype::kBfloat16) &&
         (values == Dtype::kFloat32 || values == Dtype::kBfloat16) &&
         plan.encode_scales.source == Dtype::kFloat32 &&
         plan.decode_scales.result == Dtype::kFloat32 && plan.search.count >= 1 &&
         plan.search.count <= int32_t{kMostCandidates};
}

}  // namespace

Plan Plan::from_words(const int32_t* words, size_t count) {
  Plan plan{};
  const bool whole = count * sizeof(int32_t) == sizeof plan;
  if (whole) std::memcpy(&plan, words, sizeof plan);
  if (!whole || !is_valid(plan)) throw std::invalid_argument(kMismatch);
  return plan;
}

Grid Grid::from_sizes(const std::vector<int64_t>& sizes) {
  if (sizes.size() != 6) throw std::invalid_argument(kMismatch);
  const Grid grid{sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5]};
  const auto last = grid.one_block() && grid.block_columns == 0 ? sizes.end() - 2 : sizes.end();
  if (*std::min_element(sizes.begin(), last) < 1 || grid.block_rows > grid.rows ||
      grid.block_columns > grid.columns) {
    throw std::invalid_argument(kMismatch);
  }
  return grid;
}

}  // namespace lowbit
