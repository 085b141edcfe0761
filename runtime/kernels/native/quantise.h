// Rows of floats as int8, with one scale a row. `formats/int8.py` defines this, and says why rows are rotated first.
#pragma once

#include "simd.h"

namespace INSTRUCTIONS {

constexpr int kRotated = 64;  // how many neighbouring numbers a rotation mixes

template <int Bit = 1>
ALWAYS_INLINE Vec hadamard_of_lanes(Vec v) {
  if constexpr (Bit == kLanes) return v;
  else return hadamard_of_lanes<2 * Bit>(swap_lanes<Bit>(v) + v * (lane_numbers() & Bit ? splat(-1) : splat(1)));
}

// In place, by the orthogonal Hadamard matrix, which is its own inverse. Returns the largest magnitude, or NaN.
inline float rotate(float* row, int64_t size) {
  constexpr int kVecs = kRotated / kLanes;
  IntVec peaks{};  // as bits, which order magnitudes alike and put NaN above them all
  for (float* block = row; block < row + size; block += kRotated) {
    Vec v[kVecs];
    UNROLL for (int i = 0; i < kVecs; i++) v[i] = hadamard_of_lanes(load(block + i * kLanes) * 0.125f);
    UNROLL for (int stage = 0; stage < __builtin_ctz(kVecs); stage++)
      UNROLL for (int i = 0; i < kVecs; i++)
        if (const int j = i ^ 1 << stage; i < j) {
          const Vec sum = v[i] + v[j];
          v[j] = v[i] - v[j], v[i] = sum;
        }
    UNROLL for (int i = 0; i < kVecs; i++) {
      store(block + i * kLanes, v[i]);
      const IntVec magnitude = (IntVec)v[i] & 0x7fffffff;
      peaks = magnitude > peaks ? magnitude : peaks;
    }
  }
  int32_t peak = 0;
  for (int lane = 0; lane < kLanes; lane++) peak = std::max(peak, peaks[lane]);
  return load<float>(&peak);
}

struct Quantised {
  float scale;
  int32_t sum;  // of the row's integers
};

// Overwrites `row`, and gives each vector of integers to put(index, integers).
template <class Put>
ALWAYS_INLINE Quantised quantise(float* row, int64_t size, Put put) {
  const float scale = std::max(rotate(row, size), 1e-30f) / 127, inverse = 1 / scale;
  BitVec sums{};
  for (int64_t k = 0; k < size; k += kLanes) {
    const BitVec integers = (BitVec)(load(row + k) * inverse + kRoundToInteger) - (BitVec)splat(kRoundToInteger);
    put(k, integers);
    sums += integers;
  }
  uint32_t sum = 0;
  for (int lane = 0; lane < kLanes; lane++) sum += sums[lane];
  return {scale, int32_t(sum)};
}

}  // namespace INSTRUCTIONS
