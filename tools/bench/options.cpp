#include "options.hpp"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <initializer_list>
#include <utility>

namespace bench {

const char* const kUsage = R"(usage: muon-bench [WORKLOAD] [OPTIONS]
       mpiexec -n RANKS muon-bench [WORKLOAD] [OPTIONS]

Times whole Muon steps on random fp32 gradients.

WORKLOAD is gpt2-block (the default), small-many, llama3-8b, moe, or one layer's
matrices as [COUNTx]ROWSxCOLUMNS,... such as 2304x768,2x768x768.

  --mesh AXIS=SIZE,...   The ranks. The axes replicate and ddp replicate, ep
                         divides experts, and any other shards rows. The default
                         is one rank, or under mpiexec one axis that shards.
  --transport NAME       threads, mpi (the default under mpiexec), or plan,
                         which only plans and so takes a mesh of any size
  --device NAME          cpu or cuda
  --layers N             Layers, instead of the workload's own number
  --precision NAME       fp32, bf16 or fp16, for Newton-Schulz
  --threads N            CPU threads of each rank
  --steps N              Timed steps, of which the median is reported (5)
  --warmup N             Untimed steps before those (1)
  --bucket-bytes N       What a rank owns of one bucket
  --max-workspace N      A cap on each rank's workspace, in bytes
  --checksum             Hash the final weights; on CPUs no mesh changes it
  --json                 Print JSON instead of a table
)";

namespace {

constexpr int64_t kMostBytes = int64_t{1} << 50;
constexpr int64_t kMostSteps = 1000000;
constexpr std::array kTransports = {Choice{"threads", MUON_TRANSPORT_THREADS},
                                    Choice{"mpi", MUON_TRANSPORT_MPI_WORLD},
                                    Choice{"plan", MUON_TRANSPORT_PLAN_ONLY}};

int32_t parse_choice(std::string_view text, std::string_view what,
                     std::span<const Choice> choices) {
  std::string names;
  for (const auto& [name, value] : choices) {
    if (name == text) return value;
    names.append(names.empty() ? "" : ", ").append(name);
  }
  throw UsageError(std::string(what) + " is '" + std::string(text) + "'; use one of " + names);
}

std::vector<Axis> parse_mesh(std::string_view text) {
  std::vector<Axis> mesh;
  int64_t ranks = 1;
  for (const std::string_view part : split(text, ',')) {
    const std::vector<std::string_view> sides = split(part, '=');
    if (sides.size() != 2) {
      throw UsageError("--mesh has '" + std::string(part) + "'; write an axis as in shard=4");
    }
    const std::string name(sides[0]);
    const int64_t size = parse_number(sides[1], "the axis " + name, 1, MUON_MAX_RANKS / ranks);
    mesh.push_back({name, static_cast<int32_t>(size)});
    ranks *= size;
  }
  return mesh;
}

bool started_by_mpiexec() {
  return std::ranges::any_of(std::initializer_list{"PMI_SIZE", "PMIX_RANK", "OMPI_COMM_WORLD_SIZE"},
                             [](const char* name) { return std::getenv(name) != nullptr; });
}

void set_option(Options& options, std::string_view name, std::string_view value) {
  if (name == "--mesh") {
    options.mesh = parse_mesh(value);
  } else if (name == "--transport") {
    options.transport = parse_choice(value, name, kTransports);
  } else if (name == "--device") {
    options.device = parse_choice(value, name, kDevices);
  } else if (name == "--precision") {
    options.precision = parse_choice(value, name, kPrecisions);
  } else if (name == "--layers") {
    options.layers = parse_number(value, name, 1, MUON_MAX_PARAMS);
  } else if (name == "--threads") {
    options.threads = static_cast<int32_t>(parse_number(value, name, 0, INT32_MAX));
  } else if (name == "--steps") {
    options.steps = parse_number(value, name, 1, kMostSteps);
  } else if (name == "--warmup") {
    options.warmup = parse_number(value, name, 0, kMostSteps);
  } else if (name == "--bucket-bytes") {
    options.bucket_bytes = parse_number(value, name, 0, kMostBytes);
  } else if (name == "--max-workspace") {
    options.max_workspace_bytes = parse_number(value, name, 0, kMostBytes);
  } else {
    throw UsageError("there is no option " + std::string(name));
  }
}

}  // namespace

std::string name_of(int32_t value, std::span<const Choice> choices) {
  const auto found = std::ranges::find(choices, value, &Choice::value);
  return found == choices.end() ? std::to_string(value) : std::string(found->name);
}

int64_t parse_number(std::string_view text, std::string_view what, int64_t least, int64_t most) {
  int64_t value = 0;
  const std::string digits(text);
  const char* const end = digits.data() + digits.size();
  const auto [stop, error] = std::from_chars(digits.data(), end, value);
  if (error != std::errc{} || stop != end || value < least || value > most) {
    throw UsageError(std::string(what) + " is '" + digits + "'; use a whole number from " +
                     std::to_string(least) + " to " + std::to_string(most));
  }
  return value;
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (size_t end = text.find(separator); end != text.npos; end = text.find(separator)) {
    parts.push_back(text.substr(0, end));
    text.remove_prefix(end + 1);
  }
  parts.push_back(text);
  return parts;
}

Options parse_options(std::span<char* const> arguments) {
  Options options;
  if (started_by_mpiexec()) options.transport = MUON_TRANSPORT_MPI_WORLD;
  bool has_workload = false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string_view argument = arguments[i];
    if (argument == "--help" || argument == "-h") {
      options.help = true;
    } else if (argument == "--json") {
      options.json = true;
    } else if (argument == "--checksum") {
      options.checksum = true;
    } else if (!argument.starts_with('-')) {
      if (std::exchange(has_workload, true)) {
        throw UsageError("'" + std::string(argument) + "' is a second workload; give only one");
      }
      options.workload = argument;
    } else if (const size_t equals = argument.find('='); equals != argument.npos) {
      set_option(options, argument.substr(0, equals), argument.substr(equals + 1));
    } else {
      set_option(options, argument, ++i < arguments.size() ? arguments[i] : "");
    }
  }
  if (options.mesh.empty() && options.transport == MUON_TRANSPORT_MPI_WORLD) {
    options.mesh = {{"shard", -1}};
  }
  return options;
}

}  // namespace bench
