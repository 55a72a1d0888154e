// The CUDA kernels. All use blocks of kThreads along x, 64-bit addresses and no atomics.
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

// Joins the values of all threads. Returns the join of those before this one, and sets `total`.
template <class T, class Join>
__device__ T scan_block(T value, T neutral, T& total, Join join) {
  __shared__ T values[kThreads];
  const int thread = threadIdx.x;
  values[thread] = value;
  __syncthreads();
  for (int reach = 1; reach < kThreads; reach *= 2) {
    if (thread >= reach) value = join(values[thread - reach], value);
    __syncthreads();
    values[thread] = value;
    __syncthreads();
  }
  total = values[kThreads - 1];
  return thread > 0 ? values[thread - 1] : neutral;
}

// One block.
__global__ void __launch_bounds__(kThreads) clamp_offsets(Side side) {
  const i64 count = side.batch + 1, share = divide_up(count, kThreads);
  const i64 begin = least(threadIdx.x * share, count), end = least(begin + share, count);
  i32 reached = 0, total;
  for (i64 i = begin; i < end; ++i) reached = most(reached, side.index.at(i, side.capacity));
  reached = scan_block(reached, 0, total, [](i32 a, i32 b) { return most(a, b); });
  for (i64 i = begin; i < end; ++i) {
    side.offsets[i] = reached = most(reached, side.index.at(i, side.capacity));
  }
}

// A block for each sequence.
__global__ void __launch_bounds__(kThreads) index_mask(Side side) {
  const i64 b = blockIdx.x, share = divide_up(side.capacity, kThreads);
  const i32 begin = static_cast<i32>(least(threadIdx.x * share, side.capacity));
  const i32 end = static_cast<i32>(least(begin + share, side.capacity));
  Extent whole;
  const Extent before = scan_block(side.measure(b, begin, end), Extent::none(), whole,
                                   [](Extent x, Extent y) { return x + y; });
  if (threadIdx.x == 0) side.extents[b] = whole;
  if (whole.has_holes()) side.tabulate(b, begin, end, before.count);
}

// Spreads the rows that neighbouring threads write over the banks of shared memory.
__device__ inline int banked(int row) { return row + row / 8; }

// Writes output[unit] = body(unit, the unit of the source that maps to it, or -1). A block takes
// kTileUnits of output whatever the rows are like, and maps each of their rows once.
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
    Unit results[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int unit = start + i * kThreads;
      if (unit < units) {
        const i64 shift = shifts[banked(row_of(unit))];
        results[i] = body(first_unit + unit, shift == kGap ? -1 : first_unit + unit + shift);
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (start + i * kThreads < units) output[first_unit + start + i * kThreads] = results[i];
    }
  }
}

template <class Unit>
struct Copy {
  const Unit* input;
  Unit fill;
  bool keep;

  __device__ Unit operator()(i64 unit, i64 source) const {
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
  using Results = Packet<Wide<T>, kCount>;
  Normalizer normalizer;
  const Unit* input;
  const Unit* other;

  __device__ Unit operator()(i64 unit, i64 result) const {
    Unit y{};
    if (result < 0) return y;
    const Unit x = input[unit], g = Normalizer::kReadsOther ? other[unit] : x;
    const Results first = reinterpret_cast<const Results*>(normalizer.first)[result];
    const Results second = reinterpret_cast<const Results*>(normalizer.second)[result];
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
