// Causal attention over a paged KV pool, in segments: a range of rows attends to one run of slots.
//
// Rows under a shared prefix form one segment, so each of its keys is loaded once for a whole block of
// queries. A query carries its running maximum, sum and weighted values from segment to segment, which
// is the log-sum-exp merge done as it goes.
#pragma once

#include <omp.h>

#include <limits>

#include "memory.h"

namespace INSTRUCTIONS {

// One row of `Batch.segments` in batch.py.
struct Segment {
  int32_t row_begin, row_end, slots_at, key_begin, key_end;
};

struct Heads {
  int query, kv, size;
  int64_t row_width() const { return int64_t(query + 2 * kv) * size; }  // of the fused q, k, v projection
};

// One layer of the pool: keys and values, each [kv head][slot][head size].
struct LayerCache {
  float *keys, *values;
  int64_t slots;
};

struct Query {
  const float* q;
  float* out;  // the sum of exp(score - peak) * value
  int32_t position;
  float peak, total;
};

// The keys of one segment and one KV head, by position.
struct Keys {
  const float *keys, *values;
  const int32_t* slots;
  int size, window;
  const float* key(int position) const { return keys + int64_t(slots[position]) * size; }
  const float* value(int position) const { return values + int64_t(slots[position]) * size; }
  void prefetch(const float* head) const {
    for (int d = 0; d < size; d += 16) __builtin_prefetch(head + d, 0, 2);
  }
};

constexpr int kKeyBlock = 32;
constexpr int kQueryVectors = 3;  // times four keys: twelve accumulators, which every target has room for
constexpr int kQueryBlock = kQueryVectors * kLanes;
constexpr float kMasked = -std::numeric_limits<float>::infinity();
constexpr float kNoPeak = std::numeric_limits<float>::lowest();

// sums[r][v] += the sum over i of scalar(r, i) * vectors[i][v]. Both products of attention have this form.
template <int Rows, int Vecs, class Scalar>
ALWAYS_INLINE void accumulate(Vec* sums, int count, Scalar scalar, const Vec* vectors) {
  Vec held[Rows * Vecs];
  UNROLL for (int j = 0; j < Rows * Vecs; j++) held[j] = sums[j];
  for (int i = 0; i < count; i++) {
    UNROLL for (int r = 0; r < Rows; r++) {
      const float x = scalar(r, i);
      UNROLL for (int v = 0; v < Vecs; v++) held[r * Vecs + v] += x * vectors[i * Vecs + v];
    }
  }
  UNROLL for (int j = 0; j < Rows * Vecs; j++) sums[j] = held[j];
}

inline std::pair<int, int> positions_of(const Query* queries, int count) {
  const auto [earliest, latest] = std::minmax_element(
      queries, queries + count, [](const Query& a, const Query& b) { return a.position < b.position; });
  return {earliest->position, latest->position};
}

// Many queries: one query a lane, so keys and values are read in place and softmax needs no shuffles.
template <int Vecs>
void attend_wide(const Keys& keys, int begin, int end, Query* queries, int count, Vec* scratch) {
  const int size = keys.size;
  constexpr int kAtOnce = Vecs == 1 ? 8 : 4;  // fewer than eight accumulators would wait for one another
  Vec *q = scratch, *out = scratch + size * Vecs;
  Vec peak[Vecs], total[Vecs], scores[kKeyBlock * Vecs];
  IntVec position[Vecs];
  for (int i = 0; i < Vecs * kLanes; i++) {
    const Query& query = queries[std::min(i, count - 1)];  // spare lanes repeat the last query
    const int v = i / kLanes, lane = i % kLanes;
    position[v][lane] = query.position, peak[v][lane] = query.peak, total[v][lane] = query.total;
    for (int d = 0; d < size; d++) q[d * Vecs + v][lane] = query.q[d], out[d * Vecs + v][lane] = query.out[d];
  }

  const auto [earliest, latest] = positions_of(queries, count);
  const auto all_see = [&, earliest = earliest, latest = latest](int from, int to) {
    return to <= earliest + 1 && latest - from < keys.window;
  };

  for (int first = begin; first < end; first += kKeyBlock) {
    const int n = std::min(kKeyBlock, end - first);
    const float* values[kKeyBlock];
    for (int j = 0; j < n; j++) values[j] = keys.value(first + j);

    for (int j = 0; j < n; j += kAtOnce) {
      const float* k[kAtOnce];
      UNROLL for (int r = 0; r < kAtOnce; r++) {
        k[r] = keys.key(std::min(first + j + r, end - 1));
        keys.prefetch(keys.value(std::min(first + j + r, end - 1)));
      }
      Vec sums[kAtOnce * Vecs] = {};
      accumulate<kAtOnce, Vecs>(sums, size, [&](int r, int d) { return k[r][d]; }, q);
      UNROLL for (int i = 0; i < kAtOnce * Vecs; i++) scores[j * Vecs + i] = sums[i];
    }

    for (int j = 0; j < n && !all_see(first, first + n); j++) {
      UNROLL for (int v = 0; v < Vecs; v++) {
        // Unsigned, so that a key in the future counts as very far back.
        const BitVec distance = (BitVec)(position[v] - (first + j));
        scores[j * Vecs + v] = distance < uint32_t(keys.window) ? scores[j * Vecs + v] : splat(kMasked);
      }
    }

    for (int v = 0; v < Vecs; v++) {
      Vec highest = peak[v];
      for (int j = 0; j < n; j++) highest = max(highest, scores[j * Vecs + v]);
      const Vec shrink = exp(peak[v] - highest);
      Vec sum{};
      for (int j = 0; j < n; j++) sum += scores[j * Vecs + v] = exp(scores[j * Vecs + v] - highest);
      for (int d = 0; d < size; d++) out[d * Vecs + v] *= shrink;
      peak[v] = highest, total[v] = total[v] * shrink + sum;
    }

    int d = 0;
    const auto value = [&](int r, int j) { return values[j][d + r]; };
    for (int next = first + n; d + kAtOnce <= size; d += kAtOnce) {
      for (int r = 0; r < kAtOnce / 2 && next < end; r++) keys.prefetch(keys.key(next++));
      accumulate<kAtOnce, Vecs>(out + d * Vecs, n, value, scores);
    }
    for (; d < size; d++) accumulate<1, Vecs>(out + d * Vecs, n, value, scores);
  }

  for (int i = 0; i < count; i++) {
    const int v = i / kLanes, lane = i % kLanes;
    queries[i].peak = peak[v][lane], queries[i].total = total[v][lane];
    for (int d = 0; d < size; d++) queries[i].out[d] = out[d * Vecs + v][lane];
  }
}

// out[d...] = out[d...] * shrink + the weighted sum of values, for Vecs vectors of a head.
template <int Vecs>
ALWAYS_INLINE void add_values(const Keys& keys, int first, int n, const float* weights, float shrink, float* out, int d) {
  Vec sums[Vecs];
  UNROLL for (int v = 0; v < Vecs; v++) sums[v] = load(out + d + v * kLanes) * shrink;
  for (int j = 0; j < n; j++) {
    const float* value = keys.value(first + j) + d;
    UNROLL for (int v = 0; v < Vecs; v++) sums[v] += weights[j] * load(value + v * kLanes);
  }
  UNROLL for (int v = 0; v < Vecs; v++) store(out + d + v * kLanes, sums[v]);
}

// A few queries, as when one request decodes: the lanes run along the head instead.
inline void attend_narrow(const Keys& keys, int begin, int end, Query* queries, int count) {
  for (int at = begin; at < std::min(begin + kKeyBlock, end); at++)
    keys.prefetch(keys.key(at)), keys.prefetch(keys.value(at));
  for (int block = begin; block < end; block += kKeyBlock) {
    for (Query* query = queries; query < queries + count; query++) {
      const int first = std::max(block, query->position + 1 - keys.window);
      const int n = std::min({block + kKeyBlock, end, query->position + 1}) - first;
      if (n <= 0) continue;

      float weights[kKeyBlock], highest = query->peak;
      std::fill(weights, weights + kKeyBlock, kMasked);
      // Each query fetches its share of the next block, so that memory is never idle while it computes.
      for (int j = 0, turn = query - queries; j < n; j++) {
        if (const int next = first + j + kKeyBlock; j == turn && next < end)
          keys.prefetch(keys.key(next)), keys.prefetch(keys.value(next)), turn += count;
        weights[j] = dot(query->q, keys.key(first + j), keys.size);
        highest = std::max(highest, weights[j]);
      }
      Vec sum{};
      for (int j = 0; j < n; j += kLanes) {
        const Vec weight = exp(load(weights + j) - highest);
        store(weights + j, weight);
        sum += weight;
      }
      const float shrink = exp(splat(query->peak - highest))[0];
      query->peak = highest, query->total = query->total * shrink + sum_lanes(sum);

      int d = 0;
      for (; d + 4 * kLanes <= keys.size; d += 4 * kLanes) add_values<4>(keys, first, n, weights, shrink, query->out, d);
      for (; d + kLanes <= keys.size; d += kLanes) add_values<1>(keys, first, n, weights, shrink, query->out, d);
      for (; d < keys.size; d++) {
        query->out[d] *= shrink;
        for (int j = 0; j < n; j++) query->out[d] += weights[j] * keys.value(first + j)[d];
      }
    }
  }
}

// Attends to the part-th of `parts` equal runs of the segment's keys.
inline void attend_block(const Keys& keys, const Segment& segment, int part, int parts, Query* queries, int count,
                         Vec* scratch) {
  const auto [earliest, latest] = positions_of(queries, count);
  const int64_t first = std::max(segment.key_begin, earliest + 1 - keys.window);
  const int64_t length = std::min(segment.key_end, latest + 1) - first;
  const int begin = first + length * part / parts, end = first + length * (part + 1) / parts;
  if (begin >= end) return;
  if (count <= kLanes / 2) attend_narrow(keys, begin, end, queries, count);
  else if (count <= kLanes) attend_wide<1>(keys, begin, end, queries, count, scratch);
  else if (count <= 2 * kLanes) attend_wide<2>(keys, begin, end, queries, count, scratch);
  else attend_wide<kQueryVectors>(keys, begin, end, queries, count, scratch);
}

struct AttentionPlan {
  int64_t rows, segment_count;
  const int32_t *positions, *slots;
  const Segment* segments;
  const char* is_wanted = nullptr;  // by row; null means all. What the others get is undefined.
};

// Merges the parts of one query, which lie `stride` apart, into the first one's `out`.
inline void merge_parts(const Query* query, int parts, int64_t stride, int size) {
  float peak = kNoPeak, total = 0;
  for (int part = 0; part < parts; part++) peak = std::max(peak, query[part * stride].peak);
  const auto weight = [&](int part) { return exp(splat(query[part * stride].peak - peak))[0]; };
  for (int part = 0; part < parts; part++) total += weight(part) * query[part * stride].total;
  for (int part = 0; part < parts; part++) {
    const float share = weight(part) / total, *own = query[part * stride].out;
    if (part == 0) for (int d = 0; d < size; d++) query->out[d] *= share;
    else for (int d = 0; d < size; d++) query->out[d] += share * own[d];
  }
}

// `qkv` holds rotated and scaled queries. Returns [row][query head][head size], which lies in `result`.
inline float* attend(const float* qkv, Heads heads, LayerCache cache, int window, const AttentionPlan& plan,
                     Buffer& result, Buffer& scratch, int threads) {
  // A task is one KV head of a full block of queries. With too few of those to keep the threads level, as when
  // one request decodes, each takes only a part of the keys.
  const int group = heads.query / heads.kv;
  const int64_t blocks = ceil_div(plan.rows, std::max(1, kQueryBlock / group)), height = ceil_div(plan.rows, blocks);
  const int parts = blocks * heads.kv < 4 * threads ? threads : 1;
  const int team = omp_get_max_threads();
  const int64_t query_count = plan.rows * heads.query, vectors_per_thread = 2 * heads.size * kQueryVectors;
  float* const out = result.floats(parts * query_count * heads.size);
  Vec* const vectors = reinterpret_cast<Vec*>(
      scratch.floats(team * vectors_per_thread * kLanes + parts * query_count * sizeof(Query) / sizeof(float)));
  Query* const all = reinterpret_cast<Query*>(vectors + team * vectors_per_thread);  // [part][kv head][row][group]

#pragma omp parallel
  {
    Vec* const own_vectors = vectors + omp_get_thread_num() * vectors_per_thread;

#pragma omp for collapse(3) schedule(dynamic)
    for (int head = 0; head < heads.kv; head++) {
      for (int64_t top = 0; top < plan.rows; top += height) {
        for (int part = 0; part < parts; part++) {
          const int64_t bottom = std::min(top + height, plan.rows);
          const int count = (bottom - top) * group;
          Query* const queries = all + part * query_count + (head * plan.rows + top) * group;
          for (int i = 0; i < count; i++) {
            const int64_t row = top + i / group, column = (head * group + i % group) * heads.size;
            float* const sums = out + (part * query_count + row * heads.query) * heads.size + column;
            queries[i] = {qkv + row * heads.row_width() + column, sums, plan.positions[row], kNoPeak, 0.f};
            std::fill(sums, sums + heads.size, 0.f);
          }
          if (plan.is_wanted && !std::count(plan.is_wanted + top, plan.is_wanted + bottom, true)) continue;

          const int64_t head_at = head * cache.slots * heads.size;
          for (const Segment* segment = plan.segments; segment < plan.segments + plan.segment_count; segment++) {
            const Keys keys{cache.keys + head_at, cache.values + head_at, plan.slots + segment->slots_at, heads.size, window};
            const int from = (std::max<int64_t>(top, segment->row_begin) - top) * group;
            const int to = (std::min<int64_t>(bottom, segment->row_end) - top) * group;
            for (int i = from; i < to; i += kQueryBlock)
              attend_block(keys, *segment, part, parts, queries + i, std::min(kQueryBlock, to - i), own_vectors);
          }
          if (parts == 1) for (int i = 0; i < count; i++) merge_parts(queries + i, 1, 0, heads.size);
        }
      }
    }

    if (parts > 1) {
#pragma omp for schedule(static) nowait
      for (int64_t i = 0; i < query_count; i++) merge_parts(all + i, parts, query_count, heads.size);
    }
  }
  return out;
}

}  // namespace INSTRUCTIONS
