// MUON_TRACE: each stream's operations, in the Chrome trace format that Perfetto opens.
#pragma once

#include <span>

#include "src/runtime/context.hpp"
#include "src/runtime/executor.hpp"

namespace muon {

// Adds a finished run to the context's trace and debug log, if it has either. Ranks may share the
// file, which is valid JSON between calls. Trouble with it is only a warning.
void trace_run(const Context& context, const Run& run, std::span<const Span> spans);

}  // namespace muon
