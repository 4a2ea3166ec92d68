// The arithmetic of a reduction.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "src/schedule/work.hpp"

namespace muon {

// Combines `count` elements of each source, first to last, into `target`, which may be one of them.
// 16-bit types are accumulated in fp32 and rounded once. A NaN wins a maximum.
void reduce_in_order(std::span<const std::byte* const> sources, std::byte* target, int64_t count,
                     Dtype dtype, Reduction reduction);

}  // namespace muon
