// Attention for many queries: one query a lane, so softmax needs no shuffles. Bound by arithmetic.
#pragma once

#include "wide_products.h"

namespace INSTRUCTIONS {

// Three, times four keys, are twelve accumulators, which every target has room for. AMX takes more, to share the gathering.
template <class Kv>
constexpr int kQueryBlock = (kAttendsOnAmx<Kv> ? 6 : 3) * kLanes;

template <int Vecs, class Kv>
using WideProducts = std::conditional_t<kAttendsOnAmx<Kv>, AmxProducts<Vecs, Kv>, VectorProducts<Vecs, Kv>>;

// The scratch that one thread needs: queries and their sums, and a block of keys or of values.
template <class Kv>
constexpr int64_t wide_vectors(int size) { return ceil_div(size, kLanes) * (2 * kQueryBlock<Kv> + WideProducts<1, Kv>::kKeys); }

// lanes[d * stride][i] = head(i)[d], for a vector of queries.
template <class Head>
void into_lanes(Head head, int vectors, Vec* lanes, int stride) {
  for (int v = 0; v < vectors; v++) {
    Vec square[kLanes];
    UNROLL for (int i = 0; i < kLanes; i++) square[i] = head(i)[v];
    transpose(square);
    UNROLL for (int i = 0; i < kLanes; i++) lanes[(v * kLanes + i) * stride] = square[i];
  }
}

inline void out_of_lanes(const Vec* lanes, int stride, int vectors, Query* queries, int count) {
  for (int v = 0; v < vectors; v++) {
    Vec square[kLanes];
    UNROLL for (int i = 0; i < kLanes; i++) square[i] = lanes[(v * kLanes + i) * stride];
    transpose(square);
    UNROLL for (int i = 0; i < kLanes; i++) if (i < count) queries[i].sums[v] = square[i];
  }
}

template <int Vecs, class Kv>
void attend_wide(const Keys<Kv> keys, Query* queries, int count, Vec* scratch) {
  if constexpr (Vecs > 1)
    if (count <= (Vecs - 1) * kLanes) return attend_wide<Vecs - 1>(keys, queries, count, scratch);
  using Products = WideProducts<Vecs, Kv>;
  const int padded = keys.vectors() * kLanes;
  Vec *const q = scratch, *const out = q + padded * Vecs;
  const Products products{keys, out + padded * Vecs};
  const bool has_sums = std::any_of(queries, queries + count, [](const Query& query) { return query.total != 0; });
  if (!has_sums) std::fill_n(out, padded * Vecs, Vec{});
  Vec peak[Vecs], total[Vecs], shrink[Vecs], scores[Products::kKeys * Vecs];
  IntVec position[Vecs] = {};
  for (int v = 0; v < Vecs; v++) {
    const auto query = [=](int lane) -> const Query& { return queries[std::min(v * kLanes + lane, count - 1)]; };
    for (int lane = 0; lane < kLanes; lane++)  // spare lanes repeat the last query
      position[v][lane] = query(lane).position, peak[v][lane] = query(lane).peak, total[v][lane] = query(lane).total;
    into_lanes([=](int lane) { return query(lane).q; }, ceil_div(keys.words(), kLanes), q + v, Vecs);
    if (has_sums) into_lanes([=](int lane) { return query(lane).sums; }, keys.vectors(), out + v, Vecs);
  }

  const auto [earliest, latest] = positions_of(queries, count);
  for (int first = keys.first; first < keys.end; first += Products::kKeys) {
    const int n = std::min(Products::kKeys, keys.end - first), even = kInPairs<Kv> ? n + n % 2 : n;
    products.score(first, n, q, scores);
    if (keys.soft_cap) cap_softly(scores, n * Vecs, keys.soft_cap);

    const bool all_see = first >= keys.begin && first + n <= earliest + 1 && latest - first < keys.window;
    for (int j = all_see ? n : 0; j < even; j++)
      UNROLL for (int v = 0; v < Vecs; v++) scores[j * Vecs + v] = keys.masked(scores[j * Vecs + v], position[v], IntVec{} + (first + j));

    Vec peaks[Vecs];
    UNROLL for (int v = 0; v < Vecs; v++) peaks[v] = peak[v];
    for (int j = 0; j < n; j++) UNROLL for (int v = 0; v < Vecs; v++) peaks[v] = max(peaks[v], scores[j * Vecs + v]);
    UNROLL for (int v = 0; v < Vecs; v++) {
      peaks[v] = peak_near(peaks[v]), shrink[v] = shrinkage(peak[v], peaks[v]);
      peak[v] = peaks[v], total[v] *= shrink[v];
    }
    for (int word = 0; word < even >> kInPairs<Kv>; word++)
      UNROLL for (int v = 0; v < Vecs; v++) {
        Vec weights = weight_of<kInPairs<Kv>>(scores[(word << kInPairs<Kv>) * Vecs + v], peaks[v]);
        if constexpr (kInPairs<Kv>)
          weights = (Vec)pair_up((BitVec)weights, (BitVec)weight_of<kInPairs<Kv>>(scores[(2 * word + 1) * Vecs + v], peaks[v]));
        scores[word * Vecs + v] = weights, total[v] = add_weights<Kv>(total[v], weights);
      }
    products.add_values(first, n, scores, shrink, out);
  }

  for (int i = 0; i < count; i++) queries[i].peak = peak[i / kLanes][i % kLanes], queries[i].total = total[i / kLanes][i % kLanes];
  for (int i = 0; i < count; i += kLanes) out_of_lanes(out + i / kLanes, Vecs, keys.vectors(), queries + i, count - i);
}

}  // namespace INSTRUCTIONS
