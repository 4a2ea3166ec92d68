#include "step_check.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Tall, so that the scale is not 1.
enum { ROWS = 7, COLUMNS = 3, SIZE = ROWS * COLUMNS, STEPS = 3 };

void require(int condition, const char* message) {
  if (condition) return;
  fprintf(stderr, "failed: %s\n", message);
  exit(EXIT_FAILURE);
}

// x <- x * factor, where factor is COLUMNS x COLUMNS.
static void multiply(double* x, const double* factor) {
  double product[SIZE] = {0};
  for (int i = 0; i < SIZE; ++i) {
    for (int k = 0; k < COLUMNS; ++k) {
      product[i] += x[i - i % COLUMNS + k] * factor[k * COLUMNS + i % COLUMNS];
    }
  }
  memcpy(x, product, sizeof product);
}

static void newton_schulz_step(double* x) {
  double gram[COLUMNS * COLUMNS] = {0};
  for (int i = 0; i < COLUMNS * COLUMNS; ++i) {
    for (int row = 0; row < ROWS; ++row) {
      gram[i] += x[row * COLUMNS + i / COLUMNS] * x[row * COLUMNS + i % COLUMNS];
    }
  }
  double cubic[SIZE];
  double quintic[SIZE];
  memcpy(cubic, x, sizeof cubic);
  multiply(cubic, gram);
  memcpy(quintic, cubic, sizeof quintic);
  multiply(quintic, gram);
  for (int i = 0; i < SIZE; ++i) x[i] = 3.4445 * x[i] - 4.7750 * cubic[i] + 2.0315 * quintic[i];
}

// The defaults that muon_group_desc_init() documents.
static void reference_step(const float* gradient, double* momentum, double* weight) {
  double x[SIZE];
  double squared_norm = 0;
  for (int i = 0; i < SIZE; ++i) {
    momentum[i] = 0.95 * momentum[i] + 0.05 * gradient[i];
    x[i] = 0.95 * momentum[i] + 0.05 * gradient[i];
    squared_norm += x[i] * x[i];
  }
  for (int i = 0; i < SIZE; ++i) x[i] /= sqrt(squared_norm);
  for (int step = 0; step < 5; ++step) newton_schulz_step(x);
  for (int i = 0; i < SIZE; ++i) weight[i] -= 0.02 * sqrt((double)ROWS / COLUMNS) * x[i];
}

static void require_ok(const EntryPoints* muon, muon_status status) {
  require(status == MUON_OK, muon->last_error());
}

static muon_status create(const EntryPoints* muon, int64_t rows, muon_optimizer** optimizer) {
  const int64_t shape[] = {rows, COLUMNS};
  muon_param_desc param;
  require_ok(muon, muon->param_desc_init(&param, sizeof param));
  param.name = "projection";
  param.ndim = 2;
  param.shape = shape;
  muon_optimizer_desc desc;
  require_ok(muon, muon->optimizer_desc_init(&desc, sizeof desc));
  desc.params = &param;
  desc.num_params = 1;
  return muon->optimizer_create(NULL, &desc, optimizer);
}

static void step(const EntryPoints* muon, muon_optimizer* optimizer, void* weight, void* gradient) {
  muon_tensor tensors[2];
  for (int i = 0; i < 2; ++i) require_ok(muon, muon->tensor_init(&tensors[i], sizeof tensors[i]));
  tensors[0].data = weight;
  tensors[1].data = gradient;
  tensors[1].role = MUON_ROLE_GRAD;
  muon_step_desc desc;
  require_ok(muon, muon->step_desc_init(&desc, sizeof desc));
  desc.tensors = tensors;
  desc.num_tensors = 2;
  require_ok(muon, muon->optimizer_step(optimizer, &desc, NULL));
}

void check_steps(const EntryPoints* muon) {
  muon_optimizer* optimizer = NULL;
  require(create(muon, -1, &optimizer) == MUON_ERROR_INVALID_ARGUMENT,
          "a negative size is refused");
  require(strstr(muon->last_error(), "projection") != NULL, "the refusal names the parameter");
  require_ok(muon, create(muon, ROWS, &optimizer));

  float weight[SIZE] = {0};
  double expected[SIZE] = {0};
  double momentum[SIZE] = {0};
  for (int t = 0; t < STEPS; ++t) {
    float gradient[SIZE];
    for (int i = 0; i < SIZE; ++i) gradient[i] = (float)sin(i * i + 5 * t);
    step(muon, optimizer, weight, gradient);
    reference_step(gradient, momentum, expected);
  }
  muon->optimizer_destroy(optimizer);

  double error = 0;
  double change = 0;
  for (int i = 0; i < SIZE; ++i) {
    error = hypot(error, weight[i] - expected[i]);
    change = hypot(change, expected[i]);
  }
  printf("relative error after %d steps: %.1e\n", STEPS, error / change);
  require(error < 1e-4 * change, "the weight equals the fp64 reference");
}
