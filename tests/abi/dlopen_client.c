// A client that is not linked to the library: it has only the path in its first argument.
#include <dirent.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "step_check.h"

static int thread_count(void) {
  DIR* tasks = opendir("/proc/self/task");
  require(tasks != NULL, "/proc/self/task can be read");
  int count = 0;
  for (const struct dirent* entry; (entry = readdir(tasks)) != NULL;) {
    count += entry->d_name[0] != '.';
  }
  closedir(tasks);
  return count;
}

static void resolve(void* library, const char* name, void* function_pointer) {
  void* symbol = dlsym(library, name);
  require(symbol != NULL, name);
  memcpy(function_pointer, (const void*)&symbol, sizeof symbol);
}

int main(int argc, char** argv) {
  require(argc == 2, "the library's path is given");
  require(dlopen(argv[1], RTLD_NOW | RTLD_NOLOAD) == NULL, "the library is not loaded yet");
  const int threads_before = thread_count();
  void* library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
  if (library == NULL) require(0, dlerror());
  require(thread_count() == threads_before, "loading starts no thread");

  EntryPoints muon;
#define RESOLVE(name) resolve(library, "muon_" #name, (void*)&muon.name)
  RESOLVE(last_error);
  RESOLVE(param_desc_init);
  RESOLVE(optimizer_desc_init);
  RESOLVE(tensor_init);
  RESOLVE(step_desc_init);
  RESOLVE(optimizer_create);
  RESOLVE(optimizer_step);
  RESOLVE(optimizer_destroy);
  check_steps(&muon);

  require(dlclose(library) == 0, "the library closes");
  return EXIT_SUCCESS;
}
