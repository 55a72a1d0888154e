// A matrix laid out for products with a few rows at a time.
#pragma once

#include <memory>

#include "reals.h"

namespace seqops {

// Its columns are cut into panels, each of which is contiguous. The last is filled with zeros.
class Panels {
 public:
  static constexpr i64 kWidth = 64;

  Panels(const float* matrix, i64 depth, i64 columns, bool transposed)
      : depth_(depth), count_(divide_up(columns, kWidth)), lines_(new Line[depth * count_]) {
    const i64 down = transposed ? 1 : columns, across = transposed ? depth : 1;
    for (i64 panel = 0; panel < count_; ++panel) {
      const i64 filled = least(kWidth, columns - panel * kWidth);
      for (i64 k = 0; k < depth; ++k) {
        const float* source = matrix + k * down + panel * kWidth * across;
        float* line = lines_[panel * depth + k].at;
        for (i64 i = 0; i < filled; ++i) line[i] = source[i * across];
        for (i64 i = filled; i < kWidth; ++i) line[i] = 0;
      }
    }
  }

  i64 columns() const { return count_ * kWidth; }

  // `result`, with rows of `columns()`, becomes `left` times this matrix. Taking the panels
  // `backwards` every other time starts with those that are still in the cache.
  template <int kVectorFloats>
  void multiply(const float* left, i64 stride, i64 rows, float* result, bool backwards) const {
    const i64 blocks = divide_up(rows, kMostRows);
    for (i64 i = 0; i < count_; ++i) {
      const i64 panel = backwards ? count_ - 1 - i : i;
      for (i64 block = 0; block < blocks; ++block) {
        const i64 first = rows * block / blocks, last = rows * (block + 1) / blocks;
        multiply_block<kVectorFloats, kMostRows>(left + first * stride, stride, last - first, panel,
                                                 result + first * columns() + panel * kWidth);
      }
    }
  }

 private:
  static constexpr int kMostRows = 6;  // their sums fill the registers

  struct alignas(64) Line {
    float at[kWidth];
  };

  template <int kVectorFloats, int kRows>
  void multiply_block(const float* left, i64 stride, i64 rows, i64 panel, float* result) const {
    if constexpr (kRows > 1) {
      if (rows < kRows) {
        return multiply_block<kVectorFloats, kRows - 1>(left, stride, rows, panel, result);
      }
    }
    typedef float Vector __attribute__((vector_size(kVectorFloats * 4), may_alias, aligned(4)));
    constexpr int kVectors = kVectorFloats == 16 || kRows < 3 ? 4 : 2;
    const Line* lines = &lines_[panel * depth_];
    for (int column = 0; column < kWidth; column += kVectors * kVectorFloats) {
      Vector sums[kRows][kVectors] = {};
      for (i64 k = 0; k < depth_; ++k) {
        const Vector* right = reinterpret_cast<const Vector*>(lines[k].at + column);
        for (int r = 0; r < kRows; ++r) {
          for (int v = 0; v < kVectors; ++v) sums[r][v] += left[r * stride + k] * right[v];
        }
      }
      for (int r = 0; r < kRows; ++r) {
        Vector* row = reinterpret_cast<Vector*>(result + r * columns() + column);
        for (int v = 0; v < kVectors; ++v) row[v] = sums[r][v];
      }
    }
  }

  const i64 depth_, count_;
  const std::unique_ptr<Line[]> lines_;
};

}  // namespace seqops
