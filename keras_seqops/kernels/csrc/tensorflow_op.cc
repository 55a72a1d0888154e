// The TensorFlow ops, one for each family: they check shapes, allocate, and call the core.
// Inputs and attributes are named as the fields of seqops.h.
#include <algorithm>
#include <atomic>
#include <string>

#include "seqops.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tensorflow/core/platform/threadpool.h"

#ifdef SEQOPS_CUDA
#include "xla/stream_executor/stream.h"
#endif

namespace seqops {
namespace {

namespace tf = tensorflow;
using absl::Status;

// Every op starts with these inputs. Then come an index and a skip for each layout.
enum Input { kInput, kShape, kFirstLayout, kAfterOneLayout = kFirstLayout + 2 };

Status infer_shapes(tf::shape_inference::InferenceContext* context) {
  tf::shape_inference::ShapeHandle shape;
  TF_RETURN_IF_ERROR(context->MakeShapeFromShapeTensor(kShape, &shape));
  context->set_output(0, shape);
  for (int i = 1; i < context->num_outputs(); ++i) context->set_output(i, context->UnknownShape());
  return absl::OkStatus();
}

Status require(bool fits, const tf::TensorShape& data, const tf::TensorShape& other) {
  if (fits) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "keras_seqops: the lengths, mask or offsets must fit the data, which may hold at most "
      "2**31 - 1 steps; received shapes ",
      data.DebugString(), " and ", other.DebugString()));
}

Real real_of(tf::DataType dtype) {
  switch (dtype) {
    case tf::DT_HALF:
      return kFloat16;
    case tf::DT_BFLOAT16:
      return kBfloat16;
    case tf::DT_FLOAT:
      return kFloat32;
    case tf::DT_DOUBLE:
      return kFloat64;
    default:
      return kNotReal;
  }
}

const void* data_of(const tf::Tensor& tensor) { return tensor.tensor_data().data(); }
Integers integers_of(const tf::Tensor& x) { return {data_of(x), x.dtype() == tf::DT_INT64}; }

template <class Enum>
Status read_enum(tf::OpKernelConstruction* op, const std::string& name, Enum last, Enum* value) {
  i64 number;
  TF_RETURN_IF_ERROR(op->GetAttr(name, &number));
  if (number < 0 || number > last) return absl::InvalidArgumentError("Unknown " + name);
  *value = static_cast<Enum>(number);
  return absl::OkStatus();
}

Status read_layout(tf::OpKernelConstruction* op, const std::string& name, Layout* layout) {
  TF_RETURN_IF_ERROR(op->GetAttr(name + "_time_major", &layout->time_major));
  TF_RETURN_IF_ERROR(op->GetAttr(name + "_backwards", &layout->backwards));
  TF_RETURN_IF_ERROR(op->GetAttr(name + "_in_range", &layout->in_range));
  return read_enum(op, name + "_kind", kTable, &layout->kind);
}

// A tensor as its layout sees it.
struct Seen {
  i64 batch;
  tf::TensorShape row;
};

// Completes `layout` from the shape of its data, and from its index and skip at input `first`.
Status bind(tf::OpKernelContext* op, int first, const tf::TensorShape& shape, Layout* layout,
            Seen* seen) {
  const tf::Tensor &index = op->input(first), &skip = op->input(first + 1);
  const bool padded = layout->kind <= kMask, is_bool = index.dtype() == tf::DT_BOOL;
  TF_RETURN_IF_ERROR(require(shape.dims() >= 1 + padded, shape, index.shape()));
  const i64 count = index.NumElements();
  layout->time_major &= padded;
  layout->capacity = shape.dim_size(padded && !layout->time_major);
  *seen = {shape.dim_size(layout->time_major), shape};
  seen->row.RemoveDimRange(0, 1 + padded);
  bool fits = (padded ? seen->batch : 1) * layout->capacity <= INT32_MAX;
  if (layout->kind == kLengths) {
    fits &= !is_bool && count == seen->batch;
    layout->lengths = integers_of(index);
  } else if (layout->kind == kMask) {
    fits &= is_bool && index.shape() == tf::TensorShape({shape.dim_size(0), shape.dim_size(1)});
    layout->mask = static_cast<const unsigned char*>(data_of(index));
  } else if (layout->kind == kOffsets) {
    fits &= !is_bool && count > 0;
    layout->offsets = integers_of(index);
    seen->batch = count - 1;
  } else if (layout->kind == kTable) {
    fits &= !is_bool && count == layout->capacity;
    layout->table = integers_of(index);
    seen->batch = 1;
  }
  if (skip.dims() == 1) {
    fits &= skip.NumElements() == seen->batch;
    layout->skip = integers_of(skip);
  }
  return require(fits, shape, index.shape());
}

