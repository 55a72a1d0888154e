// Carries out a call in terms of the few loops that a Device (CPU or CUDA) provides.
#pragma once

#include <atomic>
#include <type_traits>

#include "reducers.h"

namespace seqops {

// What a move writes where no step arrives.
struct Filler {
  i64 pattern;
  bool keep;
};

// Each `run` takes its scratch first and then works. Without a context it stops in between, so
// that the query for scratch cannot disagree with the call.
template <class Device>
class Runner {
 public:
  Runner(const Rows& rows, const Context* context)
      : rows_(rows), context_(context), device_(context) {}

  i64 scratch_bytes() const { return used_; }
  int error() const { return device_.error(); }

  void run(const Move& call) {
    Side source = describe(call.source);
    const bool shared = same_steps(call.source, call.target);
    Side target = shared ? source : describe(call.target);
    target.backwards = call.target.backwards;
    target.skip = {call.target.skip};
    if (is_empty(target) || !prepare(source)) return;
    if (!shared) prepare(target);
    move(source, target, call.input, call.output, Filler{call.fill, call.keep});
  }

  void run(const Pool& call) {
    Side side = describe(call.layout);
    if (is_empty(one_row_each())) return;
    as_real([&](auto* type) {
      using T = std::remove_pointer_t<decltype(type)>;
      const T* input = static_cast<const T*>(call.input);
      T* output = static_cast<T*>(call.output);
      if (call.mode == kMax) {
        reduce(Extreme<T, true>{output, call.winners}, side, input);
      } else if (call.mode == kMin) {
        reduce(Extreme<T, false>{output, call.winners}, side, input);
      } else if (call.mode == kLogsumexp) {
        reduce(Logsumexp<T>{{}, output}, side, input);
      } else {
        reduce(Sum<T>{output, call.mode}, side, input);
      }
    });
  }

  void run(const Spread& call) {
    Side side = describe(call.layout);
    if (is_empty(side)) return;
    void* divided = take<char>(call.mode == kSum ? 0 : rows_.batch * row_bytes());
    if (!prepare(side)) return;
    if (call.mode == kSum) return move(repeated(), side, call.input, call.output, {});
    as_real([&](auto* type) {
      using T = std::remove_pointer_t<decltype(type)>;
      device_.per_sequence(rows_.batch, rows_.columns,
                           Divide<T>{side, call.mode, rows_.columns,
                                     static_cast<const T*>(call.input), static_cast<T*>(divided)});
    });
    move(repeated(), side, divided, call.output, {});
  }

  void run(const Route& call) {
    Side side = describe(call.layout);
    if (is_empty(side) || !prepare(side)) return;
    device_.zero(call.output, side.rows() * row_bytes());
    as_real([&](auto* type) {
      using T = std::remove_pointer_t<decltype(type)>;
      device_.per_sequence(
          rows_.batch, rows_.columns,
          RouteToWinners<T>{side, call.winners, rows_.columns, static_cast<const T*>(call.input),
                            static_cast<T*>(call.output)});
    });
  }

  void run(const Softmax& call) {
    if (call.log) return normalize<LogWeights>(call.layout, call.input, nullptr, call.output);
    normalize<Weights>(call.layout, call.input, nullptr, call.output);
  }

  void run(const SoftmaxGradient& call) {
    if (call.log) {
      return normalize<LogWeightsGradient>(call.layout, call.input, call.cotangent, call.output);
    }
    normalize<WeightsGradient>(call.layout, call.input, call.cotangent, call.output);
  }

  void run(const RunningMax& call) {
    i32* partials = take<i32>(Device::scan_partials(rows_.batch));
    if (!context_ || rows_.batch == 0) return;
    device_.running_max({{call.input, rows_.element_bytes == 8}}, rows_.batch, kMaxI32, partials,
                        call.output);
  }

 private:
  i64 row_bytes() const { return rows_.columns * rows_.element_bytes; }
  bool is_empty(const Side& output) const { return output.rows() == 0 || rows_.columns == 0; }

  static bool same_steps(const Layout& a, const Layout& b) {
    return a.kind == b.kind && a.time_major == b.time_major && a.capacity == b.capacity &&
           ((a.kind == kMask && a.mask == b.mask) ||
            (a.kind == kOffsets && a.offsets.data == b.offsets.data &&
             a.offsets.wide == b.offsets.wide));
  }

  template <class T>
  T* take(i64 count) {
    const auto start = reinterpret_cast<std::uintptr_t>(context_ ? context_->scratch : nullptr);
    T* address = reinterpret_cast<T*>(start + used_);
    used_ += divide_up(count * static_cast<i64>(sizeof(T)), 32) * 32;
    return address;
  }

