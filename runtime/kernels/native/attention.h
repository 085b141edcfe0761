// Causal attention over a paged KV pool, in segments: a range of rows attends to one run of slots.
//
// Rows under a shared prefix form one segment, so each of its keys is loaded once for a whole block of
// queries. A query carries its running peak, total and weighted values from segment to segment, which
// is the log-sum-exp merge done as it goes. Its result depends on its own keys alone: see keys.h.
#pragma once

#include "attend_narrow.h"
#include "attend_wide.h"
#include "rowwise.h"
#include "threads.h"

namespace INSTRUCTIONS {

// One row of `Batch.segments` in batch.py. A query's segments come in the order of their keys.
struct Segment {
  int32_t row_begin, row_end, slots_at, key_begin, key_end;
};

struct Heads {
  int query, kv, size;
};

struct AttentionPlan {
  int64_t rows, segment_count;
  const int32_t *positions, *write_slots, *slots;
  const Segment* segments;
};

// As in operands.py. A `soft_cap` of 0 is none.
struct Scoring {
  float scale, soft_cap;
  const float* sinks;
};

// One layer's attention in one step. `keys` and `values` are each [kv head][slot][head size].
template <class Kv>
struct Attention {
  const Heads heads;
  const AttentionPlan& plan;
  Kv *const keys, *const values;
  const int64_t slots;
  const int32_t* const places;  // or null
  const int window;
  const Scoring scoring;
  const int group = heads.query / heads.kv;
  const int vectors = ceil_div(heads.size, kLanes), query_vectors = ceil_div(vectors, 1 + kInPairs<Kv>);

  // Stores the rows that have a slot. Returns the queries, [row][query head], in words and with the scale in them.
  const Vec* store_kv(Source q, const Source k, const Source v, Buffer& own, Buffer& scratch) const {
    const int size = heads.size, padded = vectors * kLanes;
    Vec* const queries = reinterpret_cast<Vec*>(own.floats(plan.rows * heads.query * query_vectors * kLanes));
    float* const floats = scratch.floats(omp_get_max_threads() * padded);
    q.scale *= scoring.scale * kLog2E;
#pragma omp parallel for schedule(static) if (plan.rows > 4) firstprivate(q, k, v)
    for (int64_t row = 0; row < plan.rows; row++) {
      float* const normed = floats + omp_get_thread_num() * padded;
      const int32_t slot = plan.write_slots[row];
      for (int head = 0; slot >= 0 && head < heads.kv; head++) {
        const int64_t at = (head * slots + (places ? places[slot] : slot)) * size;
        k.read(row, head * size, normed, keys + at), v.read(row, head * size, normed, values + at);
      }
      for (int head = 0; head < heads.query; head++) {
        Vec* const words = queries + (row * heads.query + head) * query_vectors;
        words[query_vectors - 1] = Vec{};
        q.read(row, head * size, normed, reinterpret_cast<std::conditional_t<kInPairs<Kv>, BFloat16, float>*>(words));
      }
    }
    return queries;
  }

  // `out` is [row][query head][head size]. With `is_wanted`, what the other rows get is undefined.
  void attend(const Vec* q, const char* is_wanted, float* out, Buffer& scratch) const {
    // A task is one KV head of a block of rows. With too few of those to keep the threads level, as when one request
    // decodes, each takes only one part of the keys.
    const int team = omp_get_max_threads();
    const int first_part = parts_seen(0, plan.rows).first, parts = parts_seen(0, plan.rows).second - first_part;
    const int64_t full_blocks = ceil_div(plan.rows, std::max(1, kQueryBlock<Kv> / group));
    const int apart = full_blocks * heads.kv < 4 * (team - 1) ? parts : 1;
    const int64_t height = block_height(full_blocks, heads.kv * apart, team);

    // Parts that are apart each keep their queries. Otherwise a thread has a block's twice: so far, and for the next part.
    const int64_t query_count = plan.rows * heads.query, held = apart > 1 ? apart * query_count : 2 * team * height * group;
    const int64_t each = wide_vectors<Kv>(heads.size), vector_count = team * each + held * vectors;
    Vec* const rooms = reinterpret_cast<Vec*>(scratch.floats(vector_count * kLanes + held * sizeof(Query) / sizeof(float)));
    Query* const all = reinterpret_cast<Query*>(rooms + vector_count);  // if apart, [part][kv head][row][group]

#pragma omp parallel
    {
      if constexpr (kAttendsOnAmx<Kv>) configure_amx();
      const int thread = omp_get_thread_num();
      const auto sum_part = [&](int head, int64_t top, int64_t bottom, int part, int64_t at) {
        start(all + at, rooms + team * each + at * vectors, head, top, bottom, q);
        attend_to_part(all + at, head, top, bottom, part, rooms + thread * each);
        return all + at;
      };

#pragma omp for collapse(3) schedule(dynamic)
      for (int own = 0; own < apart; own++)
        for (int head = 0; head < heads.kv; head++)
          for (int64_t top = 0; top < plan.rows; top += height) {
            const int64_t bottom = std::min(top + height, plan.rows), count = (bottom - top) * group;
            if (apart > 1) {
              sum_part(head, top, bottom, first_part + own, own * query_count + (head * plan.rows + top) * group);
            } else if (!is_wanted || std::count(is_wanted + top, is_wanted + bottom, true)) {
              const auto [first, end] = parts_seen(top, bottom);
              Query* const queries = sum_part(head, top, bottom, first, 2 * thread * height * group);
              for (int part = first + 1; part < end; part++) {
                const Query* const later = sum_part(head, top, bottom, part, (2 * thread + 1) * height * group);
                for (int i = 0; i < count; i++) merge(queries[i], later[i]);
              }
              for (int i = 0; i < count; i++) finish(queries[i], top + i / group, head * group + i % group, out);
            }
          }

      if (apart > 1) {
#pragma omp for schedule(static) nowait
        for (int64_t i = 0; i < query_count; i++) {
          for (int own = 1; own < apart; own++) merge(all[i], all[own * query_count + i]);
          finish(all[i], i / group % plan.rows, i / (plan.rows * group) * group + i % group, out);
        }
      }
    }
  }

