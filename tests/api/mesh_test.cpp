// Meshes and their relatives.
#include <atomic>
#include <cstdlib>
#include <thread>

#include "tests/api/suite.hpp"

namespace muon::test {
namespace {

// Axes, this rank's coordinates, and the root ranks.
std::string text_of(const muon_mesh* mesh) {
  auto info = initial(muon_mesh_info_init);
  check(muon_mesh_get_info(mesh, &info));
  std::string text;
  for (int i = 0; i < info.num_axes; ++i) {
    text += std::string(info.axis_names[i]) + " " + std::to_string(info.coordinates[i]) + "/" +
            std::to_string(info.axis_sizes[i]) + ", ";
  }
  for (int i = 0; i < info.size; ++i) {
    text += (i == info.rank ? "*" : " ") + std::to_string(info.root_ranks[i]);
  }
  return text;
}

TEST(Mesh, RelativesNumberTheirRanksRowMajor) {
  Planned planned({.axes = {{"a", 2}, {"b", 3}, {"c", 2}}}, 9);
  const auto derived = [&](const SubMesh& how) {
    return text_of(derive_mesh(planned.rank.mesh, how).get());
  };
  EXPECT_EQ(derived({.select = {"b"}}), "b 1/3,  7*9 11");
  EXPECT_EQ(derived({.select = {"c", "a"}}), "c 1/2, a 1/2,  2 8 3*9");
  EXPECT_EQ(derived({.flatten = {"a", "c"}}), "merged 3/4, b 1/3,  0 2 4 1 3 5 6 8 10 7*9 11");
  EXPECT_EQ(derived({.reshape = {{"x", 3}, {"y", 4}}, .select = {"x"}}), "x 2/3,  1 5*9");
  EXPECT_EQ(derived({.reshape = {{"x", 6}, {"y", 2}},
                     .ranks = {9, 4, 0, 1, 2, 3, 5, 6, 7, 8, 10, 11},
                     .select = {"y"}}),
            "y 0/2, *9 4");
}

TEST(Mesh, TheThreadThatAnAbortWakesMayDestroyItAtOnce) {
  struct Host {
    muon_mesh* mesh = nullptr;
    std::string events;
  } host;
  auto callbacks = initial(muon_callbacks_init);
  callbacks.user = &host;
  callbacks.exchange = [](void*, const muon_exchange*) -> muon_status { return MUON_OK; };
  callbacks.abort = [](void* user) {
    Host& own = *static_cast<Host*>(user);
    std::thread(muon_mesh_destroy, own.mesh).join();
    own.events += "destroyed, ";
  };
  callbacks.release = [](void* user) { static_cast<Host*>(user)->events += "released"; };
  auto desc = initial(muon_mesh_desc_init);
  desc.transport = MUON_TRANSPORT_CALLBACK;
  desc.callbacks = &callbacks;
  check(muon_mesh_create(&desc, &host.mesh));
  check(muon_mesh_abort(host.mesh));
  EXPECT_EQ(host.events, "destroyed, released");
}

TEST(Mesh, ABadRelativeIsRefused) {
  Planned planned({.axes = {{"a", 2}, {"merged", 2}}});
  for (const SubMesh& how : std::initializer_list<SubMesh>{{.select = {"z"}},
                                                           {.select = {"a", "a"}},
                                                           {.flatten = {"z"}},
                                                           {.flatten = {"a"}},
                                                           {.reshape = {{"x", 3}}},
                                                           {{{"x", 4}}, {0, 1, 2, 2}},
                                                           {{{"x", 4}}, {0, 1, 2, 4}}}) {
    EXPECT_ANY_THROW(derive_mesh(planned.rank.mesh, how));
  }
}

TEST(Mesh, ABadDescriptionIsRefused) {
  const auto create = [](const std::vector<Axis>& axes, void (*spoil)(muon_mesh_desc&) = nullptr) {
    const AxisArrays arrays(axes);
    muon_mesh_desc desc = arrays.mesh_desc();
    desc.transport = MUON_TRANSPORT_PLAN_ONLY;
    if (spoil != nullptr) spoil(desc);
    muon_mesh* mesh = nullptr;
    const muon_status status = muon_mesh_create(&desc, &mesh);
    muon_mesh_destroy(mesh);
    return status;
  };
  const std::vector<Axis> two = {{"dp", 2}};
  EXPECT_TRUE(refused(create({{"dp", 0}}), {"dp"}));
  EXPECT_TRUE(refused(create({{"dp", -1}}), {"dp"}));
  EXPECT_TRUE(refused(create({{"dp", 2}, {"dp", 2}}), {"dp"}));
  EXPECT_TRUE(refused(create({{"dp", 2, NAN}}), {"bandwidth"}));
  EXPECT_TRUE(refused(create({{"a", 1 << 16}, {"b", 1 << 16}}), {"65536"}));
  EXPECT_TRUE(refused(create(two, [](auto& d) { d.rank = 2; }), {"rank"}));
  EXPECT_TRUE(refused(create(two, [](auto& d) { d.axis_names = nullptr; }), {"names"}));
  EXPECT_TRUE(refused(create(two, [](auto& d) { d.num_axes = MUON_MAX_AXES + 1; })));
  EXPECT_TRUE(refused(create(two, [](auto& d) { d.device = 5; }), {"device"}));
  EXPECT_TRUE(refused(create(two, [](auto& d) { d.transport = 9; }), {"transport"}));
  EXPECT_TRUE(refused(create(two, [](auto& d) { d.timeout_ms = -1; }), {"timeout"}));
  EXPECT_TRUE(
      refused(create({}, [](auto& d) { d.transport = MUON_TRANSPORT_THREADS, d.num_threads = -1; }),
              {"threads"}));
  EXPECT_TRUE(refused(create(two, [](auto& d) { d.transport = MUON_TRANSPORT_CALLBACK; })));
  EXPECT_TRUE(refused(create(two, [](auto& d) { d.transport = MUON_TRANSPORT_THREADS; }),
                      {"muon_mesh_create_threads"}));

  const AxisArrays arrays(two);
  const muon_mesh_desc desc = arrays.mesh_desc();
  muon_mesh* meshes[3] = {};
  EXPECT_TRUE(refused(muon_mesh_create_threads(&desc, meshes, 3)));
}

TEST(Mesh, ItsThreadCountMayChangeBetweenStepsWithoutChangingABit) {
  Scenario scenario{.params = {{"large", {100, 250}}, {"stack", {6, 9, 5}, {}, {.batch = {0}}}},
                    .steps = 3};
  scenario.before_step = [](int step, Rank& rank) {
    check(muon_mesh_set_num_threads(rank.mesh, 4 - step));
    auto info = initial(muon_mesh_info_init);
    check(muon_mesh_get_info(rank.mesh, &info));
    EXPECT_EQ(info.num_threads, 4 - step);
  };
  EXPECT_EQ(verify(scenario), "");
}

TEST(Mesh, AfterShutdownAStepIsRefused) {
  on_ranks(small_model(), [](Rank& rank) {
    check(rank.create());
    check(muon_mesh_shutdown(rank.mesh));
    rank.prepare(0);
    EXPECT_TRUE(failed(rank.step(), MUON_ERROR_INVALID_STATE));
  });
}

TEST(Mesh, PrintsOnlyWhatMuonLogAsksFor) {
  const auto printed = [](const char* setting) {
    setenv("MUON_LOG", setting, 1);
    testing::internal::CaptureStderr();
    muon_mesh* mesh = nullptr;
    EXPECT_EQ(muon_mesh_create(nullptr, &mesh), MUON_OK);
    muon_mesh_destroy(mesh);
    unsetenv("MUON_LOG");
    return testing::internal::GetCapturedStderr();
  };
  for (const char* quiet : {"", "0", "off", "warning"}) EXPECT_EQ(printed(quiet), "") << quiet;
  for (const char* loud : {"info", "debug"})
    EXPECT_TRUE(printed(loud).starts_with("meshmuon: cpu"));
}

TEST(Mesh, ItsLogIsWarnedOfASkippedStep) {
  std::atomic<int> warnings = 0;
  auto desc = initial(muon_mesh_desc_init);
  desc.log_user = &warnings;
  desc.log = [](void* user, int32_t level, const char* message) {
    const bool names_it = std::string(message).find("layers.0.down") != std::string::npos;
    if (level == MUON_LOG_WARNING && names_it) ++*static_cast<std::atomic<int>*>(user);
  };
  Scenario scenario = unsharded(small_model());
  scenario.edit_grad = [](int step, int param, Values& grad) {
    if (step == 1 && param == 1) grad[0] = NAN;
  };
  Backend backend;
  backend.run(desc, 1, [&](muon_mesh* mesh) {
    Rank rank(scenario, backend, mesh);
    check(rank.create());
    for (int step = 0; step < 2; ++step) {
      rank.prepare(step);
      check(rank.step());
      EXPECT_EQ(warnings, step);
    }
  });
}

}  // namespace
}  // namespace muon::test
