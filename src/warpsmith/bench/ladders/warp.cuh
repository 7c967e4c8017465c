// What both ladders need of a warp.
#pragma once

constexpr int WARP = 32;

// Every lane calls it, and every lane gets the sum.
__device__ inline float warp_sum(float value) {
  for (int distance = WARP / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(0xffffffff, value, distance);
  return value;
}
