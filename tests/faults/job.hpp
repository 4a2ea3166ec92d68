// One rank's share of a tiny training job, through the C ABI. It allocates nothing itself, so that
// every allocation during its calls is the library's.
#pragma once

#include <gtest/gtest.h>
#include <muon.h>

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

namespace muon::test {

// Long enough never to pass on a busy machine.
inline constexpr int64_t kPatientMs = 60000;

template <typename Struct>
Struct defaults(muon_status (*init)(Struct*, size_t)) {
  Struct value;
  init(&value, sizeof value);
  return value;
}

// Two matrices, each in its own bucket, and a bias under AdamW. Rows are sharded on the last axis.
class Job {
 public:
  static constexpr int32_t kParams = 3;
  static constexpr int64_t kRows = 6;
  static constexpr int64_t kColumns = 4;
  using Values = std::array<std::array<float, kRows * kColumns>, kParams>;

  // Takes over the mesh.
  explicit Job(muon_mesh* mesh);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job() { destroy(); }

  muon_status create(int32_t num_params = kParams);
  muon_status extend();  // Adds the bias to an optimizer created without it.
  muon_status step();
  muon_status early_step();
  muon_status unshard();
  muon_status reduce();
  muon_status save(const char* path);
  muon_status load(const char* path);
  void destroy();

  // These describe the same calls, for a test to alter or to start by itself.
  muon_optimizer_desc optimizer_desc(int32_t num_params = kParams);
  muon_step_desc step_desc();
  muon_collective_desc collective_desc();
  muon_tensor& tensor(int32_t param, muon_role role);

  // Gradients that depend on the step and the global element alone.
  void fill_grads(int64_t step);

  muon_mesh* mesh;
  muon_optimizer* optimizer = nullptr;
  std::array<muon_param_desc, kParams> params{};
  std::array<muon_group_desc, 2> groups{};
  Values weights{};
  Values grads{};
  Values full{};

 private:
  muon_status run_collective(decltype(&muon_bucket_unshard) start);
  muon_checkpoint_desc checkpoint_desc(const char* path);

  int32_t num_params_ = 0;
  int64_t first_row_ = 0;
  std::array<muon_placement, 2> placements_{};
  std::array<muon_bucket_desc, 2> buckets_{};
  std::array<muon_tensor, 4 * size_t{kParams}> tensors_{};
};

// A mesh with the axis "shard", after "replicate" if there are two sizes. `sizes` must outlive it.
muon_mesh_desc mesh_desc(std::span<const int32_t> sizes, int64_t timeout_ms = kPatientMs);
muon_mesh* single_mesh(int32_t num_threads = 1);
std::vector<muon_mesh*> thread_meshes(const std::vector<int32_t>& sizes,
                                      int64_t timeout_ms = kPatientMs);
// Runs `body` on a thread for each mesh, with a Job that owns it.
void run_jobs(const std::vector<muon_mesh*>& meshes,
              const std::function<void(Job& job, int32_t rank)>& body);

// Whether a call gave `expected`, and left `text` in its message.
testing::AssertionResult gave(muon_status status, muon_status expected,
                              const std::string& text = "");
inline testing::AssertionResult ok(muon_status status) { return gave(status, MUON_OK); }

// A path that is removed afterwards. It is in memory where possible, since saves wait for the disk.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  [[nodiscard]] const char* path() const { return path_.c_str(); }

 private:
  std::string path_;
};

}  // namespace muon::test
