// The running softmax of attention. Scores are logarithms to base 2, and the peak that is taken off them is a whole
// number. A new peak then scales the sums by a power of two, which rounds nothing, so it does not matter when it comes.
#pragma once

#include <limits>

#include "simd.h"

namespace INSTRUCTIONS {

constexpr float kLog2E = 1.44269504f, kUnseen = -std::numeric_limits<float>::infinity();
constexpr float kNoPeak = std::numeric_limits<float>::lowest();

// cap * tanh(score / cap). Not inlined, so that no caller contracts it in a way of its own.
__attribute__((noinline)) inline void cap_softly(Vec* scores, int count, float cap) {
  for (int i = 0; i < count; i++) scores[i] = cap - 2 * cap / (exp(scores[i] * (2 / cap)) + 1.f);
}

// Even, so that a score which lies halfway between two whole numbers is rounded the same way under any peak.
ALWAYS_INLINE Vec peak_near(Vec score) { return (score + 2 * kRoundToInteger) - 2 * kRoundToInteger; }

// Adding this to a float rounds it, and leaves the exponent of that power of two in the low bits.
constexpr float kToExponent = kRoundToInteger + 127;

// Below 2^-90 it is 0, which removes unseen keys and keeps slow subnormal numbers out of the sums. Which terms
// vanish does depend on when the peak rises, but they lie some 60 bits below a sum's last.
ALWAYS_INLINE Vec times_power_of_two(Vec x, Vec exponent) {
  return exponent < kToExponent - 90 ? Vec{} : x * (Vec)((BitVec)exponent << 23);
}

// What sums are multiplied by when their peak rises.
ALWAYS_INLINE Vec shrinkage(Vec from, Vec to) { return times_power_of_two(splat(1), (from - to) + kToExponent); }

// 2^(score - peak), to about 2e-7; or roughly, to 1e-4, which is well within what bfloat16 then loses.
template <bool Rough>
ALWAYS_INLINE Vec weight_of(Vec score, Vec peak) {
  const Vec offset = kToExponent - peak, exponent = score + offset, r = score - (exponent - offset);
  Vec series = splat(Rough ? 0.05517165f : 1.5403530e-4f);
  if constexpr (Rough)
    for (float term : {0.24261113f, 0.69326099f, 0.99992807f}) series = multiply_add(series, r, splat(term));
  else
    for (float term : {1.3333558e-3f, 9.6181291e-3f, 0.05550411f, 0.24022651f, 0.69314718f, 1.f})
      series = multiply_add(series, r, splat(term));
  return times_power_of_two(series, exponent);
}

}  // namespace INSTRUCTIONS
