// Attention for one head of one sequence.
//
// Sixteen queries at a time lie across the vector lanes, with a row of lanes for each key. The
// softmax then needs no sums across lanes, and every matrix product is the same small loop.
#pragma once

#include <vector>

#include "reals.h"

// Asks for one vector operation across the lanes.
#define SEQOPS_EACH_LANE(lane) _Pragma("omp simd") for (int lane = 0; lane < kLanes; ++lane)

namespace seqops {
namespace attention {

constexpr int kLanes = 16;
constexpr int kBlockRows = 8;  // products make rows in multiples of this

struct alignas(64) Lanes {
  float at[kLanes];
};

// Its rows are whole Lanes, and a block of spare ones follows the last.
struct Matrix {
  Lanes* data;
  i64 width;  // in Lanes

  Lanes* row(i64 i) const { return data + i * width; }
  float* floats(i64 i) const { return reinterpret_cast<float*>(row(i)); }
};

// One thread's memory, which serves one head after another.
class Workspace {
 public:
  void start_over() { taken_ = 0; }

  Matrix zeros(i64 rows, i64 columns) {
    if (taken_ == buffers_.size()) buffers_.emplace_back();
    const i64 width = divide_up(columns, kLanes);
    buffers_[taken_].assign((rows + kBlockRows) * width, Lanes{});
    return {buffers_[taken_++].data(), width};
  }

 private:
  std::vector<std::vector<Lanes>> buffers_;
  std::size_t taken_ = 0;
};

// The left side of a product, which is read one number at a time.
struct Factor {
  const float* data;
  i64 row_stride, depth_stride;

  static Factor of(const Matrix& m, i64 first) { return {m.floats(first), m.width * kLanes, 1}; }
  static Factor transposed(const Matrix& m) { return {m.floats(0), 1, m.width * kLanes}; }
};

// `rows` of c become, or with kAdd grow by, a @ b. Both b and c have rows of `width` Lanes.
template <int kVectorFloats, bool kAdd>
inline void multiply(Factor a, const Lanes* b, Lanes* c, i64 width, i64 rows, i64 depth) {
  typedef float Vector __attribute__((vector_size(kVectorFloats * 4), may_alias));
  // Eight sums fit the registers of any CPU, and hide the latency of an addition.
  constexpr int kVectors = kLanes / kVectorFloats, kRows = kBlockRows / kVectors;
  for (i64 row = 0; row < rows; row += kRows) {
    for (i64 column = 0; column < width; ++column) {
      Lanes* const corner = c + row * width + column;
      const auto result = [&](int r) { return reinterpret_cast<Vector*>(corner + r * width); };
      Vector sums[kRows][kVectors];
      for (int r = 0; r < kRows; ++r) {
        for (int v = 0; v < kVectors; ++v) sums[r][v] = kAdd ? result(r)[v] : Vector{};
      }
      for (i64 k = 0; k < depth; ++k) {
        const Vector* right = reinterpret_cast<const Vector*>(b + k * width + column);
        const float* left = a.data + row * a.row_stride + k * a.depth_stride;
        for (int r = 0; r < kRows; ++r) {
          for (int v = 0; v < kVectors; ++v) sums[r][v] += left[r * a.row_stride] * right[v];
        }
      }
      for (int r = 0; r < kRows; ++r) {
        for (int v = 0; v < kVectors; ++v) result(r)[v] = sums[r][v];
      }
    }
  }
}

// Consecutive steps of one sequence and head.
struct Steps {
  i64 origin;  // step 0, as an index into (rows, heads)
  i64 heads;
  i64 first, count;

  static Steps whole(const Layout& layout, i64 heads, i64 sequence, i64 head) {
    const Counts offsets{layout.offsets};
    const i64 start = offsets.at(sequence, layout.capacity);
    const i64 count = most<i64>(offsets.at(sequence + 1, layout.capacity) - start, 0);
    return {start * heads + head, heads, 0, count};
  }

  Steps part(i64 from, i64 to) const {
    return {origin, heads, from, most<i64>(least(to, count) - from, 0)};
  }

