// The one place where exceptions become a status and a message.
#pragma once

#include <muon.h>

namespace muon {

// Records the exception being handled for muon_last_error(), and returns its status.
muon_status report_current() noexcept;

template <typename Body>
muon_status barrier(const Body& body) noexcept {
  try {
    body();
    return MUON_OK;
  } catch (...) {
    return report_current();
  }
}

}  // namespace muon
