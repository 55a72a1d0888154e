// The float types, and the type that each accumulates in. The CPU forms have no branches or
// library calls, so that loops over them vectorize.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

#include "rows.h"

namespace seqops {

using u16 = std::uint16_t;
using u32 = std::uint32_t;

struct Float16 {
  u16 bits;
};

struct Bfloat16 {
  u16 bits;
};

template <class To, class From>
SEQOPS_INLINE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

SEQOPS_INLINE float widen(float x) { return x; }
SEQOPS_INLINE double widen(double x) { return x; }
SEQOPS_INLINE float widen(Bfloat16 x) { return same_bits<float>(u32{x.bits} << 16); }

SEQOPS_INLINE float widen(Float16 x) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(x.bits));
#else
  const u32 magnitude = x.bits & 0x7fffu;
  const u32 normal = (magnitude << 13) + (magnitude >= 0x7c00u ? 224u << 23 : 112u << 23);
  const u32 subnormal = same_bits<u32>(static_cast<i32>(magnitude) * 0x1p-24f);
  return same_bits<float>((magnitude < 0x400u ? subnormal : normal) | (x.bits & 0x8000u) << 16);
#endif
}

template <class T>
using Wide = decltype(widen(T{}));

// Rounds to nearest, ties to even.
template <class T>
SEQOPS_INLINE T narrow(Wide<T> x) {
  return x;
}

template <>
SEQOPS_INLINE Bfloat16 narrow<Bfloat16>(float x) {
  const u32 bits = same_bits<u32>(x);
  return {static_cast<u16>(x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16)};
}

template <>
SEQOPS_INLINE Float16 narrow<Float16>(float x) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(x))};
#else
  const u32 bits = same_bits<u32>(x), magnitude = bits & 0x7fffffffu;
  const u32 normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1)) >> 13;
  // Next to 0.5 a float has steps of 2**-24, as a subnormal half has, so the sum does the rounding.
  const u32 subnormal = same_bits<u32>(same_bits<float>(magnitude) + 0.5f) - same_bits<u32>(0.5f);
  const u32 finite = magnitude < 113u << 23 ? subnormal : least(normal, 0x7c00u);
  return {static_cast<u16>((x != x ? 0x7e00u : finite) | (bits >> 16 & 0x8000u))};
#endif
}

SEQOPS_INLINE float largest(float) { return FLT_MAX; }
SEQOPS_INLINE double largest(double) { return DBL_MAX; }

// Infinities become the largest finite values; NaN stays.
template <class A>
SEQOPS_INLINE A finite(A x) {
  return least(most(x, -largest(x)), largest(x));
}

// The inverse of `finite`.
template <class A>
SEQOPS_INLINE A unbounded(A x) {
  return std::fabs(x) == largest(x) ? x + x : x;
}

// exp(x) for x <= 0 or NaN.
SEQOPS_INLINE double decay(double x) { return exp(x); }

SEQOPS_INLINE float decay(float x) {
#ifdef __CUDA_ARCH__
  return expf(x);
#else
  // x = n ln 2 + r. Adding 1.5 * 2**23 rounds n and leaves it in the low bits. Then Taylor.
  const float clamped = most(x, -87.0f);
  const float shifted = clamped * 1.44269504f + 0x1.8p23f;
  const float n = shifted - 0x1.8p23f;
  const float r = clamped - n * 0.693359375f + n * 2.12194440e-4f;
  const float r2 = r * r;
  const float high = (1 / 24.0f + r * (1 / 120.0f)) + r2 * (1 / 720.0f + r * (1 / 5040.0f));
  const float series = 1 + (r + r2 * ((0.5f + r * (1 / 6.0f)) + r2 * high));
  const float power = same_bits<float>((same_bits<u32>(shifted) + 127) << 23);
  return x < -87.0f ? 0.0f : series * power;
#endif
}

}  // namespace seqops
