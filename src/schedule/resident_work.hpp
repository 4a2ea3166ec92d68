// Newton-Schulz on the residents of a stage: which of them share a batch, and each batch's
// operations.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "src/schedule/newton_schulz.hpp"
#include "src/schedule/stage.hpp"
#include "src/schedule/step_writer.hpp"

namespace muon {

// The programs of one step, each written when it is first needed.
class Programs {
 public:
  // `iterations` has an entry for each group.
  Programs(const Plan& plan, std::span<const Iteration> iterations)
      : plan_(plan), iterations_(iterations) {}

  // For the job's whole matrix.
  const Program& of(const Job& job);
  [[nodiscard]] std::vector<GramRound> distributed(int32_t group) const;

 private:
  const Plan& plan_;
  std::span<const Iteration> iterations_;
  std::map<std::pair<int32_t, bool>, Program> written_;  // By group, and whether it is square.
};

void add_resident_work(StepWriter& writer, Programs& programs, int32_t bucket, const Stage& stage);

}  // namespace muon
