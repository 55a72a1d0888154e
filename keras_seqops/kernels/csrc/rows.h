// Which input row each output row comes from. Shared by the CPU and CUDA kernels.
#pragma once

#include "seqops.h"

#ifdef __CUDACC__
#define SEQOPS_INLINE __host__ __device__ __forceinline__
#else
#define SEQOPS_INLINE inline __attribute__((always_inline))
#endif

namespace seqops {

constexpr i32 kMaxI32 = 0x7fffffff;

template <class T>
SEQOPS_INLINE T least(T a, T b) {
  return b < a ? b : a;
}

template <class T>
SEQOPS_INLINE T most(T a, T b) {
  return a < b ? b : a;
}

SEQOPS_INLINE i64 divide_up(i64 a, i64 b) { return (a + b - 1) / b; }

// Integers as the user gave them.
struct Counts : Integers {
  SEQOPS_INLINE i64 raw(i64 i) const {
    return wide ? static_cast<const i64*>(data)[i] : static_cast<const i32*>(data)[i];
  }
  SEQOPS_INLINE i32 at(i64 i, i64 limit) const {
    return static_cast<i32>(most<i64>(0, least(raw(i), limit)));
  }
};

// The valid steps in a mask's row.
struct Extent {
  i32 count, first, last;

  static SEQOPS_INLINE Extent none() { return {0, kMaxI32, -1}; }
  SEQOPS_INLINE bool has_holes() const { return count > 0 && last - first + 1 != count; }
};

// The rows of one sequence.
struct Span {
  i64 base, stride;
  i32 first, length;     // the position of step 0, and the number of steps
  const i32* positions;  // the position of each step, if there are holes
  const i32* steps;      // and the step at each position, or -1

  SEQOPS_INLINE i64 row(i64 step) const {
    return base + (positions ? positions[step] : first + step) * stride;
  }
};

// A row's sequence (-1 for none) and position, and how many rows from it on share the sequence.
struct Place {
  i64 sequence, position, room;
};

// A Layout, ready for use.
struct Side {
  Kind kind;
  bool time_major, backwards;
  bool repeats;  // a single row stands for every step
  i64 batch, capacity;
  Counts index;  // the lengths, offsets or table
  const unsigned char* mask;
  Counts skip;
  Counts unrepaired;  // offsets that may fall; `index` then reads `repaired`
  // In scratch, written before use.
  i32* repaired;
  Extent* extents;
  i32* positions;
  i32* steps;

  SEQOPS_INLINE bool padded() const { return kind <= kMask; }
  SEQOPS_INLINE i64 rows() const { return padded() ? batch * capacity : capacity; }
  SEQOPS_INLINE i64 base(i64 b) const { return time_major ? b : b * capacity; }
  SEQOPS_INLINE i64 stride() const { return time_major ? batch : 1; }
  SEQOPS_INLINE i32 offset(i64 b) const { return index.at(b, capacity); }
  SEQOPS_INLINE i64 skipped(i64 b) const { return skip.data ? skip.at(b, kMaxI32) : 0; }

  SEQOPS_INLINE Span span(i64 b) const {
    if (kind == kSingle) return {b, 0, 0, repeats ? kMaxI32 : 1, nullptr, nullptr};
    if (kind == kOffsets) {
      return {offset(b), 1, 0, most(offset(b + 1) - offset(b), 0), nullptr, nullptr};
    }
    Span span{base(b), stride(), 0, static_cast<i32>(capacity), nullptr, nullptr};
    if (kind == kLengths) span.length = index.at(b, capacity);
    if (kind == kMask) {
      const Extent extent = extents[b];
      span.length = extent.count;
      span.first = extent.count ? extent.first : 0;
      if (extent.has_holes()) {
        span.positions = positions + b * capacity;
        span.steps = steps + b * capacity;
      }
    }
    return span;
  }

