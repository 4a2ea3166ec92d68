// A program of release 1.0, built with that release's header against today's library. It passes
// every struct in a heap block of exactly its size then, so that AddressSanitizer sees a library
// that reads or writes a longer one.
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../step_check.h"
#include "muon.h"

enum { RANKS = 2, ROWS = 8, COLUMNS = 6, SIZE = ROWS * COLUMNS, MAX_BLOCKS = 64 };

#define OK(call) require((call) == MUON_OK, muon_last_error())

typedef struct {
  void* blocks[MAX_BLOCKS];
  int count;
} Heap;

static void* allocate(Heap* heap, size_t bytes) {
  require(heap->count < MAX_BLOCKS, "the heap has room");
  void* block = heap->blocks[heap->count++] = malloc(bytes);
  require(block != NULL, "there is memory");
  return block;
}

static void release(const Heap* heap) {
  for (int i = 0; i < heap->count; ++i) free(heap->blocks[i]);
}

#define NEW(type, name, count)                                \
  type* const name = allocate(&heap, (count) * sizeof(type)); \
  for (int i = 0; i < (count); ++i) OK(type##_init(&(name)[i], sizeof(type)))

typedef struct {
  muon_mesh* mesh;
  const char* folder;
  float full_weight[SIZE];
} Rank;

static float gradient_at(int index) { return (float)sin(index * index); }

static muon_optimizer* create(muon_mesh* mesh) {
  Heap heap = {0};
  const int64_t shape[] = {ROWS, COLUMNS};
  const char* const patterns[] = {"q*"};
  NEW(muon_placement, placement, 1);
  placement->kind = MUON_PLACEMENT_SHARD;
  NEW(muon_view, view, 1);
  view->heads = 2;
  NEW(muon_attention, attention, 1);
  attention->query_heads = 2;
  attention->head_size = ROWS / 2;
  NEW(muon_param_desc, params, 2);
  params[0].name = "query";
  params[0].ndim = 2;
  params[0].shape = shape;
  params[0].placements = placement;
  params[0].num_placements = 1;
  params[0].view = view;
  params[0].attention = attention;
  params[1].name = "bias";
  params[1].ndim = 1;
  params[1].shape = shape;
  params[1].group = 1;
  NEW(muon_group_desc, groups, 2);
  OK(muon_group_desc_init_preset(&groups[1], sizeof groups[1], MUON_PRESET_ADAMW));
  NEW(muon_bucket_desc, bucket, 1);
  bucket->name = "attention";
  bucket->patterns = patterns;
  bucket->num_patterns = 1;
  NEW(muon_optimizer_desc, desc, 1);
  desc->params = params;
  desc->num_params = 2;
  desc->groups = groups;
  desc->num_groups = 2;
  desc->buckets = bucket;
  desc->num_buckets = 1;
  muon_optimizer* optimizer = NULL;
  OK(muon_optimizer_create(mesh, desc, &optimizer));
  release(&heap);
  return optimizer;
}

// Gives the index of the query's bucket.
static int32_t read_plan(const muon_optimizer* optimizer, int rank) {
  Heap heap = {0};
  NEW(muon_optimizer_info, info, 1);
  OK(muon_optimizer_get_info(optimizer, info));
  require(info->num_matrices == 2 && info->num_ranks == RANKS, "each head is a matrix");
  NEW(muon_matrix_info, matrix, 1);
  OK(muon_optimizer_get_matrix_info(optimizer, 1, matrix));
  require(matrix->strategy == MUON_STRATEGY_LOCAL && matrix->owner_rank == 1, "a head stays put");
  NEW(muon_rank_info, share, 1);
  OK(muon_optimizer_get_rank_info(optimizer, rank, share));
  require(share->num_matrices == 1 && share->bytes_sent == 0, "each rank works on its own head");
  NEW(muon_param_info, param, 1);
  OK(muon_optimizer_get_param_info(optimizer, 0, param));
  require(param->boxes[0].origin[0] == rank * ROWS / RANKS, "the rows are sharded");
  const int32_t bucket = param->bucket;
  release(&heap);
  return bucket;
}

static void* train(void* argument) {
  Heap heap = {0};
  Rank* self = argument;
  NEW(muon_mesh_info, place, 1);
  OK(muon_mesh_get_info(self->mesh, place));
  muon_optimizer* optimizer = create(self->mesh);
  muon_bucket* bucket = NULL;
  OK(muon_optimizer_get_bucket(optimizer, read_plan(optimizer, place->rank), &bucket));
  NEW(muon_bucket_info, about, 1);
  OK(muon_bucket_get_info(bucket, about));
  require(strcmp(about->name, "attention") == 0, "the bucket has its name");

  float weight[SIZE / RANKS] = {0};
  float gradient[SIZE / RANKS];
  for (int i = 0; i < SIZE / RANKS; ++i) gradient[i] = gradient_at(place->rank * SIZE / RANKS + i);
  NEW(muon_tensor, tensors, 3);
  tensors[0].data = weight;
  tensors[1].data = gradient;
  tensors[1].role = MUON_ROLE_GRAD;
  tensors[2].data = self->full_weight;
  tensors[2].role = MUON_ROLE_FULL_WEIGHT;
  NEW(muon_step_desc, step, 1);
  step->tensors = tensors;
  step->num_tensors = 2;
  NEW(muon_step_stats, stats, 1);
  OK(muon_optimizer_step(optimizer, step, stats));
  require(stats->num_updated == 1 && stats->num_no_grad == 1, "only the query has a gradient");

  NEW(muon_checkpoint_desc, checkpoint, 1);
  checkpoint->flags = MUON_CHECKPOINT_WEIGHTS;
  checkpoint->path = self->folder;
  float bias[ROWS] = {0};
  tensors[1].param = 1;
  tensors[1].role = MUON_ROLE_WEIGHT;
  tensors[1].data = bias;
  checkpoint->tensors = tensors;
  checkpoint->num_tensors = 2;
  OK(muon_optimizer_save(optimizer, checkpoint));
  memset(weight, 0, sizeof weight);
  OK(muon_optimizer_load(optimizer, checkpoint));
  NEW(muon_tensor, momentum, 1);
  OK(muon_optimizer_get_state(optimizer, 0, MUON_ROLE_MOMENTUM, momentum));
  require(fabs(((float*)momentum->data)[1] - 0.05 * gradient[1]) < 1e-6, "momentum is the EMA");

  NEW(muon_collective_desc, unshard, 1);
  unshard->tensors = tensors;
  unshard->num_tensors = 3;
  muon_request* request = NULL;
  OK(muon_bucket_unshard(bucket, unshard, &request));
  OK(muon_request_wait(request));
  muon_request_destroy(request);
  muon_bucket_destroy(bucket);
  muon_optimizer_destroy(optimizer);
  release(&heap);
  return NULL;
}

static muon_status refuse_exchange(void* user, const muon_exchange* exchange) {
  *(int*)user = exchange->num_sends > 0 ? exchange->sends[0].peer : exchange->receives[0].peer;
  snprintf(exchange->error, (size_t)exchange->error_capacity, "the cable is cut");
  return MUON_ERROR_TRANSPORT;
}

int main(int argc, char** argv) {
  require(argc == 2, "a folder for the checkpoint is given");
  require(MUON_VERSION_MAJOR == 1 && MUON_VERSION_MINOR == 0, "this is the header of 1.0");
  require(muon_version() / 1000000 == 1, "the library has the same major version");
  const EntryPoints muon = {muon_last_error,     muon_param_desc_init,  muon_optimizer_desc_init,
                            muon_tensor_init,    muon_step_desc_init,   muon_optimizer_create,
                            muon_optimizer_step, muon_optimizer_destroy};
  check_steps(&muon);

  Heap heap = {0};
  const char* const names[] = {"shard"};
  const int32_t sizes[] = {RANKS};
  NEW(muon_mesh_desc, desc, 1);
  desc->num_axes = 1;
  desc->axis_names = names;
  desc->axis_sizes = sizes;
  muon_mesh* meshes[RANKS];
  OK(muon_mesh_create_threads(desc, meshes, RANKS));
  Rank ranks[RANKS];
  pthread_t threads[RANKS];
  for (int i = 0; i < RANKS; ++i) {
    ranks[i] = (Rank){.mesh = meshes[i], .folder = argv[1]};
    require(pthread_create(&threads[i], NULL, train, &ranks[i]) == 0, "a thread starts");
  }
  for (int i = 0; i < RANKS; ++i) pthread_join(threads[i], NULL);
  for (int i = 0; i < RANKS; ++i) muon_mesh_destroy(meshes[i]);

  // From zero, the first step is the learning rate times each head's orthogonalised gradient.
  float expected[SIZE];
  for (int i = 0; i < SIZE; ++i) expected[i] = gradient_at(i);
  const int64_t shape[] = {2, ROWS / 2, COLUMNS};
  NEW(muon_tensor, heads, 1);
  heads->data = expected;
  heads->shape = shape;
  heads->ndim = 3;
  NEW(muon_orthogonalize_desc, batch, 1);
  batch->input = batch->output = heads;
  OK(muon_orthogonalize(NULL, batch));
  for (int i = 0; i < RANKS * SIZE; ++i) {
    const float actual = ranks[i / SIZE].full_weight[i % SIZE];
    require(fabs(actual + 0.02 * expected[i % SIZE]) < 1e-5, "each rank has the whole update");
  }

  int peer = -1;
  NEW(muon_callbacks, callbacks, 1);
  callbacks->user = &peer;
  callbacks->exchange = refuse_exchange;
  desc->transport = MUON_TRANSPORT_CALLBACK;
  desc->callbacks = callbacks;
  require(muon_mesh_create(desc, &meshes[0]) == MUON_ERROR_TRANSPORT, "the host's failure is ours");
  require(peer == 1 && strstr(muon_last_error(), "cable") != NULL, "the callback was understood");
  release(&heap);
  return EXIT_SUCCESS;
}
