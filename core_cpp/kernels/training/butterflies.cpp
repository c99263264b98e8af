// Compiled once for each instruction set: see CMakeLists.txt. lowbit/layers/_rotation.py gives the
// order of the sums.
#include "kernels/training/butterflies.h"

#include "kernels/floats.h"

namespace lowbit::LOWBIT_ISA {
namespace {

using Floats = Vector<float>;
constexpr int64_t kWidth = kLanes<Floats>;
// The vectors that are rotated together, which fill half of a small L1 cache if the group allows.
constexpr int64_t kStrip = 16384 / kVectorBytes;

// `count` values, or a whole vector of them if there are more, and then zeros.
template <class F>
LOWBIT_INLINE Floats read(const typename F::Bits* from, int64_t count) {
  if (count >= kWidth) return (Floats)load_wide<F>(from);
  typename F::Bits padded[kWidth] = {};
  std::memcpy(padded, from, count * sizeof *from);
  return (Floats)load_wide<F>(padded);
}

LOWBIT_INLINE void write(float* to, Floats values, int64_t count) {
  if (count >= kWidth) return store(to, values);
  std::memcpy(to, &values, count * sizeof *to);
}

// `strip` holds `size` rows of `across` vectors.
LOWBIT_INLINE void butterflies(Floats* strip, int64_t size, int64_t across) {
  const int64_t all = size * across;
  for (int64_t distance = across; distance < all; distance *= 2) {
    for (int64_t start = 0; start < all; start += 2 * distance) {
      for (int64_t i = start; i < start + distance; ++i) {
        const Floats a = strip[i], b = strip[i + distance];
        strip[i] = a + b;
        strip[i + distance] = a - b;
      }
    }
  }
}

template <class F>
void rotate(const RowGroup group) {
  Floats strip[kStrip > kLargestGroup ? kStrip : kLargestGroup];
  const auto* in = static_cast<const typename F::Bits*>(group.in);
  const int64_t most = kStrip > group.size ? kStrip / group.size : 1;
  for (int64_t first = 0; first < group.columns; first += most * kWidth) {
    const int64_t left = group.columns - first;
    const int64_t across = min(most, (left + kWidth - 1) / kWidth);
    for (int64_t row = 0; row < group.size; ++row) {
      for (int64_t i = 0; i < across; ++i) {
        const int64_t at = row * group.columns + first + i * kWidth;
        const Floats values = row < group.rows ? read<F>(in + at, left - i * kWidth) : Floats{};
        strip[row * across + i] = values * group.signs[row];
      }
    }
    butterflies(strip, group.size, across);
    for (int64_t row = 0; row < group.size; ++row) {
      for (int64_t i = 0; i < across; ++i) {
        const int64_t at = row * group.columns + first + i * kWidth;
        write(group.out + at, strip[row * across + i] * group.factor, left - i * kWidth);
      }
    }
  }
}

void rotate_any(const RowGroup& group) {
  if (group.dtype == Dtype::kBfloat16) return rotate<Bfloat16>(group);
  if (group.dtype == Dtype::kFloat16) return rotate<Float16>(group);
  rotate<Float32>(group);
}

}  // namespace
}  // namespace lowbit::LOWBIT_ISA

const lowbit::RotationKernels lowbit::RotationKernels::LOWBIT_ISA = {
    lowbit::LOWBIT_ISA::rotate_any};
