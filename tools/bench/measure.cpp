#include "measure.hpp"

#include <algorithm>
#include <bit>
#include <chrono>
#include <deque>
#include <fstream>
#include <numeric>

#include "buffer.hpp"
#include "handles.hpp"

namespace bench {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// getrusage would count the launcher's memory too, since its peak survives exec.
double peak_memory_bytes() {
  std::ifstream status("/proc/self/status");
  double kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == "VmHWM:") status >> kibibytes;
  }
  return kibibytes * 1024;
}

// The finaliser of SplitMix64.
uint64_t mix(uint64_t bits) {
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBU;
  return bits ^ (bits >> 31U);
}

// A function of each element's global place, so that every mesh steps the same model.
std::vector<float> random_shard(const muon_param_info& param, uint64_t seed) {
  std::vector<float> values;
  if (param.local_elements == 0) return values;
  values.reserve(param.local_elements);
  const muon_box& box = param.boxes[0];
  const int32_t rows = param.ndim - 2;
  const int64_t first_expert = rows > 0 ? box.origin[0] : 0;
  const int64_t end_expert = first_expert + (rows > 0 ? box.extent[0] : 1);
  for (int64_t expert = first_expert; expert < end_expert; ++expert) {
    const int64_t columns = param.shape[rows + 1];
    const int64_t start = (expert * param.shape[rows] + box.origin[rows]) * columns;
    for (int64_t index = start; index < start + box.extent[rows] * columns; ++index) {
      values.push_back(static_cast<float>(mix(mix(seed) + index) >> 40U) * 0x1p-23F - 1);
    }
  }
  return values;
}

std::vector<muon_placement> placements_on(const muon_mesh_info& mesh, bool of_stack) {
  std::vector<muon_placement> placements(mesh.num_axes, initial(muon_placement_init));
  for (int32_t axis = 0; axis < mesh.num_axes; ++axis) {
    const std::string_view name = mesh.axis_names[axis];
    if (name == "replicate" || name == "ddp") continue;
    placements[axis].kind = MUON_PLACEMENT_SHARD;
    placements[axis].dim = of_stack && name != "ep" ? 1 : 0;
  }
  return placements;
}

class Rank {
 public:
  Rank(const Options& options, const std::vector<Parameter>& parameters, muon_mesh* mesh)
      : options_(options) {
    check(muon_mesh_get_info(mesh, &mesh_));
    const Clock::time_point start = Clock::now();
    create_optimizer(parameters, mesh);
    plan_seconds_ = seconds_since(start);
    check(muon_optimizer_get_info(optimizer_.get(), &info_));
  }

  [[nodiscard]] bool is_first() const { return mesh_.rank == 0; }

  void report_setting(Report& report) const {
    std::string axes;
    for (int32_t axis = 0; axis < mesh_.num_axes; ++axis) {
      axes.append(axis > 0 ? "," : "").append(mesh_.axis_names[axis]);
      axes.append("=").append(std::to_string(mesh_.axis_sizes[axis]));
    }
    report.add("workload", "workload", options_.workload);
    report.add("matrices", "matrices", info_.num_matrices, Unit::kCount);
    if (!axes.empty()) report.add("mesh", "mesh", axes);
    report.add("ranks", "ranks", mesh_.size, Unit::kCount);
    report.add("device", "device", name_of(mesh_.device, kDevices));
    report.add("precision", "precision", name_of(info_.precision, kPrecisions));
    report.add("buckets", "buckets", info_.num_buckets, Unit::kCount);
    report.add("plan_seconds", "time to create", plan_seconds_, Unit::kSeconds);
    report.add("peak_memory_bytes", "peak memory until then", peak_memory_bytes(), Unit::kBytes);
  }

