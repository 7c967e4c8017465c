// The shallow network on the CPU. Built without OpenMP it is the serial rung, and with it the
// parallel one. The formulas are in shallow.cuh.
#include <vector>

#include "shallow.cuh"

// The two hot functions run at half the speed if GCC inlines them into the parallel region.
#define KEPT_APART [[gnu::noinline]] static

constexpr int LANES = 16, GROUPS = (HIDDEN + LANES - 1) / LANES;

// Hidden units side by side, so that every inner loop is one vector wide. The last group is made
// up with units of zero weight, which stay so.
struct alignas(64) Group {
  float w1[INPUTS][LANES], b1[LANES], w2[LANES];
  float h[BATCH][LANES];
};

// Keep one sample's hidden activations, and give the network's output without its bias.
KEPT_APART float forward(Group* groups, const float* x, int i) {
  float y[LANES] = {}, total = 0;
  for (Group* g = groups; g < groups + GROUPS; ++g) {
    float z[LANES] = {};
    for (int k = 0; k < INPUTS; ++k)
#pragma omp simd
      for (int j = 0; j < LANES; ++j) z[j] += x[k] * g->w1[k][j];
#pragma omp simd
    for (int j = 0; j < LANES; ++j) {
      const float sum = z[j] + g->b1[j];
      g->h[i][j] = sum > 0 ? sum : 0;
      y[j] += g->h[i][j] * g->w2[j];
    }
  }
  for (float part : y) total += part;
  return total;
}

// The gradients and the update of one group. No other group reads or writes its parameters.
KEPT_APART void learn(Group& g, const float* x, const float* e, float rate) {
  float dw1[INPUTS][LANES] = {}, db1[LANES] = {}, dw2[LANES] = {}, dz[LANES];
  for (int i = 0; i < BATCH; ++i) {
#pragma omp simd
    for (int j = 0; j < LANES; ++j) {
      const float w2 = g.w2[j];
      dz[j] = e[i] * (g.h[i][j] > 0 ? w2 : 0);
      db1[j] += dz[j];
      dw2[j] += e[i] * g.h[i][j];
    }
    for (int k = 0; k < INPUTS; ++k)
#pragma omp simd
      for (int j = 0; j < LANES; ++j) dw1[k][j] += dz[j] * x[i * INPUTS + k];
  }
  for (int j = 0; j < LANES; ++j) {
    for (int k = 0; k < INPUTS; ++k) g.w1[k][j] -= rate * dw1[k][j];
    g.b1[j] -= rate * db1[j];
    g.w2[j] -= rate * dw2[j];
  }
}

// Call `visit` on each hidden unit's parameters, as the caller holds them and as the groups do.
template <class Visit>
static void pair_up(float* p, Group* groups, Visit visit) {
  for (int j = 0; j < HIDDEN; ++j) {
    Group& g = groups[j / LANES];
    for (int k = 0; k < INPUTS; ++k) visit(p[W1 + j * INPUTS + k], g.w1[k][j % LANES]);
    visit(p[B1 + j], g.b1[j % LANES]);
    visit(p[W2 + j], g.w2[j % LANES]);
  }
}

// One team of threads lasts the epoch. It shares out the samples and then the groups, so nothing
// is summed across threads.
extern "C" void epoch(float* p, const float* samples, const float* targets, int steps, float rate,
                      int threads) {
  std::vector<Group> groups(GROUPS);
  std::vector<float> e(BATCH);
  pair_up(p, groups.data(), [](float& theirs, float& ours) { ours = theirs; });
#pragma omp parallel num_threads(threads)
  for (long step = 0; step < steps; ++step) {
    const float *x = samples + step * BATCH * INPUTS, *target = targets + step * BATCH;
#pragma omp for schedule(static)
    for (int i = 0; i < BATCH; ++i)
      e[i] = 2.0f / BATCH * (forward(groups.data(), x + i * INPUTS, i) + p[B2] - target[i]);
#pragma omp single nowait
    {
      float db2 = 0;
      for (float error : e) db2 += error;
      p[B2] -= rate * db2;
    }
#pragma omp for schedule(static)
    for (int n = 0; n < GROUPS; ++n) learn(groups[n], x, e.data(), rate);
  }
  pair_up(p, groups.data(), [](float& theirs, float& ours) { theirs = ours; });
}
