#include "src/transports/mpi/identity.hpp"

#include <dlfcn.h>
#include <link.h>
#include <mpi.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "src/base/error.hpp"

namespace muon::mpi {
namespace {

#ifdef OPEN_MPI
constexpr bool kBuiltForOpenMpi = true;
#else
constexpr bool kBuiltForOpenMpi = false;
#endif

// Above MPI_MAX_LIBRARY_VERSION_STRING of either ABI.
constexpr size_t kVersionBytes = 16384;

using VersionFunction = int (*)(char*, int*);
using InitializedFunction = int (*)(int*);

std::string version_from(VersionFunction function) {
  std::string text(kVersionBytes, '\0');
  int length = 0;
  function(text.data(), &length);
  text.resize(text.find_first_of(std::string_view(",\n\0", 3)));
  std::ranges::replace(text, '\t', ' ');
  const auto both_spaces = [](char left, char right) { return left == ' ' && right == ' '; };
  text.erase(std::unique(text.begin(), text.end(), both_spaces), text.end());
  return text;
}

bool started(InitializedFunction function) {
  int flag = 0;
  function(&flag);
  return flag != 0;
}

[[noreturn]] void refuse_library(const std::string& version) {
  fail(MUON_ERROR_UNAVAILABLE, "the MPI plugin was built for ",
       kBuiltForOpenMpi ? "Open MPI" : "MPICH", ", but this process uses another MPI library, '",
       version, "'; build the plugin against that one with -DMPI_C_COMPILER, and name its folder ",
       "in MUON_PLUGIN_PATH");
}

std::vector<std::string> loaded_mpi_libraries() {
  std::vector<std::string> paths;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t /*size*/, void* found) {
        try {
          if (std::string_view(info->dlpi_name).find("libmpi") != std::string_view::npos) {
            static_cast<std::vector<std::string>*>(found)->emplace_back(info->dlpi_name);
          }
          return 0;
        } catch (const std::bad_alloc&) {
          return 1;  // An exception must not pass through the loader, which holds a lock.
        }
      },
      &paths);
  return paths;
}

// A host that opened its MPI privately, as Python and Julia do, leaves this plugin bound to a
// second one, which nobody has started.
void refuse_second_library() {
  for (const std::string& path : loaded_mpi_libraries()) {
    const std::unique_ptr<void, int (*)(void*)> library(
        dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD), dlclose);
    if (!library) continue;
    const auto initialized =
        reinterpret_cast<InitializedFunction>(dlsym(library.get(), "MPI_Initialized"));
    const auto version =
        reinterpret_cast<VersionFunction>(dlsym(library.get(), "MPI_Get_library_version"));
    if (initialized != nullptr && version != nullptr && started(initialized)) {
      refuse_library(version_from(version));
    }
  }
}

}  // namespace

std::string identify() {
  std::string version = version_from(MPI_Get_library_version);
  // Libraries derived from either one go by their own names, so only the two originals are refused.
  if (version.starts_with(kBuiltForOpenMpi ? "MPICH" : "Open MPI")) refuse_library(version);
  if (!started(MPI_Initialized)) refuse_second_library();
  return version;
}

}  // namespace muon::mpi
