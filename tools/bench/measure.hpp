// One rank's part in a benchmark.
#pragma once

#include <muon.h>

#include <optional>
#include <vector>

#include "options.hpp"
#include "report.hpp"
#include "workload.hpp"

namespace bench {

// Collective. Only rank 0 gets a report. Its steps wait for every rank's, so their times stand for
// all.
std::optional<Report> measure(const Options& options, const std::vector<Parameter>& parameters,
                              muon_mesh* mesh);

}  // namespace bench
