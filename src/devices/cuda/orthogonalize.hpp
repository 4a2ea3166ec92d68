// Turns a Newton-Schulz program into launches, each of which covers a batch of matrices.
#pragma once

#include <memory>

#include "src/devices/cuda/products.hpp"

namespace muon::cuda {

std::unique_ptr<Sequence> prepare(const Orthogonalize& work, const Memory& memory,
                                  Products& products);

}  // namespace muon::cuda
