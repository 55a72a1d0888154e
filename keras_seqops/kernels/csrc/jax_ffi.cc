// The XLA custom calls of JAX's binding. Attributes are named as the fields of seqops.h.
#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>

#include "seqops.h"
#include "xla/ffi/api/ffi.h"

namespace seqops {
namespace {

namespace ffi = xla::ffi;
using Reals = ffi::BufferR3<ffi::F32>;
using Result = ffi::Result<Reals>;
using Matrix = ffi::BufferR2<ffi::F32>;
using MatrixResult = ffi::Result<Matrix>;
using Indices = ffi::Buffer<ffi::S32>;

// The caller takes tasks too, and waits for no helper to start: it may be in the pool itself.
void run_on_pool(const Context* context, i64 tasks, void (*task)(void*, i64), void* argument) {
  struct Progress {
    std::atomic<i64> next{0};
    std::mutex mutex;
    std::condition_variable changed;
    i64 done = 0;
  };
  const auto progress = std::make_shared<Progress>();
  const auto work = [=] {
    i64 done = 0;
    for (i64 i = progress->next++; i < tasks; i = progress->next++, ++done) task(argument, i);
    const std::lock_guard lock(progress->mutex);
    progress->done += done;
    progress->changed.notify_one();
  };
  auto* pool = static_cast<ffi::ThreadPool*>(context->pool);
  for (i64 i = 1; i < tasks; ++i) pool->Schedule([work] { work(); });
  work();
  std::unique_lock lock(progress->mutex);
  progress->changed.wait(lock, [&] { return progress->done == tasks; });
}

template <class Rows>
Layout packed(Indices offsets, Rows rows) {
  Layout layout{kOffsets};
  layout.capacity = rows.dimensions()[0];
  layout.offsets = {offsets.typed_data(), false};
  return layout;
}

const i32* noise_of(Indices noise) { return noise.element_count() ? noise.typed_data() : nullptr; }

template <class Buffer>
float* data(Buffer buffer) { return buffer.typed_data(); }
template <class Buffer>
float* data(ffi::Result<Buffer> buffer) { return buffer->typed_data(); }

template <class Call>
ffi::Error launch(int (*entry)(const Call*, const Context*), const Call& call, ffi::ThreadPool pool) {
  Context context{};
  context.parallel = run_on_pool;
  context.pool = &pool;
  context.threads = std::max<i64>(pool.num_threads(), 1);
  if (entry(&call, &context) == 0) return ffi::Error::Success();
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "keras_seqops: out of memory");
}

// `others` are the buffers that follow the inputs in the call's struct.
template <class Call, int (*kRun)(const Call*, const Context*), class... Others>
ffi::Error run(ffi::ThreadPool pool, float scale, bool causal, i64 window, i32 threshold,
               float gain, Indices queries, Indices keys, Indices query_noise, Indices key_noise,
               Reals query, Reals key, Reals value, Others... others) {
  const Call call{{static_cast<i64>(queries.element_count()) - 1, query.dimensions()[1],
                   query.dimensions()[2], value.dimensions()[2], packed(queries, query),
                   packed(keys, key), scale, causal, window, noise_of(query_noise),
                   noise_of(key_noise), threshold, gain, data(query), data(key), data(value)},
                  data(others)...};
  return launch(kRun, call, pool);
}

template <class Call, int (*kRun)(const Call*, const Context*), class... Others>
ffi::Error recur(ffi::ThreadPool pool, i64 gates, Indices layout, Matrix inputs, Matrix kernel,
                 Matrix bias, Others... others) {
  const Call call{{static_cast<i64>(layout.element_count()) - 1, kernel.dimensions()[0], gates,
                   packed(layout, inputs), data(inputs), data(kernel), data(bias)},
                  data(others)...};
  return launch(kRun, call, pool);
}

auto recurrence_inputs() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<i64>("gates")
      .Arg<Indices>().Arg<Matrix>().Arg<Matrix>().Arg<Matrix>();
}

auto inputs() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()
      .Attr<float>("scale").Attr<bool>("causal").Attr<i64>("window")
      .Attr<i32>("threshold").Attr<float>("gain")
      .Arg<Indices>().Arg<Indices>().Arg<Indices>().Arg<Indices>()
      .Arg<Reals>().Arg<Reals>().Arg<Reals>();
}

}  // namespace
}  // namespace seqops

SEQOPS_EXPORT XLA_FFI_Error* seqops_xla_attention(XLA_FFI_CallFrame* frame) {
  using namespace seqops;
  static auto* handler =
      inputs().Ret<Reals>().To(run<Attention, seqops_cpu_attention, Result>).release();
  return handler->Call(frame);
}

SEQOPS_EXPORT XLA_FFI_Error* seqops_xla_attention_gradient(XLA_FFI_CallFrame* frame) {
  using namespace seqops;
  static auto* handler =
      inputs().Arg<Reals>().Ret<Reals>().Ret<Reals>().Ret<Reals>()
          .To(run<AttentionGradient, seqops_cpu_attention_gradient, Reals, Result, Result, Result>)
          .release();
  return handler->Call(frame);
}

SEQOPS_EXPORT XLA_FFI_Error* seqops_xla_recurrence(XLA_FFI_CallFrame* frame) {
  using namespace seqops;
  static auto* handler =
      recurrence_inputs().Arg<Matrix>().Ret<Matrix>()
          .To(recur<Recurrence, seqops_cpu_recurrence, Matrix, MatrixResult>).release();
  return handler->Call(frame);
}

SEQOPS_EXPORT XLA_FFI_Error* seqops_xla_recurrence_gradient(XLA_FFI_CallFrame* frame) {
  using namespace seqops;
  static auto* handler =
      recurrence_inputs().Arg<Matrix>().Arg<Matrix>().Arg<Matrix>()
          .Ret<Matrix>().Ret<Matrix>().Ret<Matrix>()
          .To(recur<RecurrenceGradient, seqops_cpu_recurrence_gradient, Matrix, Matrix, Matrix,
                    MatrixResult, MatrixResult, MatrixResult>)
          .release();
  return handler->Call(frame);
}
