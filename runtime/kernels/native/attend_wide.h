// Attention for many queries: one query a lane, so softmax needs no shuffles. Bound by arithmetic.
#pragma once

#include "keys.h"

namespace INSTRUCTIONS {

constexpr int kQueryVectors = 3;  // times four keys: twelve accumulators, which every target has room for
constexpr int kQueryBlock = kQueryVectors * kLanes;

// The scratch that one thread needs: queries and their sums, and a block of keys and of values.
constexpr int64_t wide_vectors(int size) { return 2 * ceil_div(size, kLanes) * (kQueryBlock + kKeyBlock); }

// sums[r][v] = sums[r][v] * keep[v] + the sum over i of *word(r, i) * vectors[i][v]. Both products of attention have
// this form. A null `keep` drops the old sums. With `Pairs`, each word and each lane is two bfloat16.
template <int Rows, int Vecs, bool Pairs, class Word>
ALWAYS_INLINE void accumulate(Vec* sums, const Vec* keep, int count, Word word, const Vec* vectors) {
  Vec held[Rows * Vecs];
  UNROLL for (int j = 0; j < Rows * Vecs; j++) held[j] = keep ? sums[j] * keep[j % Vecs] : Vec{};
  for (int i = 0; i < count; i++) {
    UNROLL for (int r = 0; r < Rows; r++) {
      const BitVec x = splat_word(word(r, i));
      UNROLL for (int v = 0; v < Vecs; v++) {
        if constexpr (Pairs) held[r * Vecs + v] = dot_bfloat16(held[r * Vecs + v], x, (BitVec)vectors[i * Vecs + v]);
        else held[r * Vecs + v] += (Vec)x * vectors[i * Vecs + v];
      }
    }
  }
  UNROLL for (int j = 0; j < Rows * Vecs; j++) sums[j] = held[j];
}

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

// A head as floats: in place if the pool has them so, and otherwise widened into `room`.
template <class Kv>
ALWAYS_INLINE const float* as_floats(const Kv* head, int size, Vec* room) {
  if constexpr (std::is_same_v<Kv, float>) return head;
  for (int d = 0; d < size; d += kLanes) room[d / kLanes] = widen(head + d, size - d);
  return reinterpret_cast<const float*>(room);
}

// With `Pairs` the products are in bfloat16: those with keys pair up along the head, and those with values by key.
template <int Vecs, bool Pairs, class Kv>
void attend_wide(const Keys<Kv>& keys, int begin, int end, Query* queries, int count, Vec* scratch) {
  const int size = keys.size, head_vectors = ceil_div(size, kLanes);
  constexpr int kAtOnce = Vecs == 1 || kRegisters == 32 ? 8 : 4;  // too few accumulators would wait for one another
  Vec *const q = scratch, *const out = q + head_vectors * kQueryBlock;
  Vec *const key_room = out + head_vectors * kQueryBlock, *const value_room = key_room + head_vectors * kKeyBlock;
  Vec peak[Vecs], total[Vecs], shrink[Vecs], scores[kKeyBlock * Vecs];
  IntVec position[Vecs];
  for (int v = 0; v < Vecs; v++) {
    const auto query = [=](int lane) -> const Query& { return queries[std::min(v * kLanes + lane, count - 1)]; };
    for (int lane = 0; lane < kLanes; lane++)  // spare lanes repeat the last query
      position[v][lane] = query(lane).position, peak[v][lane] = query(lane).peak, total[v][lane] = query(lane).total;
    into_lanes([=](int lane) { return query(lane).q; }, size, q + v, Vecs);
    into_lanes([=](int lane) { return query(lane).out; }, size, out + v, Vecs);
    for (int d = 0; Pairs && d < size; d += 2)
      q[d / 2 * Vecs + v] = (Vec)pair_up(round_to_bfloat16(q[d * Vecs + v]), round_to_bfloat16(q[(d + 1) * Vecs + v]));
  }

  const auto [earliest, latest] = positions_of(queries, count);
  for (int first = begin; first < end; first += kKeyBlock) {
    const int n = std::min(kKeyBlock, end - first), even = Pairs ? n + n % 2 : n;
    const auto at = [=](int j) { return std::min(first + j, end - 1); };

    for (int j = 0; j < n; j += kAtOnce) {
      const char* k[kAtOnce];
      UNROLL for (int r = 0; r < kAtOnce; r++) {
        if constexpr (Pairs) k[r] = reinterpret_cast<const char*>(keys.key(at(j + r)));
        else k[r] = reinterpret_cast<const char*>(as_floats(keys.key(at(j + r)), size, key_room + r * head_vectors));
        keys.prefetch(keys.value(at(j + r)));
      }
      accumulate<kAtOnce, Vecs, Pairs>(scores + j * Vecs, nullptr, size >> Pairs, [&](int r, int i) { return k[r] + 4 * i; }, q);
    }

    const bool all_see = first + n <= earliest + 1 && latest - first < keys.window;
    for (int j = 0; j < n && !all_see; j++)
      UNROLL for (int v = 0; v < Vecs; v++) scores[j * Vecs + v] = keys.masked(scores[j * Vecs + v], position[v] - (first + j));
    if (even > n) std::fill_n(scores + n * Vecs, Vecs, splat(-std::numeric_limits<float>::infinity()));

    for (int v = 0; v < Vecs; v++) {
      Vec highest = peak[v], sum{};
      for (int j = 0; j < n; j++) highest = max(highest, scores[j * Vecs + v]);
      if constexpr (Pairs) {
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

    const float* values[kKeyBlock];
    for (int i = 0; i < even >> Pairs; i++) {
      Vec* const room = value_room + i * head_vectors;
      if constexpr (Pairs) {
        const Kv *a = keys.value(at(2 * i)), *b = keys.value(at(2 * i + 1));
        for (int d = 0; d < size; d += kLanes)
          room[d / kLanes] = (Vec)pair_up((BitVec)widen(a + d, size - d), (BitVec)widen(b + d, size - d));
        values[i] = reinterpret_cast<const float*>(room);
      } else {
        values[i] = as_floats(keys.value(at(i)), size, room);
      }
    }
    int d = 0;
    const auto value = [&](int r, int i) { return values[i] + d + r; };
    for (int next = first + n; d + kAtOnce <= size; d += kAtOnce) {
      for (int r = 0; r < kAtOnce / 2 && next < end; r++) keys.prefetch(keys.key(next++));
      accumulate<kAtOnce, Vecs, Pairs>(out + d * Vecs, shrink, even >> Pairs, value, scores);
    }
    for (; d < size; d++) accumulate<1, Vecs, Pairs>(out + d * Vecs, shrink, even >> Pairs, value, scores);
  }

  for (int i = 0; i < count; i++) queries[i].peak = peak[i / kLanes][i % kLanes], queries[i].total = total[i / kLanes][i % kLanes];
  for (int i = 0; i < count; i += kLanes) out_of_lanes(out + i / kLanes, Vecs, size, queries + i, std::min(kLanes, count - i));
}

}  // namespace INSTRUCTIONS
