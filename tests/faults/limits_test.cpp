// Each limit is reached, and one past it is refused without a large allocation.
#include <string>
#include <vector>

#include "tests/faults/injector.hpp"
#include "tests/faults/job.hpp"

namespace muon::test {
namespace {

constexpr int64_t kSmallBytes = 1 << 20;

// Describes one parameter on a plan-only mesh, so that nothing of its size is allocated.
class Limits : public testing::Test {
 protected:
  Limits() {
    mesh_desc_.transport = MUON_TRANSPORT_PLAN_ONLY;
    param_.name = "w";
    muon_group_desc_init_preset(&adamw_, sizeof adamw_, MUON_PRESET_ADAMW);
    desc_.params = &param_;
    desc_.num_params = 1;
    desc_.groups = &group_;
    desc_.num_groups = 1;
    set_shape({4, 4});
  }

  void set_shape(std::vector<int64_t> shape) {
    shape_ = std::move(shape);
    param_.shape = shape_.data();
    param_.ndim = static_cast<int32_t>(shape_.size());
  }

  void set_axes(std::vector<int32_t> sizes) {
    sizes_ = std::move(sizes);
    names_.clear();
    for (size_t axis = 0; axis < sizes_.size(); ++axis) names_.push_back(&kLetters[axis]);
    mesh_desc_.num_axes = static_cast<int32_t>(sizes_.size());
    mesh_desc_.axis_names = names_.data();
    mesh_desc_.axis_sizes = sizes_.data();
  }

  muon_status plan() {
    muon_mesh* mesh = nullptr;
    muon_optimizer* optimizer = nullptr;
    muon_status status = muon_mesh_create(&mesh_desc_, &mesh);
    if (status == MUON_OK) status = muon_optimizer_create(mesh, &desc_, &optimizer);
    muon_optimizer_destroy(optimizer);
    muon_mesh_destroy(mesh);
    return status;
  }

  // The message states the limit.
  testing::AssertionResult refused_at_once(const std::string& limit) {
    const int64_t before = bytes_ever_requested();
    const muon_status status = plan();
    if (const int64_t bytes = bytes_ever_requested() - before; bytes > kSmallBytes) {
      return testing::AssertionFailure() << "it allocated " << bytes << " bytes";
    }
    return gave(status, MUON_ERROR_INVALID_ARGUMENT, limit);
  }

  testing::AssertionResult refused_at_once(int limit) {
    return refused_at_once(std::to_string(limit));
  }