  i64 index(i64 i) const { return origin + (first + i) * heads; }

  void read(const float* x, i64 features, const Matrix& rows) const {
    for (i64 i = 0; i < count; ++i) memcpy(rows.row(i), x + index(i) * features, features * 4);
  }

  void write(const Matrix& rows, i64 features, float* x) const {
    for (i64 i = 0; i < count; ++i) memcpy(x + index(i) * features, rows.row(i), features * 4);
  }

  // With a row for each feature, and a lane for each step.
  void read_across(const float* x, i64 features, float factor, const Matrix& columns) const {
    for (i64 i = 0; i < count; ++i) {
      const float* step = x + index(i) * features;
      for (i64 f = 0; f < features; ++f) columns.floats(0)[f * kLanes + i] = step[f] * factor;
    }
  }
};

// Lanes beyond the last query hold what earlier tiles left, and never reach a result.
template <int kVectorFloats>
class Head {
 public:
  Head(const AttentionInputs& call, i64 sequence, i64 head, Workspace& space)
      : call_(call),
        space_(space),
        queries_(Steps::whole(call.queries, call.heads, sequence, head)),
        keys_(Steps::whole(call.keys, call.heads, sequence, head)),
        key_(space.zeros(keys_.count, call.features)),
        value_(space.zeros(keys_.count, call.value_features)),
        query_across_(space.zeros(call.features, kLanes)),
        weights_(space.zeros(keys_.count, kLanes)) {
    keys_.read(call.key, call.features, key_);
    keys_.read(call.value, call.value_features, value_);
  }

  void run(const Attention& call) {
    const Matrix result = space_.zeros(kLanes, call.value_features);
    for (i64 first = 0; first < queries_.count; first += kLanes) {
      const Steps tile = queries_.part(first, first + kLanes), seen = seen_by(tile);
      weigh(tile, seen);
      if (call.query_noise) drop(tile, seen, weights_);
      mix(weights_, value_, tile, seen, result);
      tile.write(result, call.value_features, call.output);
    }
  }

  void run(const AttentionGradient& call) {
    const i64 features = call.features, value_features = call.value_features;
    const Matrix query = space_.zeros(kLanes, features), dq = space_.zeros(kLanes, features);
    const Matrix dy = space_.zeros(kLanes, value_features);
    const Matrix dy_across = space_.zeros(value_features, kLanes);
    const Matrix scores = space_.zeros(keys_.count, kLanes);
    const Matrix dk = space_.zeros(keys_.count, features);
    const Matrix dv = space_.zeros(keys_.count, value_features);
    for (i64 first = 0; first < queries_.count; first += kLanes) {
      const Steps tile = queries_.part(first, first + kLanes), seen = seen_by(tile);
      weigh(tile, seen);
      tile.read_across(call.cotangent, value_features, 1, dy_across);
      compare(value_, dy_across, seen, value_features, scores);
      if (call.query_noise) drop(tile, seen, scores);
      through_softmax(seen, scores);
      if (call.query_noise) drop(tile, seen, weights_);

      mix(scores, key_, tile, seen, dq);
      tile.write(dq, features, call.query_gradient);
      tile.read(call.query, features, query);
      hand_back(scores, query, tile, seen, dk);
      tile.read(call.cotangent, value_features, dy);
      hand_back(weights_, dy, tile, seen, dv);
    }
    keys_.write(dk, features, call.key_gradient);
    keys_.write(dv, value_features, call.value_gradient);
  }

 private:
  i64 steps_ahead() const { return call_.causal ? 0 : call_.window - 1; }

  Steps seen_by(Steps tile) const {
    const i64 from = most<i64>(tile.first - (call_.window - 1), 0);
    return keys_.part(least(from, keys_.count), tile.first + tile.count + steps_ahead());
  }

  // The dot product of each row that is seen with each lane.
  static void compare(const Matrix& rows, const Matrix& across, Steps seen, i64 features,
                      const Matrix& result) {
    multiply<kVectorFloats, false>(Factor::of(rows, seen.first), across.row(0), result.row(0), 1,
                                   seen.count, features);
  }

