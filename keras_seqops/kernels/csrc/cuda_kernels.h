// The CUDA kernels over data. All use blocks of kThreads along x, 64-bit addresses and no atomics.
#pragma once

#include "run.h"

namespace seqops {
namespace cuda {

constexpr int kThreads = 256;
constexpr int kInFlight = 4;                         // loads that a thread issues before using one
constexpr int kTileUnits = kThreads * kInFlight * 2;  // of output, per block
constexpr i64 kGap = INT64_MIN;

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 32 ? sizeof(T) * kCount : 32) Packet {
  T at[kCount];
};

// Spreads the rows that neighbouring threads write over the banks of shared memory.
__device__ inline int banked(int row) { return row + row / 8; }

// A block takes kTileUnits of output whatever the rows are like, and maps each of their rows once.
// For each unit, `body` gets the unit of the source that maps to it, or -1. It first only loads,
// so that no arithmetic holds up the next load, and then finishes.
template <class Unit, class Body>
__global__ void __launch_bounds__(kThreads)
    map_units(RowMap map, i64 row_units, u32 reciprocal, Body body, Unit* __restrict__ output) {
  __shared__ i64 shifts[kTileUnits + kTileUnits / 8 + 2];
  const i64 first_unit = i64{blockIdx.x} * kTileUnits, first_row = first_unit / row_units;
  const int units = static_cast<int>(
      least<i64>(kTileUnits, map.target.rows() * row_units - first_unit));
  const int head = static_cast<int>(least<i64>((first_row + 1) * row_units - first_unit, units));
  const auto row_of = [=](int unit) {
    return unit < head ? 0 : 1 + static_cast<int>(i64{unit - head} * reciprocal >> 23);
  };

  const int rows = row_of(units - 1) + 1, share = (rows + kThreads - 1) / kThreads;
  const int end = least<int>((threadIdx.x + 1) * share, rows);
  for (int row = threadIdx.x * share; row < end;) {
    const Run run = map.run_at(first_row + row);
    const int run_end = row + static_cast<int>(least<i64>(run.count, end - row));
    i64 shift = (run.source - first_row - row) * row_units;
    for (; row < run_end; ++row, shift += (run.stride - 1) * row_units) {
      shifts[banked(row)] = run.source < 0 ? kGap : shift;
    }
  }
  __syncthreads();

  for (int start = threadIdx.x; start < units; start += kThreads * kInFlight) {
    typename Body::Loaded loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int unit = start + i * kThreads;
      if (unit < units) {
        const i64 shift = shifts[banked(row_of(unit))];
        loaded[i] = body.load(first_unit + unit, shift == kGap ? -1 : first_unit + unit + shift);
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int unit = start + i * kThreads;
      if (unit < units) output[first_unit + unit] = body.finish(loaded[i]);
    }
  }
}

template <class Unit>
struct Copy {
  using Loaded = Unit;
  const Unit* input;
  Unit fill;
  bool keep;

  __device__ Unit finish(Unit unit) const { return unit; }
  __device__ Unit load(i64 unit, i64 source) const {
    if (source < 0 && keep) source = unit;
    Unit result = fill;
    if (source >= 0) result = input[source];
    return result;
  }
};

template <class Normalizer, int kCount>
struct Apply {
  using T = typename Normalizer::Element;
  using Unit = Packet<T, kCount>;
  using WideUnit = Packet<Wide<T>, kCount>;
  Normalizer normalizer;
  const Unit* input;
  const Unit* other;

  struct Loaded {
    Unit x, g;
    i64 result;
  };

  __device__ Loaded load(i64 unit, i64 result) const {
    Loaded loaded{{}, {}, result};
    if (result >= 0) loaded.x = input[unit];
    if (result >= 0 && Normalizer::kReadsOther) loaded.g = other[unit];
    return loaded;
  }

  // A sequence's results are shared by all its steps, so they come from the cache.
  __device__ Unit finish(const Loaded& loaded) const {
    const auto& [x, g, result] = loaded;
    Unit y{};
    if (result < 0) return y;
    const WideUnit first = reinterpret_cast<const WideUnit*>(normalizer.first)[result];
    const WideUnit second = reinterpret_cast<const WideUnit*>(normalizer.second)[result];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      y.at[i] =
          narrow<T>(Normalizer::apply(widen(x.at[i]), widen(g.at[i]), first.at[i], second.at[i]));
    }
    return y;
  }
};

