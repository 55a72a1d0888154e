// Attention on a CPU: shares the heads of all sequences among the caller's threads.
#include <algorithm>
#include <atomic>
#include <new>
#include <numeric>
#include <vector>

#include "attention_head.h"
#include "run.h"
#include "vectors.h"

namespace seqops {
namespace attention {
namespace {

template <class Call>
void run_head(const Call& call, i64 sequence, i64 head, Workspace& space) {
  space.start_over();
  with_widest_vectors(
      [&](auto floats) { Head<decltype(floats)::value>(call, sequence, head, space).run(call); });
}

// Zeros for the rows that belong to no sequence.
void clear_spare_rows(const AttentionInputs& call, const Layout& layout, i64 features, float* x) {
  const Counts offsets{layout.offsets};
  const i64 row = call.heads * features;
  std::fill(x, x + offsets.at(0, layout.capacity) * row, 0.0f);
  std::fill(x + offsets.at(call.batch, layout.capacity) * row, x + layout.capacity * row, 0.0f);
}

template <class Call>
struct Queue {
  const Call& call;
  std::vector<i64> sequences;
  std::atomic<i64> next{0};
  std::atomic<bool> failed{false};

  // Takes heads until none is left.
  static void work(void* argument, i64) {
    Queue& queue = *static_cast<Queue*>(argument);
    const i64 heads = queue.call.heads;
    try {
      Workspace space;
      for (i64 i = queue.next++; i < queue.call.batch * heads; i = queue.next++) {
        run_head(queue.call, queue.sequences[i / heads], i % heads, space);
      }
    } catch (const std::bad_alloc&) {
      queue.failed = true;
    }
  }
};

template <class Call>
int run_heads(const Call& call, const Context* context) try {
  const auto scores = [&](i64 b) {
    return Steps::whole(call.queries, 1, b, 0).count * Steps::whole(call.keys, 1, b, 0).count;
  };
  Queue<Call> queue{call, std::vector<i64>(call.batch)};
  auto& order = queue.sequences;
  std::iota(order.begin(), order.end(), 0);
  // The longest go first, so that no thread is left with one at the end.
  std::sort(order.begin(), order.end(), [&](i64 a, i64 b) { return scores(a) > scores(b); });
  double products = 0;
  for (const i64 b : order) products += 1.0 * scores(b) * call.heads * call.features;
  if (products < kThreadedProducts || !context->parallel || context->threads < 2) {
    queue.work(&queue, 0);
  } else {
    context->parallel(context, context->threads, queue.work, &queue);
  }
  ++calls<Attention>;
  return queue.failed;
} catch (const std::bad_alloc&) {
  return 1;
}

}  // namespace
}  // namespace attention
}  // namespace seqops

int seqops_cpu_attention(const seqops::Attention* call, const seqops::Context* context) {
  using namespace seqops::attention;
  clear_spare_rows(*call, call->queries, call->value_features, call->output);
  return run_heads(*call, context);
}

int seqops_cpu_attention_gradient(const seqops::AttentionGradient* call,
                                  const seqops::Context* context) {
  using namespace seqops::attention;
  clear_spare_rows(*call, call->queries, call->features, call->query_gradient);
  clear_spare_rows(*call, call->keys, call->features, call->key_gradient);
  clear_spare_rows(*call, call->keys, call->value_features, call->value_gradient);
  return run_heads(*call, context);
}