  void report_balance(Report& report) const {
    double total = 0;
    double largest = 0;
    for (int32_t index = 0; index < info_.num_matrices; ++index) {
      auto matrix = initial(muon_matrix_info_init);
      check(muon_optimizer_get_matrix_info(optimizer_.get(), index, &matrix));
      total += matrix.flops;
      largest = std::max(largest, matrix.flops);
    }
    auto most = initial(muon_rank_info_init);
    for (int32_t rank = 0; rank < mesh_.size; ++rank) {
      const muon_rank_info share = share_of(rank);
      most.flops = std::max(most.flops, share.flops);
      most.bytes_sent = std::max(most.bytes_sent, share.bytes_sent);
      most.workspace_bytes = std::max(most.workspace_bytes, share.workspace_bytes);
    }
    report.add("busiest_flops", "busiest rank's work", most.flops, Unit::kFlops);
    report.add("imbalance", "  over the lower bound",
               most.flops / std::max(total / mesh_.size, largest), Unit::kRatio);
    report.add("bytes_sent", "most sent by a rank", static_cast<double>(most.bytes_sent),
               Unit::kBytes);
    report.add("workspace_bytes", "largest workspace", static_cast<double>(most.workspace_bytes),
               Unit::kBytes);
  }

  void run_steps(Report& report) {
    for (int32_t param = 0; param < info_.num_params; ++param) {
      for (const muon_role role : {MUON_ROLE_WEIGHT, MUON_ROLE_GRAD}) {
        Buffer& buffer =
            buffers_.emplace_back(mesh_, random_shard(param_info(param), 2 * param + role));
        tensors_.push_back(tensor_of(param, role, buffer));
      }
    }
    for (int64_t step = 0; step < options_.warmup; ++step) take_step();
    std::vector<Timing> timings(options_.steps);
    std::ranges::generate(timings, [this] { return take_step(); });
    std::ranges::sort(timings, {}, &Timing::seconds);
    const auto& [seconds, stats] = timings[timings.size() / 2];
    if (mesh_.device == MUON_DEVICE_CPU) {
      report.add("threads", "threads of a rank", mesh_.num_threads, Unit::kCount);
    }
    report.add("fastest_seconds", "fastest step", timings.front().seconds, Unit::kSeconds);
    report.add("slowest_seconds", "slowest step", timings.back().seconds, Unit::kSeconds);
    report.add("step_seconds", "median step", seconds, Unit::kSeconds);
    report.add("guard_seconds", "  guards", stats.guard_seconds, Unit::kSeconds);
    report.add("pack_seconds", "  momentum and packing", stats.pack_seconds, Unit::kSeconds);
    report.add("exchange_seconds", "  exchanges", stats.exchange_seconds, Unit::kSeconds);
    report.add("orthogonalize_seconds", "  Newton-Schulz", stats.orthogonalize_seconds,
               Unit::kSeconds);
    report.add("update_seconds", "  updates", stats.update_seconds, Unit::kSeconds);
    if (stats.orthogonalize_seconds > 0) {
      report.add("flops_per_second", "rank 0's Newton-Schulz rate",
                 share_of(mesh_.rank).flops / stats.orthogonalize_seconds, Unit::kFlopsPerSecond);
    }
  }

  // A sum, so that it does not depend on which bucket a parameter is in.
  uint64_t checksum() {
    uint64_t sum = 0;
    for (int32_t index = 0; index < info_.num_buckets; ++index) {
      muon_bucket* bucket = nullptr;
      check(muon_optimizer_get_bucket(optimizer_.get(), index, &bucket));
      sum += checksum_of(Handle<muon_bucket>(bucket));
    }
    return sum;
  }

 private:
  struct Timing {
    double seconds;
    muon_step_stats stats;
  };

  void create_optimizer(const std::vector<Parameter>& parameters, muon_mesh* mesh) {
    const std::vector<muon_placement> of_matrix = placements_on(mesh_, false);
    const std::vector<muon_placement> of_stack = placements_on(mesh_, true);
    const int32_t expert_axis = 0;
    auto stack_view = initial(muon_view_init);
    stack_view.batch_axes = &expert_axis;
    stack_view.num_batch_axes = 1;
    std::vector<muon_param_desc> params;
    for (const Parameter& parameter : parameters) {
      const bool is_stack = parameter.shape.size() == 3;
      muon_param_desc& param = params.emplace_back(initial(muon_param_desc_init));
      param.name = parameter.name.c_str();
      param.shape = parameter.shape.data();
      param.ndim = static_cast<int32_t>(parameter.shape.size());
      param.placements = is_stack ? of_stack.data() : of_matrix.data();
      param.num_placements = mesh_.num_axes;
      param.view = is_stack ? &stack_view : nullptr;
    }
    muon_group_desc group;
    check(muon_group_desc_init_preset(&group, sizeof group, MUON_PRESET_TORCH));
    auto desc = initial(muon_optimizer_desc_init);
    desc.params = params.data();
    desc.num_params = static_cast<int32_t>(params.size());
    desc.groups = &group;
    desc.num_groups = 1;
    desc.precision = options_.precision;
    desc.bucket_bytes = options_.bucket_bytes;
    desc.max_workspace_bytes = options_.max_workspace_bytes;
    muon_optimizer* optimizer = nullptr;
    check(muon_optimizer_create(mesh, &desc, &optimizer));
    optimizer_.reset(optimizer);
  }

