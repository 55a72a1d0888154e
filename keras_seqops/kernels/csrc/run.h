// Carries out a Call in terms of the few loops that a Device (CPU or CUDA) provides.
#pragma once

#include "reducers.h"

namespace seqops {

// What a move writes where no step arrives.
struct Filler {
  i64 pattern;
  bool keep;
};

template <class Device>
class Runner {
 public:
  Runner(const Call& call, Device& device) : call_(call), device_(device) {}

  // Returns 0, or the bytes of scratch that it needs.
  i64 run() {
    source_ = describe(call_.source, call_.source_index, nullptr);
    target_ = describe(call_.target, call_.target_index, same_layout() ? &source_ : nullptr);
    source_.repeats = call_.operation == kSpread;
    if (target_.rows() == 0 || call_.columns == 0) return 0;
    if (call_.operation == kMove || (call_.operation == kSpread && call_.mode == kSum)) {
      if (prepare()) move(call_.input);
    } else if (call_.real == kFloat16) {
      compute<Float16>();
    } else if (call_.real == kBfloat16) {
      compute<Bfloat16>();
    } else if (call_.real == kFloat32) {
      compute<float>();
    } else {
      compute<double>();
    }
    return used_ > call_.scratch_bytes ? used_ : 0;
  }

 private:
  bool same_layout() const {
    const Layout &a = call_.source, &b = call_.target;
    return call_.source_index == call_.target_index && a.capacity == b.capacity &&
           (a.form & (kKindBits | kTimeMajor)) == (b.form & (kKindBits | kTimeMajor));
  }

  template <class T>
  T* take(i64 count) {
    const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(call_.scratch) + used_;
    used_ += divide_up(count * static_cast<i64>(sizeof(T)), 32) * 32;
    return reinterpret_cast<T*>(address);
  }

  Side describe(const Layout& layout, const void* index, const Side* twin) {
    Side side = twin ? *twin : Side{};
    side.kind = static_cast<Kind>(layout.form & kKindBits);
    side.time_major = layout.form & kTimeMajor;
    side.backwards = layout.form & kBackwards;
    side.batch = call_.batch;
    side.capacity = layout.capacity;
    side.index = {index, layout.index_bytes == 8};
    side.skip = layout.form & kSkips ? call_.extra : nullptr;
    if (!twin && side.kind == kOffsets) side.offsets = take<i32>(side.batch + 1);
    if (!twin && side.kind == kMask) {
      side.extents = take<Extent>(side.batch);
      side.positions = take<i32>(side.rows());
      side.steps = take<i32>(side.rows());
    }
    return side;
  }

  // Call once all scratch is taken. Says whether there is enough.
  bool prepare() {
    if (used_ > call_.scratch_bytes) return false;
    prepare(source_);
    if (!same_layout()) prepare(target_);
    return true;
  }

  void prepare(const Side& side) {
    if (side.kind == kOffsets) device_.clamp_offsets(side);
    if (side.kind == kMask && side.batch > 0) device_.index_mask(side);
  }

  void move(const void* input) {
    device_.move(RowMap{source_, target_}, call_.columns * call_.element_bytes, input,
                 call_.output, Filler{call_.fill, call_.keep != 0});
  }

  template <class T>
  void compute() {
    T* output = static_cast<T*>(call_.output);
    const Mode mode = static_cast<Mode>(call_.mode);
    if (call_.operation == kSpread) {
      spread(static_cast<const T*>(call_.input), output, mode);
    } else if (call_.operation == kSoftmax) {
      normalize<Softmax<T>>(output);
    } else if (call_.operation == kSoftmaxGradient) {
      normalize<SoftmaxGradient<T>>(output);
    } else if (mode == kMax) {
      reduce(Extreme<T, true>{output, call_.winners});
    } else if (mode == kMin) {
      reduce(Extreme<T, false>{output, call_.winners});
    } else {
      reduce(Sum<T>{output, mode});
    }
  }

  template <class T>
  void spread(const T* input, T* output, Mode mode) {
    const i64 columns = call_.columns;
    if (mode == kMax || mode == kMin) {
      if (!prepare()) return;
      device_.zero(output, target_.rows() * columns * call_.element_bytes);
      device_.per_sequence(call_.batch, columns,
                           RouteToWinners<T>{target_, call_.extra, columns, input, output});
      return;
    }
    T* divided = take<T>(call_.batch * columns);
    if (!prepare()) return;
    device_.per_sequence(call_.batch, columns, Divide<T>{target_, mode, columns, input, divided});
    move(divided);
  }

  template <class Reducer>
  bool reduce(Reducer reducer) {
    using T = typename Reducer::Element;
    Reduction<Reducer> reduction{reducer,
                                 Chunks{source_, 0},
                                 call_.columns,
                                 static_cast<const T*>(call_.input),
                                 static_cast<const T*>(call_.other),
                                 nullptr,
                                 nullptr};
    reduction.chunks.size = device_.chunk_size(reduction);
    const i64 partials = 2 * reduction.chunks.blocks() * call_.columns;
    reduction.values = take<typename Reducer::Value>(partials);
    reduction.extras = take<typename Reducer::Extra>(partials);
    if (!prepare()) return false;
    if (call_.batch > 0) device_.reduce(reduction);
    return true;
  }

  template <class Normalizer, class T>
  void normalize(T* output) {
    const i64 results = call_.batch * call_.columns;
    const Normalizer normalizer{take<Wide<T>>(results), take<Wide<T>>(results)};
    if (!reduce(normalizer)) return;
    Side results_side{};
    results_side.kind = kSingle;
    results_side.repeats = true;
    device_.apply(normalizer, RowMap{results_side, target_}, call_.columns,
                  static_cast<const T*>(call_.input), static_cast<const T*>(call_.other), output);
  }

  const Call& call_;
  Device& device_;
  Side source_, target_;
  i64 used_ = 0;
};

}  // namespace seqops
