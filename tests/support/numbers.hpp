// Seeded random numbers, the three element types, and distances between arrays.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <utility>
#include <vector>

#include "muon.h"

namespace muon::test {

using Values = std::vector<double>;
using Shape = std::vector<int64_t>;

// SplitMix64. Unlike <random>'s distributions, it gives the same scenarios with every library.
class Random {
 public:
  // Seeds from several numbers, such as a scenario's seed, a step and a parameter.
  explicit Random(std::initializer_list<uint64_t> keys);

  uint64_t next();
  double uniform();                // In (0, 1).
  int between(int low, int high);  // Both ends included.
  bool chance(double probability) { return uniform() < probability; }
  double gaussian();
  Values gaussians(int64_t count, double deviation = 1);
  std::vector<int32_t> permutation(int count);

  template <typename Item>
  Item pick(std::initializer_list<Item> items) {
    return items.begin()[next() % items.size()];
  }

 private:
  uint64_t state_ = 0;
};

int64_t product(const Shape& shape);

// The index in each dimension of the element at a row-major position.
Shape unravel(int64_t position, const Shape& shape);

size_t size_of(muon_dtype dtype);

// The nearest value of the type, ties to even.
double round_to(muon_dtype dtype, double value);
Values round_to(muon_dtype dtype, Values values);

void encode(muon_dtype dtype, double value, std::byte* target);
double decode(muon_dtype dtype, const std::byte* source);

double norm(const Values& values);
double distance(const Values& left, const Values& right);

// The Frobenius distance over the norm of `expected`; 0 if they are equal, and NaN if either is.
double relative_error(const Values& actual, const Values& expected);

bool same_bits(const Values& left, const Values& right);
bool all_finite(const Values& values);

}  // namespace muon::test
