// The inner loops of the CPU kernels. They work on whole runs of rows, so that narrow rows cost
// no more per byte than wide ones.
#pragma once

#include "run.h"

namespace seqops {
namespace cpu {

constexpr i64 kTileColumns = 1024;  // a tile's running results stay in the first-level cache
constexpr i64 kFoldedColumns = 128;

SEQOPS_INLINE void fill(char* to, i64 bytes, i64 pattern) {
  if (pattern == 0) {
    memset(to, 0, bytes);
    return;
  }
  i64 at = 0;
  for (; at + 8 <= bytes; at += 8) memcpy(to + at, &pattern, 8);
  memcpy(to + at, &pattern, bytes - at);
}

template <i64 kBytes>
SEQOPS_INLINE void copy_fixed(char* __restrict to, const char* __restrict from, Run run) {
  if (run.stride == -1) {
    for (i64 i = 0; i < run.count; ++i) memcpy(to + i * kBytes, from - i * kBytes, kBytes);
  } else if (run.stride == 0) {
    for (i64 i = 0; i < run.count; ++i) memcpy(to + i * kBytes, from, kBytes);
  } else {
    for (i64 i = 0; i < run.count; ++i) {
      memcpy(to + i * kBytes, from + i * run.stride * kBytes, kBytes);
    }
  }
}

// Rows of kPiece to 2 * kPiece bytes, as two pieces that may overlap.
template <i64 kPiece>
SEQOPS_INLINE void copy_in_two(char* to, const char* from, Run run, i64 bytes) {
  for (i64 i = 0; i < run.count; ++i, to += bytes, from += run.stride * bytes) {
    memcpy(to, from, kPiece);
    memcpy(to + bytes - kPiece, from + bytes - kPiece, kPiece);
  }
}

SEQOPS_INLINE void copy_run(char* to, const char* from, Run run, i64 bytes) {
  if (run.stride == 1 && run.count > 1) {
    memcpy(to, from, run.count * bytes);
  } else if (bytes > 128) {
    for (i64 i = 0; i < run.count; ++i) {
      memcpy(to + i * bytes, from + i * run.stride * bytes, bytes);
    }
  } else if (bytes > 64) {
    copy_in_two<64>(to, from, run, bytes);
  } else if (bytes > 32) {
    copy_in_two<32>(to, from, run, bytes);
  } else if (bytes >= 16) {
    copy_in_two<16>(to, from, run, bytes);
  } else if (bytes > 8) {
    copy_in_two<8>(to, from, run, bytes);
  } else if (bytes == 8) {
    copy_fixed<8>(to, from, run);
  } else if (bytes > 4) {
    copy_in_two<4>(to, from, run, bytes);
  } else if (bytes == 4) {
    copy_fixed<4>(to, from, run);
  } else if (bytes == 3) {
    copy_in_two<2>(to, from, run, bytes);
  } else if (bytes == 2) {
    copy_fixed<2>(to, from, run);
  } else {
    copy_fixed<1>(to, from, run);
  }
}

SEQOPS_INLINE Extent measure(const Side& side, i64 b) {
  const unsigned char* mask = side.mask + side.base(b);
  const i64 step = side.stride();
  const i32 end = static_cast<i32>(side.capacity);
  i32 count = 0, first = 0;
  if (step == 1) {
    for (i32 position = 0; position < end; ++position) count += mask[position] != 0;
  } else {
    for (i32 position = 0; position < end; ++position) count += mask[position * step] != 0;
  }
  if (count == 0) return Extent::none();
  while (!mask[first * step]) ++first;
  // Most rows have no holes, and then the last step is where the count says.
  i32 last = first + count - 1, seen = 0;
  for (i32 position = first; position <= last; ++position) seen += mask[position * step] != 0;
  if (seen < count) {
    last = end - 1;
    while (!mask[last * step]) --last;
  }
  return {count, first, last};
}

SEQOPS_INLINE void tabulate(const Side& side, i64 b) {
  for (i32 position = 0, step = 0; position < side.capacity; ++position) {
    const bool here = side.valid(b, position);
    side.steps[b * side.capacity + position] = here ? step : -1;
    if (here) side.positions[b * side.capacity + step++] = position;
  }
}

struct MoveRows {
  RowMap map;
  i64 row_bytes;
  const char* input;
  char* output;
  Filler filler;

