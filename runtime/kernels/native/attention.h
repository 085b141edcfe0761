// Causal attention over a paged KV pool, in segments: a range of rows attends to one run of slots.
//
// Rows under a shared prefix form one segment, so each of its keys is loaded once for a whole block of
// queries. A query carries its running maximum, sum and weighted values from segment to segment, which
// is the log-sum-exp merge done as it goes.
#pragma once

#include <omp.h>

#include "attend_narrow.h"
#include "attend_wide.h"
#include "rowwise.h"

namespace INSTRUCTIONS {

// One row of `Batch.segments` in batch.py.
struct Segment {
  int32_t row_begin, row_end, slots_at, key_begin, key_end;
};

struct Heads {
  int query, kv, size;
};

// One layer of the pool: keys and values, each [kv head][slot][head size].
template <class Kv>
struct LayerCache {
  Kv *keys, *values;
  int64_t slots;
};

// Attends to the part-th of `parts` equal runs of the segment's keys.
template <class Kv>
void attend_block(const Keys<Kv>& keys, const Segment& segment, int part, int parts, Query* queries, int count, Vec* scratch) {
  const auto [earliest, latest] = positions_of(queries, count);
  const int64_t first = std::max(segment.key_begin, earliest + 1 - keys.window);
  const int64_t length = std::min(segment.key_end, latest + 1) - first;
  const int begin = first + length * part / parts, end = first + length * (part + 1) / parts;
  if (begin >= end) return;
  if (count <= kLanes / 2 || (kInPairs<Kv> && keys.size % 2)) attend_narrow(keys, begin, end, queries, count);
  else attend_wide<kQueryBlock<Kv> / kLanes>(keys, begin, end, queries, count, scratch);
}

constexpr int kShortRun = 512;

struct AttentionPlan {
  int64_t rows, segment_count;
  const int32_t *positions, *write_slots, *slots;
  const Segment* segments;
};

// Stores the rows that have a slot, and leaves the queries in `queries`, with the softmax's scale in them.
template <class Kv>
void store_kv(Source q, const Source k, const Source v, Heads heads, const AttentionPlan& plan, LayerCache<Kv> cache, float* queries) {
  const int size = heads.size;
  q.scale /= std::sqrt(float(size));
#pragma omp parallel for schedule(static) if (plan.rows > 4) firstprivate(q, k, v)
  for (int64_t row = 0; row < plan.rows; row++) {
    float* const own = queries + row * q.width;
    for (int head = 0; plan.write_slots[row] >= 0 && head < heads.kv; head++) {
      const int64_t at = (head * cache.slots + plan.write_slots[row]) * size;
      k.read(row, head * size, own, cache.keys + at), v.read(row, head * size, own, cache.values + at);
    }
    for (int64_t column = 0; column < q.width; column += size) q.read(row, column, own + column, own + column);
  }
}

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

// `q` and `out` are [row][query head][head size]. With `is_wanted`, what the other rows get is undefined.
template <class Kv>
void attend(const float* q, Heads heads, LayerCache<Kv> cache, int window, const AttentionPlan& plan, const char* is_wanted,
            float* out, Buffer& scratch, int threads) {
  // A task is one KV head of a full block of queries. With too few of those to keep the threads level, as when
  // one request decodes, each takes only a part of the keys.
  const int group = heads.query / heads.kv;
  const int64_t blocks = ceil_div(plan.rows, std::max(1, kQueryBlock<Kv> / group)), height = ceil_div(plan.rows, blocks);
  const int parts = blocks * heads.kv < 4 * threads ? threads : 1;
  const int team = omp_get_max_threads();
  const int64_t query_count = plan.rows * heads.query, vectors_per_thread = wide_vectors<Kv>(heads.size);
  const int64_t part_floats = ceil_div(query_count * heads.size, kLanes) * kLanes;  // the first part's sums are `out`
  Vec* const vectors = reinterpret_cast<Vec*>(scratch.floats(team * vectors_per_thread * kLanes + (parts - 1) * part_floats +
                                                             parts * query_count * sizeof(Query) / sizeof(float)));
  float* const later_parts = reinterpret_cast<float*>(vectors + team * vectors_per_thread);
  Query* const all = reinterpret_cast<Query*>(later_parts + (parts - 1) * part_floats);  // [part][kv head][row][group]

#pragma omp parallel
  {
    if constexpr (kAttendsOnAmx<Kv>) configure_amx();
    Vec* const own_vectors = vectors + omp_get_thread_num() * vectors_per_thread;

#pragma omp for collapse(3) schedule(dynamic)
    for (int head = 0; head < heads.kv; head++) {
      for (int64_t top = 0; top < plan.rows; top += height) {
        for (int part = 0; part < parts; part++) {
          const int64_t bottom = std::min(top + height, plan.rows);
          const int count = (bottom - top) * group;
          Query* const queries = all + part * query_count + (head * plan.rows + top) * group;
          for (int i = 0; i < count; i++) {
            const int64_t row = top + i / group, at = (row * heads.query + head * group + i % group) * heads.size;
            float* const sums = (part ? later_parts + (part - 1) * part_floats : out) + at;
            queries[i] = {q + at, sums, plan.positions[row], kNoPeak, 0.f};
            for (int d = 0; d < heads.size; d += 16) __builtin_prefetch(queries[i].q + d);
            std::fill(sums, sums + heads.size, 0.f);
          }
          if (is_wanted && !std::count(is_wanted + top, is_wanted + bottom, true)) continue;

          const int64_t head_at = head * cache.slots * heads.size;
          for (const Segment* segment = plan.segments; segment < plan.segments + plan.segment_count; segment++) {
            const Keys<Kv> keys{cache.keys + head_at, cache.values + head_at, plan.slots + segment->slots_at, heads.size, window};
            const int from = (std::max<int64_t>(top, segment->row_begin) - top) * group;
            const int to = (std::min<int64_t>(bottom, segment->row_end) - top) * group;
            // Each run of keys starts with a wait for memory, so a batch's short ones are dealt out whole.
            const bool is_whole = plan.segment_count >= 4 * parts && segment->key_end - segment->key_begin < kShortRun &&
                                  segment->row_end - segment->row_begin == 1;
            if (is_whole && segment->row_begin % parts != part) continue;
            for (int i = from; i < to; i += kQueryBlock<Kv>)
              attend_block(keys, *segment, is_whole ? 0 : part, is_whole ? 1 : parts, queries + i,
                           std::min(kQueryBlock<Kv>, to - i), own_vectors);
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
}

}  // namespace INSTRUCTIONS
