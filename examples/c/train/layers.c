#include "layers.h"

#include <math.h>
#include <stdlib.h>

#include "support.h"

// c[m, n] += a[m, k] * b[k, n]. Taking four rows of b at a time keeps the inner loop, which the
// compiler vectorises, from waiting on its stores.
static void multiply_add(const float* a, const float* restrict b, int m, int n, int k,
                         float* restrict c) {
  for (int i = 0; i < m; ++i, a += k, c += n) {
    int p = 0;
    for (; p + 4 <= k; p += 4) {
      const float* rows = b + p * n;
      for (int j = 0; j < n; ++j) {
        c[j] += (a[p] * rows[j] + a[p + 1] * rows[n + j]) +
                (a[p + 2] * rows[2 * n + j] + a[p + 3] * rows[3 * n + j]);
      }
    }
    for (; p < k; ++p) {
      for (int j = 0; j < n; ++j) c[j] += a[p] * b[p * n + j];
    }
  }
}

static float* transposed(const float* matrix, int rows, int columns) {
  float* result = allocate((size_t)rows * columns, sizeof(float));
  for (int j = 0; j < columns; ++j) {
    for (int i = 0; i < rows; ++i) result[j * rows + i] = matrix[i * columns + j];
  }
  return result;
}

void linear(const float* weight, int outputs, int inputs, const float* x, int count, float* y) {
  float* weight_transposed = transposed(weight, outputs, inputs);
  multiply_add(x, weight_transposed, count, outputs, inputs, y);
  free(weight_transposed);
}

void linear_backward(const float* weight, int outputs, int inputs, const float* x, const float* dy,
                     int count, float* dweight, float* dx) {
  float* dy_transposed = transposed(dy, count, outputs);
  multiply_add(dy_transposed, x, outputs, inputs, count, dweight);
  multiply_add(dy, weight, count, inputs, outputs, dx);
  free(dy_transposed);
}

static float mean_product(const float* a, const float* b, int width) {
  float sum = 0;
  for (int j = 0; j < width; ++j) sum += a[j] * b[j];
  return sum / (float)width;
}

static float inverse_rms(const float* x, int width) {
  return 1 / sqrtf(mean_product(x, x, width) + 1e-6F);
}

void norm(const float* x, int width, int count, float* y) {
  for (int i = 0; i < count; ++i, x += width, y += width) {
    const float scale = inverse_rms(x, width);
    for (int j = 0; j < width; ++j) y[j] = scale * x[j];
  }
}

void norm_backward(const float* x, const float* dy, int width, int count, float* dx) {
  for (int i = 0; i < count; ++i, x += width, dy += width, dx += width) {
    const float scale = inverse_rms(x, width);
    const float along_x = mean_product(x, dy, width) * scale * scale;
    for (int j = 0; j < width; ++j) dx[j] += scale * (dy[j] - along_x * x[j]);
  }
}

double cross_entropy(float* logits, int size, int target, float scale) {
  float largest = logits[0];
  for (int j = 1; j < size; ++j) largest = logits[j] > largest ? logits[j] : largest;
  const double target_logit = logits[target] - largest;

  double sum = 0;
  for (int j = 0; j < size; ++j) {
    logits[j] = expf(logits[j] - largest);
    sum += logits[j];
  }
  for (int j = 0; j < size; ++j) logits[j] *= scale / (float)sum;
  logits[target] -= scale;
  return log(sum) - target_logit;
}
