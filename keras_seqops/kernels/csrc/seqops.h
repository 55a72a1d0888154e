// The C interface of the kernels. It knows pointers, sizes and a stream, but no framework.
// ../_abi.py repeats these types for ctypes, and a test compares the two.
#pragma once

#include <cstdint>

#define SEQOPS_EXPORT extern "C" __attribute__((visibility("default")))

namespace seqops {

using i32 = std::int32_t;
using i64 = std::int64_t;

enum Kind : i32 { kFull, kLengths, kMask, kOffsets, kSingle, kTable };
enum Mode : i32 { kSum, kMean, kSqrt, kMax, kMin, kLogsumexp };
enum Real : i32 { kNotReal, kFloat16, kBfloat16, kFloat32, kFloat64 };

struct Integers {
  const void* data;
  bool wide;  // int64, not int32
};

// Where the sequences lie in a tensor. Of the four descriptions, only that of `kind` is read.
struct Layout {
  Kind kind;
  bool time_major;
  bool backwards;  // a move counts steps from the end
  bool in_range;   // the offsets are known not to fall
  i64 capacity;    // time steps if padded, rows otherwise
  Integers lengths;
  const unsigned char* mask;
  Integers offsets;
  Integers table;
  Integers skip;  // the steps of each sequence that a move passes over, if any
};

struct Rows {
  i64 batch;
  i64 columns;
  i64 element_bytes;
  Real real;
};

struct Move {
  Rows rows;
  Layout source;
  Layout target;
  i64 fill;   // the bytes of the value for rows where no step arrives, repeated
  bool keep;  // those rows keep the input's instead
  const void* input;
  void* output;
};

struct Pool {
  Rows rows;
  Layout layout;
  Mode mode;
  const void* input;
  void* output;
  i32* winners;  // for max and min: the step that each result came from
};

// The adjoint of pooling by sum, mean or sqrt.
struct Spread {
  Rows rows;
  Layout layout;
  Mode mode;
  const void* input;
  void* output;
};

// The adjoint of pooling by max or min.
struct Route {
  Rows rows;
  Layout layout;
  const i32* winners;
  const void* input;
  void* output;
};

struct Softmax {
  Rows rows;
  Layout layout;
  bool log;
  const void* input;
  void* output;
};

struct SoftmaxGradient {
  Rows rows;
  Layout layout;
  bool log;
  const void* input;  // the output of the softmax
  const void* cotangent;
  void* output;
};

// Over `rows.batch` integers, none negative.
struct RunningMax {
  Rows rows;
  const void* input;
  i32* output;
};

// Attention within packed sequences. Each tensor is (rows, heads, features), and has no gaps.
struct AttentionInputs {
  i64 batch, heads, features, value_features;
  Layout queries, keys;
  float scale;
  bool causal;
  i64 window;  // a step sees those fewer than this many away
  // Dropout keeps a weight if the product of its two noises, (rows, heads), reaches `threshold`.
  const i32 *query_noise, *key_noise;
  i32 threshold;
  float gain;
  const float *query, *key, *value;
};

struct Attention : AttentionInputs {
  float* output;
};

struct AttentionGradient : AttentionInputs {
  const float* cotangent;
  float *query_gradient, *key_gradient, *value_gradient;
};

// A recurrent cell over packed sequences: a simple one with 1 gate, a GRU with 3, an LSTM with 4.
// A state is the output, and for an LSTM then its memory.
struct RecurrenceInputs {
  i64 batch, units, gates;
  Layout layout;
  const float* inputs;  // (rows, gates * units), projected already
  const float* kernel;  // (units, gates * units)
  const float* bias;    // one row for the inputs, and one for the products with the kernel
};

struct Recurrence : RecurrenceInputs {
  const float* start;
  float* states;  // after each row
};

struct RecurrenceGradient : RecurrenceInputs {
  const float *products, *previous, *cotangent;  // `previous` is the state before each row
  float *start_gradient, *inputs_gradient;
  float* products_gradient;  // for a GRU only; otherwise it is that of the inputs
};

struct Context;
// Calls task(argument, i) for each i below `tasks`, on any threads, and waits.
using Parallel = void (*)(const Context*, i64 tasks, void (*task)(void*, i64), void* argument);

// What the framework lends to a call.
struct Context {
  void* scratch;  // aligned to 32 bytes
  void* stream;
  Parallel parallel;
  void* pool;
  i32 threads;
};

struct Gpu {
  char name[256];
  i32 capability;  // 90 for 9.0
  i32 driver;      // the newest CUDA that its driver runs: 12040 for 12.4
};

}  // namespace seqops

#define SEQOPS_FAMILIES(X)             \
  X(Move, move)                        \
  X(Pool, pool)                        \
  X(Spread, spread)                    \
  X(Route, route)                      \
  X(Softmax, softmax)                  \
  X(SoftmaxGradient, softmax_gradient) \
  X(RunningMax, running_max)

// On each device, a family has one entry, which returns 0 or a CUDA error, and a query for the
// bytes of scratch that the same call needs.
#define SEQOPS_DECLARE_ON(device, Call, name)                                             \
  SEQOPS_EXPORT int seqops_##device##_##name(const seqops::Call*, const seqops::Context*); \
  SEQOPS_EXPORT seqops::i64 seqops_##device##_##name##_scratch(const seqops::Call*);
#define SEQOPS_DECLARE(Call, name) \
  SEQOPS_DECLARE_ON(cpu, Call, name) SEQOPS_DECLARE_ON(cuda, Call, name)
SEQOPS_FAMILIES(SEQOPS_DECLARE)

// For the CPU only. Each thread allocates the memory that it needs; 1 means it could not.
SEQOPS_EXPORT int seqops_cpu_attention(const seqops::Attention*, const seqops::Context*);
SEQOPS_EXPORT int seqops_cpu_attention_gradient(const seqops::AttentionGradient*,
                                                const seqops::Context*);
SEQOPS_EXPORT int seqops_cpu_recurrence(const seqops::Recurrence*, const seqops::Context*);
SEQOPS_EXPORT int seqops_cpu_recurrence_gradient(const seqops::RecurrenceGradient*,
                                                 const seqops::Context*);

// How many calls have run. This is how a check sees that it did not test the portable path.
SEQOPS_EXPORT seqops::i64 seqops_cpu_calls();
SEQOPS_EXPORT seqops::i64 seqops_cuda_calls();

// Returns 0 or a CUDA error, as it does past the last device. It creates no context.
SEQOPS_EXPORT int seqops_cuda_describe(int device, seqops::Gpu* gpu);
SEQOPS_EXPORT const char* seqops_cuda_error(int error);
