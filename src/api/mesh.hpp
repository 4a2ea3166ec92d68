// Checks what several of the mesh calls take.
#pragma once

#include <cstdint>
#include <vector>

#include "src/layout/grid.hpp"

namespace muon {

// `bandwidths` may be null. The sizes are checked where they become a Grid.
std::vector<Axis> read_axes(const char* const* names, const int32_t* sizes,
                            const double* bandwidths, int32_t count);

int32_t read_thread_count(int32_t count);

}  // namespace muon
