// The model's arithmetic, on row-major batches of `count` rows. Each backward function takes the
// gradient `dy` of its layer's output and adds to the gradients of the layer's inputs.
#ifndef TRAIN_LAYERS_H_
#define TRAIN_LAYERS_H_

// y += x * transpose(weight), where weight is [outputs, inputs].
void linear(const float* weight, int outputs, int inputs, const float* x, int count, float* y);
void linear_backward(const float* weight, int outputs, int inputs, const float* x, const float* dy,
                     int count, float* dweight, float* dx);

// y = x / (the root mean square of x's row).
void norm(const float* x, int width, int count, float* y);
void norm_backward(const float* x, const float* dy, int width, int count, float* dx);

// Returns -log softmax(logits)[target], and replaces the logits by `scale` times its gradient.
double cross_entropy(float* logits, int size, int target, float scale);

#endif  // TRAIN_LAYERS_H_
