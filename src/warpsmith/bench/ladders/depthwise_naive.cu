// Rung 1: a thread for each result, numbered as the results lie in memory.
//
// Every multiply-add loads both of its operands. Most loads hit the L1 cache, but there are two
// for each useful instruction, and a warp that straddles two rows needs more cache lines for each.
#include "depthwise.cuh"

template <class Path>
__device__ void convolve(const float* in, const float* w, float* out, int batch) {
  const long long at = (long long)blockIdx.x * THREADS + threadIdx.x;
  const long long row = at / Path::OUT;
  if (row >= row_of(batch, 0)) return;
  out[at] = output_at<Path>(in + row * Path::IN, w + row % CHANNELS * WIDTH, at % Path::OUT);
}

// A thread for each weight and slice of the batch.
__device__ void correlate(const float* x, const float* dy, float* partial, int batch) {
  const int at = blockIdx.x * THREADS + threadIdx.x;
  const int channel = at / WIDTH, k = at % WIDTH;
  if (channel >= CHANNELS) return;
  float sum = 0;
  for (int item = blockIdx.y; item < batch; item += gridDim.y) {
    const float* x_row = x + row_of(item, channel) * LENGTH;
    const float* dy_row = dy + row_of(item, channel) * OUTPUTS;
#pragma unroll
    for (int t = 0; t < OUTPUTS; ++t)
      if (inside(t + k - PADDING, LENGTH)) sum += dy_row[t] * x_row[t + k - PADDING];
  }
  partial[row_of(blockIdx.y, channel) * WIDTH + k] = sum;
}

KERNELS(__launch_bounds__(THREADS))
