// Rung 2: a warp for each channel and slice of the batch, with its lanes along the row.
//
// Each load is now one run of neighbouring addresses in one row. The whole warp has the same taps,
// so it reads them once. An element of a row is still fetched again for each tap that uses it.
#include "depthwise.cuh"

__device__ inline int channel_of_warp() { return (blockIdx.x * THREADS + threadIdx.x) / WARP; }

template <class Path>
__device__ void convolve(const float* in, const float* w, float* out, int batch) {
  const int channel = channel_of_warp(), lane = threadIdx.x % WARP;
  if (channel >= CHANNELS) return;
  float taps[WIDTH];
#pragma unroll
  for (int k = 0; k < WIDTH; ++k) taps[k] = w[channel * WIDTH + k];
  for (int item = blockIdx.y; item < batch; item += gridDim.y) {
    const long long row = row_of(item, channel);
    for (int t = lane; t < Path::OUT; t += WARP)
      out[row * Path::OUT + t] = output_at<Path>(in + row * Path::IN, taps, t);
  }
}

// Each lane keeps a sum for every tap over its own positions, and the lanes meet once, at the end.
__device__ void correlate(const float* x, const float* dy, float* partial, int batch) {
  const int channel = channel_of_warp(), lane = threadIdx.x % WARP;
  if (channel >= CHANNELS) return;
  float sums[WIDTH] = {};
  for (int item = blockIdx.y; item < batch; item += gridDim.y) {
    const float* x_row = x + row_of(item, channel) * LENGTH;
    for (int t = lane; t < OUTPUTS; t += WARP) {
      const float gradient = dy[row_of(item, channel) * OUTPUTS + t];
#pragma unroll
      for (int k = 0; k < WIDTH; ++k)
        if (inside(t + k - PADDING, LENGTH)) sums[k] += gradient * x_row[t + k - PADDING];
    }
  }
#pragma unroll
  for (int k = 0; k < WIDTH; ++k) {
    const float sum = warp_sum(sums[k]);
    if (lane == k % WARP) partial[row_of(blockIdx.y, channel) * WIDTH + k] = sum;
  }
}

KERNELS(__launch_bounds__(THREADS))