// For the side of a reduction that has a row for each sequence.
Status require_row_each(const tf::TensorShape& shape, const Seen& steps) {
  tf::TensorShape expected = steps.row;
  TF_RETURN_IF_ERROR(expected.InsertDimWithStatus(0, steps.batch));
  return require(shape == expected, expected, shape);
}

// Each family reads its attributes once, and binds its tensors for each call.

Status read(tf::OpKernelConstruction* op, Move* call) {
  TF_RETURN_IF_ERROR(read_layout(op, "source", &call->source));
  TF_RETURN_IF_ERROR(read_layout(op, "target", &call->target));
  TF_RETURN_IF_ERROR(op->GetAttr("fill", &call->fill));
  return op->GetAttr("keep", &call->keep);
}

Status bind(tf::OpKernelContext* op, const tf::TensorShape& output, Move* call, Seen* seen) {
  const tf::TensorShape& input = op->input(kInput).shape();
  Seen target;
  TF_RETURN_IF_ERROR(bind(op, kFirstLayout, input, &call->source, seen));
  TF_RETURN_IF_ERROR(bind(op, kAfterOneLayout, output, &call->target, &target));
  const bool alike = seen->batch == target.batch && seen->row == target.row &&
                     (call->source.kind == kTable) == (call->target.kind == kTable);
  return require(alike && (!call->keep || input == output), input, output);
}

Status read(tf::OpKernelConstruction* op, Pool* call) {
  TF_RETURN_IF_ERROR(read_layout(op, "layout", &call->layout));
  return read_enum(op, "mode", kLogsumexp, &call->mode);
}

Status bind(tf::OpKernelContext* op, const tf::TensorShape& output, Pool* call, Seen* seen) {
  TF_RETURN_IF_ERROR(bind(op, kFirstLayout, op->input(kInput).shape(), &call->layout, seen));
  const bool has_winners = call->mode == kMax || call->mode == kMin;
  tf::Tensor* winners;
  TF_RETURN_IF_ERROR(op->allocate_output(1, has_winners ? output : tf::TensorShape({0}), &winners));
  call->winners = static_cast<i32*>(winners->data());
  return require_row_each(output, *seen);
}

Status read(tf::OpKernelConstruction* op, Spread* call) {
  TF_RETURN_IF_ERROR(read_layout(op, "layout", &call->layout));
  const bool divides = real_of(op->input_type(kInput)) != kNotReal;
  return read_enum(op, "mode", divides ? kSqrt : kSum, &call->mode);
}

Status bind(tf::OpKernelContext* op, const tf::TensorShape& output, Spread* call, Seen* seen) {
  TF_RETURN_IF_ERROR(bind(op, kFirstLayout, output, &call->layout, seen));
  return require_row_each(op->input(kInput).shape(), *seen);
}

Status read(tf::OpKernelConstruction* op, Route* call) {
  return read_layout(op, "layout", &call->layout);
}

Status bind(tf::OpKernelContext* op, const tf::TensorShape& output, Route* call, Seen* seen) {
  const tf::Tensor& winners = op->input(kAfterOneLayout);
  call->winners = static_cast<const i32*>(data_of(winners));
  TF_RETURN_IF_ERROR(bind(op, kFirstLayout, output, &call->layout, seen));
  TF_RETURN_IF_ERROR(require_row_each(winners.shape(), *seen));
  return require_row_each(op->input(kInput).shape(), *seen);
}

template <class SoftmaxOrGradient>
Status read(tf::OpKernelConstruction* op, SoftmaxOrGradient* call) {
  TF_RETURN_IF_ERROR(read_layout(op, "layout", &call->layout));
  return op->GetAttr("log", &call->log);
}

