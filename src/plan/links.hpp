// How fast some ranks of a mesh reach each other: by the bandwidths that its axes state, and
// otherwise by the machine's nodes.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "src/layout/grid.hpp"
#include "src/plan/machine.hpp"

namespace muon {

// The machine's links, as they are between these ranks of one slice.
Links links_among(std::span<const int32_t> ranks, const Slices& mesh, const Machine& machine);

// The bytes per second that each of these ranks receives in a collective of them all.
double collective_bandwidth(std::span<const int32_t> ranks, const Slices& mesh,
                            const Machine& machine);

// Between the machine's ranks: within a node if they are all on one, and otherwise across nodes.
double overall_bandwidth(const Machine& machine);

// Where a rank is, from the coarsest level to the finest: on each slow axis, and then on which
// node. The more leading numbers two ranks share, the faster the link between them.
std::vector<int32_t> address_of(int32_t rank, const Slices& mesh, const Machine& machine);

}  // namespace muon
