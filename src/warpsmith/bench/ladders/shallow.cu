// The shallow network on the GPU. The formulas are in shallow.cuh. Each rung keeps the ideas of
// the one before, and changes only how the two matrix products are made.
//
// Every block is ROWS warps. In a product it makes ROWS by 32 results, one for each thread.
#include "shallow.cuh"
#include "warp.cuh"

#define KERNEL extern "C" __global__ void __launch_bounds__(ROWS * WARP)
using In = const float* __restrict__;
using Out = float* __restrict__;

__device__ inline int row() { return blockIdx.y * ROWS + threadIdx.y; }
__device__ inline int column() { return blockIdx.x * WARP + threadIdx.x; }

__device__ inline float activated(float sum, In p, int j) { return fmaxf(sum + p[B1 + j], 0.0f); }

__device__ inline float hidden_gradient_at(In h, In e, In p, int i, int j) {
  return h[i * HIDDEN + j] > 0 ? e[i] * p[W2 + j] : 0.0f;
}

// ---- The steps around the products ----

KERNEL bias_relu(In p, Out h) {
  const int i = row(), j = column();
  if (i < BATCH && j < HIDDEN) h[i * HIDDEN + j] = activated(h[i * HIDDEN + j], p, j);
}

// The output layer has one unit, so it is a dot product: a warp for each sample.
KERNEL output_error(In h, In p, In target, Out e) {
  const int i = row();
  if (i >= BATCH) return;
  float y = 0;
  for (int j = threadIdx.x; j < HIDDEN; j += WARP) y += h[i * HIDDEN + j] * p[W2 + j];
  y = warp_sum(y);
  if (threadIdx.x == 0) e[i] = 2.0f / BATCH * (y + p[B2] - target[i]);
}

KERNEL hidden_gradient(In h, In e, In p, Out dz) {
  const int i = row(), j = column();
  if (i < BATCH && j < HIDDEN) dz[i * HIDDEN + j] = hidden_gradient_at(h, e, p, i, j);
}

// db1, dw2 and db2, which are sums down columns. The warps of a block share out the samples.
KERNEL vector_gradients(In h, In e, In p, Out gradients) {
  __shared__ float parts[3][ROWS][WARP];
  const int j = column();
  float sums[3] = {};
  for (int i = threadIdx.y; i < BATCH && j < HIDDEN; i += ROWS) {
    sums[0] += hidden_gradient_at(h, e, p, i, j);
    sums[1] += e[i] * h[i * HIDDEN + j];
    sums[2] += e[i];
  }
  for (int n = 0; n < 3; ++n) parts[n][threadIdx.y][threadIdx.x] = sums[n];
  __syncthreads();
  if (threadIdx.y > 0 || j >= HIDDEN) return;
  for (int n = 0; n < 3; ++n)
    for (int other = 1; other < ROWS; ++other) sums[n] += parts[n][other][threadIdx.x];
  gradients[B1 + j] = sums[0];
  gradients[W2 + j] = sums[1];
  if (j == 0) gradients[B2] = sums[2];
}

// A rung that keeps w1 transposed passes that copy. The thread that changes a weight writes both,
// so the copy is never stale.
KERNEL update(Out p, In gradients, float rate, Out transposed) {
  const int at = (blockIdx.x * ROWS + threadIdx.y) * WARP + threadIdx.x;
  if (at >= PARAMETERS) return;
  p[at] -= rate * gradients[at];
  if (transposed && at < B1) transposed[at % INPUTS * HIDDEN + at / INPUTS] = p[at];
}

// ---- Rung 1, naive: operands straight from global memory ----

// w1 has a row for each hidden unit, as in PyTorch, so the lanes read 32 different cache lines.
KERNEL forward_naive(In x, In w1, Out z) {
  const int i = row(), j = column();
  if (i >= BATCH || j >= HIDDEN) return;
  float sum = 0;
  for (int k = 0; k < INPUTS; ++k) sum += x[i * INPUTS + k] * w1[j * INPUTS + k];
  z[i * HIDDEN + j] = sum;
}

KERNEL backward_naive(In dz, In x, Out dw1) {
  const int j = row(), k = column();
  if (j >= HIDDEN || k >= INPUTS) return;
  float sum = 0;
#pragma unroll 16
  for (int i = 0; i < BATCH; ++i) sum += dz[i * HIDDEN + j] * x[i * INPUTS + k];
  dw1[j * INPUTS + k] = sum;
}

