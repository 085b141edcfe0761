// Arithmetic on vectors, written once for every width.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <type_traits>
#include <utility>

#include "instructions.h"

namespace INSTRUCTIONS {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

ALWAYS_INLINE Vec splat(float x) { return x - Vec{}; }
ALWAYS_INLINE BitVec splat_word(const void* from) { return load<uint32_t>(from) - BitVec{}; }
ALWAYS_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
ALWAYS_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }

// The top halves of two vectors, as the pair that `dot_bfloat16` finds in a lane.
ALWAYS_INLINE BitVec pair_up(BitVec first, BitVec second) { return first >> 16 | (second & 0xffff0000); }

template <class V>
ALWAYS_INLINE void store_bits(void* to, V v) { std::memcpy(to, &v, sizeof v); }

// The integers are taken from the low bits of each lane.
ALWAYS_INLINE void store(float* to, Vec v) { store_bits(to, v); }
ALWAYS_INLINE void store(int16_t* to, BitVec v) { store_bits(to, __builtin_convertvector(v, HalfVec)); }
ALWAYS_INLINE void store(int8_t* to, BitVec v) {
  if constexpr (kLanes == 16) store_bits(to, __builtin_convertvector(v, ByteVec));
  else store_bits(to, __builtin_convertvector(__builtin_convertvector(v, HalfVec), ByteVec));  // in one step, GCC goes lane by lane
}

// To the nearest, ties to even.
ALWAYS_INLINE void store(BFloat16* to, Vec v) {
#if defined(__AVX512BF16__) && defined(__FMA__)
  store_bits(to, _mm512_cvtneps_pbh(v));
#else
  store_bits(to, __builtin_convertvector(((BitVec)v + 0x7fff + ((BitVec)v >> 16 & 1)) >> 16, HalfVec));
#endif
}

// At the end of a row, where there may be `room` for less than a vector. What is missing reads as zero.
template <class T>
ALWAYS_INLINE Vec widen(const T* from, int64_t room) {
  if (__builtin_expect(room >= kLanes, 1)) return widen(from);
  T padded[kLanes] = {};
  copy_part(padded, from, room * sizeof(T));
  return widen(padded);
}

template <class T>
ALWAYS_INLINE void store(T* to, Vec v, int64_t room) {
  if (__builtin_expect(room >= kLanes, 1)) return store(to, v);
  T whole[kLanes];
  store(whole, v);
  copy_part(to, whole, room * sizeof(T));
}

// Lane i of the result is lane pick(i) of `a` followed by `b`.
template <class Pick, int... Lane>
ALWAYS_INLINE Vec shuffle(Vec a, Vec b, Pick pick, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, pick(Lane)...);
#else
  return __builtin_shuffle(a, b, IntVec{pick(Lane)...});
#endif
}

template <class Pick>
ALWAYS_INLINE Vec shuffle(Vec a, Vec b, Pick pick) { return shuffle(a, b, pick, std::make_integer_sequence<int, kLanes>{}); }

ALWAYS_INLINE Vec evens(Vec a, Vec b) { return shuffle(a, b, [](int lane) { return 2 * lane; }); }
ALWAYS_INLINE Vec odds(Vec a, Vec b) { return shuffle(a, b, [](int lane) { return 2 * lane + 1; }); }

// In each run of Count units of Unit lanes: every other unit of `a`'s run, and then of `b`'s.
template <int Count, int Unit, int Odd>
ALWAYS_INLINE Vec every_other(Vec a, Vec b) {
  return shuffle(a, b, [](int lane) {
    const int unit = lane / Unit % Count, source = unit / (Count / 2);
    return source * kLanes + lane + (unit - source * Count + Odd) * Unit;
  });
}

// Count vectors, Unit apart, hold squares of such units side by side.
template <int Count, int Unit>
ALWAYS_INLINE void transpose_units(Vec* rows) {
  UNROLL for (int round = 0; round < __builtin_ctz(Count); round++) {
    Vec next[Count];
    UNROLL for (int i = 0; i < Count / 2; i++) {
      const Vec a = rows[2 * i * Unit], b = rows[(2 * i + 1) * Unit];
      next[i] = every_other<Count, Unit, 0>(a, b), next[Count / 2 + i] = every_other<Count, Unit, 1>(a, b);
    }
    UNROLL for (int i = 0; i < Count; i++) rows[i * Unit] = next[i];
  }
}

