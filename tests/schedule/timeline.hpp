// What the executor asks of a queue over several steps, and the order that this guarantees.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "src/plan/plan.hpp"
#include "src/schedule/schedule.hpp"

namespace muon::test {

// The schedule's streams come first, then the caller's.
inline constexpr size_t kCaller = kNumStreams;

struct Event {
  enum class Kind : uint8_t { kAccess, kRecord, kWait };

  Kind kind = Kind::kAccess;
  size_t stream = 0;
  int32_t event = kNone;      // Recorded or waited for. The joins with the caller are negative.
  int32_t operation = kNone;  // An access that is not the caller's.
  std::string name;
  std::vector<Range> reads;
  std::vector<Range> writes;
};

using Timeline = std::vector<Event>;

// Has the real executor queue the schedule `steps` times. The caller's stream writes every tensor
// before and after each step. Given the buckets of an early step, it instead writes each bucket's
// tensors just before handing it over, while earlier buckets run.
Timeline timeline_of(const Schedule& schedule, int steps,
                     const std::vector<muon::Bucket>& early = {});

// A vector clock for each event: how many accesses of each stream are certain to be over.
class Clocks {
 public:
  explicit Clocks(const Timeline& timeline);

  // For two accesses, by their index in the timeline.
  [[nodiscard]] bool precedes(size_t first, size_t second) const;

  // The first two accesses that conflict in no certain order, or a wait for nothing; else empty.
  [[nodiscard]] std::string find_race() const;

 private:
  using Clock = std::array<int32_t, kNumStreams + 1>;

  const Timeline& timeline_;
  std::vector<Clock> clocks_;
  std::string fault_;
};

}  // namespace muon::test
