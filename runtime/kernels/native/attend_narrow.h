// Attention for a few queries, as when one request decodes: the lanes run along the head. Bound by memory.
#pragma once

#include "keys.h"

namespace INSTRUCTIONS {

constexpr int kQueriesAtOnce = 3;  // times four vectors of a head: twelve accumulators

// out[d...] = out[d...] * shrink + the weighted sum of values, for Vecs vectors of each query's head.
template <int Count, int Vecs, class Kv>
ALWAYS_INLINE void add_values(const Keys<Kv>& keys, int first, int n, const float (*weights)[kKeyBlock], const float* shrink,
                              Query* queries, int d, int ahead) {
  const int room = Vecs == 1 ? keys.size - d : kLanes;
  Vec sums[Count][Vecs];
  UNROLL for (int i = 0; i < Count; i++)
    UNROLL for (int v = 0; v < Vecs; v++) sums[i][v] = widen(queries[i].out + d + v * kLanes, room) * shrink[i];
  for (int j = 0; j < n; j++) {
    if (d == 0 && j < ahead) keys.prefetch(keys.value(first + kKeyBlock + j));
    const Kv* const head = keys.value(first + j) + d;
    UNROLL for (int v = 0; v < Vecs; v++) {
      const Vec value = widen(head + v * kLanes, room);
      UNROLL for (int i = 0; i < Count; i++) sums[i][v] += weights[i][j] * value;
    }
  }
  UNROLL for (int i = 0; i < Count; i++)
    UNROLL for (int v = 0; v < Vecs; v++) store(queries[i].out + d + v * kLanes, sums[i][v], room);
}

// One block of `n` keys. It fetches `ahead` of the next block's meanwhile, so that memory is never idle.
template <int Count, class Kv>
void attend_to_block(const Keys<Kv> keys, int first, int n, int ahead, Query* queries) {
  Vec products[Count][kKeyBlock];
  const float* q[Count];
  UNROLL for (int i = 0; i < Count; i++) q[i] = queries[i].q;
  for (int j = 0; j < ceil_div(n, kLanes) * kLanes; j++) {
    if (j < ahead) keys.prefetch(keys.key(first + kKeyBlock + j));
    const Kv* const head = keys.key(first + std::min(j, n - 1));
    Vec sums[Count] = {};
    const auto add = [&](int d, int room) {
      const Vec key = widen(head + d, room);
      UNROLL for (int i = 0; i < Count; i++) sums[i] += key * widen(q[i] + d, room);
    };
    int d = 0;
    for (; d + 4 * kLanes <= keys.size; d += 4 * kLanes) UNROLL for (int v = 0; v < 4; v++) add(d + v * kLanes, kLanes);
    for (; d < keys.size; d += kLanes) add(d, keys.size - d);
    UNROLL for (int i = 0; i < Count; i++) products[i][j] = sums[i];
  }

  float weights[Count][kKeyBlock], shrink[Count];
  for (int i = 0; i < Count; i++) {
    Query& query = queries[i];
    Vec highest = splat(query.peak), sum{};
    for (int j = 0; j < n; j += kLanes) {
      const IntVec key = lane_numbers() + j, distance = key < n ? query.position - first - key : IntVec{} - 1;
      const Vec scores = keys.masked(sum_each(products[i] + j), distance);
      store(weights[i] + j, scores);
      highest = max(highest, scores);
    }
    const float peak = max_lane(highest);
    for (int j = 0; j < n; j += kLanes) {
      const Vec weight = exp(load(weights[i] + j) - peak);
      store(weights[i] + j, weight);
      sum += weight;
    }
    shrink[i] = exp(splat(query.peak - peak))[0];
    query.peak = peak, query.total = query.total * shrink[i] + sum_lanes(sum);
  }

  int d = 0;
  for (; d + 4 * kLanes <= keys.size; d += 4 * kLanes) add_values<Count, 4>(keys, first, n, weights, shrink, queries, d, ahead);
  for (; d < keys.size; d += kLanes) add_values<Count, 1>(keys, first, n, weights, shrink, queries, d, ahead);
}

template <class Kv>
void attend_narrow(const Keys<Kv>& keys, int begin, int end, Query* queries, int count) {
  for (int at = begin; at < std::min(begin + kKeyBlock, end); at++)
    keys.prefetch(keys.key(at)), keys.prefetch(keys.value(at));
  for (int first = begin; first < end; first += kKeyBlock) {
    const int n = std::min(kKeyBlock, end - first);
    for (int i = 0; i < count; i += kQueriesAtOnce) {
      const int ahead = i == 0 ? end - first - n : 0;
      if (count - i == 1) attend_to_block<1>(keys, first, n, ahead, queries + i);
      else if (count - i == 2) attend_to_block<2>(keys, first, n, ahead, queries + i);
      else attend_to_block<kQueriesAtOnce>(keys, first, n, ahead, queries + i);
    }
  }
}

}  // namespace INSTRUCTIONS
