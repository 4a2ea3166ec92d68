// The command line.
#pragma once

#include <muon.h>

#include <array>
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

// One of muon.h's values, as options and reports spell it.
struct Choice {
  std::string_view name;
  int32_t value = 0;
};

inline constexpr std::array kDevices = {Choice{"cpu", MUON_DEVICE_CPU},
                                        Choice{"cuda", MUON_DEVICE_CUDA}};
inline constexpr std::array kPrecisions = {Choice{"fp32", MUON_DTYPE_F32},
                                           Choice{"bf16", MUON_DTYPE_BF16},
                                           Choice{"fp16", MUON_DTYPE_F16}};

// The number itself, if only a later library knows it.
std::string name_of(int32_t value, std::span<const Choice> choices);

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
