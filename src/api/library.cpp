// Calls that need no handle: the version, and what this installation can do.
#include <array>
#include <string>

#include "src/api/barrier.hpp"
#include "src/api/input.hpp"
#include "src/devices/cpu/cpu_device.hpp"
#include "src/plan/profile.hpp"
#include "src/runtime/plugin.hpp"

namespace muon {
namespace {

template <typename Describe>
std::string component_json(std::string_view name, const Describe& describe) {
  bool available = true;
  std::string detail;
  try {
    detail = describe();
  } catch (const Error& error) {
    available = false;
    detail = error.what();
  }
  return concat(R"({"name": ")", name, R"(", "available": )", available ? "true" : "false",
                R"(, "detail": )", json_string(detail), "}");
}

std::string plugin_json(std::string_view name) {
  return component_json(name, [&] { return load_plugin(name).describe(); });
}

std::string device_json(const Profile& profile) {
  return profile.name == kCpuProfile.name ? component_json(profile.name, describe_cpu_device)
                                          : plugin_json(profile.name);
}

std::string library_json() {
  const auto built_in = [] { return "built in"; };
  return concat(R"({"version": ")", MUON_VERSION_MAJOR, ".", MUON_VERSION_MINOR, ".",
                MUON_VERSION_PATCH, R"(", "devices": [)", join(kProfiles, ", ", device_json),
                R"(], "transports": [)", component_json("threads", built_in), ", ",
                component_json("callback", built_in), ", ", plugin_json("mpi"), ", ",
                plugin_json("nccl"), "]}");
}

}  // namespace
}  // namespace muon

using namespace muon;

int32_t muon_version() { return kVersion; }

const char* muon_status_name(muon_status status) {
  static constexpr std::array kNames = {"MUON_OK",
                                        "MUON_ERROR_INVALID_ARGUMENT",
                                        "MUON_ERROR_MISMATCH",
                                        "MUON_ERROR_INVALID_STATE",
                                        "MUON_ERROR_UNAVAILABLE",
                                        "MUON_ERROR_OUT_OF_MEMORY",
                                        "MUON_ERROR_TIMEOUT",
                                        "MUON_ERROR_TRANSPORT",
                                        "MUON_ERROR_DEVICE",
                                        "MUON_ERROR_ABORTED",
                                        "MUON_ERROR_IO",
                                        "MUON_ERROR_CORRUPT",
                                        "MUON_ERROR_INTERNAL"};
  return status >= 0 && status < count_of(kNames) ? kNames[status] : "unknown status";
}

muon_status muon_library_info_json(const char** json) {
  return barrier([&] {
    thread_local std::string text;
    const char*& result = output(json, "JSON");
    text = library_json();
    result = text.c_str();
  });
}

muon_status muon_nccl_unique_id(void* id, size_t size) {
  return barrier([&] {
    if (id == nullptr || size < MUON_NCCL_ID_BYTES) {
      refuse("an NCCL id needs a place of ", int32_t{MUON_NCCL_ID_BYTES}, " bytes");
    }
    load_plugin("nccl").unique_id(id);
  });
}
