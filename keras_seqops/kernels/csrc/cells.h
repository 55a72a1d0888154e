// One step of one sequence through each kind of cell, and back. The gates are in Keras's order.
#pragma once

#include "reals.h"

// Asks for vector operations across the units.
#define SEQOPS_EACH_UNIT(i, units) _Pragma("omp simd") for (i64 i = 0; i < units; ++i)

namespace seqops {
namespace recurrence {

inline float sigmoid(float x) {
  const float small = decay(-std::fabs(x));
  return (x < 0 ? small : 1.0f) / (1 + small);
}

inline float tanh(float x) {
  const float small = decay(-2 * std::fabs(x)), x2 = x * x;
  // Near 0 the quotient would lose its digits.
  const float series = x * (1 + x2 * (-1 / 3.0f + x2 * (2 / 15.0f + x2 * (-17 / 315.0f))));
  return x2 < 0.03f ? series : std::copysign((1 - small) / (1 + small), x);
}

// What a step is made from.
struct Step {
  i64 units;
  const float *inputs, *products, *input_bias, *product_bias;  // for each gate and unit
  const float* previous;                                       // the state

  float input(int gate, i64 i) const {
    return inputs[gate * units + i] + input_bias[gate * units + i];
  }
  float product(int gate, i64 i) const {
    return products[gate * units + i] + product_bias[gate * units + i];
  }
  float sum(int gate, i64 i) const { return input(gate, i) + product(gate, i); }
};

// `back` turns `state`, the gradient of the new state, into that of the previous one, but for
// what passes through the products. Only a cell that `kGatesProduct` writes to `products`.

struct Simple {
  static constexpr int kGates = 1, kStates = 1;
  static constexpr bool kGatesProduct = false;

  static void forth(const Step step, float* state) {
    SEQOPS_EACH_UNIT(i, step.units) state[i] = tanh(step.sum(0, i));
  }

  static void back(const Step step, float* state, float* inputs, float*) {
    SEQOPS_EACH_UNIT(i, step.units) {
      const float h = tanh(step.sum(0, i));
      inputs[i] = state[i] * (1 - h * h);
      state[i] = 0;
    }
  }
};

struct Gru {
  static constexpr int kGates = 3, kStates = 1;
  static constexpr bool kGatesProduct = true;

  static void forth(const Step step, float* state) {
    SEQOPS_EACH_UNIT(i, step.units) {
      const float keep = sigmoid(step.sum(0, i)), reset = sigmoid(step.sum(1, i));
      const float fresh = tanh(step.input(2, i) + reset * step.product(2, i));
      state[i] = keep * step.previous[i] + (1 - keep) * fresh;
    }
  }

  static void back(const Step step, float* state, float* inputs, float* products) {
    const i64 n = step.units;
    SEQOPS_EACH_UNIT(i, n) {
      const float keep = sigmoid(step.sum(0, i)), reset = sigmoid(step.sum(1, i));
      const float fresh = tanh(step.input(2, i) + reset * step.product(2, i));
      const float dh = state[i], through = dh * (1 - keep) * (1 - fresh * fresh);
      products[i] = inputs[i] = dh * (step.previous[i] - fresh) * keep * (1 - keep);
      products[n + i] = inputs[n + i] = through * step.product(2, i) * reset * (1 - reset);
      inputs[2 * n + i] = through;
      products[2 * n + i] = through * reset;
      state[i] = dh * keep;
    }
  }
};

struct Lstm {
  static constexpr int kGates = 4, kStates = 2;
  static constexpr bool kGatesProduct = false;

  static void forth(const Step step, float* state) {
    const i64 n = step.units;
    SEQOPS_EACH_UNIT(i, n) {
      const float c = sigmoid(step.sum(1, i)) * step.previous[n + i] +
                      sigmoid(step.sum(0, i)) * tanh(step.sum(2, i));
      state[i] = sigmoid(step.sum(3, i)) * tanh(c);
      state[n + i] = c;
    }
  }

  static void back(const Step step, float* state, float* inputs, float*) {
    const i64 n = step.units;
    SEQOPS_EACH_UNIT(i, n) {
      const float take = sigmoid(step.sum(0, i)), keep = sigmoid(step.sum(1, i));
      const float fresh = tanh(step.sum(2, i)), show = sigmoid(step.sum(3, i));
      const float shown = tanh(keep * step.previous[n + i] + take * fresh);
      const float dh = state[i], dc = state[n + i] + dh * show * (1 - shown * shown);
      inputs[i] = dc * fresh * take * (1 - take);
      inputs[n + i] = dc * step.previous[n + i] * keep * (1 - keep);
      inputs[2 * n + i] = dc * take * (1 - fresh * fresh);
      inputs[3 * n + i] = dh * shown * show * (1 - show);
      state[i] = 0;
      state[n + i] = dc * keep;
    }
  }
};

}  // namespace recurrence
}  // namespace seqops
