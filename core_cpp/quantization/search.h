// Replaces the default scales by the candidates with the least squared error.
// lowbit/quantization/_search.py is the specification.
#pragma once

#include "quantization/tiling.h"

namespace lowbit {

// For the blocks of a tile. `in` is the whole array, and `scales` are the tile's stored ones.
void search_scales(const Plan& plan, const Grid& grid, const Tile& tile, const void* in,
                   float global_scale, void* scales);

// For `count` elements that are one block.
void search_scale(const Plan& plan, const void* in, int64_t count, void* scale,
                  const ParallelFor& threads);

}  // namespace lowbit
