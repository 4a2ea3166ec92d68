// What the mocks' entry points share.
#pragma once

#include "tests/cuda/mocks/machine.hpp"

namespace mocks {

// The calling thread's mode of interaction with captures.
cudaStreamCaptureMode& capture_mode();

// Holds the machine's lock for one call.
class Call {
 public:
  Call() { Machine::get().begin_call(); }

  Machine* operator->() const { return &Machine::get(); }
  Machine::Lock& lock() { return lock_; }

  cudaError_t refuse(const std::string& rule) const {
    Machine::get().violate(rule);
    return cudaErrorInvalidValue;
  }

  cudaError_t enqueue(cudaStream_t stream, const std::string& name, std::function<bool()> run,
                      bool eager = false) const {
    if (Machine::get().fails()) return cudaErrorUnknown;
    return Machine::get().enqueue(stream, name, std::move(run), eager) ? cudaSuccess
                                                                       : cudaErrorInvalidValue;
  }

  // Takes a copy, because the lock is given up meanwhile.
  cudaError_t wait(Nodes targets) {  // NOLINT(performance-unnecessary-value-param)
    Machine::get().wait(lock_, targets);
    return Machine::get().faulty ? cudaErrorIllegalAddress : cudaSuccess;
  }

  // For a call that is unsafe while any stream captures in global mode. It spoils those captures,
  // unless this thread is in relaxed mode.
  [[nodiscard]] bool allowed_in_capture(const std::string& what) const {
    if (capture_mode() == cudaStreamCaptureModeRelaxed) return true;
    for (cudaStream_t stream : Machine::get().streams) {
      if (!stream->capture || !stream->capture->strict) continue;
      stream->capture->spoiled = true;
      refuse(what + " spoiled a capture");
      return false;
    }
    return true;
  }

 private:
  Machine::Lock lock_ = Machine::lock();
};

}  // namespace mocks
