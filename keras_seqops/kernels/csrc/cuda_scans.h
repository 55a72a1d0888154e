// The small CUDA passes over offsets and masks. Neighbouring threads read neighbouring entries.
#pragma once

#include "cuda_kernels.h"

namespace seqops {
namespace cuda {

constexpr int kLanes = 32, kWarps = kThreads / kLanes;
constexpr unsigned kAllLanes = 0xffffffffu;
constexpr i64 kScanTile = kThreads * kInFlight;

// Returns the largest `value`, none negative, up to this thread, and sets `total` to the block's.
__device__ inline i32 scan_block(i32 value, i32& total) {
  __shared__ i32 of_warps[kWarps];
  const int warp = threadIdx.x / kLanes;
  // A lane with no partner gets its own value back, which changes nothing.
  for (int reach = 1; reach < kLanes; reach *= 2) {
    value = most(value, __shfl_up_sync(kAllLanes, value, reach));
  }
  if (threadIdx.x % kLanes == kLanes - 1) of_warps[warp] = value;
  __syncthreads();
  total = 0;
  for (int i = 0; i < kWarps; ++i) {
    if (i < warp) value = most(value, of_warps[i]);
    total = most(total, of_warps[i]);
  }
  __syncthreads();
  return value;
}

// A block for each tile but the last.
__global__ void __launch_bounds__(kThreads) tile_maxima(Counts input, i64 limit, i32* maxima) {
  i32 value = 0, total;
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    value = most(value, input.at(blockIdx.x * kScanTile + i * kThreads + threadIdx.x, limit));
  }
  scan_block(value, total);
  if (threadIdx.x == 0) maxima[blockIdx.x] = total;
}

// A block for each tile.
__global__ void __launch_bounds__(kThreads)
    scan_tiles(Counts input, i64 count, i64 limit, const i32* maxima, i32* output) {
  const i64 first = blockIdx.x * kScanTile;
  i32 values[kInFlight], reached = 0;
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const i64 at = first + i * kThreads + threadIdx.x;
    values[i] = at < count ? input.at(at, limit) : 0;
  }
  if (blockIdx.x > 0) {
    i32 earlier = 0;
    for (i64 i = threadIdx.x; i < blockIdx.x; i += kThreads) earlier = most(earlier, maxima[i]);
    scan_block(earlier, reached);
  }
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    if (first + i * kThreads >= count) break;
    const i64 at = first + i * kThreads + threadIdx.x;
    const i32 scanned = scan_block(most(values[i], reached), reached);
    if (at < count) output[at] = scanned;
  }
}

// Calls visit(position, votes) for each 32 positions of a mask's row, with a bit set if valid.
template <class Visit>
__device__ void ballot_steps(const Side& side, i64 b, Visit visit) {
  for (i64 start = 0; start < side.capacity; start += kLanes * kInFlight) {
    bool here[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const i64 position = start + i * kLanes + threadIdx.x % kLanes;
      here[i] = position < side.capacity && side.valid(b, position);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const i64 position = start + i * kLanes;
      if (position < side.capacity) visit(position, __ballot_sync(kAllLanes, here[i]));
    }
  }
}

// A warp for each sequence, so there is no barrier.
__global__ void __launch_bounds__(kThreads) index_mask(Side side) {
  const i64 b = i64{blockIdx.x} * kWarps + threadIdx.x / kLanes;
  if (b >= side.batch) return;
  const int lane = threadIdx.x % kLanes;
  Extent extent = Extent::none();
  ballot_steps(side, b, [&](i64 start, unsigned votes) {
    if (votes == 0) return;
    extent.count += __popc(votes);
    extent.first = least(extent.first, static_cast<i32>(start + __ffs(votes) - 1));
    extent.last = static_cast<i32>(start + kLanes - 1 - __clz(votes));
  });
  if (lane == 0) side.extents[b] = extent;
  if (!extent.has_holes()) return;
  i32 before = 0;
  ballot_steps(side, b, [&](i64 start, unsigned votes) {
    const bool here = votes >> lane & 1;
    const i32 step = before + __popc(votes & ((1u << lane) - 1));
    const i64 position = start + lane;
    if (position < side.capacity) side.steps[b * side.capacity + position] = here ? step : -1;
    if (here) side.positions[b * side.capacity + step] = static_cast<i32>(position);
    before += __popc(votes);
  });
}

}  // namespace cuda
}  // namespace seqops
