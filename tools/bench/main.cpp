// muon-bench: times the optimizer on a workload and a mesh, through the public C API alone.
#include <cstdio>
#include <exception>
#include <mutex>
#include <thread>

#include "handles.hpp"
#include "measure.hpp"

namespace bench {
namespace {

// The ranks that this process runs.
std::vector<Handle<muon_mesh>> create_meshes(const Options& options) {
  std::vector<const char*> names;
  std::vector<int32_t> sizes;
  int32_t ranks = 1;
  for (const Axis& axis : options.mesh) {
    names.push_back(axis.name.c_str());
    sizes.push_back(axis.size);
    ranks *= axis.size;
  }
  auto desc = initial(muon_mesh_desc_init);
  desc.num_axes = static_cast<int32_t>(names.size());
  desc.axis_names = names.data();
  desc.axis_sizes = sizes.data();
  desc.device = options.device;
  desc.transport = options.transport;
  desc.num_threads = options.threads;
  const bool in_process = options.transport == MUON_TRANSPORT_THREADS;
  std::vector<muon_mesh*> meshes(in_process ? ranks : 1);
  check(in_process ? muon_mesh_create_threads(&desc, meshes.data(), ranks)
                   : muon_mesh_create(&desc, meshes.data()));
  return {meshes.begin(), meshes.end()};
}

std::optional<Report> run(const Options& options) {
  const std::vector<Parameter> parameters = parameters_of(options.workload, options.layers);
  const std::vector<Handle<muon_mesh>> meshes = create_meshes(options);
  std::optional<Report> report;
  std::mutex mutex;
  std::exception_ptr first_error;
  const auto fail = [&] {
    const std::scoped_lock lock(mutex);
    if (!first_error) first_error = std::current_exception();
    for (const Handle<muon_mesh>& mesh : meshes) muon_mesh_abort(mesh.get());
  };
  {
    std::vector<std::jthread> others;
    try {
      for (size_t rank = 1; rank < meshes.size(); ++rank) {
        others.emplace_back([&, rank] {
          try {
            measure(options, parameters, meshes[rank].get());
          } catch (...) {
            fail();
          }
        });
      }
      // The thread that started MPI has to end it.
      report = measure(options, parameters, meshes[0].get());
    } catch (...) {
      fail();
    }
  }
  if (first_error) std::rethrow_exception(first_error);
  return report;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  try {
    const bench::Options options = bench::parse_options({argv + 1, argv + argc});
    if (options.help) {
      std::fputs(bench::kUsage, stdout);
    } else if (const std::optional<bench::Report> report = bench::run(options)) {
      std::fputs((options.json ? report->json() : report->table()).c_str(), stdout);
    }
    return 0;
  } catch (const bench::UsageError& error) {
    std::fprintf(stderr, "muon-bench: %s (see --help)\n", error.what());
    return 2;
  } catch (const std::bad_alloc&) {
    std::fputs("muon-bench: the workload does not fit in memory; try fewer --layers\n", stderr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "muon-bench: %s\n", error.what());
  }
  return 1;
}