Status bind(tf::OpKernelContext* op, const tf::TensorShape& output, Softmax* call, Seen* seen) {
  const tf::TensorShape& input = op->input(kInput).shape();
  TF_RETURN_IF_ERROR(require(input == output, input, output));
  return bind(op, kFirstLayout, output, &call->layout, seen);
}

Status bind(tf::OpKernelContext* op, const tf::TensorShape& output, SoftmaxGradient* call,
            Seen* seen) {
  const tf::Tensor& cotangent = op->input(kAfterOneLayout);
  const tf::TensorShape& input = op->input(kInput).shape();
  call->cotangent = data_of(cotangent);
  TF_RETURN_IF_ERROR(require(input == output && input == cotangent.shape(), input, output));
  return bind(op, kFirstLayout, output, &call->layout, seen);
}

Status read(tf::OpKernelConstruction*, RunningMax*) { return absl::OkStatus(); }

Status bind(tf::OpKernelContext* op, const tf::TensorShape& output, RunningMax*, Seen* seen) {
  seen->batch = output.num_elements();
  return require(op->input(kInput).shape() == output, op->input(kInput).shape(), output);
}

// Each of the pool's threads takes the next task, so that skewed lengths leave none idle.
void run_on_pool(const Context* context, i64 tasks, void (*task)(void*, i64), void* argument) {
  auto* pool = static_cast<tf::thread::ThreadPool*>(context->pool);
  std::atomic<i64> next{0};
  pool->TransformRangeConcurrently(1, std::min<i64>(tasks, pool->NumThreads()), [&](i64, i64) {
    for (i64 i = next++; i < tasks; i = next++) task(argument, i);
  });
}

struct OnCpu {
  static void lend(tf::OpKernelContext* op, Context* context) {
    tf::thread::ThreadPool* pool = op->device()->tensorflow_cpu_worker_threads()->workers;
    context->parallel = run_on_pool;
    context->pool = pool;
    context->threads = pool->NumThreads();
  }
  static const char* explain(int) { return "unknown error"; }
};

#ifdef SEQOPS_CUDA
struct OnGpu {
  static void lend(tf::OpKernelContext* op, Context* context) {
    context->stream = op->op_device_context()->stream()->platform_specific_handle().stream;
  }
  static const char* explain(int error) { return seqops_cuda_error(error); }
};
#endif

template <class Call, class Device, int (*kRun)(const Call*, const Context*),
          i64 (*kScratch)(const Call*)>
class Op : public tf::OpKernel {
 public:
  explicit Op(tf::OpKernelConstruction* op) : OpKernel(op) { OP_REQUIRES_OK(op, read(op, &call_)); }

  void Compute(tf::OpKernelContext* op) override {
    const tf::Tensor &input = op->input(kInput), &sizes = op->input(kShape);
    tf::TensorShape shape;
    OP_REQUIRES_OK(
        op, tf::TensorShapeUtils::MakeShape(sizes.flat<i32>().data(), sizes.NumElements(), &shape));
    Call call = call_;
    Seen seen;
    OP_REQUIRES_OK(op, bind(op, shape, &call, &seen));
    tf::Tensor *output, scratch;
    OP_REQUIRES_OK(op, op->allocate_output(0, shape, &output));
    call.rows = {seen.batch, seen.row.num_elements(), tf::DataTypeSize(input.dtype()),
                 real_of(input.dtype())};
    call.input = data_of(input);
    call.output = static_cast<decltype(call.output)>(output->data());

    Context context{};
    if (const i64 bytes = kScratch(&call)) {
      OP_REQUIRES_OK(op, op->allocate_temp(tf::DT_UINT8, {bytes}, &scratch));
      context.scratch = scratch.data();
    }
    Device::lend(op, &context);
    const int error = kRun(&call, &context);
    OP_REQUIRES(op, error == 0, absl::InternalError(Device::explain(error)));
  }

 private:
  Call call_{};
};

// Attention has inputs of its own, and runs only on a CPU.
enum AttentionInput { kQueries, kKeys, kQueryNoise, kKeyNoise, kQuery, kKey, kValue, kCotangent };

Status infer_attention(tf::shape_inference::InferenceContext* context) {
  const auto query = context->input(kQuery), value = context->input(kValue);
  const auto size = [&](auto shape, int axis) { return context->Dim(shape, axis); };
  context->set_output(0, context->MakeShape({size(query, 0), size(query, 1), size(value, 2)}));
  return absl::OkStatus();
}