  // For each query, the weighted sum of the rows that are seen.
  static void mix(const Matrix& weights, const Matrix& rows, Steps tile, Steps seen,
                  const Matrix& result) {
    multiply<kVectorFloats, false>(Factor::transposed(weights), rows.row(seen.first), result.row(0),
                                   rows.width, tile.count, seen.count);
  }

  // The adjoint of `mix`.
  static void hand_back(const Matrix& weights, const Matrix& rows, Steps tile, Steps seen,
                        const Matrix& totals) {
    memset(weights.row(seen.count), 0, kBlockRows * sizeof(Lanes));  // the last block reads these
    multiply<kVectorFloats, true>(Factor::of(weights, 0), rows.row(0), totals.row(seen.first),
                                  rows.width, seen.count, tile.count);
  }

  // The softmax of the scores. A query that sees no key gets zeros.
  void weigh(Steps tile, Steps seen) {
    tile.read_across(call_.query, call_.features, call_.scale, query_across_);
    compare(key_, query_across_, seen, call_.features, weights_);
    Lanes* const rows = weights_.row(0);
    Lanes peak, total{};
    SEQOPS_EACH_LANE(lane) peak.at[lane] = -FLT_MAX;
    for (i64 j = 0; j < seen.count; ++j) {
      const i64 own_lane = seen.first + j - tile.first;
      const int low = least<i64>(most<i64>(own_lane - steps_ahead(), 0), kLanes);
      const int high = least<i64>(most<i64>(own_lane + call_.window, 0), kLanes);
      SEQOPS_EACH_LANE(lane) {
        const float score = (lane >= low) & (lane < high) ? rows[j].at[lane] : -INFINITY;
        rows[j].at[lane] = score;
        peak.at[lane] = most(peak.at[lane], score);
      }
    }
    for (i64 j = 0; j < seen.count; ++j) {
      SEQOPS_EACH_LANE(lane) {
        rows[j].at[lane] = decay(rows[j].at[lane] - peak.at[lane]);
        total.at[lane] += rows[j].at[lane];
      }
    }
    SEQOPS_EACH_LANE(lane) total.at[lane] = total.at[lane] == 0 ? 0 : 1 / total.at[lane];
    for (i64 j = 0; j < seen.count; ++j) SEQOPS_EACH_LANE(lane) rows[j].at[lane] *= total.at[lane];
  }

  // Turns the gradient of the weights into that of the dot products.
  void through_softmax(Steps seen, const Matrix& gradient) const {
    Lanes *const rows = gradient.row(0), *const weights = weights_.row(0), mean{};
    const float scale = call_.scale;
    for (i64 j = 0; j < seen.count; ++j) {
      SEQOPS_EACH_LANE(lane) mean.at[lane] += weights[j].at[lane] * rows[j].at[lane];
    }
    for (i64 j = 0; j < seen.count; ++j) {
      SEQOPS_EACH_LANE(lane) {
        rows[j].at[lane] = weights[j].at[lane] * (rows[j].at[lane] - mean.at[lane]) * scale;
      }
    }
  }

  void drop(Steps tile, Steps seen, const Matrix& weights) const {
    u32 ours[kLanes] = {};
    for (i64 i = 0; i < tile.count; ++i) ours[i] = call_.query_noise[tile.index(i)];
    const i32 threshold = call_.threshold;
    const float gain = call_.gain;
    for (i64 j = 0; j < seen.count; ++j) {
      const u32 theirs = call_.key_noise[seen.index(j)];
      float* const row = weights.floats(j);
      SEQOPS_EACH_LANE(lane) {
        row[lane] *= static_cast<i32>(ours[lane] * theirs) >= threshold ? gain : 0;
      }
    }
  }

  const AttentionInputs& call_;
  Workspace& space_;
  const Steps queries_, keys_;
  const Matrix key_, value_, query_across_, weights_;
};

}  // namespace attention
}  // namespace seqops
