// What steps and requests have in common in the API.
#pragma once

#include "src/api/handles.hpp"
#include "src/api/input.hpp"

namespace muon {

// `done` is set even when the flight's result is an error.
inline void query(Flight& flight, int64_t timeout_ms, int32_t* done) {
  int32_t& result = output(done, "answer");
  if (!flight.wait_for(read_timeout(timeout_ms))) return;
  result = 1;
  flight.rethrow();
}

// Refuses a bucket from before the optimizer's present plan.
inline void check_current(const muon_bucket& bucket) {
  if (bucket.plan != bucket.optimizer->plan()) {
    fail(MUON_ERROR_INVALID_STATE,
         "the optimizer was extended after this bucket was obtained; get it again");
  }
}

}  // namespace muon
