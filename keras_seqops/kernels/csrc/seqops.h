// The C interface of the kernels. It knows pointers, sizes and a stream, but no framework.
// Every field is 8 bytes wide, so that Python can pack a call with one format string.
#pragma once

#include <cstdint>

#define SEQOPS_EXPORT extern "C" __attribute__((visibility("default")))

namespace seqops {

using i32 = std::int32_t;
using i64 = std::int64_t;

enum Operation { kMove, kPool, kSpread, kSoftmax, kSoftmaxGradient };
enum Mode { kSum, kMean, kSqrt, kMax, kMin };
enum Kind { kFull, kLengths, kMask, kOffsets, kSingle, kTable };
enum Flag { kKindBits = 7, kTimeMajor = 8, kBackwards = 16, kSkips = 32 };
enum Real { kNotReal, kFloat16, kBfloat16, kFloat32, kFloat64 };

struct Layout {
  i64 form;         // a Kind, and Flags
  i64 capacity;     // time steps if padded, rows otherwise
  i64 index_bytes;  // of one element of its index
};

// Calls task(argument, i) for each i below `tasks`, on any threads, and waits.
using Parallel = void (*)(void* pool, i64 tasks, void (*task)(void*, i64), void* argument);

struct Call {
  i64 operation, mode, real;
  i64 batch, columns, element_bytes;
  Layout source, target;
  i64 fill;  // the fill value's bytes, repeated
  i64 keep;  // whether a move keeps the input's row in place of the fill
  // The indices: lengths or offsets (int32 or int64), a mask (bytes) or a table (int32).
  const void* source_index;
  const void* target_index;
  const void* input;
  const void* other;  // the cotangent, in the softmax gradient
  const i32* extra;   // steps to skip, or the winners for a spread
  void* output;
  i32* winners;  // written by max and min pooling
  Parallel parallel;
  void* context;  // the thread pool, or the CUDA stream
  void* scratch;  // aligned to 32 bytes
  i64 scratch_bytes;
};

}  // namespace seqops

// Each returns 0 when done; or, having done nothing, the bytes of scratch that it needs; or a
// CUDA error, negated.
SEQOPS_EXPORT seqops::i64 seqops_run_cpu(const seqops::Call* call);
SEQOPS_EXPORT seqops::i64 seqops_run_cuda(const seqops::Call* call);

// How many calls have run on the CPU. This is how tests see that an op really ran.
SEQOPS_EXPORT seqops::i64 seqops_cpu_calls();

// The compute capability of a device (90 for 9.0); 0 past the last one; or a CUDA error, negated.
// It creates no context.
SEQOPS_EXPORT int seqops_cuda_capability(int device);
SEQOPS_EXPORT const char* seqops_cuda_error(int error);
