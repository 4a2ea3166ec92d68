#include "src/runtime/flight.hpp"

#include <utility>

#include "src/runtime/trace.hpp"

namespace muon {

bool Refusal::attempt(const std::function<void()>& checks) {
  try {
    checks();
    return true;
  } catch (...) {
    if (!error) error = current_error();
    return false;
  }
}

Flight::Flight(std::shared_ptr<Optimizer> optimizer)
    : optimizer_(std::move(optimizer)), plan_(optimizer_->plan()) {}

Flight::~Flight() {
  if (!run_ || settled_) return;
  const std::scoped_lock lock(optimizer_->mutex());
  const bool queued = run_->completion != nullptr;
  try {
    if (queued && (optimizer_->context()->stream_ordered() || run_->completion->wait_for({})))
      return;
    if (!queued || plan_->num_ranks() > 1) {
      fail(MUON_ERROR_ABORTED, "a step or a request was destroyed before it was done");
    }
  } catch (...) {
    optimizer_->failure().raise_current();
  }
  optimizer_->drain();
}

void Flight::fail_on_error(const std::function<void()>& body) {
  try {
    body();
  } catch (...) {
    if (run_ || plan_->num_ranks() > 1) {
      optimizer_->failure().raise_current();
      optimizer_->drain();
    }
    // The destructor may run under the mutex, and has nothing left to do.
    if (optimizer_->failure().raised()) settle();
    throw;
  }
}

void Flight::settle() {
  if (settled_) return;
  settled_ = true;
  try {
    optimizer_->poll_channels();
    optimizer_->failure().rethrow();
    const std::vector<Span> spans = run_->completion->spans();
    trace_run(*optimizer_->context(), *run_, spans);
    if (refusal_.error) throw Error(*refusal_.error);
    conclude(run_->completion->result(), spans);
  } catch (const std::bad_alloc&) {
    // The work may have happened, and a caller who took the error to mean otherwise would repeat
    // it.
    optimizer_->failure().raise_current();
    error_.raise_current();
  } catch (...) {
    error_.raise_current();
  }
}

bool Flight::wait_for(std::chrono::milliseconds timeout) {
  std::unique_lock lock(optimizer_->mutex());
  if (!settled_ && !run_->completion) {
    try {
      optimizer_->context()->ended.rethrow();
    } catch (const Error& error) {
      optimizer_->failure().raise(error);
    }
    if (!optimizer_->failure().raised()) {
      if (timeout.count() > 0) check_launched();
      return false;
    }
    optimizer_->drain();
  } else if (!settled_) {
    const std::shared_ptr<Completion> completion = run_->completion;
    lock.unlock();
    if (!completion->wait_for(timeout)) return false;
    lock.lock();
  }
  settle();
  return true;
}

void Flight::wait() {
  while (!wait_for(std::chrono::hours(1))) {
  }
  rethrow();
}

}  // namespace muon
