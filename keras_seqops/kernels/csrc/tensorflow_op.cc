// The TensorFlow op: checks shapes, allocates, and hands a Call to the core.
#include <algorithm>
#include <atomic>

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

enum Input { kX, kOther, kSourceIndex, kTargetIndex, kExtra, kShape };

Kind kind_of(i64 form) { return static_cast<Kind>(form & kKindBits); }
int leading_axes(i64 form) { return kind_of(form) <= kMask ? 2 : 1; }
bool is_extreme(i64 mode) { return mode == kMax || mode == kMin; }

absl::Status infer_shapes(tf::shape_inference::InferenceContext* context) {
  i64 operation, mode, source;
  TF_RETURN_IF_ERROR(context->GetAttr("operation", &operation));
  TF_RETURN_IF_ERROR(context->GetAttr("mode", &mode));
  TF_RETURN_IF_ERROR(context->GetAttr("source", &source));
  tf::shape_inference::ShapeHandle x, leading, features, output;
  TF_RETURN_IF_ERROR(context->WithRankAtLeast(context->input(kX), leading_axes(source), &x));
  TF_RETURN_IF_ERROR(context->Subshape(x, leading_axes(source), &features));
  TF_RETURN_IF_ERROR(context->MakeShapeFromShapeTensor(kShape, &leading));
  TF_RETURN_IF_ERROR(context->Concatenate(leading, features, &output));
  context->set_output(0, output);
  context->set_output(1, operation == kPool && is_extreme(mode) ? output : context->Vector(0));
  return absl::OkStatus();
}

