// The first failure of some work, which every later call reports.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <utility>

#include "src/base/error.hpp"

namespace muon {

class Failure {
 public:
  Failure() = default;
  // `on_raise` runs once, on the raising thread, and must not throw.
  explicit Failure(std::function<void()> on_raise) : on_raise_(std::move(on_raise)) {}

  // Keeps the first error only.
  void raise(const Error& error) noexcept {
    {
      const std::scoped_lock lock(mutex_);
      if (error_) return;
      error_.emplace(error);
      raised_.store(true);
    }
    if (on_raise_) on_raise_();
  }

  // Raises the exception being handled, even with no memory left to describe it.
  void raise_current() noexcept {
    try {
      raise(current_error());
    } catch (...) {
      raise(out_of_memory_);
    }
  }

  [[nodiscard]] bool raised() const noexcept { return raised_.load(); }

  void rethrow() const {
    if (!raised()) return;
    const std::scoped_lock lock(mutex_);
    if (error_) throw Error(*error_);
  }

 private:
  mutable std::mutex mutex_;
  std::atomic<bool> raised_ = false;
  std::optional<Error> error_;
  Error out_of_memory_{MUON_ERROR_OUT_OF_MEMORY, "out of host memory"};
  std::function<void()> on_raise_;
};

}  // namespace muon
