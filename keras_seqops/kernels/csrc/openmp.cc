// A `Parallel` on OpenMP, whose threads torch uses too.
#include "seqops.h"

SEQOPS_EXPORT void seqops_openmp(const seqops::Context* context, seqops::i64 tasks,
                                 void (*task)(void*, seqops::i64), void* argument) {
  const int threads = context->threads;
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (threads > 1)
  for (seqops::i64 i = 0; i < tasks; ++i) task(argument, i);
}