  SEQOPS_INLINE void operator()(i64 row, i64 end) const {
    const RowMap rows = map;  // a local copy need not be read again after each store
    if (rows.target.kind == kSingle && !rows.source.skip.data && !rows.target.skip.data) {
      return pick_ends(rows.source, row, end);
    }
    while (row < end) {
      Run run = rows.run_at(row);
      run.count = least(run.count, end - row);
      if (run.source < 0 && filler.keep) run = {row, 1, run.count};
      char* to = output + row * row_bytes;
      if (run.source < 0) {
        fill(to, run.count * row_bytes, filler.pattern);
      } else {
        copy_run(to, input + run.source * row_bytes, run, row_bytes);
      }
      row += run.count;
    }
  }

  // First and last wait for memory at every row. In a short loop, those waits overlap.
  SEQOPS_INLINE void pick_ends(const Side& source, i64 b, i64 end) const {
    constexpr i64 kAhead = 32;
    for (i64 picked[kAhead]; b < end;) {
      const i64 count = least(kAhead, end - b);
      for (i64 i = 0; i < count; ++i) {
        const Span span = source.span(b + i);
        picked[i] = span.length ? span.row(source.backwards ? span.length - 1 : 0) : -1;
        __builtin_prefetch(input + most<i64>(picked[i], 0) * row_bytes);
      }
      for (i64 i = 0; i < count; ++i, ++b) {
        if (picked[i] < 0) {
          fill(output + b * row_bytes, row_bytes, filler.pattern);
        } else {
          copy_run(output + b * row_bytes, input + picked[i] * row_bytes, {0, 0, 1}, row_bytes);
        }
      }
    }
  }
};

// How many adjacent narrow rows to treat as one wide row: a power of two.
SEQOPS_INLINE i64 fold_for(i64 columns, i64 steps) {
  i64 fold = 1;
  while (2 * fold * columns <= kFoldedColumns && 4 * fold <= steps) fold *= 2;
  return fold;
}

// The running results of some columns of one sequence.
template <class Reducer>
struct Tile {
  using T = typename Reducer::Element;
  using Value = typename Reducer::Value;
  using Extra = typename Reducer::Extra;
  alignas(64) Value values[kTileColumns];
  alignas(64) Extra extras[kTileColumns];

  SEQOPS_INLINE void start(i64 width) {
    for (i64 i = 0; i < width; ++i) Reducer::start(values[i], extras[i]);
  }

  template <class StepOf>
  SEQOPS_INLINE void add(const T* __restrict x, const T* __restrict other, i64 width, StepOf step) {
#pragma GCC ivdep
    for (i64 i = 0; i < width; ++i) {
      Reducer::add(values[i], extras[i], widen(x[i]), widen(other[i]), step(i));
    }
  }

  SEQOPS_INLINE void merge(const Value* other_values, const Extra* other_extras, i64 width) {
#pragma GCC ivdep
    for (i64 i = 0; i < width; ++i) {
      Reducer::merge(values[i], extras[i], other_values[i], other_extras[i]);
    }
  }

  SEQOPS_INLINE void finish(Reducer reducer, i64 at, i64 width, i32 length) {
#pragma GCC ivdep
    for (i64 i = 0; i < width; ++i) reducer.finish(at + i, values[i], extras[i], length);
  }
};

// A job is one chunk and one tile of columns.
template <class Reducer>
struct ReduceChunks {
  Reduction<Reducer> r;
  i64 tiles;

