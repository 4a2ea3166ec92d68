#pragma once

#include <cstddef>
#include <cstdint>

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace muon::fuzz {

// Over all inputs and ranks so far.
int64_t steps_that_succeeded();

}  // namespace muon::fuzz
