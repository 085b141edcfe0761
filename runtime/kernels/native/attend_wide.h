// Attention for many queries: one query a lane, so softmax needs no shuffles. Bound by arithmetic.
#pragma once

#include "wide_products.h"

namespace INSTRUCTIONS {

template <class Kv>
constexpr bool kInPairs = kHasBFloat16 && std::is_same_v<Kv, BFloat16>;
template <class Kv>
constexpr bool kAttendsOnAmx = kHasAmx && kInPairs<Kv>;

// Three, times four keys, are twelve accumulators, which every target has room for. AMX takes more, to share the gathering.
template <class Kv>
constexpr int kQueryBlock = (kAttendsOnAmx<Kv> ? 6 : 3) * kLanes;

template <int Vecs, class Kv>
using WideProducts = std::conditional_t<kAttendsOnAmx<Kv>, AmxProducts<Vecs, Kv>, VectorProducts<Vecs, kInPairs<Kv>, Kv>>;

// The scratch that one thread needs: queries and their sums, and a block of keys or of values.
template <class Kv>
constexpr int64_t wide_vectors(int size) { return ceil_div(size, kLanes) * (2 * kQueryBlock<Kv> + WideProducts<1, Kv>::kKeys); }

// lanes[d * stride][i] = head(i)[d], for a vector of queries.
template <class Head>
void into_lanes(Head head, int size, Vec* lanes, int stride) {
  for (int d = 0; d < size; d += kLanes) {
    Vec square[kLanes];
    for (int i = 0; i < kLanes; i++) square[i] = widen(head(i) + d, size - d);
    transpose(square);
    UNROLL for (int i = 0; i < kLanes; i++) lanes[(d + i) * stride] = square[i];
  }
}

inline void out_of_lanes(const Vec* lanes, int stride, int size, Query* queries, int count) {
  for (int d = 0; d < size; d += kLanes) {
    Vec square[kLanes];
    UNROLL for (int i = 0; i < kLanes; i++) square[i] = lanes[(d + i) * stride];
    transpose(square);
    for (int i = 0; i < count; i++) store(queries[i].out + d, square[i], size - d);
  }
}

template <int Vecs, class Kv>
void attend_wide(const Keys<Kv>& keys, int begin, int end, Query* queries, int count, Vec* scratch) {
  if constexpr (Vecs > 1)
    if (count <= (Vecs - 1) * kLanes) return attend_wide<Vecs - 1>(keys, begin, end, queries, count, scratch);
  using Products = WideProducts<Vecs, Kv>;
  const int size = keys.size, padded = ceil_div(size, kLanes) * kLanes;
  Vec *const q = scratch, *const out = q + padded * Vecs;
  const Products products{keys, end, out + padded * Vecs};
  Vec peak[Vecs], total[Vecs], shrink[Vecs], scores[Products::kKeys * Vecs];
  IntVec position[Vecs];
  for (int v = 0; v < Vecs; v++) {
    const auto query = [=](int lane) -> const Query& { return queries[std::min(v * kLanes + lane, count - 1)]; };
    for (int lane = 0; lane < kLanes; lane++)  // spare lanes repeat the last query
      position[v][lane] = query(lane).position, peak[v][lane] = query(lane).peak, total[v][lane] = query(lane).total;
    into_lanes([=](int lane) { return query(lane).q; }, size, q + v, Vecs);
    into_lanes([=](int lane) { return query(lane).out; }, size, out + v, Vecs);
    for (int d = 0; kInPairs<Kv> && d < padded; d += 2)
      q[d / 2 * Vecs + v] = (Vec)pair_up(round_to_bfloat16(q[d * Vecs + v]), round_to_bfloat16(q[(d + 1) * Vecs + v]));
  }
  if constexpr (kAttendsOnAmx<Kv>) std::fill(q + padded / 2 * Vecs, q + padded * Vecs, Vec{});

  const auto [earliest, latest] = positions_of(queries, count);
  for (int first = begin; first < end; first += Products::kKeys) {
    const int n = std::min(Products::kKeys, end - first), even = kInPairs<Kv> ? n + n % 2 : n;
    products.score(first, n, q, scores);

    const bool all_see = first + n <= earliest + 1 && latest - first < keys.window;
    for (int j = 0; j < n && !all_see; j++)
      UNROLL for (int v = 0; v < Vecs; v++) scores[j * Vecs + v] = keys.masked(scores[j * Vecs + v], position[v] - (first + j));
    if (even > n) std::fill_n(scores + n * Vecs, Vecs, splat(-std::numeric_limits<float>::infinity()));

    Vec peaks[Vecs];
    UNROLL for (int v = 0; v < Vecs; v++) peaks[v] = peak[v];
    for (int j = 0; j < n; j++) UNROLL for (int v = 0; v < Vecs; v++) peaks[v] = max(peaks[v], scores[j * Vecs + v]);
    for (int v = 0; v < Vecs; v++) {
      const Vec highest = peaks[v];
      Vec sum{};
      if constexpr (kInPairs<Kv>) {
        for (int j = 0; j < even; j += 2) {
          const Vec a = rough_exp(scores[j * Vecs + v] - highest), b = rough_exp(scores[(j + 1) * Vecs + v] - highest);
          sum += a + b;
          scores[j / 2 * Vecs + v] = (Vec)pair_up((BitVec)a + 0x8000, (BitVec)b + 0x8000);
        }
      } else {
        for (int j = 0; j < n; j++) sum += scores[j * Vecs + v] = exp(scores[j * Vecs + v] - highest);
      }
      shrink[v] = exp(peak[v] - highest);
      peak[v] = highest, total[v] = total[v] * shrink[v] + sum;
    }
    products.add_values(first, n, scores, shrink, out);
  }

  for (int i = 0; i < count; i++) queries[i].peak = peak[i / kLanes][i % kLanes], queries[i].total = total[i / kLanes][i % kLanes];
  for (int i = 0; i < count; i += kLanes) out_of_lanes(out + i / kLanes, Vecs, size, queries + i, std::min(kLanes, count - i));
}

}  // namespace INSTRUCTIONS