  [[nodiscard]] muon_param_info param_info(int32_t param) const {
    auto info = initial(muon_param_info_init);
    check(muon_optimizer_get_param_info(optimizer_.get(), param, &info));
    return info;
  }

  [[nodiscard]] muon_rank_info share_of(int32_t rank) const {
    auto share = initial(muon_rank_info_init);
    check(muon_optimizer_get_rank_info(optimizer_.get(), rank, &share));
    return share;
  }

  static muon_tensor tensor_of(int32_t param, muon_role role, Buffer& buffer) {
    auto tensor = initial(muon_tensor_init);
    tensor.param = param;
    tensor.role = role;
    tensor.data = buffer.data();
    return tensor;
  }

  Timing take_step() {
    auto desc = initial(muon_step_desc_init);
    desc.tensors = tensors_.data();
    desc.num_tensors = static_cast<int32_t>(tensors_.size());
    desc.flags = MUON_STEP_TIMED;
    auto stats = initial(muon_step_stats_init);
    const Clock::time_point start = Clock::now();
    check(muon_optimizer_step(optimizer_.get(), &desc, &stats));
    const double seconds = seconds_since(start);
    if (stats.num_updated != info_.num_params) throw std::runtime_error("a step skipped some work");
    return {seconds, stats};
  }

  uint64_t checksum_of(const Handle<muon_bucket>& bucket) {
    auto info = initial(muon_bucket_info_init);
    check(muon_bucket_get_info(bucket.get(), &info));
    std::deque<Buffer> wholes;
    std::vector<muon_tensor> tensors = tensors_;
    for (const int32_t index : std::span(info.params, info.num_params)) {
      const muon_param_info param = param_info(index);
      const int64_t elements =
          std::accumulate(param.shape, param.shape + param.ndim, int64_t{1}, std::multiplies{});
      Buffer& whole = wholes.emplace_back(mesh_, std::vector<float>(elements));
      tensors.push_back(tensor_of(index, MUON_ROLE_FULL_WEIGHT, whole));
    }
    auto desc = initial(muon_collective_desc_init);
    desc.tensors = tensors.data();
    desc.num_tensors = static_cast<int32_t>(tensors.size());
    muon_request* request = nullptr;
    check(muon_bucket_unshard(bucket.get(), &desc, &request));
    check(muon_request_wait(Handle<muon_request>(request).get()));

    uint64_t sum = 0;
    for (int32_t place = 0; place < info.num_params; ++place) {
      uint64_t hash = info.params[place];
      for (const float value : wholes[place].read())
        hash = mix(hash + std::bit_cast<uint32_t>(value));
      sum += hash;
    }
    return sum;
  }

  const Options& options_;
  muon_mesh_info mesh_ = initial(muon_mesh_info_init);
  muon_optimizer_info info_ = initial(muon_optimizer_info_init);
  std::deque<Buffer> buffers_;
  std::vector<muon_tensor> tensors_;
  Handle<muon_optimizer> optimizer_;
  double plan_seconds_ = 0;
};

}  // namespace

std::optional<Report> measure(const Options& options, const std::vector<Parameter>& parameters,
                              muon_mesh* mesh) {
  Rank rank(options, parameters, mesh);
  Report report;
  if (rank.is_first()) {
    rank.report_setting(report);
    rank.report_balance(report);
  }
  if (options.transport == MUON_TRANSPORT_PLAN_ONLY) return report;
  rank.run_steps(report);
  if (options.checksum) report.add("checksum", "checksum", std::to_string(rank.checksum()));
  check(muon_mesh_shutdown(mesh));
  return rank.is_first() ? std::optional(report) : std::nullopt;
}

}  // namespace bench
