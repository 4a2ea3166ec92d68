#include "src/devices/cpu/thread.hpp"

#include <pthread.h>

#include <cfenv>
#include <csignal>
#include <system_error>
#include <utility>

#include "src/base/error.hpp"

namespace muon::cpu {
namespace {

// A new thread inherits its creator's mask, so there is no moment at which it could take a signal.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t blocked;
    sigfillset(&blocked);
    // A fault must still reach the host's crash reporter.
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous_);
  }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

 private:
  sigset_t previous_{};
};

}  // namespace

std::thread start_thread(const char* name, std::function<void()> body) {
  const SignalsBlocked blocked;
  try {
    return std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      reset_float_mode();
      body();
    });
  } catch (const std::system_error& error) {
    fail(MUON_ERROR_OUT_OF_MEMORY, "cannot start the thread ", name, ": ", error.what(),
         "; lower num_threads, or raise the limit on threads");
  }
}

void reset_float_mode() { std::fesetenv(FE_DFL_ENV); }

}  // namespace muon::cpu
