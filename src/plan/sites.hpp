// Lowers a parameter to matrices, and finds the ranks that could work on each.
#pragma once

#include <vector>

#include "src/plan/plan.hpp"

namespace muon {

Layout lower_param(const Param& param, bool has_matrices, bool blockwise);

// Refuses a crew whose slices split a matrix, and a strategy that the layout cannot have.
std::vector<Site> find_sites(const Layout& layout, const Crew& crew, muon_strategy requested);

}  // namespace muon
