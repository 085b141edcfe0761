// Portable vectors (GCC and Clang vector extensions). The compiler's flags decide their width.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#if defined(__F16C__)
#include <immintrin.h>
#endif

namespace INSTRUCTIONS {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef int32_t IntVec __attribute__((vector_size(kLanes * 4)));
typedef uint32_t BitVec __attribute__((vector_size(kLanes * 4)));
typedef uint16_t HalfVec __attribute__((vector_size(kLanes * 2)));

// For the inner loops, whose accumulators stay in registers only when unrolled and inlined.
#define ALWAYS_INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class V = Vec>
ALWAYS_INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

ALWAYS_INLINE void store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }

ALWAYS_INLINE Vec splat(float x) { return x - Vec{}; }
ALWAYS_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }

ALWAYS_INLINE float sum_lanes(Vec v) {
  typedef float Quad __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  std::memcpy(quads, &v, sizeof v);
  UNROLL for (int i = 1; i < kLanes / 4; i++) quads[0] += quads[i];
  return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

ALWAYS_INLINE float dot(const float* a, const float* b, int64_t n) {
  Vec sums{};
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes) sums += load(a + i) * load(b + i);
  float sum = sum_lanes(sums);
  for (; i < n; i++) sum += a[i] * b[i];
  return sum;
}

// e^x as 2^n * e^r with |r| <= ln(2)/2, to about 2e-7. Below e^-60 it is exactly 0, which removes masked
// scores and keeps slow subnormal numbers out of the sums.
ALWAYS_INLINE Vec exp(Vec x) {
  const Vec clamped = x > 88.f ? splat(88.f) : x;
  const float round_to_integer = 0x1.8p23f;
  const Vec shifted = clamped * 1.44269504f + round_to_integer;
  const Vec n = shifted - round_to_integer;
  const Vec r = (clamped - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts, for accuracy
  Vec series = splat(1.f / 720);
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = series * r + term;
  const Vec power_of_two = (Vec)(((BitVec)shifted + 127) << 23);
  return x < -60.f ? Vec{} : series * power_of_two;
}

ALWAYS_INLINE Vec widen_float16(const void* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
#elif defined(__F16C__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#else
  const BitVec bits = __builtin_convertvector(load<HalfVec>(from), BitVec);
  const BitVec size = bits & 0x7fff;
  const Vec normal = (Vec)((size << 13) + ((127 - 15) << 23));
  const Vec subnormal = __builtin_convertvector((IntVec)size, Vec) * 0x1p-24f;
  const Vec not_finite = (Vec)(size << 13 | 0x7f800000);
  const Vec magnitude = size < 0x400 ? subnormal : size < 0x7c00 ? normal : not_finite;
  return (Vec)((BitVec)magnitude | (bits & 0x8000) << 16);
#endif
}

inline float inverse_rms(const float* x, int64_t n, float epsilon) {
  return 1.f / std::sqrt(dot(x, x, n) / n + epsilon);
}

}  // namespace INSTRUCTIONS
