#pragma once

#include <memory>

#include "src/runtime/device.hpp"

namespace muon::cuda {

// A queue on two CUDA streams. Within a run no call throws: an error goes to the queue's Failure,
// after which launches are dropped, while streams are still joined so that the run can end.
std::unique_ptr<Queue> open_queue(int gpu, const QueueOptions& options, const Log& log);

}  // namespace muon::cuda
