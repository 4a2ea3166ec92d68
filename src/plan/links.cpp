#include "src/plan/links.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

#include "src/base/numbers.hpp"

namespace muon {

Links links_among(std::span<const int32_t> ranks, const Slices& mesh, const Machine& machine) {
  constexpr double kUnlimited = std::numeric_limits<double>::max();
  Links links{kUnlimited, kUnlimited, machine.links.latency_seconds};
  int32_t stride = mesh.size();
  for (const Axis& axis : mesh.axes()) {
    stride /= axis.size;
    const auto coordinate = [&](int32_t rank) {
      return mesh.position_of(rank) / stride % axis.size;
    };
    if (std::ranges::count(ranks, coordinate(ranks.front()), coordinate) == count_of(ranks))
      continue;
    const Links along = axis.bandwidth > 0 ? Links{axis.bandwidth, axis.bandwidth} : machine.links;
    links.intra_node_bandwidth = std::min(links.intra_node_bandwidth, along.intra_node_bandwidth);
    links.inter_node_bandwidth = std::min(links.inter_node_bandwidth, along.inter_node_bandwidth);
  }
  return links;
}

double collective_bandwidth(std::span<const int32_t> ranks, const Slices& mesh,
                            const Machine& machine) {
  const Links links = links_among(ranks, mesh, machine);
  std::map<int32_t, int32_t> counts;
  for (const int32_t rank : ranks) ++counts[machine.nodes[rank]];
  if (counts.size() == 1) return links.intra_node_bandwidth;
  int32_t fewest = count_of(ranks);
  for (const auto& [node, count] : counts) fewest = std::min(fewest, count);
  if (fewest == 1) return links.inter_node_bandwidth;
  return std::min(links.intra_node_bandwidth,
                  links.inter_node_bandwidth * (machine.pools_links ? fewest : 1));
}

double overall_bandwidth(const Machine& machine) {
  const bool one_node = std::ranges::min(machine.nodes) == std::ranges::max(machine.nodes);
  return one_node ? machine.links.intra_node_bandwidth : machine.links.inter_node_bandwidth;
}

std::vector<int32_t> address_of(int32_t rank, const Slices& mesh, const Machine& machine) {
  const std::vector<int32_t> coordinates = coordinates_of(mesh.axes(), mesh.position_of(rank));
  std::vector<std::pair<double, size_t>> slow;
  for (size_t axis = 0; axis < coordinates.size(); ++axis) {
    const double bandwidth = mesh.axes()[axis].bandwidth;
    if (bandwidth > 0 && bandwidth < machine.links.intra_node_bandwidth) {
      slow.emplace_back(bandwidth, axis);
    }
  }
  std::ranges::sort(slow);
  std::vector<int32_t> address;
  address.reserve(slow.size() + 1);
  for (const auto& [bandwidth, axis] : slow) address.push_back(coordinates[axis]);
  address.push_back(machine.nodes[rank]);
  return address;
}

}  // namespace muon
