// Sizes past 32 bits. They need about 13 GiB, and run with `./dev test -C slow -L slow`.
#include <cstring>

#include "tests/faults/job.hpp"

namespace muon::test {
namespace {

// A stack of bf16 matrices that all get one gradient, so each must end as a stack of one does.
std::vector<uint16_t> step_a_stack(int64_t count, const muon_group_desc& group) {
  const std::array<int64_t, 3> shape = {count, 16, 65536};
  const std::array<int64_t, 3> one_matrix_repeated = {0, shape[2], 1};
  std::vector<uint16_t> grad(shape[1] * shape[2]);
  for (size_t i = 0; i < grad.size(); ++i)
    grad[i] = 0x3C00 + i * i % 1021 + (i % 3 == 0 ? 0x8000 : 0);
  std::vector<uint16_t> weight(count * grad.size());

  const int32_t first_axis = 0;
  auto view = defaults(muon_view_init);
  view.batch_axes = &first_axis;
  view.num_batch_axes = 1;
  Job job(single_mesh(2));
  job.params[0].shape = shape.data();
  job.params[0].ndim = 3;
  job.params[0].view = &view;
  job.params[0].state_dtype = MUON_DTYPE_BF16;
  job.groups[0] = group;
  muon_optimizer_desc desc = job.optimizer_desc(1);
  desc.num_buckets = 0;
  desc.precision = MUON_DTYPE_BF16;
  EXPECT_TRUE(ok(muon_optimizer_create(job.mesh, &desc, &job.optimizer)));
  job.tensor(0, MUON_ROLE_WEIGHT) = {sizeof(muon_tensor), 0, MUON_ROLE_WEIGHT, MUON_DTYPE_BF16,
                                     weight.data()};
  job.tensor(0, MUON_ROLE_GRAD) = {
      sizeof(muon_tensor),        0, MUON_ROLE_GRAD, MUON_DTYPE_BF16, grad.data(), shape.data(),
      one_matrix_repeated.data(), 3};
  EXPECT_TRUE(ok(job.step()));
  return weight;
}

TEST(DISABLED_Large, EveryElementOfATensorPast32BitsIsUpdated) {
  constexpr int64_t kCount = 2049;
  for (const int32_t preset : {MUON_PRESET_TORCH, MUON_PRESET_ADAMW}) {
    muon_group_desc group;
    muon_group_desc_init_preset(&group, sizeof group, preset);
    const std::vector<uint16_t> one = step_a_stack(1, group);
    ASSERT_NE(one.back(), 0);
    const std::vector<uint16_t> stack = step_a_stack(kCount, group);
    ASSERT_GT(std::ssize(stack), int64_t{1} << 31);
    for (int64_t matrix = 0; matrix < kCount; ++matrix) {
      ASSERT_EQ(std::memcmp(&stack[matrix * one.size()], one.data(), 2 * one.size()), 0) << matrix;
    }
  }
}

TEST(DISABLED_Large, AnOwnedWeightOfMoreThanTwoGibibytesIsUnsharded) {
  constexpr std::array<int64_t, 1> kShape = {(int64_t{1} << 29) + 7};
  constexpr int64_t kPeriod = 1021;
  run_jobs(thread_meshes({2}), [&](Job& job, int32_t rank) {
    auto owned = defaults(muon_placement_init);
    owned.kind = MUON_PLACEMENT_OWNED;
    job.params[0].shape = kShape.data();
    job.params[0].ndim = 1;
    job.params[0].placements = &owned;
    job.params[0].group = 1;
    job.params[0].flags = MUON_PARAM_CALLER_STATE;
    muon_optimizer_desc desc = job.optimizer_desc(1);
    desc.num_buckets = 0;
    EXPECT_TRUE(ok(muon_optimizer_create(job.mesh, &desc, &job.optimizer)));

    std::vector<float> full(kShape[0]);
    float* const values = full.data();
    for (int64_t i = 0; rank == 0 && i < kShape[0]; ++i)
      values[i] = static_cast<float>(i % kPeriod);
    for (int32_t param = 1; param < Job::kParams; ++param) {
      for (const muon_role role :
           {MUON_ROLE_WEIGHT, MUON_ROLE_GRAD, MUON_ROLE_FULL_WEIGHT, MUON_ROLE_FULL_GRAD}) {
        job.tensor(param, role) = job.tensor(0, MUON_ROLE_GRAD);
        job.tensor(param, role).data = nullptr;
      }
    }
    job.tensor(0, MUON_ROLE_WEIGHT).data = rank == 0 ? values : nullptr;
    job.tensor(0, MUON_ROLE_FULL_WEIGHT).data = values;
    EXPECT_TRUE(ok(job.unshard()));
    int64_t wrong = 0;
    for (int64_t i = 0; i < kShape[0]; ++i) wrong += values[i] != static_cast<float>(i % kPeriod);
    EXPECT_EQ(wrong, 0);
  });
}

}  // namespace
}  // namespace muon::test
