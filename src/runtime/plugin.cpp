#include "src/runtime/plugin.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <string_view>
#include <vector>

#include "src/base/environment.hpp"

namespace muon {
namespace {

// Found at load time: the loader may report a relative path, and the host may change folder later.
const std::string kOwnFolder = []() noexcept -> std::string {
  Dl_info info{};
  if (dladdr(&kVersion, &info) == 0 || info.dli_fname == nullptr) return {};
  // A program that holds the static library is reported by the name it was started with.
  const bool is_path = std::string_view(info.dli_fname).find('/') != std::string_view::npos;
  std::array<char, PATH_MAX> path{};
  if (realpath(is_path ? info.dli_fname : "/proc/self/exe", path.data()) == nullptr) return {};
  const std::string_view file = path.data();
  return std::string(file.substr(0, file.rfind('/')));
}();

std::vector<std::string> plugin_folders() {
  std::vector<std::string> folders;
  const std::string setting = environment("MUON_PLUGIN_PATH");
  for (size_t begin = 0; begin < setting.size();) {
    const size_t end = std::min(setting.find(':', begin), setting.size());
    if (end > begin) folders.push_back(setting.substr(begin, end - begin));
    begin = end + 1;
  }
  if (!kOwnFolder.empty()) folders.push_back(kOwnFolder);
  return folders;
}

}  // namespace

const Plugin& load_plugin(std::string_view name) {
  std::string attempts;
  for (const std::string& folder : plugin_folders()) {
    const std::string path = concat(folder, "/libmuon_", name, ".so");
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    void* entry = library == nullptr ? nullptr : dlsym(library, "muon_plugin_entry");
    if (entry == nullptr) {
      const char* reason = dlerror();
      attempts += concat("\n  ", path, ": ", reason == nullptr ? "not a plugin" : reason);
      continue;
    }
    const Plugin& plugin = *reinterpret_cast<decltype(&muon_plugin_entry)>(entry)();
    if (plugin.version == kVersion) return plugin;
    attempts += concat("\n  ", path, ": it is version ", plugin.version, ", not ", kVersion);
  }
  fail(MUON_ERROR_UNAVAILABLE, "the ", name,
       " plugin could not be loaded. Build MeshMuon where its ",
       "toolkit is installed, or name its folder in MUON_PLUGIN_PATH. Tried:", attempts);
}

}  // namespace muon
