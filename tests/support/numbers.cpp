#include "tests/support/numbers.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <stdexcept>

namespace muon::test {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Rounds to a binary format with `digits` significant bits and gradual underflow.
double round_to_format(double value, int digits, int min_exponent, double largest) {
  if (value == 0 || !std::isfinite(value)) return value;
  const int last_place = std::max(std::ilogb(value), min_exponent) - (digits - 1);
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place);
  return std::abs(rounded) > largest ? std::copysign(kInfinity, value) : rounded;
}

uint16_t half_bits(double rounded) {
  const int sign = std::signbit(rounded) ? 0x8000 : 0;
  const double size = std::abs(rounded);
  if (std::isnan(size)) return 0x7e00;
  if (std::isinf(size)) return sign | 0x7c00;
  if (size < 0x1p-14) return sign | static_cast<int>(std::ldexp(size, 24));
  const int exponent = std::ilogb(size);
  return sign | (exponent + 15) << 10 | (static_cast<int>(std::ldexp(size, 10 - exponent)) - 1024);
}

double half_value(uint16_t bits) {
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 1023;
  double size = std::ldexp(1024 + fraction, exponent - 25);
  if (exponent == 0) size = std::ldexp(fraction, -24);
  if (exponent == 31) size = fraction == 0 ? kInfinity : std::nan("");
  return (bits & 0x8000) != 0 ? -size : size;
}

}  // namespace

Random::Random(std::initializer_list<uint64_t> keys) {
  for (const uint64_t key : keys) state_ = next() ^ key;
}

uint64_t Random::next() {
  uint64_t bits = state_ += 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

double Random::uniform() { return (static_cast<double>(next() >> 12) + 0.5) * 0x1p-52; }

int Random::between(int low, int high) { return low + static_cast<int>(next() % (high - low + 1)); }

double Random::gaussian() {
  const double radius = std::sqrt(-2 * std::log(uniform()));
  return radius * std::cos(2 * M_PI * uniform());
}

Values Random::gaussians(int64_t count, double deviation) {
  Values values(count);
  for (double& value : values) value = deviation * gaussian();
  return values;
}

std::vector<int32_t> Random::permutation(int count) {
  std::vector<int32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int i = count - 1; i > 0; --i) std::swap(order[i], order[between(0, i)]);
  return order;
}

int64_t product(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

Shape unravel(int64_t position, const Shape& shape) {
  Shape index(shape.size());
  for (size_t dim = shape.size(); dim-- > 0;) {
    index[dim] = position % shape[dim];
    position /= shape[dim];
  }
  return index;
}

size_t size_of(muon_dtype dtype) {
  return dtype == MUON_DTYPE_BF16 || dtype == MUON_DTYPE_F16 ? 2 : 4;
}

double round_to(muon_dtype dtype, double value) {
  if (dtype == MUON_DTYPE_BF16) return round_to_format(value, 8, -126, 0x1.fep127);
  if (dtype == MUON_DTYPE_F16) return round_to_format(value, 11, -14, 65504);
  return static_cast<float>(value);
}

Values round_to(muon_dtype dtype, Values values) {
  for (double& value : values) value = round_to(dtype, value);
  return values;
}

void encode(muon_dtype dtype, double value, std::byte* target) {
  const double rounded = round_to(dtype, value);
  const auto single = std::bit_cast<uint32_t>(static_cast<float>(rounded));
  if (size_of(dtype) == 4) {
    std::memcpy(target, &single, sizeof single);
    return;
  }
  const uint16_t bits = dtype == MUON_DTYPE_F16 ? half_bits(rounded) : single >> 16;
  std::memcpy(target, &bits, sizeof bits);
}

double decode(muon_dtype dtype, const std::byte* source) {
  if (size_of(dtype) == 4) {
    float single = 0;
    std::memcpy(&single, source, sizeof single);
    return single;
  }
  uint16_t bits = 0;
  std::memcpy(&bits, source, sizeof bits);
  return dtype == MUON_DTYPE_F16 ? half_value(bits) : std::bit_cast<float>(uint32_t{bits} << 16);
}

double norm(const Values& values) {
  return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
}

double distance(const Values& left, const Values& right) {
  if (left.size() != right.size()) throw std::runtime_error("arrays of different lengths");
  double squares = 0;
  for (size_t i = 0; i < left.size(); ++i) squares += (left[i] - right[i]) * (left[i] - right[i]);
  return std::sqrt(squares);
}

double relative_error(const Values& actual, const Values& expected) {
  const double error = distance(actual, expected);
  return error == 0 ? 0 : error / norm(expected);
}

bool same_bits(const Values& left, const Values& right) {
  return std::equal(left.begin(), left.end(), right.begin(), right.end(), [](double a, double b) {
    return std::bit_cast<uint64_t>(a) == std::bit_cast<uint64_t>(b);
  });
}

bool all_finite(const Values& values) {
  return std::all_of(values.begin(), values.end(), [](double x) { return std::isfinite(x); });
}

}  // namespace muon::test
