// The one exception type, which src/api turns into a status and a message.
#pragma once

#include <muon.h>

#include <stdexcept>
#include <string>

#include "src/base/text.hpp"

namespace muon {

// Header-only and visible, so that an error thrown in a plugin is caught in the library.
class __attribute__((visibility("default"))) Error : public std::runtime_error {
 public:
  Error(muon_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  [[nodiscard]] muon_status status() const noexcept { return status_; }

 private:
  muon_status status_;
};

template <typename... Parts>
[[noreturn]] void fail(muon_status status, const Parts&... parts) {
  throw Error(status, concat(parts...));
}

// Refuses the caller's input.
template <typename... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  fail(MUON_ERROR_INVALID_ARGUMENT, parts...);
}

// Runs `body`, and puts `subject: ` before the message of any Error that it throws.
template <typename Body>
decltype(auto) about(std::string_view subject, Body&& body) {
  try {
    return body();
  } catch (const Error& error) {
    fail(error.status(), subject, ": ", error.what());
  }
}

// The exception being handled, as an Error.
Error current_error();

}  // namespace muon