  std::pair<int, int> parts_seen(int64_t top, int64_t bottom) const {
    const auto [earliest, latest] = std::minmax_element(plan.positions + top, plan.positions + bottom);
    return {std::max(0, *earliest + 1 - window) / kPartKeys, *latest / kPartKeys + 1};
  }

  // Lower blocks make more tasks. That is free unless rows share keys, and then a block keeps a vector of queries.
  int64_t block_height(int64_t full_blocks, int64_t tasks_each, int team) const {
    const bool shares = std::any_of(plan.segments, plan.segments + plan.segment_count,
                                    [](const Segment& segment) { return segment.row_end > segment.row_begin + 1; });
    const int64_t wanted = ceil_div((shares ? 4 : 16) * (team - 1), tasks_each);
    return ceil_div(plan.rows, std::max(full_blocks, std::min(wanted, shares ? plan.rows * group / kLanes : plan.rows)));
  }

  void start(Query* query, Vec* sums, int head, int64_t top, int64_t bottom, const Vec* q) const {
    std::fill_n(sums, (bottom - top) * group * vectors, Vec{});
    for (int64_t row = top; row < bottom; row++)
      for (int64_t at = row * heads.query + head * group, end = at + group; at < end; at++, query++, sums += vectors) {
        *query = {q + at * query_vectors, sums, plan.positions[row], kNoPeak, 0.f};
        for (int v = 0; v < query_vectors; v++) __builtin_prefetch(query->q + v);
      }
  }

  void attend_to_part(Query* queries, int head, int64_t top, int64_t bottom, int part, Vec* scratch) const {
    const int64_t head_at = head * slots * heads.size;
    for (const Segment* segment = plan.segments; segment < plan.segments + plan.segment_count; segment++) {
      const int to = (std::min<int64_t>(bottom, segment->row_end) - top) * group;
      for (int i = (std::max<int64_t>(top, segment->row_begin) - top) * group; i < to; i += kQueryBlock<Kv>) {
        const int count = std::min(kQueryBlock<Kv>, to - i);
        const auto [earliest, latest] = positions_of(queries + i, count);
        const int begin = std::max({segment->key_begin, earliest + 1 - window, part * kPartKeys});
        const int end = std::min({segment->key_end, latest + 1, (part + 1) * kPartKeys});
        if (begin >= end) continue;
        int64_t offsets[kPartKeys + kOverhang];
        const Keys<Kv> own{keys + head_at, values + head_at, heads.size, window, scoring.soft_cap * kLog2E, begin, end, offsets};
        own.find(plan.slots + segment->slots_at, places, offsets);
        // AMX rounds in its own way, so it takes all queries or none.
        const bool is_narrow = (count <= kLanes / 2 && !kAttendsOnAmx<Kv>) || (kInPairs<Kv> && heads.size % 2);
        if (is_narrow) attend_narrow(own, queries + i, count, scratch);
        else attend_wide<kQueryBlock<Kv> / kLanes>(own, queries + i, count, scratch);
      }
    }
  }

  void merge(Query& query, const Query& later) const {
    const Vec peak = splat(std::max(query.peak, later.peak));
    const Vec kept = shrinkage(splat(query.peak), peak), added = shrinkage(splat(later.peak), peak);
    for (int v = 0; v < vectors; v++) query.sums[v] = query.sums[v] * kept + later.sums[v] * added;
    query.peak = peak[0], query.total = query.total * kept[0] + later.total * added[0];
  }

  void finish(const Query& query, int64_t row, int head, float* out) const {
    const float share = 1 / (query.total + (scoring.sinks ? std::exp2(std::fma(scoring.sinks[head], kLog2E, -query.peak)) : 0));
    out += (row * heads.query + head) * heads.size;
    for (int d = 0; d < heads.size; d += kLanes) store(out + d, query.sums[d / kLanes] * share, heads.size - d);
  }
};

}  // namespace INSTRUCTIONS
