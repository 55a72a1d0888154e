// A `Parallel` on OpenMP, whose threads torch uses too. `threads` is a number, not an address.
#include "seqops.h"

SEQOPS_EXPORT void seqops_openmp(void* threads, seqops::i64 tasks,
                                 void (*task)(void*, seqops::i64), void* argument) {
  const int count = static_cast<int>(reinterpret_cast<std::intptr_t>(threads));
#pragma omp parallel for schedule(dynamic) num_threads(count) if (count > 1)
  for (seqops::i64 i = 0; i < tasks; ++i) task(argument, i);
}
