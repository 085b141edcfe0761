// The kinds of product that a linear layer can be made of.
//
// In each, one step multiplies a 32-bit word of a row's inputs (one float32, two bfloat16 or four int8) by the
// weights of two vectors of outputs. Where a weight is half as wide as an input, the two vectors' weights are
// interleaved, so that one load gives both.
#pragma once

#include "simd.h"

namespace INSTRUCTIONS {

// Weights in the checkpoint's own type, widened in registers.
template <class Stored>
struct FloatProduct {
  using Weight = Stored;
  using Input = float;
  using Sums = Vec;
  static constexpr bool kInterleaved = std::is_same_v<Stored, BFloat16>;

  static ALWAYS_INLINE Vec weights(const Weight* w, int half) {
    if constexpr (kInterleaved) return (Vec)(half ? load<BitVec>(w) & 0xffff0000 : load<BitVec>(w) << 16);
    else return widen(w + half * kLanes);
  }
  static ALWAYS_INLINE Sums add(Sums sums, Vec weights, const Input* x) { return sums + *x * weights; }
};

struct BFloat16Product {
  using Weight = BFloat16;
  using Input = BFloat16;
  using Sums = Vec;
  static constexpr bool kInterleaved = false;

  static ALWAYS_INLINE BitVec weights(const Weight* w, int half) { return load<BitVec>(w + half * 2 * kLanes); }
  static ALWAYS_INLINE Sums add(Sums sums, BitVec weights, const Input* x) { return dot_bfloat16(sums, weights, splat_word(x)); }
};

// VNNI wants one side unsigned, so the weights are stored plus `kOffset`. Without VNNI, the inputs are held as int16.
struct Int8Product {
  using Weight = uint8_t;
  using Input = std::conditional_t<kHasVnni, int8_t, int16_t>;
  using Sums = IntVec;
  static constexpr bool kInterleaved = !kHasVnni;
  static constexpr int kOffset = 128;

  static ALWAYS_INLINE BitVec weights(const Weight* w, int half) {
    return kInterleaved ? load<BitVec>(w) >> 8 * half & 0x00ff00ff : load<BitVec>(w + half * sizeof(Vec));
  }
  static ALWAYS_INLINE Sums add(Sums sums, BitVec weights, const Input* x) { return dot_integers(sums, weights, splat_word(x)); }
};

}  // namespace INSTRUCTIONS
