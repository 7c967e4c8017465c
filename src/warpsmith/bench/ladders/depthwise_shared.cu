// Rung 3: a block stages GROUP neighbouring rows in shared memory, for each item of its slice.
//
// Each element leaves global memory once. The staged rows have their padding as real zeros, so the
// inner loop tests nothing. It still makes a load, now from shared memory, for each multiply-add.
#include "depthwise.cuh"

// Rows with room for their padding, to be read by RESULTS threads a row, each through a window of
// REACH elements. The pitch equals RESULTS modulo the 32 banks, so that neighbouring threads read
// neighbouring banks even where a warp straddles two rows.
template <int RESULTS, int REACH>
using Padded = float[GROUP][RESULTS + (REACH + WARP - 2) / WARP * WARP];

// Rows that are read in step by many threads. Aligned, they are read four elements at a time.
template <int SIZE>
struct alignas(16) Aligned {
  float at[SIZE];
};

template <int PITCH>
__device__ void clear(float (&rows)[GROUP][PITCH]) {
  for (int i = threadIdx.x; i < GROUP * PITCH; i += THREADS) rows[i / PITCH][i % PITCH] = 0;
}

template <int SIZE>
__device__ float dot(const Aligned<SIZE>& factors, const float* window) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < SIZE; ++i) sum += factors.at[i] * window[i];
  return sum;
}

template <class Path>
__device__ void convolve(const float* in, const float* w, float* out, int batch) {
  constexpr int IN = Path::IN, OUT = Path::OUT;
  __shared__ Padded<OUT, WIDTH> staged;
  __shared__ Aligned<WIDTH> taps[GROUP];
  const int first = blockIdx.x * GROUP, rows = min(GROUP, CHANNELS - first);

  clear(staged);
  for (int i = threadIdx.x; i < rows * WIDTH; i += THREADS)
    taps[i / WIDTH].at[Path::tap(i % WIDTH)] = w[first * WIDTH + i];

  for (int item = blockIdx.y; item < batch; item += gridDim.y) {
    const long long row = row_of(item, first);
    __syncthreads();  // the last item's readers are done
    for (int i = threadIdx.x; i < rows * IN; i += THREADS)
      staged[i / IN][Path::BEFORE + i % IN] = in[row * IN + i];
    __syncthreads();
    for (int i = threadIdx.x; i < rows * OUT; i += THREADS)
      out[row * OUT + i] = dot(taps[i / OUT], &staged[i / OUT][i % OUT]);
  }
}

// The same loop, with a row of dy in the place of the taps.
__device__ void correlate(const float* x, const float* dy, float* partial, int batch) {
  constexpr int EACH = (GROUP * WIDTH + THREADS - 1) / THREADS;  // weights for each thread
  __shared__ Padded<WIDTH, OUTPUTS> staged;
  __shared__ Aligned<OUTPUTS> gradients[GROUP];
  const int first = blockIdx.x * GROUP, rows = min(GROUP, CHANNELS - first);

  clear(staged);
  float sums[EACH] = {};
  for (int item = blockIdx.y; item < batch; item += gridDim.y) {
    const long long row = row_of(item, first);
    __syncthreads();
    for (int i = threadIdx.x; i < rows * LENGTH; i += THREADS)
      staged[i / LENGTH][PADDING + i % LENGTH] = x[row * LENGTH + i];
    for (int i = threadIdx.x; i < rows * OUTPUTS; i += THREADS)
      gradients[i / OUTPUTS].at[i % OUTPUTS] = dy[row * OUTPUTS + i];
    __syncthreads();
#pragma unroll
    for (int n = 0; n < EACH; ++n)
      if (const int i = n * THREADS + threadIdx.x; i < rows * WIDTH)
        sums[n] += dot(gradients[i / WIDTH], &staged[i / WIDTH][i % WIDTH]);
  }
#pragma unroll
  for (int n = 0; n < EACH; ++n)
    if (const int i = n * THREADS + threadIdx.x; i < rows * WIDTH)
      partial[row_of(blockIdx.y, first) * WIDTH + i] = sums[n];
}

KERNELS(__launch_bounds__(THREADS))