Status infer_attention_gradient(tf::shape_inference::InferenceContext* context) {
  for (int i = 0; i < 3; ++i) context->set_output(i, context->input(kQuery + i));
  return absl::OkStatus();
}

Status require_shape(const tf::Tensor& x, const tf::TensorShape& expected) {
  if (x.shape() == expected) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("keras_seqops: the inputs of a kernel and their offsets must fit; received ",
                   x.shape().DebugString(), " for ", expected.DebugString()));
}

Status bind_side(const tf::Tensor& offsets, const tf::Tensor& noise, const tf::Tensor& rows,
                 Layout* layout, const i32** random) {
  *layout = {kOffsets};
  layout->capacity = rows.dim_size(0);
  layout->offsets = integers_of(offsets);
  TF_RETURN_IF_ERROR(require(offsets.NumElements() > 0 && layout->capacity <= INT32_MAX,
                             rows.shape(), offsets.shape()));
  if (noise.dims() == 0) return absl::OkStatus();
  *random = noise.flat<i32>().data();
  return require_shape(noise, {rows.dim_size(0), rows.dim_size(1)});
}

Status bind_inputs(tf::OpKernelContext* op, AttentionInputs* call) {
  const tf::Tensor &query = op->input(kQuery), &key = op->input(kKey), &value = op->input(kValue);
  const tf::Tensor &queries = op->input(kQueries), &keys = op->input(kKeys);
  TF_RETURN_IF_ERROR(require(query.dims() == 3 && key.dims() == 3 && value.dims() == 3,
                             query.shape(), value.shape()));
  call->batch = queries.NumElements() - 1;
  call->heads = query.dim_size(1);
  call->features = query.dim_size(2);
  call->value_features = value.dim_size(2);
  call->query = query.flat<float>().data();
  call->key = key.flat<float>().data();
  call->value = value.flat<float>().data();
  TF_RETURN_IF_ERROR(require_shape(keys, queries.shape()));
  TF_RETURN_IF_ERROR(require_shape(key, {key.dim_size(0), call->heads, call->features}));
  TF_RETURN_IF_ERROR(require_shape(value, {key.dim_size(0), call->heads, call->value_features}));
  TF_RETURN_IF_ERROR(
      bind_side(queries, op->input(kQueryNoise), query, &call->queries, &call->query_noise));
  return bind_side(keys, op->input(kKeyNoise), key, &call->keys, &call->key_noise);
}

Status allocate(tf::OpKernelContext* op, int index, const tf::TensorShape& shape, float** data) {
  tf::Tensor* output;
  TF_RETURN_IF_ERROR(op->allocate_output(index, shape, &output));
  *data = output->flat<float>().data();
  return absl::OkStatus();
}

tf::TensorShape result_shape(const AttentionInputs& call) {
  return {call.queries.capacity, call.heads, call.value_features};
}

Status bind_others(tf::OpKernelContext* op, Attention* call) {
  return allocate(op, 0, result_shape(*call), &call->output);
}

Status bind_others(tf::OpKernelContext* op, AttentionGradient* call) {
  TF_RETURN_IF_ERROR(require_shape(op->input(kCotangent), result_shape(*call)));
  call->cotangent = op->input(kCotangent).flat<float>().data();
  TF_RETURN_IF_ERROR(allocate(op, 0, op->input(kQuery).shape(), &call->query_gradient));
  TF_RETURN_IF_ERROR(allocate(op, 1, op->input(kKey).shape(), &call->key_gradient));
  return allocate(op, 2, op->input(kValue).shape(), &call->value_gradient);
}

Status read_options(tf::OpKernelConstruction* op, AttentionInputs* call) {
  TF_RETURN_IF_ERROR(op->GetAttr("scale", &call->scale));
  TF_RETURN_IF_ERROR(op->GetAttr("causal", &call->causal));
  TF_RETURN_IF_ERROR(op->GetAttr("window", &call->window));
  TF_RETURN_IF_ERROR(op->GetAttr("threshold", &call->threshold));
  return op->GetAttr("gain", &call->gain);
}

// So has recurrence.
enum RecurrenceInput { kLayout, kProjected, kKernel, kBias, kOthers };

