// Calls muon_orthogonalize() on the target.
#pragma once

#include <cstring>
#include <functional>

#include "tests/conformance/suite.hpp"

namespace muon::test {

// A device with one rank, on which to orthogonalise.
class Orthogonalizer {
 public:
  explicit Orthogonalizer(muon_mesh* mesh) : mesh_(mesh) {}

  Values operator()(const Matrix& matrix, const muon_group_desc& group,
                    muon_dtype precision) const {
    // Plain floats: a LocalTensor's bookkeeping would cost more than the iteration.
    const int64_t count = std::ssize(matrix.values);
    Bytes bytes(count * sizeof(float));
    const double* given = matrix.values.data();
    auto* floats = reinterpret_cast<float*>(bytes.data());
    for (int64_t i = 0; i < count; ++i) floats[i] = static_cast<float>(given[i]);
    FencedBuffer input(target().backend, bytes.size());
    const FencedBuffer output(target().backend, bytes.size());
    input.write(bytes);
    const int64_t shape[] = {matrix.rows, matrix.columns};
    muon_tensor from = initial(muon_tensor_init);
    from.data = input.data();
    from.dtype = MUON_DTYPE_F32;
    from.ndim = 2;
    from.shape = shape;
    muon_tensor to = from;
    to.data = output.data();
    (*this)(from, to, &group, precision);
    EXPECT_EQ(std::memcmp(input.read().data(), bytes.data(), bytes.size()), 0);
    bytes = output.read();
    floats = reinterpret_cast<float*>(bytes.data());
    return {floats, floats + count};
  }

  void operator()(const LocalTensor& input, const LocalTensor& output, const muon_group_desc* group,
                  muon_dtype precision) const {
    (*this)(input.describe(0, MUON_ROLE_WEIGHT), output.describe(0, MUON_ROLE_WEIGHT), group,
            precision);
  }

  void operator()(const muon_tensor& from, const muon_tensor& to, const muon_group_desc* group,
                  muon_dtype precision) const {
    auto desc = initial(muon_orthogonalize_desc_init);
    desc.input = &from;
    desc.output = &to;
    desc.group = group;
    desc.precision = precision;
    desc.stream = target().backend.stream();
    check(muon_orthogonalize(mesh_, &desc));
  }

 private:
  muon_mesh* mesh_;
};

inline void on_one_rank(const std::function<void(const Orthogonalizer&)>& body) {
  for_each_rank({}, target().backend, [&](Rank& rank) { body(Orthogonalizer(rank.mesh)); });
}

inline muon_group_desc group_with(int32_t table, int steps = 5, double safety_factor = 0) {
  muon_group_desc group = default_group();
  group.table = table;
  group.ns_steps = steps;
  group.safety_factor = safety_factor;
  return group;
}

}  // namespace muon::test
