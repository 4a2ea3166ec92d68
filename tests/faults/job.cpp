#include "tests/faults/job.hpp"

#include <unistd.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <thread>
#include <utility>

namespace muon::test {
namespace {

constexpr std::array<const char*, Job::kParams> kNames = {"up", "down", "bias"};
constexpr std::array<const char*, 2> kBucketNames = {"first", "second"};
constexpr std::array<const char*, 2> kAxisNames = {"replicate", "shard"};
constexpr std::array<int64_t, 2> kShape = {Job::kRows, Job::kColumns};
constexpr std::array<muon_role, 4> kRoles = {MUON_ROLE_WEIGHT, MUON_ROLE_GRAD,
                                             MUON_ROLE_FULL_WEIGHT, MUON_ROLE_FULL_GRAD};

}  // namespace

Job::Job(muon_mesh* mesh) : mesh(mesh) {
  auto info = defaults(muon_mesh_info_init);
  if (mesh != nullptr) muon_mesh_get_info(mesh, &info);
  placements_.fill(defaults(muon_placement_init));
  if (const int32_t last = info.num_axes - 1; last >= 0) {
    placements_[last].kind = MUON_PLACEMENT_SHARD;
    first_row_ = info.coordinates[last] * ((kRows - 1) / info.axis_sizes[last] + 1);
  }
  groups[0] = defaults(muon_group_desc_init);
  muon_group_desc_init_preset(&groups[1], sizeof groups[1], MUON_PRESET_ADAMW);
  for (size_t i = 0; i < buckets_.size(); ++i) {
    buckets_[i] = defaults(muon_bucket_desc_init);
    buckets_[i].name = kBucketNames[i];
    buckets_[i].patterns = &kNames[i];
    buckets_[i].num_patterns = 1;
  }
  for (int32_t i = 0; i < kParams; ++i) {
    params[i] = defaults(muon_param_desc_init);
    params[i].name = kNames[i];
    params[i].shape = kShape.data();
    params[i].ndim = 2;
    params[i].placements = info.num_axes > 0 ? placements_.data() : nullptr;
    params[i].num_placements = info.num_axes;
    params[i].group = i == 2 ? 1 : 0;
    const std::array<float*, 4> data = {weights[i].data(), grads[i].data(), full[i].data(),
                                        full[i].data()};
    for (size_t role = 0; role < kRoles.size(); ++role) {
      tensor(i, kRoles[role]) = {sizeof(muon_tensor), i, kRoles[role], MUON_DTYPE_F32, data[role]};
    }
  }
  fill_grads(0);
}

// Local tensors come first, by parameter, so that a step can take a prefix.
muon_tensor& Job::tensor(int32_t param, muon_role role) {
  const bool is_full = role >= MUON_ROLE_FULL_WEIGHT;
  const bool is_grad = role == MUON_ROLE_GRAD || role == MUON_ROLE_FULL_GRAD;
  return tensors_[(is_full ? 2 * kParams : 0) + 2 * param + (is_grad ? 1 : 0)];
}

void Job::fill_grads(int64_t step) {
  for (int32_t param = 0; param < kParams; ++param) {
    for (int64_t i = 0; i < kRows * kColumns; ++i) {
      const int64_t element = first_row_ * kColumns + i;
      grads[param][i] = std::sin(static_cast<float>(element * element + 31 * param + 7 * step));
    }
  }
}

muon_optimizer_desc Job::optimizer_desc(int32_t num_params) {
  auto desc = defaults(muon_optimizer_desc_init);
  desc.params = params.data();
  desc.num_params = num_params_ = num_params;
  desc.groups = groups.data();
  desc.num_groups = 2;
  desc.buckets = buckets_.data();
  desc.num_buckets = 2;
  return desc;
}

muon_step_desc Job::step_desc() {
  auto desc = defaults(muon_step_desc_init);
  desc.tensors = tensors_.data();
  desc.num_tensors = 2 * num_params_;
  return desc;
}

muon_collective_desc Job::collective_desc() {
  auto desc = defaults(muon_collective_desc_init);
  desc.tensors = tensors_.data();
  desc.num_tensors = 4 * kParams;
  return desc;
}

muon_checkpoint_desc Job::checkpoint_desc(const char* path) {
  auto desc = defaults(muon_checkpoint_desc_init);
  desc.flags = MUON_CHECKPOINT_WEIGHTS;
  desc.path = path;
  desc.tensors = tensors_.data();
  desc.num_tensors = 2 * num_params_;
  return desc;
}

muon_status Job::create(int32_t num_params) {
  muon_optimizer_destroy(std::exchange(optimizer, nullptr));
  const muon_optimizer_desc desc = optimizer_desc(num_params);
  return muon_optimizer_create(mesh, &desc, &optimizer);
}

muon_status Job::extend() {
  auto desc = defaults(muon_optimizer_desc_init);
  desc.params = &params.back();
  desc.num_params = 1;
  const muon_status status = muon_optimizer_extend(optimizer, &desc);
  if (status == MUON_OK) num_params_ = kParams;
  return status;
}

muon_status Job::step() {
  const muon_step_desc desc = step_desc();
  return muon_optimizer_step(optimizer, &desc, nullptr);
}

muon_status Job::early_step() {
  auto desc = defaults(muon_step_desc_init);
  desc.flags = MUON_STEP_EARLY;
  desc.nonfinite = MUON_NONFINITE_SKIP_PARAM;
  auto info = defaults(muon_optimizer_info_init);
  muon_step* step = nullptr;
  muon_status status = muon_optimizer_get_info(optimizer, &info);
  if (status == MUON_OK) status = muon_step_begin(optimizer, &desc, &step);
  for (int32_t index = 0; index < info.num_buckets && status == MUON_OK; ++index) {
    muon_bucket* bucket = nullptr;
    status = muon_optimizer_get_bucket(optimizer, index, &bucket);
    if (status == MUON_OK)
      status = muon_step_submit(step, bucket, tensors_.data(), 2 * num_params_);
    muon_bucket_destroy(bucket);
  }
  if (status == MUON_OK) status = muon_step_wait(step);
  muon_step_destroy(step);
  return status;
}

muon_status Job::run_collective(decltype(&muon_bucket_unshard) start) {
  const muon_collective_desc desc = collective_desc();
  muon_bucket* bucket = nullptr;
  muon_request* request = nullptr;
  muon_status status = muon_optimizer_get_bucket(optimizer, 0, &bucket);
  if (status == MUON_OK) status = start(bucket, &desc, &request);
  if (status == MUON_OK) status = muon_request_wait(request);
  muon_request_destroy(request);
  muon_bucket_destroy(bucket);
  return status;
}

muon_status Job::unshard() { return run_collective(muon_bucket_unshard); }
muon_status Job::reduce() { return run_collective(muon_bucket_reduce); }

muon_status Job::save(const char* path) {
  const muon_checkpoint_desc desc = checkpoint_desc(path);
  return muon_optimizer_save(optimizer, &desc);
}

muon_status Job::load(const char* path) {
  const muon_checkpoint_desc desc = checkpoint_desc(path);
  return muon_optimizer_load(optimizer, &desc);
}

void Job::destroy() {
  muon_optimizer_destroy(std::exchange(optimizer, nullptr));
  muon_mesh_destroy(std::exchange(mesh, nullptr));
}

muon_mesh_desc mesh_desc(std::span<const int32_t> sizes, int64_t timeout_ms) {
  auto desc = defaults(muon_mesh_desc_init);
  desc.num_axes = static_cast<int32_t>(sizes.size());
  desc.axis_names = kAxisNames.data() + kAxisNames.size() - sizes.size();
  desc.axis_sizes = sizes.data();
  desc.num_threads = 1;
  desc.timeout_ms = timeout_ms;
  return desc;
}

muon_mesh* single_mesh(int32_t num_threads) {
  static constexpr std::array kSizes = {1};
  muon_mesh_desc desc = mesh_desc(kSizes);
  desc.num_threads = num_threads;
  muon_mesh* mesh = nullptr;
  EXPECT_TRUE(ok(muon_mesh_create(&desc, &mesh)));
  return mesh;
}

std::vector<muon_mesh*> thread_meshes(const std::vector<int32_t>& sizes, int64_t timeout_ms) {
  int32_t count = 1;
  for (const int32_t size : sizes) count *= size;
  const muon_mesh_desc desc = mesh_desc(sizes, timeout_ms);
  std::vector<muon_mesh*> meshes(count);
  EXPECT_TRUE(ok(muon_mesh_create_threads(&desc, meshes.data(), count)));
  return meshes;
}

void run_jobs(const std::vector<muon_mesh*>& meshes,
              const std::function<void(Job& job, int32_t rank)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(meshes.size());
  for (int32_t rank = 0; rank < std::ssize(meshes); ++rank) {
    threads.emplace_back([&, rank] {
      Job job(meshes[rank]);
      body(job, rank);
    });
  }
}

testing::AssertionResult gave(muon_status status, muon_status expected, const std::string& text) {
  const char* message = status == MUON_OK ? "" : muon_last_error();
  const bool as_expected = status == expected && std::strstr(message, text.c_str()) != nullptr;
  return testing::AssertionResult(as_expected) << muon_status_name(status) << ": " << message;
}

ScratchFolder::ScratchFolder() {
  const std::filesystem::path in_memory = "/dev/shm";
  const bool writable = access(in_memory.c_str(), W_OK) == 0;
  path_ = (writable ? in_memory : std::filesystem::temp_directory_path()) / "muon_faults_XXXXXX";
  EXPECT_NE(mkdtemp(path_.data()), nullptr);
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace muon::test