  static constexpr const char* kLetters = "abcdefghijklmnopqrstuvwxyz";
  muon_mesh_desc mesh_desc_ = defaults(muon_mesh_desc_init);
  muon_optimizer_desc desc_ = defaults(muon_optimizer_desc_init);
  muon_param_desc param_ = defaults(muon_param_desc_init);
  muon_group_desc group_ = defaults(muon_group_desc_init);
  muon_group_desc adamw_{};
  muon_view view_ = defaults(muon_view_init);
  std::vector<int64_t> shape_;
  std::vector<int32_t> sizes_;
  std::vector<const char*> names_;
};

TEST_F(Limits, Ranks) {
  set_axes({256, MUON_MAX_RANKS / 256});
  EXPECT_TRUE(ok(plan()));
  for (const auto& sizes : {std::vector{MUON_MAX_RANKS + 1}, {INT32_MAX, INT32_MAX, INT32_MAX}}) {
    set_axes(sizes);
    EXPECT_TRUE(refused_at_once(MUON_MAX_RANKS));
  }
}

TEST_F(Limits, Axes) {
  set_axes(std::vector(MUON_MAX_AXES, 1));
  EXPECT_TRUE(ok(plan()));
  set_axes(std::vector(MUON_MAX_AXES + 1, 1));
  EXPECT_TRUE(refused_at_once(MUON_MAX_AXES));
}

TEST_F(Limits, Dimensions) {
  set_shape(std::vector<int64_t>(MUON_MAX_DIMS, 2));
  EXPECT_TRUE(ok(plan()));
  set_shape(std::vector<int64_t>(MUON_MAX_DIMS + 1, 2));
  EXPECT_TRUE(refused_at_once(MUON_MAX_DIMS));
}

TEST_F(Limits, Elements) {
  constexpr int64_t kSide = int64_t{1} << 22;
  for (const muon_group_desc* group : {&group_, &adamw_}) {
    desc_.groups = group;
    set_shape({kSide, kSide});
    EXPECT_TRUE(ok(plan()));
    for (const auto& shape : {std::vector{kSide, kSide + 1}, {INT64_MAX, INT64_MAX}}) {
      set_shape(shape);
      EXPECT_TRUE(refused_at_once("2^44"));
    }
  }
}

// The arrays hold one element, so reading up to such a count would crash.
TEST_F(Limits, ParametersGroupsAndBuckets) {
  const auto bucket = defaults(muon_bucket_desc_init);
  desc_.buckets = &bucket;
  for (int32_t* count : {&desc_.num_params, &desc_.num_groups, &desc_.num_buckets}) {
    const int32_t valid = std::exchange(*count, MUON_MAX_PARAMS + 1);
    EXPECT_TRUE(refused_at_once(MUON_MAX_PARAMS));
    *count = valid;
  }
}

TEST_F(Limits, Matrices) {
  const int32_t first_axis = 0;
  view_.batch_axes = &first_axis;
  view_.num_batch_axes = 1;
  param_.view = &view_;
  for (const int64_t count : {int64_t{MUON_MAX_MATRICES} + 1, int64_t{1} << 40}) {
    set_shape({count, 2, 2});
    EXPECT_TRUE(refused_at_once(MUON_MAX_MATRICES));
  }
}

TEST_F(Limits, HeadsSectionsAndBoxes) {
  set_shape({2 * (int64_t{MUON_MAX_BOXES} + 1), 2});
  param_.view = &view_;
  view_.heads = MUON_MAX_BOXES + 1;
  EXPECT_TRUE(refused_at_once(MUON_MAX_BOXES));
  view_.heads = 0;
  view_.sections = shape_.data();
  view_.num_sections = MUON_MAX_BOXES + 1;
  EXPECT_TRUE(refused_at_once(MUON_MAX_BOXES));
  const auto box = defaults(muon_box_init);
  param_.view = nullptr;
  param_.boxes = &box;
  param_.num_boxes = MUON_MAX_BOXES + 1;
  EXPECT_TRUE(refused_at_once(MUON_MAX_BOXES));
}

TEST_F(Limits, NameLength) {
  const std::string name(4 * kSmallBytes, 'n');
  param_.name = &name[name.size() - MUON_MAX_NAME];
  EXPECT_TRUE(ok(plan()));
  for (const char* longer : {param_.name - 1, name.c_str()}) {
    param_.name = longer;
    EXPECT_TRUE(refused_at_once(MUON_MAX_NAME));
  }
}

TEST_F(Limits, NewtonSchulzSteps) {
  group_.ns_steps = MUON_MAX_NS_STEPS;
  EXPECT_TRUE(ok(plan()));
  group_.ns_steps = MUON_MAX_NS_STEPS + 1;
  EXPECT_TRUE(refused_at_once(MUON_MAX_NS_STEPS));
}

TEST(StepCounts, GoPast32Bits) {
  Job job(single_mesh());
  ASSERT_TRUE(ok(job.create()));
  std::array<int64_t, Job::kParams> counts = {INT32_MAX, UINT32_MAX, int64_t{1} << 40};
  ASSERT_TRUE(ok(muon_optimizer_set_step_counts(job.optimizer, counts.data(), Job::kParams)));
  ASSERT_TRUE(ok(job.step()));
  ASSERT_TRUE(ok(muon_optimizer_get_step_counts(job.optimizer, counts.data(), Job::kParams)));
  EXPECT_EQ(counts, (std::array{int64_t{1} << 31, int64_t{1} << 32, (int64_t{1} << 40) + 1}));
}

}  // namespace
}  // namespace muon::test
