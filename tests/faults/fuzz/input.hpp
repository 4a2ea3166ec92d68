// Turns a fuzzer's bytes into choices. Descriptions are valid by construction, except for at most
// one spoiled field in each call, so that most inputs get past validation.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <memory>
#include <span>
#include <vector>

namespace muon::fuzz {

// Every rank reads the same bytes, and must consume them alike.
class Input {
 public:
  Input(std::span<const uint8_t> bytes, int32_t rank) : bytes_(bytes), rank_(rank) {}

  [[nodiscard]] bool exhausted() const { return bytes_.empty(); }

  int32_t below(int32_t bound) {
    if (bytes_.empty()) return 0;
    const int32_t byte = bytes_.front();
    bytes_ = bytes_.subspan(1);
    return byte % bound;
  }

  int32_t between(int32_t low, int32_t high) { return low + below(high - low + 1); }
  bool one_in(int32_t odds) { return below(odds) == odds - 1; }

  template <typename Value>
  Value pick(std::initializer_list<Value> values) {
    return values.begin()[below(static_cast<int32_t>(values.size()))];
  }

  // Decides which of the next call's fields is spoiled, if any, and on which ranks.
  void begin_call(bool one_rank_may_differ) {
    const bool spoil = one_in(4);
    const int32_t field = below(pick({16, 64, 256}));
    const int32_t victim = below(4);
    variant_ = below(256);
    const bool here = !one_rank_may_differ || victim >= 2 || victim == rank_;
    fields_left_ = spoil && here ? field : -1;
  }

  int32_t field(int32_t value) {
    using Limits = std::numeric_limits<int32_t>;
    return spoil(value, {-1, 0, 1, 2, 3, 7, -9, Limits::max(), Limits::min()});
  }

  int64_t field(int64_t value) {
    using Limits = std::numeric_limits<int64_t>;
    return spoil<int64_t>(value, {-1, 0, 1, 5, int64_t{1} << 45, Limits::max(), Limits::min()});
  }

  double field(double value) {
    using Limits = std::numeric_limits<double>;
    return spoil(value, {-1.0, 0.0, 1.0, 1e300, 1e-320, Limits::infinity(), Limits::quiet_NaN()});
  }

  // A length is never spoiled into one that a caller's array could have, but this one has not.
  int32_t length(size_t size) {
    const auto value = static_cast<int32_t>(size);
    return spoil(value, {-1, 0, value / 2, std::numeric_limits<int32_t>::min()});
  }

  uint32_t struct_size(uint32_t size) { return spoil(size, {0U, 3U}); }

  const char* name(const char* value) {
    return spoil<const char*>(value, {nullptr, "", "a", "p0", "\xff", "[", "*", "\"\\\n"});
  }

  template <typename Element>
  Element* pointer(Element* value) {
    return spoil<Element*>(value, {nullptr});
  }

  // An exact heap copy that lives as long as this, so that a sanitizer sees a read past its end.
  template <typename Element>
  Element* keep(const std::vector<Element>& values) {
    const auto copy = std::make_shared<std::vector<Element>>(values);
    kept_.push_back(copy);
    return copy->data();
  }

  template <typename Element>
  Element* array(const std::vector<Element>& values) {
    return pointer(keep(values));
  }

 private:
  template <typename Value>
  Value spoil(Value value, std::initializer_list<Value> others) {
    return fields_left_-- == 0 ? others.begin()[variant_ % others.size()] : value;
  }

  std::span<const uint8_t> bytes_;
  int32_t rank_;
  int32_t fields_left_ = -1;
  size_t variant_ = 0;
  std::vector<std::shared_ptr<void>> kept_;
};

}  // namespace muon::fuzz
