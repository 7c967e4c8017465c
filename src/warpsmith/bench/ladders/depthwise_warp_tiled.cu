// Rung 4: a warp owns a tile of 32 neighbouring rows, and each lane one whole row, in registers.
//
// A lane keeps its channel, and so its taps, for every item of its slice. With the loops unrolled,
// a multiply-add needs no load, and products with the padding are dropped by the compiler. Shared
// memory only turns the tile: it moves to and from global memory as one run of addresses, and is
// used a row to a lane. Warps never wait for each other. A row and its taps must fit in registers.
#include "depthwise.cuh"

constexpr int WARPS = THREADS / WARP;

// An odd pitch puts the lanes' rows in different banks.
constexpr int PITCH = (OUTPUTS > WIDTH ? OUTPUTS : WIDTH) | 1;

struct Tile {
  float (*cells)[PITCH];
  int lane, first, rows;  // `first` is a channel; the last tile may have under 32 rows

  __device__ Tile() {
    __shared__ float tiles[WARPS][WARP][PITCH];
    cells = tiles[threadIdx.x / WARP];
    lane = threadIdx.x % WARP;
    first = blockIdx.x * THREADS + threadIdx.x - lane;
    rows = CHANNELS % WARP ? min(WARP, CHANNELS - first) : WARP;
  }

  __device__ float& own(int column) { return cells[lane][column]; }

  // Element n * 32 + lane of a run of rows of SIZE elements. Split so that what depends on the
  // lane repeats as n grows, which leaves the compiler only a few addresses to keep.
  template <int SIZE>
  __device__ float& nth(int n) {
    const int rest = n * WARP % SIZE + lane;
    return (&cells[0][0])[n * WARP / SIZE * PITCH + rest + rest / SIZE * (PITCH - SIZE)];
  }

  // Fill the tile from a tensor whose rows have SIZE elements.
  template <int SIZE>
  __device__ void load(const float* tensor, int item) {
    const float* run = tensor + row_of(item, first) * SIZE + lane;
    __syncwarp();  // every lane is done with what the tile held
#pragma unroll
    for (int n = 0; n < SIZE; ++n) nth<SIZE>(n) = n * WARP + lane < rows * SIZE ? run[n * WARP] : 0;
    __syncwarp();
  }

  template <int SIZE>
  __device__ void load_own(float (&row)[SIZE], const float* tensor, int item) {
    load<SIZE>(tensor, item);
#pragma unroll
    for (int i = 0; i < SIZE; ++i) row[i] = own(i);
  }

  template <int SIZE>
  __device__ void store(float* tensor, int item) {
    float* run = tensor + row_of(item, first) * SIZE + lane;
    __syncwarp();
#pragma unroll
    for (int n = 0; n < SIZE; ++n)
      if (n * WARP + lane < rows * SIZE) run[n * WARP] = nth<SIZE>(n);
  }
};

template <class Path>
__device__ void convolve(const float* in, const float* w, float* out, int batch) {
  Tile tile;
  if (tile.first >= CHANNELS) return;
  float taps[WIDTH], row[Path::IN];
  tile.load_own(taps, w, 0);
  for (int item = blockIdx.y; item < batch; item += gridDim.y) {
    tile.load_own(row, in, item);
#pragma unroll
    for (int t = 0; t < Path::OUT; ++t) {
      float sum = 0;
#pragma unroll
      for (int k = 0; k < WIDTH; ++k)
        if (const int s = t + k - Path::BEFORE; inside(s, Path::IN))
          sum += taps[Path::tap(k)] * row[s];
      tile.own(t) = sum;
    }
    tile.store<Path::OUT>(out, item);
  }
}

// The sums take the registers that held the taps, and no lane needs another's.
__device__ void correlate(const float* x, const float* dy, float* partial, int batch) {
  Tile tile;
  if (tile.first >= CHANNELS) return;
  float sums[WIDTH] = {}, row[LENGTH];
  for (int item = blockIdx.y; item < batch; item += gridDim.y) {
    tile.load_own(row, x, item);
    tile.load<OUTPUTS>(dy, item);
#pragma unroll
    for (int t = 0; t < OUTPUTS; ++t) {
      const float gradient = tile.own(t);
#pragma unroll
      for (int k = 0; k < WIDTH; ++k)
        if (const int s = t + k - PADDING; inside(s, LENGTH)) sums[k] += gradient * row[s];
    }
  }
#pragma unroll
  for (int k = 0; k < WIDTH; ++k) tile.own(k) = sums[k];
  tile.store<WIDTH>(partial, blockIdx.y);
}

KERNELS(__launch_bounds__(THREADS, 3))
