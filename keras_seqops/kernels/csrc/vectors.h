// The library may run on another machine than the one that built it, so it holds a form of each
// hot loop for every width of vector.
#pragma once

#include <type_traits>

// Tests lower this, to reach the forms for other CPUs.
#ifndef SEQOPS_VECTOR_FLOATS
#define SEQOPS_VECTOR_FLOATS 16
#endif

namespace seqops {

constexpr double kThreadedProducts = 1 << 18;  // fewer are not worth waking a thread

template <int kFloats>
using VectorFloats = std::integral_constant<int, kFloats>;

#ifdef __x86_64__
template <class Work>
__attribute__((target("avx512f,fma,prefer-vector-width=512"), flatten)) void with_avx512(
    const Work& work) {
  work(VectorFloats<16>{});
}

template <class Work>
__attribute__((target("avx2,fma"), flatten)) void with_avx2(const Work& work) {
  work(VectorFloats<8>{});
}
#endif

// Calls `work` with the number of floats in this CPU's vectors, compiled for those.
template <class Work>
void with_widest_vectors(const Work& work) {
#ifdef __x86_64__
  if (SEQOPS_VECTOR_FLOATS >= 16 && __builtin_cpu_supports("avx512f")) return with_avx512(work);
  if (SEQOPS_VECTOR_FLOATS >= 8 && __builtin_cpu_supports("avx2") &&
      __builtin_cpu_supports("fma")) {
    return with_avx2(work);
  }
#endif
  work(VectorFloats<4>{});
}

}  // namespace seqops