Status infer_recurrence(tf::shape_inference::InferenceContext* context) {
  const auto rows = context->Dim(context->input(kProjected), 0);
  context->set_output(0, context->Matrix(rows, context->Dim(context->input(kOthers), 1)));
  return absl::OkStatus();
}

Status infer_recurrence_gradient(tf::shape_inference::InferenceContext* context) {
  const auto with_any_rows = [&](int input) {
    return context->Matrix(context->UnknownDim(), context->Dim(context->input(input), 1));
  };
  context->set_output(0, with_any_rows(kOthers + 1));
  context->set_output(1, context->input(kProjected));
  context->set_output(2, with_any_rows(kProjected));
  return absl::OkStatus();
}

Status read_options(tf::OpKernelConstruction* op, RecurrenceInputs* call) {
  TF_RETURN_IF_ERROR(op->GetAttr("gates", &call->gates));
  const bool is_known = call->gates == 1 || call->gates == 3 || call->gates == 4;
  return is_known ? absl::OkStatus() : absl::InvalidArgumentError("Unknown number of gates");
}

Status bind_matrix(tf::OpKernelContext* op, int index, i64 rows, i64 columns, const float** data) {
  *data = op->input(index).flat<float>().data();
  return require_shape(op->input(index), {rows, columns});
}

Status bind_inputs(tf::OpKernelContext* op, RecurrenceInputs* call) {
  const tf::Tensor &offsets = op->input(kLayout), &inputs = op->input(kProjected);
  const bool fits = inputs.dims() == 2 && inputs.dim_size(0) <= INT32_MAX;
  TF_RETURN_IF_ERROR(require(fits && offsets.NumElements() > 0, inputs.shape(), offsets.shape()));
  call->batch = offsets.NumElements() - 1;
  call->units = inputs.dim_size(1) / call->gates;
  call->layout = {kOffsets};
  call->layout.capacity = inputs.dim_size(0);
  call->layout.offsets = integers_of(offsets);
  const i64 columns = call->gates * call->units;
  TF_RETURN_IF_ERROR(bind_matrix(op, kProjected, inputs.dim_size(0), columns, &call->inputs));
  TF_RETURN_IF_ERROR(bind_matrix(op, kKernel, call->units, columns, &call->kernel));
  return bind_matrix(op, kBias, 2, columns, &call->bias);
}

i64 state_size(const RecurrenceInputs& call) { return call.units * (call.gates == 4 ? 2 : 1); }

Status bind_others(tf::OpKernelContext* op, Recurrence* call) {
  TF_RETURN_IF_ERROR(bind_matrix(op, kOthers, call->batch, state_size(*call), &call->start));
  return allocate(op, 0, {call->layout.capacity, state_size(*call)}, &call->states);
}

Status bind_others(tf::OpKernelContext* op, RecurrenceGradient* call) {
  const i64 rows = call->layout.capacity, size = state_size(*call);
  const i64 columns = call->gates * call->units;
  TF_RETURN_IF_ERROR(bind_matrix(op, kOthers, rows, columns, &call->products));
  TF_RETURN_IF_ERROR(bind_matrix(op, kOthers + 1, rows, size, &call->previous));
  TF_RETURN_IF_ERROR(bind_matrix(op, kOthers + 2, rows, size, &call->cotangent));
  TF_RETURN_IF_ERROR(allocate(op, 0, {call->batch, size}, &call->start_gradient));
  TF_RETURN_IF_ERROR(allocate(op, 1, {rows, columns}, &call->inputs_gradient));
  return allocate(op, 2, {call->gates == 3 ? rows : 0, columns}, &call->products_gradient);
}

template <class Call, int (*kRun)(const Call*, const Context*)>
class CpuOp : public tf::OpKernel {
 public:
  explicit CpuOp(tf::OpKernelConstruction* op) : OpKernel(op) {
    OP_REQUIRES_OK(op, read_options(op, &call_));
  }

  void Compute(tf::OpKernelContext* op) override {
    Call call = call_;
    OP_REQUIRES_OK(op, bind_inputs(op, &call));
    OP_REQUIRES_OK(op, bind_others(op, &call));
    Context context{};
    OnCpu::lend(op, &context);
    OP_REQUIRES(op, kRun(&call, &context) == 0,
                absl::ResourceExhaustedError("keras_seqops: out of memory"));
  }