// Within fours of lanes, and then by fours: x86 has quick shuffles for both.
ALWAYS_INLINE void transpose(Vec (&square)[kLanes]) {
  UNROLL for (int i = 0; i < kLanes; i += 4) transpose_units<4, 1>(square + i);
  if constexpr (kLanes > 4) {
    UNROLL for (int i = 0; i < 4; i++) transpose_units<kLanes / 4, 4>(square + i);
  }
}

// Each lane trades places with the one whose number differs in this bit.
template <int Bit>
ALWAYS_INLINE Vec swap_lanes(Vec v) { return shuffle(v, v, [](int lane) { return lane ^ Bit; }); }

// All lanes as one number, by combine(vector, vector).
template <int Bit = kLanes / 2, class V, class Combine>
ALWAYS_INLINE auto fold_lanes(V v, Combine combine) {
  if constexpr (Bit == 0) return v[0];
  else return fold_lanes<Bit / 2>(combine(v, (V)swap_lanes<Bit>((Vec)v)), combine);
}

ALWAYS_INLINE float max_lane(Vec v) { return fold_lanes(v, [](Vec a, Vec b) { return max(a, b); }); }
ALWAYS_INLINE float sum_lanes(Vec v) { return fold_lanes(v, std::plus<>()); }

ALWAYS_INLINE IntVec lane_numbers() {
  IntVec numbers{};
  UNROLL for (int lane = 0; lane < kLanes; lane++) numbers[lane] = lane;
  return numbers;
}

// Adding this to a small float rounds it to an integer, which is left in the low bits.
constexpr float kRoundToInteger = 0x1.8p23f;
ALWAYS_INLINE Vec rounded(Vec v) { return (v + kRoundToInteger) - kRoundToInteger; }

ALWAYS_INLINE float dot(const float* a, const float* b, int64_t n) {
  Vec sums{};
  for (int64_t i = 0; i < n; i += kLanes) sums += widen(a + i, n - i) * widen(b + i, n - i);
  return sum_lanes(sums);
}

// e^x as 2^n * e^r with |r| <= ln(2)/2, to about 2e-7. Below e^-60 it is exactly 0, which removes masked
// scores and keeps slow subnormal numbers out of the sums.
ALWAYS_INLINE Vec exp(Vec x) {
  const Vec clamped = x > 88.f ? splat(88.f) : x;
  const Vec shifted = clamped * 1.44269504f + kRoundToInteger;
  const Vec n = shifted - kRoundToInteger;
  const Vec r = (clamped - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts, for accuracy
  Vec series = splat(1.f / 720);
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = series * r + term;
  const Vec power_of_two = (Vec)(((BitVec)shifted + 127) << 23);
  return x < -60.f ? Vec{} : series * power_of_two;
}

ALWAYS_INLINE Vec times_sigmoid(Vec x, Vec of) { return x / (1.f + exp(-of)); }
ALWAYS_INLINE Vec silu(Vec x) { return times_sigmoid(x, x); }
ALWAYS_INLINE Vec gelu_quick(Vec x) { return times_sigmoid(x, 1.702f * x); }
// (1 + tanh u) / 2 is the sigmoid of 2u.
ALWAYS_INLINE Vec gelu_tanh(Vec x) { return times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x)); }

// The normal distribution's tail to about 1e-7, by formula 7.1.26 of Abramowitz and Stegun.
ALWAYS_INLINE Vec gelu_erf(Vec x) {
  const Vec t = 1.f / (1.f + 0.3275911f * 0.70710678f * max(x, -x));
  Vec series = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = series * t + term;
  const Vec tail = 0.5f * series * t * exp(-0.5f * x * x);
  return x * (x < 0.f ? tail : 1.f - tail);
}

inline float inverse_rms(const float* x, int64_t n, float epsilon) {
  return 1.f / std::sqrt(dot(x, x, n) / n + epsilon);
}

inline void subtract_mean(const float* x, int64_t n, float* to) {
  Vec sums{};
  for (int64_t i = 0; i < n; i += kLanes) sums += widen(x + i, n - i);
  const float mean = sum_lanes(sums) / n;
  for (int64_t i = 0; i < n; i += kLanes) store(to + i, widen(x + i, n - i) - mean, n - i);
}

}  // namespace INSTRUCTIONS