  SEQOPS_INLINE void operator()(i64 job, i64 end) const {
    Tile<Reducer> tile;
    i32 row_in_fold[kFoldedColumns];
    for (i32 i = 0; i < kFoldedColumns; ++i) row_in_fold[i] = static_cast<i32>(i / r.columns);
    const auto* other = Reducer::kReadsOther ? r.other : r.input;
    for (; job < end; ++job) {
      const i64 item = tiles == 1 ? job : job / tiles;
      const Chunks::Chunk chunk = r.chunks.chunk(item);
      if (chunk.sequence < 0) continue;
      const Span& span = chunk.span;
      const i64 column = (job - item * tiles) * kTileColumns;
      const i64 width = least(kTileColumns, r.columns - column);
      const bool adjacent = span.stride == 1 && !span.positions;
      i64 fold = adjacent ? fold_for(r.columns, chunk.end - chunk.begin) : 1;
      tile.start(fold * width);
      for (i64 step = chunk.begin; step < chunk.end; step += fold) {
        const i64 at = span.row(step) * r.columns + column;
        const i32 first = static_cast<i32>(step);
        if (fold == 1) {
          tile.add(r.input + at, other + at, width, [=](i64) { return first; });
        } else {
          tile.add(r.input + at, other + at, least(fold, chunk.end - step) * width,
                   [&](i64 i) { return first + row_in_fold[i]; });
        }
      }
      while (fold /= 2) {
        tile.merge(tile.values + fold * width, tile.extras + fold * width, fold * width);
      }
      if (span.length <= r.chunks.size) {
        tile.finish(r.reducer, chunk.sequence * r.columns + column, width, span.length);
      } else {
        const i64 at = r.chunks.slot(chunk.sequence, chunk.number) * r.columns + column;
        memcpy(r.values + at, tile.values, width * sizeof tile.values[0]);
        memcpy(r.extras + at, tile.extras, width * sizeof tile.extras[0]);
      }
    }
  }
};

template <class Reducer>
struct MergeChunks {
  Reduction<Reducer> r;

  SEQOPS_INLINE void operator()(i64 b, i64 end) const {
    Tile<Reducer> tile;
    for (; b < end; ++b) {
      const i32 length = r.chunks.side.span(b).length;
      if (length <= r.chunks.size) continue;
      for (i64 column = 0; column < r.columns; column += kTileColumns) {
        const i64 width = least(kTileColumns, r.columns - column);
        tile.start(width);
        for (i64 number = 0; number * r.chunks.size < length; ++number) {
          const i64 at = r.chunks.slot(b, number) * r.columns + column;
          tile.merge(r.values + at, r.extras + at, width);
        }
        tile.finish(r.reducer, b * r.columns + column, width, length);
      }
    }
  }
};

template <class Normalizer>
struct ApplyRows {
  using T = typename Normalizer::Element;
  using Value = typename Normalizer::Value;
  Normalizer normalizer;
  RowMap map;  // from a row to its sequence
  i64 columns;
  const T* input;
  const T* other;
  T* output;

  SEQOPS_INLINE void apply(i64 at, i64 width, const Value* first, const Value* second) const {
    const T* x = input + at;
    const T* g = Normalizer::kReadsOther ? other + at : x;
    T* y = output + at;
#pragma GCC ivdep
    for (i64 i = 0; i < width; ++i) {
      y[i] = narrow<T>(Normalizer::apply(widen(x[i]), widen(g[i]), first[i], second[i]));
    }
  }

  SEQOPS_INLINE void operator()(i64 row, i64 end) const {
    alignas(64) Value folded_first[kFoldedColumns], folded_second[kFoldedColumns];
    while (row < end) {
      const Run run = map.run_at(row);
      const i64 count = least(run.count, end - row);
      if (run.source < 0) {
        memset(output + row * columns, 0, count * columns * sizeof(T));
      } else {
        const Value* first = normalizer.first + run.source * columns;
        const Value* second = normalizer.second + run.source * columns;
        const i64 fold = fold_for(columns, count);
        if (fold > 1) {
          for (i64 i = 0, column = 0; i < fold * columns; ++i) {
            folded_first[i] = first[column];
            folded_second[i] = second[column];
            column = column + 1 == columns ? 0 : column + 1;
          }
          first = folded_first, second = folded_second;
        }
        for (i64 i = 0; i < count; i += fold) {
          apply((row + i) * columns, least(fold, count - i) * columns, first, second);
        }
      }
      row += count;
    }
  }
};

}  // namespace cpu
}  // namespace seqops
