// C's worker. test_interop.py gives the protocol.
#include <muon.h>
#include <stdio.h>
#include <stdlib.h>

enum { kParams = 3, kElements = 37 * 11 + 6 * 29 + 37, kPathBytes = 4096 };

static const char* const kNames[kParams] = {"tall", "wide", "bias"};
static const int64_t kShapes[kParams][2] = {{37, 11}, {6, 29}, {37, 1}};

static void require(int holds, const char* message) {
  if (holds) return;
  (void)fprintf(stderr, "%s\n", message);
  _Exit(EXIT_FAILURE);
}

static void check(muon_status status) { require(status == MUON_OK, muon_last_error()); }

static void transfer(const char* folder, const char* name, const char* mode, float* values) {
  char path[kPathBytes];
  (void)snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE* file = fopen(path, mode);
  require(file != NULL, path);
  const size_t count = mode[0] == 'r' ? fread(values, sizeof *values, kElements, file)
                                      : fwrite(values, sizeof *values, kElements, file);
  require(fclose(file) == 0 && count == kElements, path);
}

static muon_optimizer* create(void) {
  muon_group_desc groups[2];
  check(muon_group_desc_init(&groups[0], sizeof *groups));
  groups[0].lr = 0.05;
  groups[0].weight_decay = 0.1;
  check(muon_group_desc_init_preset(&groups[1], sizeof *groups, MUON_PRESET_ADAMW));
  groups[1].lr = 0.01;

  muon_param_desc params[kParams];
  for (int index = 0; index < kParams; ++index) {
    const int is_vector = kShapes[index][1] == 1;
    check(muon_param_desc_init(&params[index], sizeof *params));
    params[index].name = kNames[index];
    params[index].shape = kShapes[index];
    params[index].ndim = is_vector ? 1 : 2;
    params[index].group = is_vector;
  }

  muon_optimizer_desc desc;
  check(muon_optimizer_desc_init(&desc, sizeof desc));
  desc.params = params;
  desc.num_params = kParams;
  desc.groups = groups;
  desc.num_groups = 2;
  muon_optimizer* optimizer = NULL;
  check(muon_optimizer_create(NULL, &desc, &optimizer));
  return optimizer;
}

static void describe(muon_tensor* tensors, muon_role role, float* values) {
  for (int index = 0; index < kParams; ++index) {
    check(muon_tensor_init(&tensors[index], sizeof *tensors));
    tensors[index].param = index;
    tensors[index].role = role;
    tensors[index].data = values;
    values += kShapes[index][0] * kShapes[index][1];
  }
}

int main(int argc, char** argv) {
  require(argc == 5 || argc == 6, "usage: INPUTS OUTPUT FIRST END [CHECKPOINT]");
  muon_optimizer* optimizer = create();
  float weights[kElements];
  float grads[kElements];
  muon_tensor tensors[2 * kParams];
  describe(tensors, MUON_ROLE_WEIGHT, weights);
  describe(tensors + kParams, MUON_ROLE_GRAD, grads);
  transfer(argv[1], "weights", "rb", weights);

  muon_checkpoint_desc checkpoint;
  check(muon_checkpoint_desc_init(&checkpoint, sizeof checkpoint));
  checkpoint.flags = MUON_CHECKPOINT_WEIGHTS;
  checkpoint.tensors = tensors;
  checkpoint.num_tensors = kParams;
  checkpoint.path = argv[5];
  if (checkpoint.path != NULL) check(muon_optimizer_load(optimizer, &checkpoint));

  muon_step_desc desc;
  check(muon_step_desc_init(&desc, sizeof desc));
  desc.tensors = tensors;
  desc.num_tensors = 2 * kParams;
  char name[kPathBytes];
  for (long step = strtol(argv[3], NULL, 10); step < strtol(argv[4], NULL, 10); ++step) {
    char file[32];
    (void)snprintf(file, sizeof file, "grads%ld", step);
    transfer(argv[1], file, "rb", grads);
    check(muon_optimizer_step(optimizer, &desc, NULL));
  }

  (void)snprintf(name, sizeof name, "%s/checkpoint", argv[2]);
  checkpoint.path = name;
  check(muon_optimizer_save(optimizer, &checkpoint));
  transfer(argv[2], "weights", "wb", weights);
  muon_optimizer_destroy(optimizer);
  return 0;
}
