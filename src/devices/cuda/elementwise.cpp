#include "src/devices/cuda/elementwise.hpp"

#include "src/devices/cuda/tiled.hpp"

namespace muon::cuda {
namespace {

// log2 of the chunks in a tile. A scan's tile has a costly start and end, so it is larger.
constexpr int kTileBits = 11;
constexpr int kScanTileBits = 13;

StepTables step_tables(const RouteTable<Route>& table, Dtype wire, const Memory& memory) {
  return {.table = table,
          .bindings = memory.at<Binding>(Space::kArguments),
          .decisions = memory.at<Decision>(Space::kDecisions),
          .logits = memory.at<float>(Space::kLogits),
          .sums = memory.at<ExactSum>(Space::kSums),
          .outcomes = memory.at<Outcome>(Space::kOutcomes),
          .workspace = {memory.at(Space::kWorkspace), wire}};
}

// `more` are the kernel's members after its tables.
template <template <typename> typename AnyKernel, typename Orient, typename... More>
std::unique_ptr<Sequence> prepare_routes(const std::vector<Route>& routes, Dtype wire,
                                         const Preparation& setup, const Orient& orient_route,
                                         More... more) {
  auto sequence = std::make_unique<Sequence>();
  if (routes.empty()) return sequence;
  TableUpload tables;
  const Tiled<Route> tiled(routes, orient_route, tables);
  sequence->tables = tables.upload(setup.gpu, setup.stream);
  tiled.add_launches(*sequence, [&]<typename AnyTile>(AnyTile, const RouteTable<Route>& table) {
    return AnyKernel<AnyTile>{step_tables(table, wire, setup.memory), more...};
  });
  return sequence;
}

std::vector<MeasuredMatrix> measured_matrices(const Scan& scan, const Tiled<Route>& tiled) {
  std::vector<MeasuredMatrix> matrices;
  for (size_t index = 0; index < scan.routes.size(); ++index) {
    const Route& route = scan.routes[index];
    if (route.factor < 0) continue;
    if (matrices.empty() || matrices.back().factor != route.factor) {
      matrices.push_back(
          {scan.loads.at(matrices.size()), route.slot, route.factor, tiled.first_tile(index)});
    }
    matrices.back().tiles = tiled.first_tile(index + 1) - matrices.back().first_tile;
  }
  return matrices;
}

}  // namespace

std::unique_ptr<Sequence> prepare(const Scan& scan, const Preparation& setup) {
  TableUpload tables;
  const Tiled<Route> tiled(
      scan.routes,
      [](Route& route) {
        return orient(route.extent, {&route.state, &route.grad, &route.weight}, kScanTileBits);
      },
      tables);
  const std::vector<MeasuredMatrix> matrices = measured_matrices(scan, tiled);
  const int64_t matrices_offset = tables.add(matrices);
  const int64_t slots_offset =
      tables.add(tiled.first_tiles(scan.routes, &Route::slot, scan.begin, scan.end));
  const int64_t findings_offset = tables.add(std::vector<Findings>(tiled.tiles()));

  auto sequence = std::make_unique<Sequence>();
  sequence->tables = tables.upload(setup.gpu, setup.stream);
  const Memory& memory = setup.memory;
  const ScanTables shared{
      .bindings = memory.at<Binding>(Space::kArguments),
      .counts = memory.at<int64_t>(Space::kCounts),
      .outcomes = memory.at<Outcome>(Space::kOutcomes),
      .decisions = scan.after_clipping ? memory.at<Decision>(Space::kDecisions) : nullptr,
      .factors = memory.at<double>(Space::kFactors),
      .tile_findings = table_at<Findings>(*sequence, findings_offset)};
  tiled.add_launches(*sequence, [&]<typename AnyTile>(AnyTile, const RouteTable<Route>& table) {
    return ScanKernel<AnyTile>{table, shared};
  });
  const NormKernel norms{table_at<MeasuredMatrix>(*sequence, matrices_offset), shared};
  sequence->launches.push_back(launch_of(norms, std::ssize(matrices)));
  if (scan.after_clipping) return sequence;
  const VoteKernel vote{.first_tile = table_at<uint32_t>(*sequence, slots_offset),
                        .tile_findings = shared.tile_findings,
                        .bindings = shared.bindings + scan.begin,
                        .votes = memory.at<Vote>(Space::kVotes) + scan.begin,
                        .logits = memory.at<float>(Space::kLogits)};
  sequence->launches.push_back(launch_of(vote, scan.end - scan.begin));
  return sequence;
}

std::unique_ptr<Sequence> prepare(const Decide& decide, const Preparation& setup) {
  const DecideKernel kernel{.begin = decide.begin,
                            .end = decide.end,
                            .num_ranks = decide.num_ranks,
                            .bindings = setup.memory.at<Binding>(Space::kArguments),
                            .votes = setup.memory.at<Vote>(Space::kVotes),
                            .decisions = setup.memory.at<Decision>(Space::kDecisions),
                            .outcomes = setup.memory.at<Outcome>(Space::kOutcomes),
                            .counts = setup.memory.at<int64_t>(Space::kCounts)};
  auto sequence = std::make_unique<Sequence>();
  sequence->launches.push_back(launch_of(kernel, 1));
  return sequence;
}

// Each kernel follows the operand of which it moves the most bytes.

std::unique_ptr<Sequence> prepare(const Pack& pack, const Preparation& setup) {
  const auto orient_route = [](Route& route) {
    // Without a buffer, there is no walk of it that could be out of line.
    if (!route.buffered) route.buffer = route.state;
    return orient(route.extent, {&route.state, &route.buffer, &route.grad, &route.weight},
                  kTileBits, {}, &route.buffer);
  };
  const double* factors = setup.memory.at<double>(Space::kFactors);
  return prepare_routes<PackKernel>(pack.routes, pack.wire, setup, orient_route, factors);
}

std::unique_ptr<Sequence> prepare(const Unpack& unpack, const Preparation& setup) {
  return prepare_routes<UnpackKernel>(unpack.routes, unpack.wire, setup, [](Route& route) {
    return orient(route.extent, {&route.weight, &route.buffer, &route.update, &route.state},
                  kTileBits, {&route.index}, &route.buffer);
  });
}

std::unique_ptr<Sequence> prepare(const Elementwise& elementwise, const Preparation& setup) {
  return prepare_routes<ElementwiseKernel>(
      elementwise.routes, Dtype::kF32, setup, [](Route& route) {
        return orient(route.extent, {&route.state, &route.weight, &route.grad, &route.update},
                      kTileBits, {&route.index});
      });
}

std::unique_ptr<Sequence> prepare(const SumQuotients& quotients, const Preparation& setup) {
  TableUpload tables;
  const Tiled<Route> tiled(
      quotients.routes,
      [](Route& route) {
        return orient(route.extent, {&route.state, &route.buffer}, kScanTileBits);
      },
      tables);
  const int64_t firsts_offset =
      tables.add(tiled.first_tiles(quotients.routes, &Route::sum, quotients.begin, quotients.end));
  const int64_t parts_offset = tables.add(std::vector<ExactSum>(tiled.tiles()));

  auto sequence = std::make_unique<Sequence>();
  sequence->tables = tables.upload(setup.gpu, setup.stream);
  auto* tile_sums = table_at<ExactSum>(*sequence, parts_offset);
  tiled.add_launches(*sequence, [&]<typename AnyTile>(AnyTile, const RouteTable<Route>& table) {
    return QuotientKernel<AnyTile>{step_tables(table, quotients.wire, setup.memory), tile_sums};
  });
  const QuotientTotalKernel total{table_at<uint32_t>(*sequence, firsts_offset), tile_sums,
                                  setup.memory.at<ExactSum>(Space::kSums) + quotients.begin};
  sequence->launches.push_back(launch_of(total, quotients.end - quotients.begin));
  return sequence;
}

std::unique_ptr<Sequence> prepare(const Copy& copy, const Preparation& setup) {
  auto sequence = std::make_unique<Sequence>();
  if (copy.routes.empty()) return sequence;
  const auto orient_route = [](CopyRoute& route) {
    return orient(route.extent, {&route.target, &route.source}, kTileBits, {}, &route.source);
  };
  CopyRoute only = copy.routes.front();
  const Cut cut = orient_route(only);
  const auto kernel_of = [&]<typename AnyTile>(AnyTile, const RouteTable<CopyRoute>& table) {
    return CopyKernel<AnyTile>{
        .table = table,
        .tensors = setup.memory.at<TensorRef>(Space::kArguments),
        .veto = copy.vetoable ? setup.memory.at<Vote>(Space::kVotes) : nullptr,
        .num_ranks = copy.num_ranks,
        .workspace = {setup.memory.at(Space::kWorkspace), copy.wire},
        .only = only,
        .only_tiling = cut.tiling};
  };
  if (copy.routes.size() == 1) {
    const int64_t tiles = cut.tiling.count();
    sequence->launches.push_back(cut.dense ? launch_of(kernel_of(DenseTile{}, {}), tiles)
                                           : launch_of(kernel_of(Tile{}, {}), tiles));
    return sequence;
  }
  TableUpload tables;
  const Tiled<CopyRoute> tiled(copy.routes, orient_route, tables);
  sequence->tables = tables.upload(setup.gpu, setup.stream);
  tiled.add_launches(*sequence, kernel_of);
  return sequence;
}

}  // namespace muon::cuda
