// The two products of `attend_wide`, for one block of keys: in vector registers, or on AMX.
//
// `score` gives scores[key][v] from q[d][v], and `add_values` makes out[d][v] = out[d][v] * shrink[v] + the values by
// weights[key][v]. In bfloat16, a lane of `q` holds two d, and one of `weights` two keys.
#pragma once

#include "keys.h"

namespace INSTRUCTIONS {

template <int Vecs, class Kv>
struct VectorProducts {
  static constexpr bool kPairs = kInPairs<Kv>;
  static constexpr int kKeys = 32 << kPairs;
  static constexpr int kAtOnce = Vecs == 1 || kRegisters == 32 ? 8 : 4;  // too few accumulators would wait for one another

  const Keys<Kv> keys;
  Vec* const room;

  ALWAYS_INLINE void score(int first, int n, const Vec* q, Vec* scores) const {
    for (int j = 0; j < n; j += kAtOnce) {
      const float* k[kAtOnce];
      UNROLL for (int r = 0; r < kAtOnce; r++) {
        if constexpr (kPairs) k[r] = reinterpret_cast<const float*>(keys.key(first + j + r));
        else k[r] = as_floats(keys.key(first + j + r), r);
        prefetch(keys.value(first + j + r), keys.size);
      }
      multiply<kAtOnce>(scores + j * Vecs, nullptr, keys.words(), [&](int r, int i) { return k[r] + i; }, q);
    }
  }

  ALWAYS_INLINE void add_values(int first, int n, const Vec* weights, const Vec* shrink, Vec* out) const {
    const int size = keys.size, words = (n + kPairs) >> kPairs;
    const float* values[kKeys];
    for (int i = 0; i < words; i++) {
      if constexpr (kPairs) {
        Vec* const pairs = room + 2 * i * ceil_div(size, 2 * kLanes);
        const Kv *a = keys.value(first + 2 * i), *b = keys.value(first + 2 * i + 1);
        for (int d = 0; d < size; d += 2 * kLanes) pair(keys.words_at(a + d, size - d), keys.words_at(b + d, size - d), pairs + d / kLanes);
        values[i] = reinterpret_cast<const float*>(pairs);
      } else {
        values[i] = as_floats(keys.value(first + i), i);
      }
    }
    int d = 0;
    const auto value = [&](int r, int i) { return values[i] + d + r; };
    for (int next = first + n; d + kAtOnce <= size; d += kAtOnce) {
      for (int r = 0; r < kAtOnce * kKeys / 64 && next < keys.end; r++) prefetch(keys.key(next++), keys.size);
      multiply<kAtOnce>(out + d * Vecs, shrink, words, value, weights);
    }
    for (; d < size; d++) multiply<1>(out + d * Vecs, shrink, words, value, weights);
  }

  // sums[r][v] = sums[r][v] * keep[v] + the sum over i of *word(r, i) * vectors[i][v]. A null `keep` drops the old sums.
  template <int Rows, class Word>
  static ALWAYS_INLINE void multiply(Vec* sums, const Vec* keep, int count, Word word, const Vec* vectors) {
    Vec held[Rows][Vecs];
    UNROLL for (int j = 0; j < Rows * Vecs; j++) held[j / Vecs][j % Vecs] = keep ? sums[j] * keep[j % Vecs] : Vec{};
    accumulate<Kv>(held, count, word, [&](int i, int v) { return vectors[i * Vecs + v]; });
    UNROLL for (int j = 0; j < Rows * Vecs; j++) sums[j] = held[j / Vecs][j % Vecs];
  }

  // In place if the pool has floats, and otherwise widened into this place of `room`.
  ALWAYS_INLINE const float* as_floats(const Kv* head, int place) const {
    if constexpr (std::is_same_v<Kv, float>) return head;
    Vec* const floats = room + place * keys.vectors();
    const size_t whole = size_t(keys.size) / kLanes, rest = size_t(keys.size) % kLanes;
#pragma GCC unroll 2
    for (size_t v = 0; v < whole; v++) floats[v] = widen(head + v * kLanes);
    if (rest) floats[whole] = widen(head + whole * kLanes, rest);
    return reinterpret_cast<const float*>(floats);
  }
};

// AMX loads its rows at even distances, so keys and values are first gathered from the pool, and filled up with zeros.
template <int Vecs, class Kv>
struct AmxProducts {
  static constexpr int kKeys = kKeyStep<Kv>, kRun = 2 * kAmxRows;  // a run is as many numbers as one step sums
  static constexpr int64_t kLine = sizeof(Vec);

  const Keys<Kv>& keys;
  Vec* const room;

  void score(int first, int n, const Vec* q, Vec* scores) const {
    const int runs = ceil_div(keys.size, kRun);
    for (int j = 0; j < ceil_div(n, kRun) * kRun; j++) {
      for (int run = 0; run < runs; run++) room[j * runs + run] = keys.words_at(keys.key(first + j) + run * kRun, keys.size - run * kRun);
      prefetch(keys.value(first + j), keys.size);
    }
    for (int j = 0; j < n; j += kRun) multiply(room + j * runs, runs, q, scores + j * Vecs);
  }

  void add_values(int first, int n, Vec* weights, const Vec* shrink, Vec* out) const {
    const int runs = ceil_div(n, kRun), size = keys.size;
    std::fill(weights + (n + 1) / 2 * Vecs, weights + runs * kAmxRows * Vecs, Vec{});
    for (int d = 0; d < size; d += kRun)
      for (int run = 0; run < runs; run++) {
        const auto value = [&](int j) { return (BitVec)keys.words_at(keys.value(first + run * kRun + j) + d, size - d); };
        for (int odd = 0; odd < 2; odd++) {
          Vec square[kLanes];
          UNROLL for (int i = 0; i < kLanes; i++) square[i] = (Vec)pair_up(value(2 * i) << 16 * !odd, value(2 * i + 1) << 16 * !odd);
          transpose(square);
          UNROLL for (int i = 0; i < kLanes; i++) room[(d + 2 * i + odd) * runs + run] = square[i];
        }
      }
    for (int next = first + n; next < std::min(first + n + kKeys, keys.end); next++) prefetch(keys.key(next), keys.size);
    for (int d = 0; d < size; d += kRun) {
      Vec sums[kRun * Vecs];
      multiply(room + d * runs, runs, weights, sums);
      for (int r = 0; r < std::min(kRun, size - d); r++)
        UNROLL for (int v = 0; v < Vecs; v++) out[(d + r) * Vecs + v] = out[(d + r) * Vecs + v] * shrink[v] + sums[r * Vecs + v];
    }
  }

  // 32 rows of `runs` vectors each, by `lanes`.
  static ALWAYS_INLINE void multiply(const Vec* rows, int runs, const Vec* lanes, Vec* sums) {
    const AmxOperand a{rows, runs * kLine, kAmxRows * runs * kLine, kLine};
    UNROLL for (int v = 0; v < Vecs; v += 2) {
      const AmxOperand b{lanes + v, Vecs * kLine, kLine, kAmxRows * Vecs * kLine};
      if (v + 1 < Vecs) multiply_on_amx<2, 2, false>(a, b, runs, sums + v, Vecs, [](int64_t) {});
      else multiply_on_amx<2, 1, false>(a, b, runs, sums + v, Vecs, [](int64_t) {});
    }
  }
};

}  // namespace INSTRUCTIONS