  // There are fewer than 2**31 rows, and 32-bit division is several times faster.
  SEQOPS_INLINE Place place(i64 row) const {
    if (kind == kSingle) return {row, 0, 1};
    if (kind == kOffsets) {
      if (row < offset(0)) return {-1, 0, offset(0) - row};
      if (row >= offset(batch)) return {-1, 0, capacity - row};
      i64 low = 0, high = batch;
      while (high - low > 1) {
        const i64 middle = (low + high) / 2;
        const bool reached = offset(middle) <= row;
        low = reached ? middle : low;
        high = reached ? high : middle;
      }
      return {low, row - offset(low), offset(high) - row};
    }
    const i64 inner_size = time_major ? batch : capacity;
    const i64 outer = static_cast<unsigned>(row) / static_cast<unsigned>(inner_size);
    const i64 inner = row - outer * inner_size;
    return time_major ? Place{inner, outer, 1} : Place{outer, inner, capacity - inner};
  }

  SEQOPS_INLINE bool valid(i64 b, i64 position) const {
    return mask[base(b) + position * stride()] != 0;
  }
};

// `count` output rows, of which the i-th is input row `source + i * stride`; or a gap.
struct Run {
  i64 source, stride, count;

  static SEQOPS_INLINE Run gap(i64 count) { return {-1, 0, count}; }
};

// Step k of the source goes to step k of the target, each counted as its side says.
struct RowMap {
  Side source, target;

  SEQOPS_INLINE Run run_at(i64 row) const {
    if (target.kind == kTable) {
      const i64 partner = target.index.raw(row);
      return partner < 0 || partner >= source.capacity ? Run::gap(1) : Run{partner, 0, 1};
    }
    const Place place = target.place(row);
    if (place.sequence < 0) return Run::gap(place.room);
    const Span from = source.span(place.sequence), to = target.span(place.sequence);
    const i64 from_skip = source.skipped(place.sequence), to_skip = target.skipped(place.sequence);
    const i64 count = least(from.length - from_skip, to.length - to_skip);
    if (count <= 0) return Run::gap(place.room);

    const i64 step = to.steps ? to.steps[place.position] : place.position - to.first;
    const i64 k = step - (target.backwards ? to.length - to_skip - count : to_skip);
    if (k >= count) return Run::gap(place.room);
    if (k < 0) return Run::gap(to.steps ? 1 : least(-k, place.room));

    const bool mirrored = source.backwards != target.backwards;
    const i64 first = source.backwards ? from.length - from_skip - count : from_skip;
    return {from.row(first + (mirrored ? count - 1 - k : k)), mirrored ? -from.stride : from.stride,
            to.steps || from.positions ? 1 : least(count - k, place.room)};
  }
};

// Cuts sequences into chunks of at most `size` steps, so that one long sequence is shared among
// workers. Item b below the batch is the first chunk of sequence b. Item batch + q is the later
// chunk, if any, that starts in the q-th block of `size` rows; there cannot be two.
struct Chunks {
  Side side;
  i64 size;

  struct Chunk {
    i64 sequence;  // -1 if the item is no chunk
    i64 number;
    i32 begin, end;
    Span span;
  };

  SEQOPS_INLINE i64 blocks() const {
    return side.capacity > size ? divide_up(side.rows(), size) : 0;
  }

  SEQOPS_INLINE i64 origin(i64 b) const {
    return side.padded() ? b * side.capacity : side.offset(b);
  }

  SEQOPS_INLINE Chunk chunk(i64 item) const {
    i64 b = item, number = 0;
    if (item >= side.batch) {
      const i64 row = (item - side.batch) * size;
      b = side.padded() ? row / side.capacity : side.place(row).sequence;
      if (b < 0 || row == origin(b)) return {-1, 0, 0, 0, {}};
      number = divide_up(row - origin(b), size);
    }
    const Span span = side.span(b);
    if (number > 0 && number * size >= span.length) return {-1, 0, 0, 0, {}};
    const i64 end = least<i64>((number + 1) * size, span.length);
    return {b, number, static_cast<i32>(number * size), static_cast<i32>(end), span};
  }

  // Where a chunk of a sequence with several keeps its partial result: below 2 * blocks().
  SEQOPS_INLINE i64 slot(i64 b, i64 number) const {
    return 2 * (origin(b) / size + number) + (number == 0);
  }
};

}  // namespace seqops
