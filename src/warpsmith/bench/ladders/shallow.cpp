// The shallow network on the CPU. Built without OpenMP it is the serial rung, and with it the
// parallel one. Both are vectorised. The formulas are in shallow.cuh.
#include <algorithm>
#include <vector>

#include "shallow.cuh"

// One sample's hidden activations, and the loss's gradient at its output.
static float forward(const float* p, const float* x, float target, float* h) {
  for (int j = 0; j < HIDDEN; ++j) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int k = 0; k < INPUTS; ++k) sum += x[k] * p[W1 + j * INPUTS + k];
    h[j] = sum;
  }
  float y = 0;
#pragma omp simd reduction(+ : y)
  for (int j = 0; j < HIDDEN; ++j) {
    h[j] = std::max(h[j] + p[B1 + j], 0.0f);
    y += h[j] * p[W2 + j];
  }
  return 2.0f / BATCH * (y + p[B2] - target);
}

// The gradients and the update of one hidden unit. No other unit reads or writes its parameters.
static void learn(float* p, int j, const float* x, const float* h, const float* e, float rate) {
  float dw1[INPUTS] = {}, db1 = 0, dw2 = 0;
  for (int i = 0; i < BATCH; ++i) {
    const float activation = h[i * HIDDEN + j];
    const float dz = e[i] * p[W2 + j] * (activation > 0);  // a branch would be a coin toss
    for (int k = 0; k < INPUTS; ++k) dw1[k] += dz * x[i * INPUTS + k];
    db1 += dz;
    dw2 += e[i] * activation;
  }
  for (int k = 0; k < INPUTS; ++k) p[W1 + j * INPUTS + k] -= rate * dw1[k];
  p[B1 + j] -= rate * db1;
  p[W2 + j] -= rate * dw2;
}

// One team of threads lasts the epoch. It shares out the samples and then the hidden units, so
// nothing is summed across threads.
extern "C" void epoch(float* p, const float* samples, const float* targets, int steps, float rate,
                      int threads) {
  std::vector<float> h(BATCH * HIDDEN), e(BATCH);
#pragma omp parallel num_threads(threads)
  for (long step = 0; step < steps; ++step) {
    const float* x = samples + step * BATCH * INPUTS;
#pragma omp for schedule(static)
    for (int i = 0; i < BATCH; ++i)
      e[i] = forward(p, x + i * INPUTS, targets[step * BATCH + i], &h[i * HIDDEN]);
#pragma omp single nowait
    {
      float db2 = 0;
      for (float error : e) db2 += error;
      p[B2] -= rate * db2;
    }
#pragma omp for schedule(static)
    for (int j = 0; j < HIDDEN; ++j) learn(p, j, x, h.data(), e.data(), rate);
  }
}
