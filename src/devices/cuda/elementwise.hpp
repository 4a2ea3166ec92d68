// Prepares every operation but Orthogonalize.
#pragma once

#include <memory>

#include "src/devices/cuda/sequence.hpp"

namespace muon::cuda {

// The operation's memory, and an idle stream on which to upload its tables.
struct Site {
  int gpu;
  cudaStream_t stream;
  const Memory& memory;
};

std::unique_ptr<Sequence> prepare(const Scan& scan, const Site& site);
std::unique_ptr<Sequence> prepare(const Decide& decide, const Site& site);
std::unique_ptr<Sequence> prepare(const Pack& pack, const Site& site);
std::unique_ptr<Sequence> prepare(const Unpack& unpack, const Site& site);
std::unique_ptr<Sequence> prepare(const AdamW& adamw, const Site& site);
std::unique_ptr<Sequence> prepare(const Copy& copy, const Site& site);

}  // namespace muon::cuda
