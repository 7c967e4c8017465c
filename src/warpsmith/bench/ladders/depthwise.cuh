// Depthwise convolution in 1-D: what its four rungs share. CHANNELS, LENGTH and WIDTH are defined
// when a rung is compiled. Every tensor is dense, and a row is one channel of one item.
//
//   forward          y[b,c,t]  = sum over k    of  w[c,k]    *  x[b,c,t + k - PADDING]
//   input gradient   dx[b,c,s] = sum over k    of  w[c,k]    * dy[b,c,s - k + PADDING]
//   weight gradient  dw[c,k]   = sum over b, t of  dy[b,c,t] *  x[b,c,t + k - PADDING]
//
// A rung defines `convolve`, which serves the first two, and `correlate` for the third.
#pragma once
#include "warp.cuh"

constexpr int PADDING = WIDTH / 2;
constexpr int OUTPUTS = LENGTH + 2 * PADDING - WIDTH + 1;

// out[t] = sum over k of taps[tap(k)] * in[t + k - BEFORE], for rows of IN and OUT elements.
struct Forward {
  static constexpr int IN = LENGTH, OUT = OUTPUTS, BEFORE = PADDING;
  __device__ static constexpr int tap(int k) { return k; }
};

// The input gradient is the same convolution, of dy with the taps reversed.
struct InputGradient {
  static constexpr int IN = OUTPUTS, OUT = LENGTH, BEFORE = WIDTH - 1 - PADDING;
  __device__ static constexpr int tap(int k) { return WIDTH - 1 - k; }
};

__device__ inline long long row_of(int item, int channel) {
  return (long long)item * CHANNELS + channel;
}

__device__ constexpr bool inside(int position, int size) {
  return 0 <= position && position < size;
}

// One output, from a row in global memory.
template <class Path>
__device__ float output_at(const float* __restrict__ row, const float* __restrict__ taps, int t) {
  float sum = 0;
#pragma unroll
  for (int k = 0; k < WIDTH; ++k)
    if (const int s = t + k - Path::BEFORE; inside(s, Path::IN)) sum += taps[Path::tap(k)] * row[s];
  return sum;
}

// The weights are too few to fill a GPU, so every rung deals the batch out to gridDim.y slices:
// slice i takes items i, i + gridDim.y, and so on, and writes its own sums to partial[i,c,k].
// The host adds the slices up. With no atomics, the result repeats bit for bit.
#define KERNELS(bounds)                                                                          \
  extern "C" __global__ void bounds forward(const float* __restrict__ x,                         \
                                            const float* __restrict__ w, float* __restrict__ y,  \
                                            int batch) {                                         \
    convolve<Forward>(x, w, y, batch);                                                           \
  }                                                                                              \
  extern "C" __global__ void bounds input_gradient(const float* __restrict__ dy,                 \
                                                   const float* __restrict__ w,                  \
                                                   float* __restrict__ dx, int batch) {          \
    convolve<InputGradient>(dy, w, dx, batch);                                                   \
  }                                                                                              \
  extern "C" __global__ void bounds weight_gradient(const float* __restrict__ x,                 \
                                                    const float* __restrict__ dy,                \
                                                    float* __restrict__ partial, int batch) {    \
    correlate(x, dy, partial, batch);                                                            \
  }
