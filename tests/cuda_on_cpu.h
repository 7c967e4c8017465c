// Enough of CUDA to run a kernel's own source on the CPU, for tests.
//
// A block's threads are coroutines. Each runs as far as it can before the next one starts, first to
// last in one block and last to first in the next, so that a missing barrier gives a wrong result.
// Shared memory starts as NaN.
#include <link.h>
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __launch_bounds__(...)
// Nothing else here is thread-local, so `poison` can find all of it.
#define __shared__ static thread_local

using std::min;
struct dim3 {
  unsigned x, y, z;
};
static dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace shim {

constexpr int STACK = 1 << 15, MOST_THREADS = 1024;
enum Status { DONE, WRONG_ARGUMENTS, DEADLOCK };

struct Barrier {
  unsigned arrived = 0, phase = 0;
};
struct Thread {
  jmp_buf place;
  Barrier* waits_at;
  unsigned phase;
  bool started, done;
  float offered;
};

static Thread threads[MOST_THREADS];
static Barrier block_barrier, warp_barriers[MOST_THREADS / 32];
static unsigned current, count, blocks_run;
static jmp_buf scheduler;
static std::function<void()> body;

static void pause() {
  if (!_setjmp(threads[current].place)) _longjmp(scheduler, 1);
}

// Stricter than a GPU: a thread that has returned is still waited for.
static void meet(Barrier& barrier, unsigned expected) {
  threads[current].waits_at = &barrier;
  threads[current].phase = barrier.phase;
  if (++barrier.arrived == expected) barrier = {0, barrier.phase + 1};
  pause();
}

static void serve() {
  for (;;) {
    body();
    threads[current].done = true;
    pause();
  }
}

__attribute__((noinline)) static void resume(unsigned n) {
  current = n;
  threadIdx = {n % blockDim.x, n / blockDim.x % blockDim.y, n / blockDim.x / blockDim.y};
  if (_setjmp(scheduler)) return;
  if (threads[n].started) _longjmp(threads[n].place, 1);
  static std::unique_ptr<char[]> stacks(new char[MOST_THREADS * STACK]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {&stacks[n * STACK], 0, STACK};
  makecontext(&context, serve, 0);
  threads[n].started = true;
  setcontext(&context);
}

static int poison(dl_phdr_info* library, size_t, void* own_name) {
  if (std::strcmp(library->dlpi_name, (const char*)own_name)) return 0;
  for (int n = 0; n < library->dlpi_phnum; ++n)
    if (library->dlpi_phdr[n].p_type == PT_TLS && library->dlpi_tls_data)
      std::memset(library->dlpi_tls_data, 0xff, library->dlpi_phdr[n].p_memsz);
  return 1;
}

static bool run_block(const char* own_name) {
  __shared__ volatile char allocated;
  allocated = 0;
  dl_iterate_phdr(poison, (void*)own_name);
  block_barrier = {};
  for (Barrier& barrier : warp_barriers) barrier = {};
  for (unsigned n = 0; n < count; ++n) threads[n].done = false, threads[n].waits_at = nullptr;
  const bool backwards = blocks_run++ % 2;
  for (unsigned left = count; left;) {
    bool moved = false;
    for (unsigned turn = 0; turn < count; ++turn) {
      const unsigned n = backwards ? count - 1 - turn : turn;
      Thread& thread = threads[n];
      if (thread.done || (thread.waits_at && thread.waits_at->phase == thread.phase)) continue;
      resume(n);
      moved = true;
      left -= thread.done;
    }
    if (!moved) {
      for (Thread& thread : threads) thread.started = false;
      return false;
    }
  }
  return true;
}

// Each argument is eight bytes, and `kinds` has a letter for each: pointer, int or float.
template <class... Types, size_t... At>
Status launch(void (*kernel)(Types...), std::index_sequence<At...>, const char* own_name,
              const dim3* extents, const char* kinds, const char* arguments) {
  const char wanted[] = {(std::is_pointer_v<Types>      ? 'P'
                          : std::is_same_v<Types, int> ? 'i'
                                                       : 'f')...,
                         0};
  if (std::strcmp(wanted, kinds)) return WRONG_ARGUMENTS;
  body = [=] { kernel(*(const Types*)(arguments + 8 * At)...); };
  gridDim = extents[0], blockDim = extents[1];
  count = blockDim.x * blockDim.y * blockDim.z;
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x)
        if (!run_block(own_name)) return DEADLOCK;
  return DONE;
}

template <class... Types>
constexpr auto indices(void (*)(Types...)) {
  return std::index_sequence_for<Types...>();
}

}  // namespace shim

#define EXPORT(kernel)                                                                          \
  extern "C" int launch_##kernel(const char* own_name, const dim3* extents, const char* kinds,  \
                                 const char* arguments) {                                       \
    return shim::launch(kernel, shim::indices(kernel), own_name, extents, kinds, arguments);    \
  }

static void __syncthreads() { shim::meet(shim::block_barrier, shim::count); }
static void __syncwarp() { shim::meet(shim::warp_barriers[shim::current / 32], 32); }

static float __shfl_xor_sync(unsigned, float value, int distance) {
  shim::threads[shim::current].offered = value;
  __syncwarp();
  const float got = shim::threads[shim::current ^ distance].offered;
  __syncwarp();
  return got;
}
