// The CPU device: shares the loops of cpu_loops.h among the caller's threads.
#include "cpu_loops.h"

namespace seqops {
namespace cpu {
namespace {

constexpr i64 kTaskBytes = 128 << 10;
constexpr i64 kMinTasks = 4;  // fewer are not worth waking a thread
constexpr i64 kMaxTasks = 256;
constexpr i64 kChunkSteps = 1024;

// The library may run on another machine than the one that built it, so it holds both forms.
// They round alike: the build turns off fused multiply-add.
#ifdef __x86_64__
template <class Loop>
__attribute__((target("avx2"), flatten)) void run_with_avx2(const Loop& loop, i64 begin, i64 end) {
  loop(begin, end);
}
#endif

template <class Loop>
void run_loop(const Loop& loop, i64 begin, i64 end) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return run_with_avx2(loop, begin, end);
#endif
  loop(begin, end);
}

class Device {
 public:
  explicit Device(const Context* context) : context_(context) {}

  int error() const { return 0; }

  static i64 scan_partials(i64) { return 0; }

  void running_max(Counts input, i64 count, i64 limit, i32*, i32* output) {
    i32 reached = 0;
    for (i64 i = 0; i < count; ++i) output[i] = reached = most(reached, input.at(i, limit));
  }

  void index_mask(const Side& side) {
    share(0, side.batch, side.rows(), [&](i64 b, i64 end) {
      for (; b < end; ++b) {
        side.extents[b] = measure(side, b);
        if (side.extents[b].has_holes()) tabulate(side, b);
      }
    });
  }

  void move(const RowMap& map, i64 row_bytes, const void* input, void* output, Filler filler) {
    const i64 rows = map.target.rows();
    share(0, rows, rows * row_bytes,
          MoveRows{map, row_bytes, static_cast<const char*>(input), static_cast<char*>(output),
                   filler});
  }

  void zero(void* output, i64 bytes) {
    share(0, bytes, bytes, [=](i64 at, i64 end) {
      memset(static_cast<char*>(output) + at, 0, end - at);
    });
  }

  template <class Body>
  void per_sequence(i64 batch, i64 columns, const Body& body) {
    share(0, batch, batch * columns * 8, [&](i64 b, i64 end) {
      for (; b < end; ++b) body(b, 0, columns);
    });
  }

  template <class Reducer>
  i64 chunk_size(const Reduction<Reducer>&) const {
    return kChunkSteps;
  }

  template <class Reducer>
  void reduce(const Reduction<Reducer>& r) {
    const i64 tiles = divide_up(r.columns, kTileColumns), batch = r.chunks.side.batch;
    const i64 bytes = (r.chunks.side.rows() + batch) * r.columns * 4, blocks = r.chunks.blocks();
    const ReduceChunks<Reducer> loop{r, tiles};
    share(0, batch * tiles, bytes, loop);
    if (blocks == 0) return;
    share(batch * tiles, (batch + blocks) * tiles, bytes, loop);
    share(0, batch, blocks * r.columns * 8, MergeChunks<Reducer>{r});
  }

  template <class Normalizer, class T>
  void apply(Normalizer normalizer, const RowMap& map, i64 columns, const T* input, const T* other,
             T* output) {
    const i64 rows = map.target.rows();
    share(0, rows, rows * columns * 8,
          ApplyRows<Normalizer>{normalizer, map, columns, input, other, output});
  }

 private:
  // Runs `loop` over begin..end, in as many parts as its `bytes` of work are worth.
  template <class Loop>
  void share(i64 begin, i64 end, i64 bytes, const Loop& loop) {
    struct Parts {
      const Loop& loop;
      i64 begin, size, count;
    } parts{loop, begin, end - begin, least(least(bytes / kTaskBytes, end - begin), kMaxTasks)};
    if (bytes < kMinTasks * kTaskBytes || parts.count < 2 || !context_->parallel) {
      return run_loop(loop, begin, end);
    }
    const auto task = [](void* argument, i64 part) {
      const Parts& p = *static_cast<Parts*>(argument);
      run_loop(p.loop, p.begin + p.size * part / p.count, p.begin + p.size * (part + 1) / p.count);
    };
    context_->parallel(context_, parts.count, task, &parts);
  }

  const Context* context_;
};

}  // namespace
}  // namespace cpu
}  // namespace seqops

#define SEQOPS_DEFINE(Call, name) SEQOPS_DEFINE_ON(cpu, Call, name)
SEQOPS_FAMILIES(SEQOPS_DEFINE)

seqops::i64 seqops_cpu_calls() {
  using namespace seqops;
  return calls<cpu::Device> + calls<Attention> + calls<Recurrence>;
}
