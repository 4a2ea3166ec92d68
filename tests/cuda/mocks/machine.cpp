#include "tests/cuda/mocks/machine.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>

namespace mocks {
namespace {

constexpr size_t kMaxViolations = 20;
constexpr int kQueriesBeforeProgress = 4;
constexpr std::chrono::seconds kDeadlock{60};

// How often this thread has asked since it last queued something.
thread_local int queries = 0;

void join(Clock& clock, const Clock& other) {
  if (clock.size() < other.size()) clock.resize(other.size());
  for (size_t lane = 0; lane < other.size(); ++lane)
    clock[lane] = std::max(clock[lane], other[lane]);
}

bool all_done(const Nodes& nodes) {
  return std::ranges::all_of(nodes, [](const auto& node) { return node->done; });
}

}  // namespace

Machine& Machine::get() {
  static auto* const machine = new Machine;
  return *machine;
}

int& Machine::context() {
  thread_local int gpu = -1;
  return gpu;
}

int Machine::current_gpu() {
  // As the runtime does, a call on a thread without a context makes one on GPU 0.
  if (context() < 0) context() = 0;
  get().contexts |= 1U << context();
  return context();
}

void Machine::violate(const std::string& rule) {
  if (violations.size() < kMaxViolations) violations.push_back(rule);
}

void Machine::created() {
  ++counters.allocations;
  ++counters.live;
}

size_t Machine::take_lane() {
  // A lane is reused only once the host has seen all of it, or its past would order the newcomer.
  const auto seen = std::ranges::find_if(free_lanes_, [this](size_t lane) {
    return lane_times_[lane] <= (lane < host_clock_.size() ? host_clock_[lane] : 0);
  });
  if (seen == free_lanes_.end()) {
    lane_times_.push_back(0);
    return lane_times_.size() - 1;
  }
  const size_t lane = *seen;
  free_lanes_.erase(seen);
  return lane;
}

cudaStream_t Machine::blocking_capturer() const {
  const auto found = std::ranges::find_if(streams, [](cudaStream_t stream) {
    return stream->blocking && stream->capture && stream->gpu == current_gpu();
  });
  return found == streams.end() ? nullptr : *found;
}

std::vector<Capture*> Machine::captures() const {
  std::vector<Capture*> found;
  for (cudaStream_t stream : streams) {
    if (stream->capture && stream->gpu == current_gpu()) found.push_back(stream->capture.get());
  }
  return found;
}

void Machine::begin_call() {
  if (synchronize_in == 0 || context() != 0 || captures().empty()) return;
  if (!count_down(synchronize_in)) return;
  for (Capture* capture : captures()) capture->spoiled = true;
}

cudaStream_t Machine::resolve(cudaStream_t stream) {
  if (stream == nullptr) {
    if (cudaStream_t capturer = blocking_capturer()) {
      capturer->capture->spoiled = true;
      violate("a use of the default stream spoiled a blocking stream's capture");
      return nullptr;
    }
    cudaStream_t& standard = default_streams_[current_gpu()];
    if (standard == nullptr) standard = new CUstream_st{.gpu = current_gpu(), .lane = take_lane()};
    streams.insert(standard);
    return standard;
  }
  if (streams.contains(stream)) return stream;
  violate("a stream that does not exist");
  return nullptr;
}

bool Machine::enqueue(cudaStream_t stream, const std::string& name, std::function<bool()> run,
                      bool eager) {
  stream = resolve(stream);
  if (stream == nullptr) return false;
  if (stream->gpu != current_gpu()) {
    violate(name + " on a stream of a GPU that is not current");
    return false;
  }
  auto node = std::make_shared<Node>(Node{.name = name,
                                          .run = std::move(run),
                                          .eager = eager,
                                          .gpu = stream->gpu,
                                          .lane = stream->lane});
  if (stream->capture) {
    node->after = std::exchange(stream->captured_tail, {node});
    stream->capture->nodes.push_back(node);
    return !stream->capture->spoiled;
  }
  schedule(node, std::exchange(stream->tail, {node}));
  return true;
}

void Machine::schedule(const std::shared_ptr<Node>& node, const Nodes& after) {
  queries = 0;
  node->clock = host_clock_;
  node->clock.resize(lane_times_.size());
  for (const auto& earlier : after) {
    join(node->clock, earlier->clock);
    if (earlier->done) continue;
    earlier->dependents.push_back(node);
    ++node->unmet;
  }
  node->clock[node->lane] = ++lane_times_[node->lane];
  pending.insert(node);
  if (node->unmet == 0) ready_.push_back(node);
  run_eager_nodes();
  changed.notify_all();
}

bool Machine::try_run(size_t ready_index) {
  const std::shared_ptr<Node> node = ready_[ready_index];
  running_ = node.get();
  raced_ = false;
  ++operations_;
  next_actor();
  bool finished = true;
  try {
    finished = node->run();
  } catch (const Stray&) {
    violate(node->name + " strayed outside its GPU's memory");
  }
  running_ = nullptr;
  if (!finished) return false;
  ready_.erase(ready_.begin() + static_cast<ptrdiff_t>(ready_index));
  node->done = true;
  node->end_time = static_cast<int64_t>(operations_);
  node->run = nullptr;
  pending.erase(node);
  for (const auto& dependent : std::exchange(node->dependents, {})) {
    if (--dependent->unmet == 0) ready_.push_back(dependent);
  }
  changed.notify_all();
  return true;
}

void Machine::run_eager_nodes() {
  for (size_t i = 0; i < ready_.size();) i = ready_[i]->eager && try_run(i) ? 0 : i + 1;
}

bool Machine::advance(const Nodes& targets) {
  // A blocked operation may unblock another without ending, so it takes two idle rounds to stop.
  for (int idle_rounds = 0; !all_done(targets); ++idle_rounds) {
    if (idle_rounds == 2) return false;
    std::ranges::shuffle(ready_, random);
    for (size_t i = 0; i < ready_.size(); ++i) {
      if (!try_run(i)) continue;
      run_eager_nodes();
      idle_rounds = -1;
      break;
    }
  }
  for (const auto& target : targets) join(host_clock_, target->clock);
  return true;
}

bool Machine::poll(const Nodes& targets) {
  return (all_done(targets) || ++queries > kQueriesBeforeProgress) && advance(targets);
}

void Machine::wait(Lock& lock, const Nodes& targets) {
  ++counters.waits;
  while (!advance(targets)) {
    if (changed.wait_for(lock, kDeadlock) == std::cv_status::timeout) {
      std::fputs("The simulated GPU is deadlocked.\n", stderr);
      std::_Exit(1);
    }
  }
}

Nodes Machine::unfinished(int gpu) const {
  Nodes nodes;
  std::ranges::copy_if(pending, std::back_inserter(nodes),
                       [gpu](const auto& node) { return node->gpu == gpu; });
  for (cudaStream_t stream : streams) {
    if (stream->gpu == gpu) nodes.insert(nodes.end(), stream->tail.begin(), stream->tail.end());
  }
  return nodes;
}

std::pair<Allocation*, size_t> Machine::find(const void* address) {
  const auto* byte = static_cast<const std::byte*>(address);
  const auto holds = [&] {
    return cached_.second != nullptr && byte >= cached_.first &&
           byte < cached_.first + cached_.second->bytes;
  };
  if (!holds()) {
    auto next = allocations.upper_bound(byte);
    if (next == allocations.begin()) return {};
    --next;
    cached_ = {next->first, &next->second};
    if (!holds()) return {};
  }
  return {cached_.second, byte - cached_.first};
}

std::pair<const std::byte*, size_t> Machine::mapping_of(const void* address) {
  const auto [allocation, offset] = find(address);
  if (allocation == nullptr) return {};
  const size_t piece = segment_bytes > 0 ? segment_bytes : allocation->bytes;
  return {static_cast<const std::byte*>(address) - offset % piece, piece};
}

void Machine::next_actor() {
  const bool same_name = actors_.back().operation == operations_;
  const std::string* name = same_name ? actors_.back().name : &*names_.insert(running_->name).first;
  actors_.push_back(
      {operations_, static_cast<uint32_t>(running_->lane), running_->clock[running_->lane], name});
}

bool Machine::precedes(uint32_t index) const {
  if (index == 0 || index == actors_.size() - 1) return true;
  const Actor& actor = actors_[index];
  return actor.operation != operations_ && actor.lane < running_->clock.size() &&
         actor.time <= running_->clock[actor.lane];
}

void Machine::report_race(uint32_t actor, bool writes) {
  if (std::exchange(raced_, true)) return;
  violate("race: " + running_->name + (writes ? " writes" : " reads") + " memory that " +
          *actors_[actor].name + " uses, with no wait between them");
}

void Machine::access(const void* address, size_t bytes, bool writes) {
  if (bytes == 0) return;
  if (census != nullptr) return census->add_access(address, bytes);
  const auto [allocation, offset] = find(address);
  if (allocation == nullptr || offset + bytes > allocation->bytes ||
      (allocation->gpu >= 0 && allocation->gpu != running_->gpu)) {
    throw Stray();
  }
  // A single byte may share its cell with another actor's.
  if (bytes == 1) return;
  const size_t end = (offset + bytes + 1) / 2;
  if (allocation->cells.size() < end) allocation->cells.resize(end);
  const auto self = static_cast<uint32_t>(actors_.size() - 1);
  Allocation::Cell before{~0U, {}};
  Allocation::Cell after;
  for (size_t index = offset / 2; index < end; ++index) {
    Allocation::Cell& cell = allocation->cells[index];
    // Neighbours mostly have one history.
    if (cell.writer != before.writer || cell.readers[0] != before.readers[0] ||
        cell.readers[1] != before.readers[1]) {
      before = after = cell;
      if (!precedes(cell.writer)) report_race(cell.writer, writes);
      if (writes) {
        for (const uint32_t reader : cell.readers) {
          if (!precedes(reader)) report_race(reader, true);
        }
        after = {self, {}};
      } else {
        const bool replaces =
            precedes(cell.readers[0]) || actors_[cell.readers[0]].lane == running_->lane;
        after.readers[replaces ? 0 : 1] = self;
      }
    }
    cell = after;
  }
}

Counters counters() {
  const auto lock = Machine::lock();
  return Machine::get().counters;
}

Traffic take_traffic(int gpu) {
  const auto lock = Machine::lock();
  return std::exchange(Machine::get().traffic[gpu], {});
}

std::vector<std::string> take_violations() {
  const auto lock = Machine::lock();
  return std::exchange(Machine::get().violations, {});
}

uint32_t take_contexts() {
  const auto lock = Machine::lock();
  return std::exchange(Machine::get().contexts, 0);
}

bool fail_call(int64_t nth) {
  const auto lock = Machine::lock();
  return std::exchange(Machine::get().failure_in, nth) == 0;
}

bool drop_wait(int64_t nth) {
  const auto lock = Machine::lock();
  return std::exchange(Machine::get().dropped_wait_in, nth) == 0;
}

bool synchronize_in_capture(int64_t nth) {
  const auto lock = Machine::lock();
  return std::exchange(Machine::get().synchronize_in, nth) == 0;
}

void set_machine(int driver_version, int num_gpus) {
  const auto lock = Machine::lock();
  Machine::get().driver_version = driver_version;
  Machine::get().num_gpus = num_gpus;
}

void set_nccl_version(int version) {
  const auto lock = Machine::lock();
  Machine::get().nccl_version = version;
}

void set_memory_full(bool full) {
  const auto lock = Machine::lock();
  Machine::get().memory_full = full;
}

void set_segment_bytes(size_t bytes) {
  const auto lock = Machine::lock();
  Machine::get().segment_bytes = bytes;
}

void set_heuristic(Unmet unmet, bool by_status) {
  const auto lock = Machine::lock();
  Machine::get().unmet = unmet;
  Machine::get().unmet_by_status = by_status;
}

void set_fault(bool faulty) {
  const auto lock = Machine::lock();
  Machine::get().faulty = faulty;
}

void set_slow_widths(const std::set<uint32_t>& widths) {
  const auto lock = Machine::lock();
  Machine::get().slow_widths = widths;
}

void set_queue_depth(int64_t operations) {
  const auto lock = Machine::lock();
  Machine::get().queue_depth = operations;
}

void break_network() {
  const auto lock = Machine::lock();
  ++Machine::get().network_epoch;
}

int64_t pending() {
  const auto lock = Machine::lock();
  return std::ssize(Machine::get().pending);
}

}  // namespace mocks
