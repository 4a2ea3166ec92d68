#include "src/layout/fold.hpp"

#include <algorithm>
#include <cstdlib>
#include <utility>

namespace muon {
namespace {

struct Loop {
  int64_t extent = 1;
  std::array<int64_t, kMaxOperands> strides{};
};

// From the innermost loop outwards.
std::vector<Loop> loops_of(const Box& box, std::span<const Strided> operands) {
  std::vector<Loop> loops;
  for (int32_t dim = box.ndim; dim-- > 0;) {
    if (box.extent[dim] == 1) continue;
    Loop loop{.extent = box.extent[dim]};
    for (size_t i = 0; i < operands.size(); ++i) loop.strides[i] = operands[i].strides[dim];
    const auto outer = std::ranges::find_if(loops, [&](const Loop& other) {
      return std::abs(other.strides[0]) > std::abs(loop.strides[0]);
    });
    loops.insert(outer, loop);
  }

  std::vector<Loop> merged;
  for (const Loop& loop : loops) {
    const auto continues = [&](int64_t outer, int64_t inner) {
      return outer == inner * merged.back().extent;
    };
    if (!merged.empty() && std::ranges::equal(loop.strides, merged.back().strides, continues)) {
      merged.back().extent *= loop.extent;
    } else {
      merged.push_back(loop);
    }
  }
  return merged;
}

}  // namespace

std::vector<Folded> fold(const Box& box, std::span<const Strided> operands) {
  std::vector<Loop> loops = loops_of(box, operands);
  if (loops.size() < kRouteDims) loops.resize(kRouteDims);

  Folded first;
  for (size_t i = 0; i < operands.size(); ++i) first.walks[i].offset = operands[i].offset;
  for (size_t dim = 0; dim < kRouteDims; ++dim) {
    const Loop& loop = loops[kRouteDims - 1 - dim];
    first.extent[dim] = loop.extent;
    for (size_t i = 0; i < operands.size(); ++i) first.walks[i].stride[dim] = loop.strides[i];
  }

  std::vector<Folded> blocks = {first};
  for (const Loop& loop : std::span(loops).subspan(kRouteDims)) {
    std::vector<Folded> repeated;
    for (int64_t index = 0; index < loop.extent; ++index) {
      for (Folded block : blocks) {
        for (size_t i = 0; i < operands.size(); ++i)
          block.walks[i].offset += index * loop.strides[i];
        repeated.push_back(block);
      }
    }
    blocks = std::move(repeated);
  }
  return blocks;
}

void append_copy(std::vector<CopyRoute>& routes, const Box& box, const Strided& source,
                 const Strided& target, CopyRoute pattern) {
  for (const Folded& block : fold(box, std::array{target, source})) {
    std::ranges::copy(block.extent, std::begin(pattern.extent));
    pattern.target = block.walks[0];
    pattern.source = block.walks[1];
    routes.push_back(pattern);
  }
}

Strided packed(const Box& box, int64_t offset) {
  return {offset, dense_strides(std::span(box.extent).first(box.ndim))};
}

}  // namespace muon
