// Checks what several of the mesh calls take.
#pragma once

#include <muon.h>

#include <cstdint>
#include <vector>

#include "src/layout/grid.hpp"

namespace muon {

inline constexpr muon_mesh_desc kDefaultMesh{.struct_size = sizeof(muon_mesh_desc),
                                             .device_index = -1};

// `bandwidths` may be null. The sizes are checked where they become a Grid.
std::vector<Axis> read_axes(const char* const* names, const int32_t* sizes,
                            const double* bandwidths, int32_t count);

int32_t read_thread_count(int32_t count);

}  // namespace muon
