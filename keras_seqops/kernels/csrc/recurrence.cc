// Recurrent layers on a CPU. Each thread takes a share of the sequences through all their steps,
// so threads never wait for each other, and a step costs only what its living sequences do.
#include <algorithm>
#include <atomic>
#include <new>
#include <vector>

#include "cells.h"
#include "panels.h"
#include "run.h"
#include "vectors.h"

namespace seqops {
namespace recurrence {
namespace {

struct Sequence {
  i64 number, first, length;
};
using Share = std::vector<Sequence>;  // from the longest

std::vector<Share> shares_of(const RecurrenceInputs& call, i64 threads) {
  const Counts offsets{call.layout.offsets};
  Share all;
  for (i64 b = 0; b < call.batch; ++b) {
    const i64 first = offsets.at(b, call.layout.capacity);
    all.push_back({b, first, most<i64>(offsets.at(b + 1, call.layout.capacity) - first, 0)});
  }
  std::sort(all.begin(), all.end(), [](auto a, auto b) { return a.length > b.length; });
  std::vector<Share> shares(least(threads, call.batch));
  std::vector<i64> steps(shares.size());
  for (const Sequence& sequence : all) {
    const i64 lightest = std::min_element(steps.begin(), steps.end()) - steps.begin();
    shares[lightest].push_back(sequence);
    steps[lightest] += sequence.length;
  }
  return shares;
}

i64 living(const Share& share, i64 step) {
  const auto lives = [&](const Sequence& sequence) { return sequence.length > step; };
  return std::partition_point(share.begin(), share.end(), lives) - share.begin();
}

template <class Cell, int kVectorFloats>
void run_share(const Recurrence& call, const Panels& kernel, const Share& share) {
  const i64 gates = Cell::kGates * call.units, size = Cell::kStates * call.units;
  std::vector<float> states(share.size() * size), products(share.size() * kernel.columns());
  for (std::size_t i = 0; i < share.size(); ++i) {
    std::copy_n(call.start + share[i].number * size, size, &states[i * size]);
  }
  for (i64 step = 0; const i64 count = living(share, step); ++step) {
    kernel.multiply<kVectorFloats>(states.data(), size, count, products.data(), step % 2);
    for (i64 i = 0; i < count; ++i) {
      const i64 row = share[i].first + step;
      float* const state = &states[i * size];
      Cell::forth({call.units, call.inputs + row * gates, &products[i * kernel.columns()],
                   call.bias, call.bias + gates, state},
                  call.states + row * size);
      std::copy_n(call.states + row * size, size, state);
    }
  }
}

template <class Cell, int kVectorFloats>
void run_share(const RecurrenceGradient& call, const Panels& kernel, const Share& share) {
  const i64 units = call.units, gates = Cell::kGates * units, size = Cell::kStates * units;
  std::vector<float> products(share.size() * gates), passed(share.size() * kernel.columns());
  const auto state_of = [&](i64 i) { return call.start_gradient + share[i].number * size; };
  for (std::size_t i = 0; i < share.size(); ++i) std::fill_n(state_of(i), size, 0.0f);
  for (i64 step = share.empty() ? 0 : share[0].length; step--;) {
    const i64 count = living(share, step);
    for (i64 i = 0; i < count; ++i) {
      const i64 row = share[i].first + step;
      float *const state = state_of(i), *const inputs = call.inputs_gradient + row * gates;
      float* const own = Cell::kGatesProduct ? call.products_gradient + row * gates : inputs;
      SEQOPS_EACH_UNIT(j, size) state[j] += call.cotangent[row * size + j];
      Cell::back({units, call.inputs + row * gates, call.products + row * gates, call.bias,
                  call.bias + gates, call.previous + row * size},
                 state, inputs, own);
      std::copy_n(own, gates, &products[i * gates]);
    }
    kernel.multiply<kVectorFloats>(products.data(), gates, count, passed.data(), step % 2);
    for (i64 i = 0; i < count; ++i) {
      float* const state = state_of(i);
      SEQOPS_EACH_UNIT(j, units) state[j] += passed[i * kernel.columns() + j];
    }
  }
}

void clear_spare_rows(const RecurrenceInputs& call, i64 columns, float* x) {
  const Counts offsets{call.layout.offsets};
  const i64 rows = call.layout.capacity;
  std::fill(x, x + offsets.at(0, rows) * columns, 0.0f);
  std::fill(x + offsets.at(call.batch, rows) * columns, x + rows * columns, 0.0f);
}

template <class Cell>
Panels prepare(const Recurrence& call) {
  clear_spare_rows(call, Cell::kStates * call.units, call.states);
  return Panels(call.kernel, call.units, Cell::kGates * call.units, false);
}

template <class Cell>
Panels prepare(const RecurrenceGradient& call) {
  const i64 gates = Cell::kGates * call.units;
  clear_spare_rows(call, gates, call.inputs_gradient);
  if (Cell::kGatesProduct) clear_spare_rows(call, gates, call.products_gradient);
  return Panels(call.kernel, gates, call.units, true);
}

template <class Cell, class Call>
struct Job {
  const Call& call;
  const Panels kernel;
  const std::vector<Share> shares;
  std::atomic<bool> failed{false};

  static void work(void* argument, i64 task) {
    Job& job = *static_cast<Job*>(argument);
    try {
      with_widest_vectors([&](auto floats) {
        run_share<Cell, decltype(floats)::value>(job.call, job.kernel, job.shares[task]);
      });
    } catch (const std::bad_alloc&) {
      job.failed = true;
    }
  }
};

template <class Cell, class Call>
int run_cell(const Call& call, const Context* context) try {
  const double products = 1.0 * call.layout.capacity * Cell::kGates * call.units * call.units;
  const i64 threads = products < kThreadedProducts || !context->parallel ? 1 : context->threads;
  Job<Cell, Call> job{call, prepare<Cell>(call), shares_of(call, most<i64>(threads, 1))};
  if (job.shares.size() == 1) job.work(&job, 0);
  if (job.shares.size() > 1) context->parallel(context, job.shares.size(), job.work, &job);
  ++calls<Recurrence>;
  return job.failed;
} catch (const std::bad_alloc&) {
  return 1;
}

template <class Call>
int run(const Call& call, const Context* context) {
  if (call.gates == Lstm::kGates) return run_cell<Lstm>(call, context);
  return call.gates == Gru::kGates ? run_cell<Gru>(call, context) : run_cell<Simple>(call, context);
}

}  // namespace
}  // namespace recurrence
}  // namespace seqops

int seqops_cpu_recurrence(const seqops::Recurrence* call, const seqops::Context* context) {
  return seqops::recurrence::run(*call, context);
}

int seqops_cpu_recurrence_gradient(const seqops::RecurrenceGradient* call,
                                   const seqops::Context* context) {
  return seqops::recurrence::run(*call, context);
}
