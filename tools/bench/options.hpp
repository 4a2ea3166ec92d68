// The command line.
#pragma once

#include <muon.h>

#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace bench {

struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Axis {
  std::string name;
  int32_t size = 1;
};

struct Options {
  std::string workload = "gpt2-block";
  int64_t layers = 0;  // 0: the workload's own number.
  std::vector<Axis> mesh;
  muon_transport transport = MUON_TRANSPORT_THREADS;
  muon_device device = MUON_DEVICE_CPU;
  muon_dtype precision = MUON_DTYPE_DEFAULT;
  int32_t threads = 0;
  int64_t steps = 5;
  int64_t warmup = 1;
  int64_t bucket_bytes = 0;
  int64_t max_workspace_bytes = 0;
  bool checksum = false;
  bool json = false;
  bool help = false;
};

extern const char* const kUsage;

Options parse_options(std::span<char* const> arguments);

// A whole number from `least` to `most`. `what` names it in the error.
int64_t parse_number(std::string_view text, std::string_view what, int64_t least, int64_t most);
std::vector<std::string_view> split(std::string_view text, char separator);

}  // namespace bench
