// Enough of CUDA for g++ to run the kernels on a CPU: one block at a time, each thread a fiber
// that runs until its next barrier. It checks indexing and barriers, not the device's compiler.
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

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
enum { cudaDevAttrComputeCapabilityMajor = 9, cudaDevAttrComputeCapabilityMinor = 0 };
using cudaStream_t = void*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline dim3 threadIdx, blockIdx;

namespace emulator {

struct Fiber {
  ucontext_t context;
  bool done;
  char stack[32 << 10];
};

inline ucontext_t scheduler;
inline Fiber fibers[1024];
inline std::function<void()> kernel;
inline bool descending;  // alternates, so that a missing barrier shows in one order or the other

inline void run_block(unsigned threads) {
  for (unsigned i = 0; i < threads; ++i) {
    Fiber& fiber = fibers[i];
    if (!fiber.context.uc_link) getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
    fiber.context.uc_link = &scheduler;
    fiber.done = false;
    makecontext(&fiber.context, [] { kernel(), fibers[threadIdx.x].done = true; }, 0);
  }
  descending = !descending;
  for (unsigned done = 0; done < threads;) {
    for (unsigned i = 0; i < threads; ++i) {
      threadIdx.x = descending ? threads - 1 - i : i;
      swapcontext(&scheduler, &fibers[threadIdx.x].context);
      done += fibers[threadIdx.x].done;
    }
    if (done != 0 && done != threads) {
      fputs("Some threads of a block left while others wait at a barrier.\n", stderr);
      abort();
    }
  }
}

}  // namespace emulator

inline void __syncthreads() {
  swapcontext(&emulator::fibers[threadIdx.x].context, &emulator::scheduler);
}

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

inline cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* to, int which, int) { return *to = which, cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid launch"; }
