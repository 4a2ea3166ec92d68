// Calls on a mesh that exists: its relatives, its description and its end.
#include "src/api/mesh.hpp"

#include <algorithm>
#include <utility>

#include "src/api/barrier.hpp"
#include "src/api/handles.hpp"
#include "src/api/input.hpp"
#include "src/api/structs.hpp"

namespace muon {
namespace {

constexpr int32_t kMaxThreads = 1024;

template <typename Derive>
muon_status derive_mesh(const muon_mesh* mesh, muon_mesh** result, const Derive& derive) {
  return barrier([&] {
    muon_mesh*& derived = output(result, "mesh");
    const muon_mesh& parent = checked(mesh);
    derived = std::make_unique<muon_mesh>(parent.context, derive(*parent.grid)).release();
  });
}

std::vector<std::string> read_axis_names(const char* const* names, int32_t count) {
  return read_names(names, count, MUON_MAX_AXES, "axis_names");
}

}  // namespace

std::vector<Axis> read_axes(const char* const* names, const int32_t* sizes,
                            const double* bandwidths, int32_t count) {
  check_array(sizes, count, MUON_MAX_AXES, "axis_sizes");
  std::vector<Axis> axes;
  for (std::string& name : read_axis_names(names, count)) {
    const size_t index = axes.size();
    axes.push_back({std::move(name), sizes[index], bandwidths == nullptr ? 0 : bandwidths[index]});
  }
  return axes;
}

int32_t read_thread_count(int32_t count) {
  if (count < 0 || count > kMaxThreads)
    refuse("num_threads is ", count, "; it must be 0 to ", kMaxThreads);
  return count;
}

std::shared_ptr<const Grid> related_grid(const muon_mesh* mesh, const Context& context) {
  if (checked(mesh).context.get() != &context) {
    refuse("its mesh is not a relative of the optimizer's; derive both from one mesh, with ",
           "muon_mesh_select, muon_mesh_flatten or muon_mesh_reshape");
  }
  return mesh->grid;
}

}  // namespace muon

using namespace muon;

muon_mesh::muon_mesh(std::shared_ptr<Context> context, Grid grid)
    : context(std::move(context)),
      grid(std::make_shared<const Grid>(std::move(grid))),
      root_ranks(this->grid->slice(this->context->rank)),
      rank(static_cast<int32_t>(std::ranges::find(root_ranks, this->context->rank) -
                                root_ranks.begin())),
      coordinates(coordinates_of(this->grid->axes(), rank)) {
  for (const Axis& axis : this->grid->axes()) {
    names.push_back(axis.name.c_str());
    sizes.push_back(axis.size);
  }
  for (const int32_t root_rank : root_ranks)
    nodes.push_back(this->context->machine.nodes[root_rank]);
}

muon_status muon_mesh_select(const muon_mesh* mesh, const char* const* axis_names, int32_t num_axes,
                             muon_mesh** result) {
  return derive_mesh(mesh, result, [&](const Grid& grid) {
    return grid.select(read_axis_names(axis_names, num_axes));
  });
}

muon_status muon_mesh_flatten(const muon_mesh* mesh, const char* const* axis_names,
                              int32_t num_axes, const char* name, muon_mesh** result) {
  return derive_mesh(mesh, result, [&](const Grid& grid) {
    return grid.flatten(read_axis_names(axis_names, num_axes),
                        read_name(name, "the new axis's name"));
  });
}

muon_status muon_mesh_reshape(const muon_mesh* mesh, const char* const* axis_names,
                              const int32_t* axis_sizes, const double* axis_bandwidths,
                              int32_t num_axes, const int32_t* ranks, muon_mesh** result) {
  return derive_mesh(mesh, result, [&](const Grid& grid) {
    return grid.reshape(read_axes(axis_names, axis_sizes, axis_bandwidths, num_axes),
                        std::span(ranks, ranks == nullptr ? 0 : grid.size()));
  });
}

muon_status muon_mesh_get_info(const muon_mesh* mesh, muon_mesh_info* info) {
  return barrier([&] {
    const Context& context = *checked(mesh).context;
    write_struct(info,
                 {.num_axes = count_of(mesh->names),
                  .axis_names = mesh->names.data(),
                  .axis_sizes = mesh->sizes.data(),
                  .coordinates = mesh->coordinates.data(),
                  .root_ranks = mesh->root_ranks.data(),
                  .rank = mesh->rank,
                  .size = mesh->grid->size(),
                  .device = context.device_kind,
                  .transport = context.transport,
                  .num_threads = context.device ? context.device->num_threads() : 0,
                  .device_index = context.device ? context.device->index() : 0,
                  .nodes = mesh->nodes.data()},
                 "muon_mesh_info");
  });
}

muon_status muon_mesh_set_num_threads(muon_mesh* mesh, int32_t num_threads) {
  return barrier([&] {
    const Context& context = *checked(mesh).context;
    read_thread_count(num_threads);
    if (context.device) context.device->set_num_threads(num_threads);
  });
}

muon_status muon_mesh_shutdown(muon_mesh* mesh) {
  return barrier([&] {
    Context& context = *checked(mesh).context;
    const std::scoped_lock lock(context.shutdown_mutex);
    if (context.shut_down) return;
    context.ended.rethrow();
    // Steps that are only queued still need the transport.
    if (context.device && context.stream_ordered()) context.device->synchronize();
    if (context.channel) context.channel->shutdown();
    context.shut_down = true;
    context.ended.raise({MUON_ERROR_INVALID_STATE, "the mesh was shut down"});
  });
}

muon_status muon_mesh_abort(muon_mesh* mesh) {
  return barrier([&] {
    // A copy, since the thread that this wakes may destroy the mesh at once.
    const std::shared_ptr<Context> context = checked(mesh).context;
    if (context->channel) context->channel->abort();
    context->ended.raise({MUON_ERROR_ABORTED, "the mesh was aborted"});
  });
}

void muon_mesh_destroy(muon_mesh* mesh) { destroy(mesh); }