// ---- Rung 2, padded tiles: operands staged in shared memory ----

// Shared memory has 32 banks. With one spare element in each row, a column of a tile lies in 32
// different banks, and a warp reads it at once.
template <int HEIGHT, int WIDTH>
struct Tile {
  float at[HEIGHT][WIDTH + 1];

  // Copy part of a matrix, neighbouring threads along its rows. Past its edges, take zeros.
  template <class Element>
  __device__ void fill(Element element, int top, int left, int rows, int columns) {
    static_assert(HEIGHT * WIDTH % (ROWS * WARP) == 0, "every thread copies as many");
#pragma unroll
    for (int start = 0; start < HEIGHT * WIDTH; start += ROWS * WARP) {
      const int n = start + threadIdx.y * WARP + threadIdx.x, r = n / WIDTH, c = n % WIDTH;
      at[r][c] = top + r < rows && left + c < columns ? element(top + r, left + c) : 0.0f;
    }
  }
};

template <int COLUMNS>
struct Matrix {
  const float* data;
  __device__ float operator()(int r, int c) const { return data[r * COLUMNS + c]; }
};

// This thread's element of x times w1 transposed. `weights` is w1, or if TRANSPOSED its transpose.
template <bool TRANSPOSED>
__device__ float forward_product(In x, In weights) {
  __shared__ Tile<ROWS, WARP> xs;
  __shared__ Tile<WARP, WARP> ws;
  const int unit = blockIdx.x * WARP;
  float sum = 0;
  for (int start = 0; start < INPUTS; start += WARP) {
    if (start) __syncthreads();  // the last tiles' readers are done
    xs.fill(Matrix<INPUTS>{x}, blockIdx.y * ROWS, start, BATCH, INPUTS);
    if (TRANSPOSED) ws.fill(Matrix<HIDDEN>{weights}, start, unit, INPUTS, HIDDEN);
    else ws.fill(Matrix<INPUTS>{weights}, unit, start, HIDDEN, INPUTS);
    __syncthreads();
#pragma unroll
    for (int k = 0; k < WARP; ++k)
      sum += xs.at[threadIdx.y][k] * (TRANSPOSED ? ws.at[k][threadIdx.x] : ws.at[threadIdx.x][k]);
  }
  return sum;
}

// dw1, from a way to get an element of dz. Few blocks make a long sum, so their tiles are deep.
template <class Element>
__device__ void backward_product(Element dz, In x, Out dw1) {
  constexpr int DEPTH = 128;
  __shared__ Tile<DEPTH, ROWS> dzs;
  __shared__ Tile<DEPTH, WARP> xs;
  float sum = 0;
  for (int start = 0; start < BATCH; start += DEPTH) {
    if (start) __syncthreads();
    dzs.fill(dz, start, blockIdx.y * ROWS, BATCH, HIDDEN);
    xs.fill(Matrix<INPUTS>{x}, start, blockIdx.x * WARP, BATCH, INPUTS);
    __syncthreads();
#pragma unroll 32
    for (int i = 0; i < DEPTH; ++i) sum += dzs.at[i][threadIdx.y] * xs.at[i][threadIdx.x];
  }
  if (row() < HIDDEN && column() < INPUTS) dw1[row() * INPUTS + column()] = sum;
}

KERNEL forward_padded(In x, In w1, Out z) {
  const float sum = forward_product<false>(x, w1);
  if (row() < BATCH && column() < HIDDEN) z[row() * HIDDEN + column()] = sum;
}

KERNEL backward_padded(In dz, In x, Out dw1) { backward_product(Matrix<HIDDEN>{dz}, x, dw1); }

// ---- Rung 3, pre-transposed: the forward product reads w1 in the order that it uses it ----

KERNEL forward_transposed(In x, In transposed, Out z) {
  const float sum = forward_product<true>(x, transposed);
  if (row() < BATCH && column() < HIDDEN) z[row() * HIDDEN + column()] = sum;
}

// ---- Rung 4, fused: neither z nor dz reaches global memory, and two launches go ----

KERNEL forward_fused(In x, In transposed, In p, Out h) {
  const float sum = forward_product<true>(x, transposed);
  const int i = row(), j = column();
  if (i < BATCH && j < HIDDEN) h[i * HIDDEN + j] = activated(sum, p, j);
}

KERNEL backward_fused(In h, In e, In p, In x, Out dw1) {
  backward_product([=](int i, int j) { return hidden_gradient_at(h, e, p, i, j); }, x, dw1);
}
