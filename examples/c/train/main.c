// Trains a small language model with MeshMuon, and no other framework. This file starts the ranks;
// sharded.c has the calls that a trainer of your own would make.
#include <muon.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "options.h"
#include "sharded.h"
#include "support.h"
#include "text.h"
#include "train.h"

typedef struct {
  muon_mesh* mesh;
  const Options* options;
  const Text* text;
  pthread_t thread;
} Rank;

static void* run_rank(void* argument) {
  const Rank* rank = argument;
  train(rank->mesh, rank->options, rank->text);
  check(muon_mesh_shutdown(rank->mesh));
  muon_mesh_destroy(rank->mesh);
  return NULL;
}

static void run_as_threads(const muon_mesh_desc* desc, const Options* options, const Text* text) {
  const int count = options->replicas * options->shards;
  muon_mesh* meshes[BATCH];  // Each rank has at least one example.
  Rank ranks[BATCH];
  check(muon_mesh_create_threads(desc, meshes, count));
  for (int r = 0; r < count; ++r) {
    ranks[r] = (Rank){meshes[r], options, text};
    const int error = pthread_create(&ranks[r].thread, NULL, run_rank, &ranks[r]);
    if (error != 0) fail("cannot start the thread of rank %d: %s", r, strerror(error));
  }
  for (int r = 0; r < count; ++r) pthread_join(ranks[r].thread, NULL);
}

// The library's plugin starts and ends MPI, so this program needs neither its header nor its
// library.
static void run_as_process(muon_mesh_desc desc, const Options* options, const Text* text) {
  Rank rank = {NULL, options, text};
  desc.transport = MUON_TRANSPORT_MPI_WORLD;
  check(muon_mesh_create(&desc, &rank.mesh));
  run_rank(&rank);
}

// What the launchers of MPICH, Open MPI and Slurm set.
static bool started_by_mpiexec(void) { return getenv("PMI_RANK") || getenv("PMIX_RANK"); }

int main(int argc, char** argv) {
  const Options options = options_parse(argc, argv);
  const Text text = text_read(options.files, options.file_count);

  const char* const axis_names[] = {"replicate", "shard"};
  const int32_t axis_sizes[] = {options.replicas, options.shards};
  muon_mesh_desc desc;
  check(muon_mesh_desc_init(&desc, sizeof desc));
  desc.num_axes = 2;
  desc.axis_names = axis_names;
  desc.axis_sizes = axis_sizes;

  if (started_by_mpiexec()) {
    run_as_process(desc, &options, &text);
  } else {
    run_as_threads(&desc, &options, &text);
  }
  free(text.bytes);
  return EXIT_SUCCESS;
}