 private:
  Call call_{};
};

}  // namespace

#define REALS "half, bfloat16, float, double"
#define ANY "bool, int8, int16, int32, int64, uint8, uint16, uint32, uint64, " REALS
#define FAMILY(name, types) \
  REGISTER_OP("Seqops" name).Input("input: T").Input("shape: int32").Attr("T: {" types "}")
// A layout that has no index, or no skip, gets a scalar for it.
#define LAYOUT(name)                                   \
  Input(name "_index: T" name "_index")                \
      .Input(name "_skip: T" name "_skip")             \
      .Attr("T" name "_index: {bool, int32, int64}")   \
      .Attr("T" name "_skip: {int32, int64}")          \
      .Attr(name "_kind: int")                         \
      .Attr(name "_time_major: bool")                  \
      .Attr(name "_backwards: bool")                   \
      .Attr(name "_in_range: bool")
#define OUTPUT(type) Output("output: " type).SetShapeFn(infer_shapes)

FAMILY("Move", ANY).LAYOUT("source").LAYOUT("target")
    .Attr("fill: int").Attr("keep: bool").OUTPUT("T");
FAMILY("Pool", REALS).LAYOUT("layout").Attr("mode: int").OUTPUT("T").Output("winners: int32");
FAMILY("Spread", ANY).LAYOUT("layout").Attr("mode: int").OUTPUT("T");
FAMILY("Route", REALS).LAYOUT("layout").Input("winners: int32").OUTPUT("T");
FAMILY("Softmax", REALS).LAYOUT("layout").Attr("log: bool").OUTPUT("T");
FAMILY("SoftmaxGradient", REALS).LAYOUT("layout").Input("cotangent: T")
    .Attr("log: bool").OUTPUT("T");
FAMILY("RunningMax", "int32, int64").OUTPUT("int32");

#define CPU_FAMILY(Call, name)                                         \
  REGISTER_KERNEL_BUILDER(Name("Seqops" #Call).Device(tf::DEVICE_CPU), \
                          CpuOp<Call, seqops_cpu_##name>);             \
  REGISTER_OP("Seqops" #Call).SetShapeFn(infer_##name)

// Without dropout, each noise is a scalar.
#define ATTENTION(Call, name)                                                                  \
  CPU_FAMILY(Call, name).Input("queries: int32").Input("keys: int32")                          \
      .Input("query_noise: int32").Input("key_noise: int32")                                   \
      .Input("query: float").Input("key: float").Input("value: float")                         \
      .Attr("scale: float").Attr("causal: bool").Attr("window: int")                           \
      .Attr("threshold: int").Attr("gain: float")
ATTENTION(Attention, attention).Output("output: float");
ATTENTION(AttentionGradient, attention_gradient).Input("cotangent: float")
    .Output("query_gradient: float").Output("key_gradient: float").Output("value_gradient: float");

#define RECURRENCE(Call, name)                                      \
  CPU_FAMILY(Call, name).Attr("gates: int").Input("layout: int32")  \
      .Input("inputs: float").Input("kernel: float").Input("bias: float")
RECURRENCE(Recurrence, recurrence).Input("start: float").Output("states: float");
RECURRENCE(RecurrenceGradient, recurrence_gradient)
    .Input("products: float").Input("previous: float").Input("cotangent: float")
    .Output("start_gradient: float").Output("inputs_gradient: float")
    .Output("products_gradient: float");

#define REGISTER_ON(DEVICE, Place, device, Call, name)                                      \
  REGISTER_KERNEL_BUILDER(Name("Seqops" #Call).Device(tf::DEVICE).HostMemory("shape"),      \
                          Op<Call, Place, seqops_##device##_##name,                         \
                             seqops_##device##_##name##_scratch>);
#define REGISTER_CPU(Call, name) REGISTER_ON(DEVICE_CPU, OnCpu, cpu, Call, name)
SEQOPS_FAMILIES(REGISTER_CPU)
#ifdef SEQOPS_CUDA
#define REGISTER_GPU(Call, name) REGISTER_ON(DEVICE_GPU, OnGpu, cuda, Call, name)
SEQOPS_FAMILIES(REGISTER_GPU)
#endif

}  // namespace seqops
