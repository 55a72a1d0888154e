// The arithmetic of pooling and softmax, an element at a time. Shared by CPU and CUDA.
//
// A reducer keeps a `value` and an `extra` for each column. It has `start`, `add` (one step, in
// rising order), `merge` (another partial result, in any order) and `finish`.
#pragma once

#include "reals.h"

namespace seqops {

template <class A>
SEQOPS_INLINE A divisor(Mode mode, i32 length) {
  const A count = static_cast<A>(most(length, 1));
  return mode == kSum ? A{1} : mode == kMean ? count : static_cast<A>(sqrt(double{count}));
}

template <class T>
struct Sum {
  using Element = T;
  using Value = Wide<T>;
  using Extra = i32;
  static constexpr bool kReadsOther = false;
  T* output;
  Mode mode;

  static SEQOPS_INLINE void start(Value& sum, Extra& unused) { sum = 0, unused = 0; }
  static SEQOPS_INLINE void add(Value& sum, Extra&, Value x, Value, i32) { sum += x; }
  static SEQOPS_INLINE void merge(Value& sum, Extra&, Value other, Extra) { sum += other; }
  SEQOPS_INLINE void finish(i64 at, Value sum, Extra, i32 length) const {
    output[at] = narrow<T>(sum / divisor<Value>(mode, length));
  }
};

// The first NaN wins, or else the first of the best.
template <class T, bool kLargest>
struct Extreme {
  using Element = T;
  using Value = Wide<T>;
  using Extra = i32;  // the winning step
  static constexpr bool kReadsOther = false;
  T* output;
  i32* winners;

  static SEQOPS_INLINE bool beats(Value a, Value b) {
    return !(kLargest ? a <= b : a >= b) & (b == b);
  }
  static SEQOPS_INLINE void start(Value& best, Extra& winner) { best = 0, winner = kMaxI32; }
  static SEQOPS_INLINE void add(Value& best, Extra& winner, Value x, Value, i32 step) {
    const bool wins = (winner == kMaxI32) | beats(x, best);
    best = wins ? x : best;
    winner = wins ? step : winner;
  }
  static SEQOPS_INLINE void merge(Value& best, Extra& winner, Value x, Extra step) {
    const bool better = beats(x, best) | (!beats(best, x) & (step < winner));
    const bool wins = (winner == kMaxI32) | ((step != kMaxI32) & better);
    best = wins ? x : best;
    winner = wins ? step : winner;
  }
  SEQOPS_INLINE void finish(i64 at, Value best, Extra winner, i32) const {
    output[at] = narrow<T>(best);
    winners[at] = winner;
  }
};

template <class T>
struct Exponentials {
  using Element = T;
  using Value = Wide<T>;  // the largest logit
  using Extra = Wide<T>;  // the sum of exp(logit - largest)
  static constexpr bool kReadsOther = false;

  static SEQOPS_INLINE void start(Value& peak, Extra& sum) { peak = -largest(Value{}), sum = 0; }
  static SEQOPS_INLINE void add(Value& peak, Extra& sum, Value x, Value, i32) {
    merge(peak, sum, finite(x), 1);
  }
  static SEQOPS_INLINE void merge(Value& peak, Extra& sum, Value other_peak, Extra other_sum) {
    const bool rises = other_peak > peak;
    const Value scale = decay(-std::fabs(other_peak - peak));
    sum = (rises ? sum : other_sum) * scale + (rises ? other_sum : sum);
    peak = rises ? other_peak : peak;
  }
};

template <class T>
struct Logsumexp : Exponentials<T> {
  T* output;

  SEQOPS_INLINE void finish(i64 at, Wide<T> peak, Wide<T> sum, i32 length) const {
    output[at] = narrow<T>(length ? unbounded(peak) + std::log(sum) : 0);
  }
};

// A normalizer is a reducer whose two results then rescale each step of their sequence, in `apply`.
template <class T>
struct Results {
  Wide<T>* first;
  Wide<T>* second;
};

template <class T>
struct Weights : Exponentials<T>, Results<T> {
  using A = Wide<T>;

  SEQOPS_INLINE void finish(i64 at, A peak, A sum, i32) const {
    this->first[at] = peak;
    this->second[at] = 1 / sum;
  }
  static SEQOPS_INLINE A apply(A x, A, A peak, A scale) { return decay(finite(x) - peak) * scale; }
};

template <class T>
struct LogWeights : Exponentials<T>, Results<T> {
  using A = Wide<T>;

  SEQOPS_INLINE void finish(i64 at, A peak, A sum, i32) const {
    this->first[at] = peak;
    this->second[at] = std::log(sum);
  }
  static SEQOPS_INLINE A apply(A x, A, A peak, A log_sum) {
    return unbounded(finite(x) - peak - log_sum);
  }
};

// A sum over the outputs `y` of a softmax and their cotangents `g`.
template <class T>
struct CotangentSum : Results<T> {
  using Element = T;
  using Value = Wide<T>;
  using Extra = i32;
  static constexpr bool kReadsOther = true;

  static SEQOPS_INLINE void start(Value& sum, Extra& unused) { sum = 0, unused = 0; }
  static SEQOPS_INLINE void merge(Value& sum, Extra&, Value other, Extra) { sum += other; }
  SEQOPS_INLINE void finish(i64 at, Value sum, Extra, i32) const {
    this->first[at] = this->second[at] = sum;
  }
};

template <class T>
struct WeightsGradient : CotangentSum<T> {
  using A = Wide<T>;

  static SEQOPS_INLINE void add(A& dot, i32&, A y, A g, i32) { dot += y * g; }
  static SEQOPS_INLINE A apply(A y, A g, A dot, A) { return y * (g - dot); }
};

template <class T>
struct LogWeightsGradient : CotangentSum<T> {
  using A = Wide<T>;

  static SEQOPS_INLINE void add(A& sum, i32&, A, A g, i32) { sum += g; }
  static SEQOPS_INLINE A apply(A y, A g, A sum, A) { return g - decay(y) * sum; }
};

// The two steps of a pool's gradient that are no move. Each works on some columns of sequence b.
template <class T>
struct Divide {
  Side side;
  Mode mode;
  i64 columns;
  const T* input;
  T* output;

  SEQOPS_INLINE void operator()(i64 b, i64 begin, i64 end) const {
    const Wide<T> by = divisor<Wide<T>>(mode, side.span(b).length);
    for (i64 at = b * columns + begin; at < b * columns + end; ++at) {
      output[at] = narrow<T>(widen(input[at]) / by);
    }
  }
};

template <class T>
struct RouteToWinners {
  Side side;
  const i32* winners;
  i64 columns;
  const T* input;
  T* output;

  SEQOPS_INLINE void operator()(i64 b, i64 begin, i64 end) const {
    const Span span = side.span(b);
    for (i64 column = begin; column < end; ++column) {
      const i32 step = winners[b * columns + column];
      if (step >= 0 && step < span.length) {
        output[span.row(step) * columns + column] = input[b * columns + column];
      }
    }
  }
};

// The input of a reduction, and room for the partial results of sequences with several chunks.
template <class Reducer>
struct Reduction {
  Reducer reducer;
  Chunks chunks;
  i64 columns;
  const typename Reducer::Element* input;
  const typename Reducer::Element* other;
  typename Reducer::Value* values;
  typename Reducer::Extra* extras;
};

}  // namespace seqops
