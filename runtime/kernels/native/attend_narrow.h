// Attention for a few queries, as when one request decodes: a key a lane, and then the lanes run along the head.
// Bound by memory.
#pragma once

#include "keys.h"

namespace INSTRUCTIONS {

constexpr int kQueriesAtOnce = 3, kNarrowVecs = 4;  // twelve accumulators
constexpr int kNarrowKeys = kNarrowVecs * kLanes;

// One block of keys, turned so that lanes[word][vector] has a key in each lane.
template <class Kv>
struct KeyBlock {
  const Keys<Kv> keys;
  const int first, count;
  Vec* const lanes;
  const Kv* values[kNarrowKeys];

  ALWAYS_INLINE KeyBlock(const Keys<Kv>& keys, int first, Vec* lanes)
      : keys(keys), first(first), count(std::min(kNarrowKeys, keys.end - first)), lanes(lanes) {
    for (int j = 0; j < count; j += kLanes) {
      for (int i = j; i < j + kLanes; i++) keys.prefetch(values[i] = keys.value(first + i));
      for (int word = 0; word < keys.words(); word += kLanes) {
        Vec square[kLanes];
        UNROLL for (int i = 0; i < kLanes; i++) square[i] = keys.words(keys.keys + (values[j + i] - keys.values), word);
        transpose(square);
        UNROLL for (int i = 0; i < kLanes; i++) lanes[(word + i) * kNarrowVecs + j / kLanes] = square[i];
      }
    }
  }

  // The first queries fetch the next block's keys meanwhile, so that memory is never idle.
  template <int Count>
  void attend(Query* queries, bool fetches) const {
    Vec scores[Count][kNarrowVecs] = {}, weights[Count][kNarrowVecs], shrink[Count], total[Count];
    const auto q = [&](int i, int word) { return reinterpret_cast<const float*>(queries[i].q) + word; };
    accumulate<Kv>(scores, keys.words(), q, [&](int word, int v) { return lanes[word * kNarrowVecs + v]; });
    UNROLL for (int i = 0; i < Count; i++) UNROLL for (int v = 0; v < kNarrowVecs; v++) weights[i][v] = scores[i][v];
    if (keys.soft_cap) cap_softly(weights[0], Count * kNarrowVecs, keys.soft_cap);
    UNROLL for (int i = 0; i < Count; i++) shrink[i] = weigh(queries[i], weights[i]), total[i] = queries[i].total * shrink[i];

    const int words = (count + kInPairs<Kv>) >> kInPairs<Kv>;
    const auto weight = [&](int i, int word) { return reinterpret_cast<const float*>(weights[i]) + word; };
    for (int word = 0, next = first + count; word < words; word++) {
      UNROLL for (int i = 0; i < Count; i++) total[i] = add_weights<Kv>(total[i], (Vec)splat_word(weight(i, word)));
      for (int i = 0; i <= kInPairs<Kv> && fetches && next < keys.end; i++) keys.prefetch(keys.key(next++));
    }
    UNROLL for (int i = 0; i < Count; i++) queries[i].total = total[i][0];
    int d = 0;
    for (; d + kNarrowKeys <= keys.size; d += kNarrowKeys) add_values<Count, kNarrowVecs>(queries, d, shrink, words, weight);
    for (; d < keys.size; d += kLanes) add_values<Count, 1>(queries, d, shrink, words, weight);
  }

  // Turns scores into words of weights, in place. Returns by how much the query's earlier sums shrink.
  ALWAYS_INLINE Vec weigh(Query& query, Vec* scores) const {
    const Vec earlier = splat(query.peak);
    Vec peak = earlier;
    UNROLL for (int v = 0; v < kNarrowVecs; v++) {
      scores[v] = keys.masked(scores[v], IntVec{} + query.position, lane_numbers() + (first + v * kLanes));
      peak = max(peak, scores[v]);
    }
    peak = peak_near(splat(max_lane(peak))), query.peak = peak[0];
    UNROLL for (int v = 0; v < kNarrowVecs; v++) scores[v] = weight_of<Kv>(scores[v], peak);
    UNROLL for (int v = 0; v < kNarrowVecs * kInPairs<Kv>; v += 2)
      scores[v / 2] = (Vec)pair_up((BitVec)evens(scores[v], scores[v + 1]), (BitVec)odds(scores[v], scores[v + 1]));
    return shrinkage(earlier, peak);
  }

  template <int Count, int Vecs, class Weight>
  ALWAYS_INLINE void add_values(Query* queries, int d, const Vec* shrink, int words, Weight weight) const {
    const int room = Vecs == 1 ? keys.size - d : kLanes;
    Vec sums[Count][Vecs];
    UNROLL for (int i = 0; i < Count; i++)
      UNROLL for (int v = 0; v < Vecs; v++) sums[i][v] = widen(queries[i].out + d + v * kLanes, room) * shrink[i];
    accumulate<Kv>(sums, words, weight, [&](int word, int v) __attribute__((always_inline)) {
      const int at = d + v * kLanes;
      if constexpr (kInPairs<Kv>) return paired_values(values[2 * word] + at, values[2 * word + 1] + at, room);
      else return widen(values[word] + at, room);
    });
    UNROLL for (int i = 0; i < Count; i++)
      UNROLL for (int v = 0; v < Vecs; v++) store(queries[i].out + d + v * kLanes, sums[i][v], room);
  }
};

template <class Kv>
void attend_narrow(const Keys<Kv>& keys, Query* queries, int count, Vec* scratch) {
  for (int at = keys.begin; at < std::min(keys.begin + kNarrowKeys, keys.end); at++) keys.prefetch(keys.key(at));
  for (int first = keys.first_step(); first < keys.end; first += kNarrowKeys) {
    const KeyBlock<Kv> block(keys, first, scratch);
    for (int i = 0; i < count; i += kQueriesAtOnce) {
      if (count - i == 1) block.template attend<1>(queries + i, i == 0);
      else if (count - i == 2) block.template attend<2>(queries + i, i == 0);
      else block.template attend<kQueriesAtOnce>(queries + i, i == 0);
    }
  }
}

}  // namespace INSTRUCTIONS
