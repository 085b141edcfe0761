// What happens between the q, k, v projection and attention: head norms, RoPE and the write to the pool.
#pragma once

#include "attention.h"
#include "linear.h"

namespace INSTRUCTIONS {

struct Rotation {
  const float *cos = nullptr, *sin = nullptr;  // [row][head size / 2]; null if that is done, or the model has no RoPE
};

inline void rotate_head(float* __restrict x, int size, Norm norm, Rotation rotation, int64_t row, float scale) {
  if (norm.gain) {
    const float inverse = inverse_rms(x, size, norm.epsilon);
    for (int d = 0; d < size; d++) x[d] = x[d] * inverse * norm.gain[d];
  }
  if (!rotation.cos) {
    for (int d = 0; d < size; d++) x[d] *= scale;
    return;
  }
  const float *cos = rotation.cos + row * size / 2, *sin = rotation.sin + row * size / 2;
  for (int d = 0, half = size / 2; d < half; d++) {
    const float a = x[d], b = x[half + d];
    x[d] = (a * cos[d] - b * sin[d]) * scale;
    x[half + d] = (b * cos[d] + a * sin[d]) * scale;
  }
}

// Rotates `qkv` in place, folds the softmax scale into the queries, and stores the rows that have a slot.
template <class Kv>
void rotate_and_store(float* qkv, int64_t rows, Heads heads, Norm query_norm, Norm key_norm, Rotation rotation,
                      const int32_t* write_slots, LayerCache<Kv> cache) {
  const int size = heads.size;
  const float scale = 1.f / std::sqrt(float(size));
#pragma omp parallel for schedule(static) if (rows > 4)
  for (int64_t row = 0; row < rows; row++) {
    float* q = qkv + row * heads.row_width();
    for (int head = 0; head < heads.query; head++) rotate_head(q + head * size, size, query_norm, rotation, row, scale);
    if (write_slots[row] < 0) continue;
    for (int head = 0; head < heads.kv; head++) {
      float* k = q + (heads.query + head) * size;
      const int64_t at = (head * cache.slots + write_slots[row]) * size;
      rotate_head(k, size, key_norm, rotation, row, 1.f);
      for (int d = 0; d < size; d += kLanes) {
        store(cache.keys + at + d, widen(k + d, size - d), size - d);
        store(cache.values + at + d, widen(k + heads.kv * size + d, size - d), size - d);
      }
    }
  }
}

}  // namespace INSTRUCTIONS
