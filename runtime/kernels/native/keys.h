// What both ways of attending work on: queries with their running sums, and a run of the pool's keys.
#pragma once

#include <limits>

#include "simd.h"

namespace INSTRUCTIONS {

struct Query {
  const float* q;
  float* out;  // the sum of exp(score - peak) * value
  int32_t position;
  float peak, total;
};

// The keys and values of one segment and one KV head, by position. `Kv` is float or BFloat16.
template <class Kv>
struct Keys {
  const Kv *keys, *values;
  const int32_t* slots;
  int size, window;
  const Kv* key(int position) const { return keys + int64_t(slots[position]) * size; }
  const Kv* value(int position) const { return values + int64_t(slots[position]) * size; }
  // Unless it is inlined early, GCC finds that it has no effect, and drops its calls.
  ALWAYS_INLINE void prefetch(const Kv* head) const {
    for (int d = 0; d < size; d += 64 / sizeof(Kv)) __builtin_prefetch(head + d, 0, 2);
  }
  // Unsigned, so that a key in the future counts as very far back.
  Vec masked(Vec scores, IntVec distance) const {
    return (BitVec)distance < uint32_t(window) ? scores : splat(-std::numeric_limits<float>::infinity());
  }
};

constexpr int kKeyBlock = 32;
constexpr float kNoPeak = std::numeric_limits<float>::lowest();

inline std::pair<int, int> positions_of(const Query* queries, int count) {
  const auto [earliest, latest] = std::minmax_element(
      queries, queries + count, [](const Query& a, const Query& b) { return a.position < b.position; });
  return {earliest->position, latest->position};
}

}  // namespace INSTRUCTIONS