  Side one_row_each() const {
    Side side{};
    side.kind = kSingle;
    side.batch = side.capacity = rows_.batch;
    return side;
  }

  Side repeated() const {
    Side side = one_row_each();
    side.repeats = true;
    return side;
  }

  Side describe(const Layout& layout) {
    Side side{};
    side.kind = layout.kind;
    side.time_major = layout.time_major;
    side.backwards = layout.backwards;
    side.batch = rows_.batch;
    side.capacity = layout.capacity;
    side.skip = {layout.skip};
    if (layout.kind == kLengths) side.index = {layout.lengths};
    if (layout.kind == kTable) side.index = {layout.table};
    if (layout.kind == kOffsets) side.index = {layout.offsets};
    if (layout.kind == kOffsets && !layout.in_range) {
      side.unrepaired = side.index;
      side.repaired = take<i32>(side.batch + 1 + Device::scan_partials(side.batch + 1));
      side.index = {{side.repaired, false}};
    }
    if (layout.kind == kMask) {
      side.mask = layout.mask;
      side.extents = take<Extent>(side.batch);
      side.positions = take<i32>(side.rows());
      side.steps = take<i32>(side.rows());
    }
    return side;
  }

  // Call once all scratch is taken. Says whether to go on.
  bool prepare(const Side& side) {
    if (!context_) return false;
    if (side.repaired) {
      device_.running_max(side.unrepaired, side.batch + 1, side.capacity,
                          side.repaired + side.batch + 1, side.repaired);
    }
    if (side.kind == kMask && side.batch > 0) device_.index_mask(side);
    return true;
  }

  void move(const Side& source, const Side& target, const void* input, void* output,
            Filler filler) {
    device_.move(RowMap{source, target}, row_bytes(), input, output, filler);
  }

  // Calls `body` with a null pointer to the element type.
  template <class Body>
  void as_real(Body body) {
    if (rows_.real == kFloat16) return body(static_cast<Float16*>(nullptr));
    if (rows_.real == kBfloat16) return body(static_cast<Bfloat16*>(nullptr));
    if (rows_.real == kFloat32) return body(static_cast<float*>(nullptr));
    body(static_cast<double*>(nullptr));
  }

  template <class Reducer, class T>
  bool reduce(Reducer reducer, const Side& side, const T* input, const T* other = nullptr) {
    Reduction<Reducer> reduction{reducer, {side, 0}, rows_.columns, input, other, nullptr, nullptr};
    reduction.chunks.size = device_.chunk_size(reduction);
    const i64 partials = 2 * reduction.chunks.blocks() * rows_.columns;
    reduction.values = take<typename Reducer::Value>(partials);
    reduction.extras = take<typename Reducer::Extra>(partials);
    if (!prepare(side)) return false;
    if (rows_.batch > 0) device_.reduce(reduction);
    return true;
  }

  template <template <class> class Normalizer>
  void normalize(const Layout& layout, const void* input, const void* other, void* output) {
    const Side side = describe(layout);
    if (is_empty(side)) return;
    as_real([&](auto* type) {
      using T = std::remove_pointer_t<decltype(type)>;
      const T *x = static_cast<const T*>(input), *g = static_cast<const T*>(other);
      Normalizer<T> normalizer{};
      normalizer.first = take<Wide<T>>(rows_.batch * rows_.columns);
      normalizer.second = take<Wide<T>>(rows_.batch * rows_.columns);
      if (!reduce(normalizer, side, x, g)) return;
      device_.apply(normalizer, RowMap{repeated(), side}, rows_.columns, x, g,
                    static_cast<T*>(output));
    });
  }

  const Rows rows_;
  const Context* context_;
  Device device_;
  i64 used_ = 0;
};

template <class Device>
inline std::atomic<i64> calls{0};

template <class Device, class Call>
Runner<Device> carry_out(const Call* call, const Context* context) {
  Runner<Device> runner(call->rows, context);
  runner.run(*call);
  calls<Device> += context != nullptr;
  return runner;
}

}  // namespace seqops

#define SEQOPS_DEFINE_ON(device, Call, name)                                                \
  int seqops_##device##_##name(const seqops::Call* call, const seqops::Context* context) { \
    return seqops::carry_out<seqops::device::Device>(call, context).error();                \
  }                                                                                         \
  seqops::i64 seqops_##device##_##name##_scratch(const seqops::Call* call) {                \
    return seqops::carry_out<seqops::device::Device>(call, nullptr).scratch_bytes();        \
  }
