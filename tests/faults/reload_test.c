/* Closes the library under a live mesh and its threads, opens it again, and goes on. */
#include <dlfcn.h>
#include <muon.h>
#include <stdio.h>
#include <stdlib.h>

/* ISO C has no cast from an object pointer to a function pointer. */
#define LOAD(library, name)   \
  __typeof__ (&(name))(name); \
  *(void**)&(name) = dlsym(library, #name)

static void require(int condition, const char* what) {
  if (condition) return;
  fprintf(stderr, "failed: %s\n", what);
  exit(EXIT_FAILURE);
}

/* Makes the mesh on first use, and changes its threads after that. */
static void use(const char* path, muon_mesh** mesh, int32_t num_threads, int last) {
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  require(library != NULL, "dlopen");
  LOAD(library, muon_mesh_create);
  LOAD(library, muon_mesh_set_num_threads);
  LOAD(library, muon_mesh_get_info);
  LOAD(library, muon_mesh_destroy);
  if (*mesh == NULL) require(muon_mesh_create(NULL, mesh) == MUON_OK, "create");
  require(muon_mesh_set_num_threads(*mesh, num_threads) == MUON_OK, "set_num_threads");
  muon_mesh_info info = {.struct_size = sizeof info};
  require(muon_mesh_get_info(*mesh, &info) == MUON_OK && info.num_threads == num_threads, "info");
  require(muon_mesh_get_info(*mesh, NULL) != MUON_OK, "a refusal, which leaves a message behind");
  if (last) {
    muon_mesh_destroy(*mesh);
    *mesh = NULL;
  }
  require(dlclose(library) == 0, "dlclose");
}

int main(int argc, char** argv) {
  require(argc == 2, "usage: reload_test LIBRARY");
  muon_mesh* mesh = NULL;
  for (int round = 0; round < 12; ++round) use(argv[1], &mesh, 4 - round % 4, round % 3 == 2);
  return EXIT_SUCCESS;
}
