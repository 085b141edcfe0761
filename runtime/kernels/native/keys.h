// What both ways of attending work on, and the arithmetic that they share so that they give the same bits.
//
// A score is one chain of products along the head, and a query's sums are chains along the positions. Scores are
// logarithms to base 2, and the peak that is taken off them is a whole number. A new peak then scales the sums by a
// power of two, which rounds nothing, so it does not matter where a block of keys or a segment ends.
#pragma once

#include <limits>

#include "amx.h"
#include "simd.h"

namespace INSTRUCTIONS {

// Whether a word, which is 32 bits of a product's operand, holds two bfloat16 or one float32.
template <class Kv>
constexpr bool kInPairs = kHasBFloat16 && std::is_same_v<Kv, BFloat16>;
template <class Kv>
constexpr bool kAttendsOnAmx = kHasAmx && kInPairs<Kv>;
// So many keys are summed in one step. A segment that ends between them changes the rounding.
template <class Kv>
constexpr int kKeyStep = kAttendsOnAmx<Kv> ? 128 : 1 + kInPairs<Kv>;

constexpr float kLog2E = 1.44269504f, kUnseen = -std::numeric_limits<float>::infinity();
constexpr float kNoPeak = std::numeric_limits<float>::lowest();

struct Query {
  const Vec* q;  // in words, filled up with zeros
  float* out;    // the sum of 2^(score - peak) * value
  int32_t position;
  float peak, total;
};

// The keys and values of one KV head, at the positions from `begin` up to `end`. `Kv` is float or BFloat16.
template <class Kv>
struct Keys {
  const Kv *keys, *values;
  const int32_t *slots, *places;
  int size, window;
  float soft_cap;  // or 0
  int begin, end;

  // No other position is read, since its slot may have been freed.
  ALWAYS_INLINE int64_t offset(int position) const {
    const int32_t slot = slots[std::clamp(position, begin, end - 1)];
    return int64_t(places ? places[slot] : slot) * size;
  }
  ALWAYS_INLINE const Kv* key(int position) const { return keys + offset(position); }
  ALWAYS_INLINE const Kv* value(int position) const { return values + offset(position); }
  int first_step() const { return begin - begin % kKeyStep<Kv>; }
  int words() const { return (size + kInPairs<Kv>) >> kInPairs<Kv>; }

  // A vector of a head's words.
  ALWAYS_INLINE Vec words(const Kv* head, int word) const {
    if constexpr (!kInPairs<Kv>) return widen(head + word, size - word);
    if (__builtin_expect(size >= 2 * (word + kLanes), 1)) return load(head + 2 * word);
    Vec padded{};
    std::memcpy(&padded, head + 2 * word, (size - 2 * word) * sizeof(Kv));
    return padded;
  }

  // Unless it is inlined early, GCC finds that it has no effect, and drops its calls.
  ALWAYS_INLINE void prefetch(const Kv* head) const {
    for (int d = 0; d < size; d += 64 / sizeof(Kv)) __builtin_prefetch(head + d, 0, 2);
  }

  // Unsigned, so that a key in the future counts as very far back.
  Vec masked(Vec scores, IntVec queries, IntVec positions) const {
    const IntVec is_near = (BitVec)(queries - positions) < uint32_t(window);
    return is_near & ((BitVec)(positions - begin) < uint32_t(end - begin)) ? scores : splat(kUnseen);
  }
};

inline std::pair<int, int> positions_of(const Query* queries, int count) {
  const auto [earliest, latest] = std::minmax_element(
      queries, queries + count, [](const Query& a, const Query& b) { return a.position < b.position; });
  return {earliest->position, latest->position};
}

// A vector of two keys' values, as the words that their pair of weights is multiplied by.
template <class Kv>
ALWAYS_INLINE Vec paired_values(const Kv* first, const Kv* second, int room) {
  return (Vec)((BitVec)widen(first, room) >> 16 | (BitVec)widen(second, room));
}

template <class Kv>
ALWAYS_INLINE Vec add_product(Vec sums, Vec a, Vec b) {
  if constexpr (kInPairs<Kv>) return dot_bfloat16(sums, (BitVec)a, (BitVec)b);
  else return multiply_add(a, b, sums);
}

// The weights are summed as they were rounded, which cancels the bias of cutting them to bfloat16.
template <class Kv>
ALWAYS_INLINE Vec add_weights(Vec total, Vec words) {
  if constexpr (kInPairs<Kv>) return add_product<Kv>(total, words, (Vec)pair_up((BitVec)splat(1), (BitVec)splat(1)));
  else return total + words;
}

// sums[r][v] += the sum over i, in order, of *word(r, i) * lanes(i, v).
template <class Kv, int Rows, int Vecs, class Word, class Lanes>
ALWAYS_INLINE void accumulate(Vec (&sums)[Rows][Vecs], int count, Word word, Lanes lanes) {
  for (int i = 0; i < count; i++) {
    Vec vectors[Vecs];
    UNROLL for (int v = 0; v < Vecs; v++) vectors[v] = lanes(i, v);
    UNROLL for (int r = 0; r < Rows; r++) {
      const Vec x = (Vec)splat_word(word(r, i));
      UNROLL for (int v = 0; v < Vecs; v++) sums[r][v] = add_product<Kv>(sums[r][v], x, vectors[v]);
    }
  }
}

// cap * tanh(score / cap). Not inlined, so that no caller contracts it in a way of its own.
__attribute__((noinline)) inline void cap_softly(Vec* scores, int count, float cap) {
  for (int i = 0; i < count; i++) scores[i] = cap - 2 * cap / (exp(scores[i] * (2 / cap)) + 1.f);
}

// Even, so that a score which lies halfway between two whole numbers is rounded the same way under any peak.
ALWAYS_INLINE Vec peak_near(Vec score) { return (score + 2 * kRoundToInteger) - 2 * kRoundToInteger; }

// Adding this to a float rounds it, and leaves the exponent of that power of two in the low bits.
constexpr float kToExponent = kRoundToInteger + 127;

// Below 2^-90 it is 0, which removes unseen keys and keeps slow subnormal numbers out of the sums.
ALWAYS_INLINE Vec times_power_of_two(Vec x, Vec exponent) {
  return exponent < kToExponent - 90 ? Vec{} : x * (Vec)((BitVec)exponent << 23);
}

// What sums are multiplied by when their peak rises.
ALWAYS_INLINE Vec shrinkage(Vec from, Vec to) { return times_power_of_two(splat(1), (from - to) + kToExponent); }

// 2^(score - peak), to about 2e-7; in pairs to 1e-4, which is well within what bfloat16 then loses.
template <class Kv>
ALWAYS_INLINE Vec weight_of(Vec score, Vec peak) {
  const Vec offset = kToExponent - peak, exponent = score + offset, r = score - (exponent - offset);
  Vec series = splat(kInPairs<Kv> ? 0.05517165f : 1.5403530e-4f);
  if constexpr (kInPairs<Kv>)
    for (float term : {0.24261113f, 0.69326099f, 0.99992807f}) series = multiply_add(series, r, splat(term));
  else
    for (float term : {1.3333558e-3f, 9.6181291e-3f, 0.05550411f, 0.24022651f, 0.69314718f, 1.f})
      series = multiply_add(series, r, splat(term));
  return times_power_of_two(series, exponent);
}

}  // namespace INSTRUCTIONS
