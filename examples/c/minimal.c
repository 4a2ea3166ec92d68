// Muon on one device: moves a 64 x 32 matrix to a target, by the gradient of its squared distance.
#include <muon.h>
#include <stdio.h>

enum { ROWS = 64, COLUMNS = 32, SIZE = ROWS * COLUMNS };
static float weight[SIZE], gradient[SIZE];

int main(void) {
  const int64_t shape[] = {ROWS, COLUMNS};
  const muon_param_desc param = {sizeof param, .name = "weight", .ndim = 2, .shape = shape};
  const muon_optimizer_desc desc = {sizeof desc, .params = &param, .num_params = 1};
  const muon_tensor tensors[] = {{sizeof tensors[0], .role = MUON_ROLE_WEIGHT, .data = weight},
                                 {sizeof tensors[0], .role = MUON_ROLE_GRAD, .data = gradient}};
  const muon_step_desc step = {sizeof step, .tensors = tensors, .num_tensors = 2};

  muon_optimizer* optimizer = NULL;
  muon_status status = muon_optimizer_create(NULL, &desc, &optimizer);
  for (int t = 0; t <= 100 && status == MUON_OK; ++t) {
    double loss = 0;
    for (int i = 0; i < SIZE; ++i) {
      gradient[i] = weight[i] - (float)(i * i % 101 - 50) / 200;
      loss += gradient[i] * gradient[i] / 2;
    }
    if (t % 20 == 0) printf("step %3d  loss %.3f\n", t, loss);
    status = muon_optimizer_step(optimizer, &step, NULL);
  }
  if (status != MUON_OK) fprintf(stderr, "%s\n", muon_last_error());
  muon_optimizer_destroy(optimizer);
  return status != MUON_OK;
}
