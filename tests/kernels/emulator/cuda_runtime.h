// Enough of CUDA for g++ to run the kernels on a CPU: one block at a time, each thread a fiber
// that runs until its next barrier, of the block or of its warp.
// It checks indexing and barriers, not the device's compiler.
#pragma once

#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorInvalidDevice = 101 };

struct cudaDeviceProp {
  char name[256];
  int major, minor;
};

using cudaStream_t = void*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline dim3 threadIdx, blockIdx;

namespace emulator {

enum State { kAtBlockBarrier, kAtWarpBarrier, kDone };

struct Fiber {
  ucontext_t context;
  State state;
  int offered;  // to the other lanes
  char stack[32 << 10];
};

inline ucontext_t scheduler;
inline Fiber fibers[1024];
inline std::function<void()> kernel;
inline bool descending;  // alternates, so that a missing barrier shows in one order or the other

inline void require_same(State a, State b) {
  if (a == b) return;
  fputs("Some threads left, or wait at another barrier than their neighbours.\n", stderr);
  abort();
}

// Until its threads leave or reach a barrier of the block.
inline State run_warp(unsigned first) {
  do {
    for (unsigned i = 0; i < 32; ++i) {
      threadIdx.x = first + (descending ? 31 - i : i);
      swapcontext(&scheduler, &fibers[threadIdx.x].context);
    }
    for (unsigned i = 1; i < 32; ++i) require_same(fibers[first].state, fibers[first + i].state);
  } while (fibers[first].state == kAtWarpBarrier);
  return fibers[first].state;
}

inline void wait(State state) {
  fibers[threadIdx.x].state = state;
  swapcontext(&fibers[threadIdx.x].context, &scheduler);
}

// Calls `read` with the warp's fibers, once all have offered their value.
template <class Read>
auto exchange(int value, Read read) {
  fibers[threadIdx.x].offered = value;
  wait(kAtWarpBarrier);
  const auto result = read(fibers + threadIdx.x / 32 * 32, threadIdx.x % 32);
  wait(kAtWarpBarrier);
  return result;
}

inline void run_block(unsigned threads) {
  for (unsigned i = 0; i < threads; ++i) {
    Fiber& fiber = fibers[i];
    if (!fiber.context.uc_link) getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
    fiber.context.uc_link = &scheduler;
    makecontext(&fiber.context, [] { kernel(), fibers[threadIdx.x].state = kDone; }, 0);
  }
  descending = !descending;
  do {
    for (unsigned i = 0; i < threads; i += 32) run_warp(descending ? threads - 32 - i : i);
    for (unsigned i = 0; i < threads; i += 32) require_same(fibers[0].state, fibers[i].state);
  } while (fibers[0].state != kDone);
}

}  // namespace emulator

inline void __syncthreads() { emulator::wait(emulator::kAtBlockBarrier); }

inline unsigned __ballot_sync(unsigned, bool vote) {
  return emulator::exchange(vote, [](const emulator::Fiber* lanes, unsigned) {
    unsigned votes = 0;
    for (unsigned i = 0; i < 32; ++i) votes |= unsigned(lanes[i].offered) << i;
    return votes;
  });
}

inline int __shfl_up_sync(unsigned, int value, unsigned reach) {
  return emulator::exchange(value, [=](const emulator::Fiber* lanes, unsigned lane) {
    return lanes[lane >= reach ? lane - reach : lane].offered;
  });
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  if (config->gridDim.x == 0 || config->blockDim.x > 1024) return cudaErrorInvalidConfiguration;
  emulator::kernel = [&] { kernel(arguments...); };
  for (blockIdx.x = 0; blockIdx.x < config->gridDim.x; ++blockIdx.x) {
    emulator::run_block(config->blockDim.x);
  }
  return cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  return memset(to, value, bytes), cudaSuccess;
}

inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {"Emulated GPU", 9, 0};
  return device == 0 ? cudaSuccess : cudaErrorInvalidDevice;
}

inline cudaError_t cudaDriverGetVersion(int* version) {
  const char* chosen = getenv("EMULATED_DRIVER");
  return *version = chosen ? atoi(chosen) : 13000, cudaSuccess;
}

inline const char* cudaGetErrorString(cudaError_t) { return "invalid launch"; }