template <class Body>
__global__ void __launch_bounds__(kThreads) per_sequence(i64 batch, i64 columns, Body body) {
  const i64 at = i64{blockIdx.x} * kThreads + threadIdx.x, b = at / columns;
  if (b < batch) body(b, at - b * columns, at - b * columns + 1);
}

// A team of threads works on one chunk and one tile of columns: `across` the packets of a row,
// and `along` time, a power of two. A block holds as many teams as fit.
struct Team {
  int across, along;
  i64 tiles;

  SEQOPS_INLINE int size() const { return across * along; }
  SEQOPS_INLINE int per_block() const { return kThreads / size(); }
};

// Reduces chunks of the input or, if kMerge, the partial results of sequences with several.
template <class Reducer, int kCount, bool kMerge>
__global__ void __launch_bounds__(kThreads) reduce(Reduction<Reducer> r, Team team, i64 items) {
  using Unit = Packet<typename Reducer::Element, kCount>;
  __shared__ typename Reducer::Value shared_values[kCount][kThreads];
  __shared__ typename Reducer::Extra shared_extras[kCount][kThreads];
  const int thread = threadIdx.x, member = thread % team.size(), lane = member / team.across;
  const i64 job = i64{blockIdx.x} * team.per_block() + thread / team.size();
  const i64 item = job / team.tiles;
  const i64 column = ((job - item * team.tiles) * team.across + member % team.across) * kCount;

  // No thread may leave before the barriers.
  bool active = thread / team.size() < team.per_block() && item < items && column < r.columns;
  Chunks::Chunk chunk{};
  if (active) chunk = r.chunks.chunk(item);
  const bool has_several = chunk.span.length > r.chunks.size;
  active = active && chunk.sequence >= 0 && (has_several || !kMerge);

  typename Reducer::Value values[kCount];
  typename Reducer::Extra extras[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) Reducer::start(values[i], extras[i]);

  if (active && kMerge) {
    for (i64 number = lane; number * r.chunks.size < chunk.span.length; number += team.along) {
      const i64 at = r.chunks.slot(chunk.sequence, number) * r.columns + column;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        Reducer::merge(values[i], extras[i], r.values[at + i], r.extras[at + i]);
      }
    }
  } else if (active) {
    for (i64 start = i64{chunk.begin} + lane; start < chunk.end; start += team.along * kInFlight) {
      Unit x[kInFlight], other[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const i64 step = start + k * team.along;
        if (step < chunk.end) {
          const i64 at = chunk.span.row(step) * r.columns + column;
          x[k] = *reinterpret_cast<const Unit*>(r.input + at);
          other[k] = Reducer::kReadsOther ? *reinterpret_cast<const Unit*>(r.other + at) : x[k];
        }
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const i64 step = start + k * team.along;
        if (step < chunk.end) {
#pragma unroll
          for (int i = 0; i < kCount; ++i) {
            Reducer::add(values[i], extras[i], widen(x[k].at[i]), widen(other[k].at[i]),
                         static_cast<i32>(step));
          }
        }
      }
    }
  }

  // Each round, the upper half of the remaining lanes hands its results to the lower half. A lane
  // writes its place once, so one barrier a round is enough.
  for (int half = team.along / 2; half > 0; half /= 2) {
    if (active && lane >= half && lane < 2 * half) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        shared_values[i][thread] = values[i];
        shared_extras[i][thread] = extras[i];
      }
    }
    __syncthreads();
    if (active && lane < half) {
      const int partner = thread + half * team.across;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        Reducer::merge(values[i], extras[i], shared_values[i][partner], shared_extras[i][partner]);
      }
    }
  }

  if (!active || lane > 0) return;
  const bool is_partial = has_several && !kMerge;
  const i64 row = is_partial ? r.chunks.slot(chunk.sequence, chunk.number) : chunk.sequence;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const i64 at = row * r.columns + column + i;
    if (is_partial) {
      r.values[at] = values[i];
      r.extras[at] = extras[i];
    } else {
      r.reducer.finish(at, values[i], extras[i], chunk.span.length);
    }
  }
}

}  // namespace cuda
}  // namespace seqops
