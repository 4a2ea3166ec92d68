// Prepares the guards, and the operations on routes.
#pragma once

#include <memory>

#include "src/devices/cuda/sequence.hpp"

namespace muon::cuda {

// The operation's memory, and an idle stream on which to upload its tables.
struct Preparation {
  int gpu;
  cudaStream_t stream;
  const Memory& memory;
};

std::unique_ptr<Sequence> prepare(const Scan& scan, const Preparation& setup);
std::unique_ptr<Sequence> prepare(const Decide& decide, const Preparation& setup);
std::unique_ptr<Sequence> prepare(const Pack& pack, const Preparation& setup);
std::unique_ptr<Sequence> prepare(const Unpack& unpack, const Preparation& setup);
std::unique_ptr<Sequence> prepare(const Elementwise& elementwise, const Preparation& setup);
std::unique_ptr<Sequence> prepare(const SumQuotients& quotients, const Preparation& setup);
std::unique_ptr<Sequence> prepare(const Copy& copy, const Preparation& setup);

}  // namespace muon::cuda
