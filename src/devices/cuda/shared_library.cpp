#include "src/devices/cuda/shared_library.hpp"

#include <dlfcn.h>

#include "src/base/environment.hpp"
#include "src/base/error.hpp"

namespace muon::cuda {

SharedLibrary::SharedLibrary(const Search& search) : title_(search.title) {
  for (const std::string& name : search.names) {
    handle_ = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD);
    if (handle_ != nullptr) return;
  }
  std::vector<std::string> paths{environment(search.variable)};
  if (paths[0].empty()) paths = {search.names[0], concat(search.folder, "/", search.names[0])};
  std::string reasons;
  for (const std::string& path : paths) {
    handle_ = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ != nullptr) return;
    const char* reason = dlerror();
    reasons += concat(reason != nullptr ? reason : path.c_str(), "; ");
  }
  fail(MUON_ERROR_UNAVAILABLE, title_, " could not be loaded: ", reasons, "set ", search.variable,
       " to its path");
}

void* SharedLibrary::address_of(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) {
    fail(MUON_ERROR_UNAVAILABLE, "the ", title_, " in this process is too old: it has no ", name);
  }
  return address;
}

std::string SharedLibrary::path_of(const char* name) const {
  Dl_info info{};
  return dladdr(address_of(name), &info) != 0 && info.dli_fname != nullptr ? info.dli_fname : "";
}

}  // namespace muon::cuda
