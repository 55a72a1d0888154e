// The CUDA device: picks the widest unit that sizes and alignment allow, and launches. It never
// allocates or waits, so it can be captured in a CUDA graph.
#include <cuda_runtime.h>

#include "cuda_kernels.h"
#include "cuda_scans.h"

namespace seqops {
namespace cuda {
namespace {

// The largest power of two, up to 16, that divides a row's size and every address.
i64 unit_bytes(i64 row_bytes, const void* a, const void* b, const void* c = nullptr) {
  const auto bits = [](const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); };
  const std::uintptr_t all = row_bytes | bits(a) | bits(b) | bits(c) | 16;
  return all & -all;
}

class Device {
 public:
  explicit Device(const Context* context)
      : stream_(static_cast<cudaStream_t>(context ? context->stream : nullptr)) {}

  int error() const { return error_; }

  static i64 scan_partials(i64 count) { return divide_up(count, kScanTile); }

  void running_max(Counts input, i64 count, i64 limit, i32* partials, i32* output) {
    const i64 tiles = scan_partials(count);
    launch(tile_maxima, tiles - 1, input, limit, partials);
    launch(scan_tiles, tiles, input, count, limit, static_cast<const i32*>(partials), output);
  }

  void index_mask(const Side& side) {
    launch(cuda::index_mask, divide_up(side.batch, kWarps), side);
  }

  void move(const RowMap& map, i64 row_bytes, const void* input, void* output, Filler filler) {
    switch (unit_bytes(row_bytes, input, output)) {
      case 16:
        return move_as<Packet<u32, 4>>(map, row_bytes, input, output, filler);
      case 8:
        return move_as<Packet<u32, 2>>(map, row_bytes, input, output, filler);
      case 4:
        return move_as<u32>(map, row_bytes, input, output, filler);
      case 2:
        return move_as<u16>(map, row_bytes, input, output, filler);
      default:
        return move_as<unsigned char>(map, row_bytes, input, output, filler);
    }
  }

  void zero(void* output, i64 bytes) {
    if (error_ == cudaSuccess) error_ = cudaMemsetAsync(output, 0, bytes, stream_);
  }

  template <class Body>
  void per_sequence(i64 batch, i64 columns, const Body& body) {
    launch(cuda::per_sequence<Body>, divide_up(batch * columns, kThreads), batch, columns, body);
  }

  template <class Reducer>
  i64 chunk_size(const Reduction<Reducer>& r) const {
    return most(256, 32 * team_for(r).along);
  }

  template <class Reducer>
  void reduce(const Reduction<Reducer>& r) {
    if (packet_size(r) == 1) return reduce_as<Reducer, 1>(r);
    reduce_as<Reducer, 16 / sizeof(typename Reducer::Element)>(r);
  }

  template <class Normalizer, class T>
  void apply(Normalizer normalizer, const RowMap& map, i64 columns, const T* input, const T* other,
             T* output) {
    if (unit_bytes(columns * sizeof(T), input, other, output) < 16) {
      return apply_as<1>(normalizer, map, columns, input, other, output);
    }
    apply_as<16 / sizeof(T)>(normalizer, map, columns, input, other, output);
  }

 private:
  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), i64 blocks, Arguments... arguments) {
    if (error_ != cudaSuccess || blocks == 0) return;
    if (blocks > kMaxI32) {
      error_ = cudaErrorInvalidConfiguration;
      return;
    }
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(static_cast<unsigned>(blocks));
    config.blockDim = dim3(kThreads);
    config.stream = stream_;
    error_ = cudaLaunchKernelEx(&config, kernel, arguments...);
  }

  template <class Unit, class Body>
  void launch_map(const RowMap& map, i64 row_units, const Body& body, void* output) {
    // With this, a product and a shift divide any number below kTileUnits by row_units exactly.
    const u32 reciprocal = static_cast<u32>(divide_up(1 << 23, least<i64>(row_units, kTileUnits)));
    launch(map_units<Unit, Body>, divide_up(map.target.rows() * row_units, kTileUnits), map,
           row_units, reciprocal, body, static_cast<Unit*>(output));
  }

  template <class Unit>
  void move_as(const RowMap& map, i64 row_bytes, const void* input, void* output, Filler filler) {
    const i64 pattern[2] = {filler.pattern, filler.pattern};
    Copy<Unit> copy{static_cast<const Unit*>(input), {}, filler.keep};
    memcpy(&copy.fill, pattern, sizeof(Unit));
    launch_map<Unit>(map, row_bytes / static_cast<i64>(sizeof(Unit)), copy, output);
  }

  template <int kCount, class Normalizer, class T>
  void apply_as(Normalizer normalizer, const RowMap& map, i64 columns, const T* input,
                const T* other, T* output) {
    using Unit = Packet<T, kCount>;
    const Apply<Normalizer, kCount> body{normalizer, reinterpret_cast<const Unit*>(input),
                                         reinterpret_cast<const Unit*>(other)};
    launch_map<Unit>(map, columns / kCount, body, output);
  }

  template <class Reducer>
  static i64 packet_size(const Reduction<Reducer>& r) {
    const i64 bytes = sizeof(typename Reducer::Element);
    return unit_bytes(r.columns * bytes, r.input, r.other) == 16 ? 16 / bytes : 1;
  }

  // Short sequences get small teams, so that their threads do not idle.
  template <class Reducer>
  static Team team_for(const Reduction<Reducer>& r) {
    const i64 packets = r.columns / packet_size(r), tiles = divide_up(packets, 32);
    const i64 typical_steps = r.chunks.side.rows() / most<i64>(r.chunks.side.batch, 1);
    Team team{static_cast<int>(divide_up(packets, tiles)), 1, tiles};
    while (2 * team.size() <= kThreads && 16 * team.along <= typical_steps) team.along *= 2;
    return team;
  }

  template <class Reducer, int kCount>
  void reduce_as(const Reduction<Reducer>& r) {
    const Team team = team_for(r);
    const i64 batch = r.chunks.side.batch, items = batch + r.chunks.blocks();
    const auto blocks = [&](i64 count) { return divide_up(count * team.tiles, team.per_block()); };
    launch(cuda::reduce<Reducer, kCount, false>, blocks(items), r, team, items);
    if (items > batch) launch(cuda::reduce<Reducer, kCount, true>, blocks(batch), r, team, batch);
  }

  cudaStream_t stream_;
  cudaError_t error_ = cudaSuccess;
};

}  // namespace
}  // namespace cuda
}  // namespace seqops

#define SEQOPS_DEFINE(Call, name) SEQOPS_DEFINE_ON(cuda, Call, name)
SEQOPS_FAMILIES(SEQOPS_DEFINE)

seqops::i64 seqops_cuda_calls() { return seqops::calls<seqops::cuda::Device>; }

int seqops_cuda_describe(int device, seqops::Gpu* gpu) {
  cudaDeviceProp properties;
  cudaError_t error = cudaGetDeviceProperties(&properties, device);
  if (error != cudaSuccess) return error;
  memcpy(gpu->name, properties.name, sizeof gpu->name);
  gpu->capability = 10 * properties.major + properties.minor;
  return cudaDriverGetVersion(&gpu->driver);
}

const char* seqops_cuda_error(int error) {
  return cudaGetErrorString(static_cast<cudaError_t>(error));
}
