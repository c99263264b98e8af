#include "training/rotate.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "dispatch.h"
#include "float_mode.h"
#include "kernels/training/butterflies.h"
#include "pages.h"

namespace lowbit {

Rotation Rotation::from_words(const std::vector<int64_t>& words) {
  if (words.size() != 5 || words[0] < 0 || words[0] > int64_t(Dtype::kFloat32) ||
      *std::min_element(words.begin() + 1, words.end()) < 1 || words[4] > kLargestGroup ||
      (words[4] & (words[4] - 1)) != 0) {
    throw std::invalid_argument("got words that describe no rotation");
  }
  return {Dtype(words[0]), words[1], words[2], words[3], words[4]};
}

void rotate(const Rotation& plan, const void* in, const float* signs, float* out,
            const ParallelFor& threads) {
  constexpr int64_t kGrain = 1 << 17;  // Elements that are worth waking a thread for.
  const int64_t groups = plan.matrices * plan.groups(), each = plan.size * plan.columns;
  ask_for_huge_pages(out, groups * each * sizeof(float));
  threads(groups, std::max<int64_t>(kGrain / each, 1), [&](int64_t begin, int64_t end) {
    const FloatMode mode;
    const float factor = float(1 / std::sqrt(double(plan.size)));
    for (int64_t group = begin; group < end; ++group) {
      const int64_t matrix = group / plan.groups(), row = group % plan.groups() * plan.size;
      const int64_t first = (matrix * plan.rows + row) * plan.columns;
      kernels<RotationKernels>().rotate(
          {plan.dtype, static_cast<const char*>(in) + first * plan.item_size(),
           std::min(plan.size, plan.rows - row), plan.size, plan.columns,
           signs + matrix * plan.size, factor, out + group * each});
    }
  });
}

}  // namespace lowbit
