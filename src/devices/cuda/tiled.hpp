// Cuts an operation's routes into tiles, and makes the tables in which blocks find theirs.
#pragma once

#include <vector>

#include "src/devices/cuda/sequence.hpp"

namespace muon::cuda {

struct Cut {
  Tiling tiling;
  bool dense = false;  // Each of its tiles is a DenseTile.
};

// Reorders a route's dimensions, so that the first of `walks` is densest along the last, and the
// first that disagrees along the one before. `others` are reordered too, but have no say. The
// kernel can turn `turnable` in shared memory.
Cut orient(int64_t (&extent)[kRouteDims], std::initializer_list<Walk*> walks, int tile_bits,
           std::initializer_list<Walk*> others = {}, const Walk* turnable = nullptr);

// Tables gathered on the host, to be uploaded as one allocation.
class TableUpload {
 public:
  template <typename Element>
  int64_t add(const std::vector<Element>& table) {
    const auto offset = static_cast<int64_t>(bytes_.size());
    const auto* first = reinterpret_cast<const std::byte*>(table.data());
    bytes_.insert(bytes_.end(), first, first + table.size() * sizeof(Element));
    bytes_.resize(round_up(static_cast<int64_t>(bytes_.size()), sizeof(Quad)));
    return offset;
  }

  [[nodiscard]] DeviceMemory upload(int gpu, cudaStream_t stream) const;

 private:
  std::vector<std::byte> bytes_;
};

template <typename Element>
Element* table_at(const Sequence& sequence, int64_t offset) {
  return reinterpret_cast<Element*>(sequence.tables.get() + offset);
}

// Tiles are in the order of their routes. The dense ones are one grid, and the rest another.
template <typename AnyRoute>
class Tiled {
 public:
  template <typename Orient>
  Tiled(std::vector<AnyRoute> routes, const Orient& orient_route, TableUpload& tables) {
    std::vector<Tiling> tilings;
    std::vector<TileName> dense;
    std::vector<TileName> strided;
    for (uint32_t route = 0; route < routes.size(); ++route) {
      const Cut cut = orient_route(routes[route]);
      const uint32_t first = first_tile_.back();
      const int64_t count = cut.tiling.count();
      if (first + count > kMaxBlocks) {
        refuse("an operation has too many elements for one CUDA launch");
      }
      for (uint32_t number = 0; number < count; ++number) {
        (cut.dense ? dense : strided).push_back({route, number, first + number});
      }
      tilings.push_back(cut.tiling);
      first_tile_.push_back(static_cast<uint32_t>(first + count));
    }
    routes_offset_ = tables.add(routes);
    tilings_offset_ = tables.add(tilings);
    dense_ = {tables.add(dense), std::ssize(dense)};
    strided_ = {tables.add(strided), std::ssize(strided)};
  }

  [[nodiscard]] uint32_t first_tile(size_t route) const { return first_tile_[route]; }
  [[nodiscard]] int64_t tiles() const { return first_tile_.back(); }

  // For each key from `begin` to `end`, both included: the first tile that has no lower one.
  [[nodiscard]] std::vector<uint32_t> first_tiles(const std::vector<AnyRoute>& routes,
                                                  int32_t AnyRoute::* key, int32_t begin,
                                                  int32_t end) const {
    std::vector<uint32_t> firsts;
    size_t route = 0;
    for (int32_t value = begin; value <= end; ++value) {
      while (route < routes.size() && routes[route].*key < value) ++route;
      firsts.push_back(first_tile_[route]);
    }
    return firsts;
  }

  // The sequence has its tables. `kernel_of(tile, table)` gives the kernel for that type of tile.
  template <typename KernelOf>
  void add_launches(Sequence& sequence, const KernelOf& kernel_of) const {
    const auto add = [&](auto tile, const Names& names) {
      if (names.count == 0) return;
      const RouteTable<AnyRoute> table{table_at<AnyRoute>(sequence, routes_offset_),
                                       table_at<Tiling>(sequence, tilings_offset_),
                                       table_at<TileName>(sequence, names.offset)};
      sequence.launches.push_back(launch_of(kernel_of(tile, table), names.count));
    };
    add(DenseTile{}, dense_);
    add(Tile{}, strided_);
  }

 private:
  struct Names {
    int64_t offset = 0;
    int64_t count = 0;
  };

  std::vector<uint32_t> first_tile_{0};
  int64_t routes_offset_ = 0;
  int64_t tilings_offset_ = 0;
  Names dense_;
  Names strided_;
};

}  // namespace muon::cuda