// Describes one side. Returns its batch, or -1 if `index` does not fit `shape`.
i64 describe(i64 form, const tf::TensorShape& shape, const tf::Tensor& index, Layout* layout) {
  const Kind kind = kind_of(form);
  const bool padded = leading_axes(form) == 2, time_major = form & kTimeMajor;
  const i64 capacity = shape.dim_size(padded && !time_major), count = index.NumElements();
  const i64 batch = shape.dim_size(padded && time_major);
  *layout = {form, capacity, tf::DataTypeSize(index.dtype())};
  if ((padded ? batch * capacity : capacity) > INT32_MAX) return -1;
  const bool is_bool = index.dtype() == tf::DT_BOOL;
  switch (kind) {
    case kLengths:
      return !is_bool && count == batch ? batch : -1;
    case kMask:
      return is_bool && index.shape() == tf::TensorShape({shape.dim_size(0), shape.dim_size(1)})
                 ? batch
                 : -1;
    case kOffsets:
      return is_bool ? -1 : count - 1;
    case kTable:
      return index.dtype() == tf::DT_INT32 && count == capacity ? 1 : -1;
    default:
      return batch;
  }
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

// Each of the pool's threads takes the next task, so that skewed lengths leave none idle.
void run_on_pool(void* context, i64 tasks, void (*task)(void*, i64), void* argument) {
  auto* pool = static_cast<tf::thread::ThreadPool*>(context);
  std::atomic<i64> next{0};
  pool->TransformRangeConcurrently(1, std::min<i64>(tasks, pool->NumThreads()), [&](i64, i64) {
    for (i64 i = next++; i < tasks; i = next++) task(argument, i);
  });
}

struct OnCpu {
  static i64 run(tf::OpKernelContext* context, Call* call) {
    call->parallel = run_on_pool;
    call->context = context->device()->tensorflow_cpu_worker_threads()->workers;
    return seqops_run_cpu(call);
  }
  static const char* explain(int) { return "unknown error"; }
};

#ifdef SEQOPS_CUDA
struct OnGpu {
  static i64 run(tf::OpKernelContext* context, Call* call) {
    call->context = context->op_device_context()->stream()->platform_specific_handle().stream;
    return seqops_run_cuda(call);
  }
  static const char* explain(int error) { return seqops_cuda_error(error); }
};
#endif

template <class Device>
class RowsOp : public tf::OpKernel {
 public:
  explicit RowsOp(tf::OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("operation", &plan_.operation));
    OP_REQUIRES_OK(context, context->GetAttr("mode", &plan_.mode));
    OP_REQUIRES_OK(context, context->GetAttr("source", &plan_.source.form));
    OP_REQUIRES_OK(context, context->GetAttr("target", &plan_.target.form));
    OP_REQUIRES_OK(context, context->GetAttr("fill", &plan_.fill));
    OP_REQUIRES_OK(context, context->GetAttr("keep", &plan_.keep));
  }

  void Compute(tf::OpKernelContext* context) override {
    const tf::Tensor &x = context->input(kX), &extra = context->input(kExtra);
    Call call = plan_;
    const int source_axes = leading_axes(call.source.form);
    tf::TensorShape shape;
    OP_REQUIRES_OK(context, tf::TensorShapeUtils::MakeShape(context->input(kShape).flat<i32>().data(),
                                                            context->input(kShape).NumElements(),
                                                            &shape));
    OP_REQUIRES(context, x.dims() >= source_axes && shape.dims() == leading_axes(call.target.form),
                mismatch(context));
    call.columns = 1;
    for (int axis = source_axes; axis < x.dims(); ++axis) {
      OP_REQUIRES_OK(context, shape.AddDimWithStatus(x.dim_size(axis)));
      call.columns *= x.dim_size(axis);
    }
    call.batch = describe(call.source.form, x.shape(), context->input(kSourceIndex), &call.source);
    const i64 target_batch =
        describe(call.target.form, shape, context->input(kTargetIndex), &call.target);
    call.real = real_of(x.dtype());
    call.element_bytes = tf::DataTypeSize(x.dtype());

    const bool skips = (call.source.form | call.target.form) & kSkips;
    const bool routes = call.operation == kSpread && is_extreme(call.mode);
    const bool only_moves = call.operation == kMove || (call.operation == kSpread && !call.mode);
    OP_REQUIRES(context,
                call.batch >= 0 && call.batch == target_batch &&
                    (only_moves || call.real != kNotReal) &&
                    context->input(kOther).shape() == x.shape() &&
                    ((!call.keep && call.operation < kSoftmax) || shape == x.shape()) &&
                    (!skips || extra.NumElements() == call.batch) &&
                    (!routes || extra.shape() == x.shape()),
                mismatch(context));

    tf::Tensor *output, *winners;
    const bool has_winners = call.operation == kPool && is_extreme(call.mode);
    OP_REQUIRES_OK(context, context->allocate_output(0, shape, &output));
    OP_REQUIRES_OK(context, context->allocate_output(1, has_winners ? shape : tf::TensorShape({0}),
                                                     &winners));
    call.source_index = context->input(kSourceIndex).tensor_data().data();
    call.target_index = context->input(kTargetIndex).tensor_data().data();
    call.input = x.tensor_data().data();
    call.other = context->input(kOther).tensor_data().data();
    call.extra = reinterpret_cast<const i32*>(extra.tensor_data().data());
    call.output = output->data();
    call.winners = static_cast<i32*>(winners->data());

    i64 result = Device::run(context, &call);
    if (result > 0) {
      tf::Tensor scratch;
      OP_REQUIRES_OK(context, context->allocate_temp(tf::DT_UINT8, {result}, &scratch));
      call.scratch = scratch.data();
      call.scratch_bytes = result;
      result = Device::run(context, &call);
    }
    OP_REQUIRES(context, result == 0, absl::InternalError(Device::explain(-result)));
  }

 private:
  static absl::Status mismatch(tf::OpKernelContext* context) {
    return absl::InvalidArgumentError(absl::StrCat(
        "keras_seqops: the lengths, mask or offsets must fit the data, which may hold at most "
        "2**31 - 1 steps; received data of shape ",
        context->input(kX).shape().DebugString(), " described by shapes ",
        context->input(kSourceIndex).shape().DebugString(), " and ",
        context->input(kTargetIndex).shape().DebugString()));
  }

  Call plan_{};
};

}  // namespace

REGISTER_OP("SeqopsRows")
    .Input("x: T")
    .Input("other: T")
    .Input("source_index: S")
    .Input("target_index: U")
    .Input("extra: int32")
    .Input("shape: int32")
    .Output("output: T")
    .Output("winners: int32")
    .Attr("operation: int")
    .Attr("mode: int")
    .Attr("source: int")
    .Attr("target: int")
    .Attr("fill: int")
    .Attr("keep: int")
    .Attr(
        "T: {bool, int8, int16, int32, int64, uint8, uint16, uint32, uint64, half, bfloat16, "
        "float, double}")
    .Attr("S: {bool, int32, int64}")
    .Attr("U: {bool, int32, int64}")
    .SetShapeFn(infer_shapes);

REGISTER_KERNEL_BUILDER(Name("SeqopsRows").Device(tf::DEVICE_CPU), RowsOp<OnCpu>);
#ifdef SEQOPS_CUDA
REGISTER_KERNEL_BUILDER(Name("SeqopsRows").Device(tf::DEVICE_GPU).HostMemory("shape"),
                        RowsOp<OnGpu>);
#endif

}  // namespace seqops
