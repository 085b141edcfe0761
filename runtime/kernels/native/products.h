// The kinds of product that a linear layer can be made of. Those of integers are in integer_products.h.
//
// In most, one step multiplies a 32-bit word of a row's inputs (one float32, two bfloat16 or four int8) by the
// weights of a panel: two vectors of outputs, its halves. Where a weight is half as wide as an input, the halves
// are interleaved, so that one load gives both. A product has:
//
//   Run      a panel's weights for `kRun` inputs
//   pack     fills one half of a zeroed run, from a vector of outputs for each input
//   weights  those of a step. A run is `kGroups` groups, whose `kSteps` steps are unrolled and may share work
//   add      the step itself
#pragma once

#include "simd.h"

namespace INSTRUCTIONS {

constexpr int kPanel = 2 * kLanes;

// Weights in the checkpoint's own type, widened in registers. Those of 16 bits are packed from the top of a lane.
template <class Stored>
struct FloatProduct {
  using Input = float;
  using Sums = Vec;
  static constexpr int kRun = 16, kGroups = 8, kSteps = 2;
  static constexpr bool kInterleaved = std::is_same_v<Stored, BFloat16>;
  using Run = Stored[kRun][kPanel];

  static void pack(const BitVec* from, int half, Run& run) {
    for (int k = 0; k < kRun; k++) {
      if constexpr (kInterleaved) store_bits(run[k], load<BitVec>(run[k]) | from[k] >> 16 * !half);
      else if constexpr (sizeof(Stored) == 2) store(reinterpret_cast<int16_t*>(run[k] + half * kLanes), from[k] >> 16);
      else store_bits(run[k] + half * kLanes, from[k]);
    }
  }
  static ALWAYS_INLINE Vec weights(const Run& run, int group, int step, int half) {
    const Stored* const w = run[group * kSteps + step];
    if constexpr (kInterleaved) return (Vec)(half ? load<BitVec>(w) & 0xffff0000 : load<BitVec>(w) << 16);
    else return widen(w + half * kLanes);
  }
  static ALWAYS_INLINE Sums add(Sums sums, Vec weights, const Input* x) { return sums + *x * weights; }
};

struct BFloat16Product {
  using Input = BFloat16;
  using Sums = Vec;
  static constexpr int kRun = 32, kGroups = 8, kSteps = 2;
  using Run = BitVec[kRun / 2][2];

  static void pack(const BitVec* from, int half, Run& run) {
    for (int k = 0; k < kRun; k += 2) run[k / 2][half] = pair_up(from[k], from[k + 1]);
  }
  static ALWAYS_INLINE BitVec weights(const Run& run, int group, int step, int half) { return run[group * kSteps + step][half]; }
  static ALWAYS_INLINE Sums add(Sums sums, BitVec weights, const Input* x) { return dot_bfloat16(sums, weights, splat_word(x)); }
};

}  // namespace INSTRUCTIONS
