// Turns the caller's description of an optimizer into plain values.
#pragma once

#include <muon.h>

#include <memory>

#include "src/plan/description.hpp"
#include "src/runtime/context.hpp"

namespace muon {

// `grid` is the optimizer's mesh.
Description read_description(const muon_optimizer_desc* desc, const Context& context,
                             const std::shared_ptr<const Grid>& grid);

// `description` with the parameters, groups and buckets of `desc` appended.
Description extend_description(Description description, const muon_optimizer_desc* desc,
                               const Context& context, const std::shared_ptr<const Grid>& grid);

}  // namespace muon
