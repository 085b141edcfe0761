// The products of int8 and int4 weights, as products.h describes them. All their sums are exact. Each also has:
//
//   put      stores a run of a row's integers
//   kOffset  what a weight has too much when it is multiplied
#pragma once

#include "products.h"
#include "quantise.h"

namespace INSTRUCTIONS {

struct IntegerProduct {
  using Sums = IntVec;
  static constexpr int kRun = kRotated;
};

struct ByteProduct : IntegerProduct {
  using Input = int8_t;
  static constexpr uint16_t kOffset = kNeedsOffset ? 128 : 0;

  static ALWAYS_INLINE void put(Input* to, const BitVec* integers) {
    UNROLL for (int k = 0; k < kRun; k += kLanes) store(to + k, integers[k / kLanes]);
  }
  static ALWAYS_INLINE Sums add(Sums sums, BitVec weights, const Input* x) { return dot_bytes(sums, weights, splat_word(x)); }
};

struct Int8Product : ByteProduct {
  static constexpr int kSteps = 2, kGroups = kRun / 4 / kSteps;
  using Run = BitVec[kRun / 4][2];

  static void pack(const BitVec* from, int half, Run& run) {
    for (int k = 0; k < kRun; k++) run[k / 4][half] |= ((from[k] + kOffset) & 0xff) << k % 4 * 8;
  }
  static int8_t weight(const Run& run, int k, int half, int lane) { return (run[k / 4][half][lane] >> k % 4 * 8) - kOffset; }
  static ALWAYS_INLINE BitVec weights(const Run& run, int group, int step, int half) { return run[group * kSteps + step][half]; }
};

// Without an instruction of its own, `dot_bytes` sums each pair of products in 16 bits, which hold 255 * 128. About one
// pair of a row's inputs in a hundred adds up to more than 128. Its second is set aside, and multiplied by itself.
struct SetAside {
  uint32_t step, word;  // a word of 0 ends a row's list

  static int64_t room(int64_t runs) { return runs * Int8Product::kRun / 4 + 1; }

  // From a row whose runs lie `stride` apart.
  static void take(int8_t* row, int64_t runs, int64_t stride, SetAside* list) {
    for (uint32_t step = 0; runs--; row += stride)
      UNROLL for (int k = 0; k < Int8Product::kRun; k += sizeof(BitVec), step += kLanes) {
        const BitVec words = load<BitVec>(row + k);
        const BitVec taken = words & (BitVec)(dot_byte_pairs(BitVec{} + 0x01010101, words) + 128 > 256) & 0xff00ff00;
        store_bits(row + k, words ^ taken);
        UNROLL for (int lane = 0; lane < kLanes; lane++) *list = {step + lane, taken[lane]}, list += taken[lane] != 0;
      }
    *list = {};
  }

  static ALWAYS_INLINE void add(const SetAside* list, const Int8Product::Run* panel, Vec* sums) {
    const auto* const steps = reinterpret_cast<const BitVec(*)[2]>(panel);
    IntVec left = (IntVec)sums[0], right = (IntVec)sums[1];
    for (; list->word; list++) {
      const BitVec x = splat_word(&list->word);
      left = dot_bytes(left, steps[list->step][0], x), right = dot_bytes(right, steps[list->step][1], x);
    }
    sums[0] = (Vec)left, sums[1] = (Vec)right;
  }
};

// A weight is one of its group's levels, which are int8.
struct Int4Run {
  BitVec grids[2];  // a byte for each group
  BitVec codes[kRotated / 8][2];

  // Input k's code is to be byte place(k) % 4 of word place(k) / 4.
  template <class Place>
  void pack(const BitVec* from, int half, Place place) {
    for (int first = 0; first < kRotated; first += kGroup) {
      BitVec own[kGroup];
      grids[half] |= fit_grid(from + first, own) << first / kGroup * 8;
      UNROLL for (int k = 0; k < kGroup; k++) {
        const int at = place(first + k);
        codes[at / 8][half] |= own[k] << (at % 4 * 8 + at / 4 % 2 * 4);
      }
    }
  }
  // Of a group that has so many words.
  template <int Words>
  ALWAYS_INLINE BitVec word(int group, int number, int half) const {
    return codes[Words / 2 * group + number / 2][half] >> number % 2 * 4 & 0x0f0f0f0f;
  }
};

// This is Int8Product, with weights that unpack in registers.
struct Int4AsLevels : ByteProduct {
  static constexpr int kGroups = kRun / kGroup, kSteps = kGroup / 4;
  using Run = Int4Run;

  static void pack(const BitVec* from, int half, Run& run) { run.pack(from, half, [](int k) { return k; }); }
  // No level overflows its byte, so one multiplication of 16 bits serves two.
  static ALWAYS_INLINE BitVec weights(const Run& run, int group, int step, int half) {
    return (BitVec)((Bytes)((Shorts)run.word<kSteps>(group, step, half) * spacing(run, group, half)) + lowest(run, group, half));
  }

  static ALWAYS_INLINE BitVec spacings(const Run& run, int half) { return (run.grids[half] & 0x0f0f0f0f) + 0x01010101; }
  static ALWAYS_INLINE Shorts spacing(const Run& run, int group, int half) { return (Shorts)spread_byte(spacings(run, half), group) & 0xff; }
  static ALWAYS_INLINE Bytes lowest(const Run& run, int group, int half) {
    const BitVec shifts = run.grids[half] >> 4 & 0x0f0f0f0f;
    const Bytes lowests = (Bytes)(shifts * 3) - (Bytes)(spacings(run, half) << 3) + uint8_t(kOffset + kLeastShift);
    return (Bytes)spread_byte((BitVec)lowests, group);
  }
};

// The same sums without a dot product of bytes. A whole group's codes by its inputs fit 16 bits, so a step takes two groups,
// one in each half of a lane, and then applies their grids. The first and third go together, as do their grids' bytes.
// In place of 32 int16, a row gives a step 32 bytes and then the two groups' sums, which their lowest levels multiply.
struct Int4AsCodes : IntegerProduct {
  using Input = int16_t;
  static constexpr int kGroups = 2, kWords = kGroup / 2, kOffset = 0;
  using Run = Int4Run;
  struct Weights {
    BitVec codes[kWords];
    Shorts spacings, lowests;
  };

  static void pack(const BitVec* from, int half, Run& run) {
    run.pack(from, half, [](int k) { return k / kGroup % 2 * 4 * kWords + k % kWords * 4 + k / kGroup / 2 * 2 + k / kWords % 2; });
  }
  static ALWAYS_INLINE void put(Input* to, const BitVec* integers) {
    uint32_t x[kRun];
    std::memcpy(x, integers, sizeof x);
    UNROLL for (int first = 0; first < 2 * kGroup; first += kGroup, to += 2 * kGroup) {
      uint32_t words[kWords], low = 0, high = 0;
      for (int i = 0; i < kWords; i++) {
        const uint32_t *a = x + first + i, *b = a + 2 * kGroup;
        words[i] = (a[0] & 0xff) | (a[kWords] & 0xff) << 8 | (b[0] & 0xff) << 16 | b[kWords] << 24;
        low += a[0] + a[kWords], high += b[0] + b[kWords];
      }
      std::memcpy(to, words, sizeof words), to[kGroup] = low, to[kGroup + 1] = high;
    }
  }
  static ALWAYS_INLINE Weights weights(const Run& run, int group, int half) {
    const Shorts grids = (Shorts)run.grids[half] >> 8 * group, spacings = (grids & 15) + 1;
    Weights w{{}, spacings, (grids >> 4 & 15) * 3 - spacings * 8 + uint16_t(kLeastShift)};
    UNROLL for (int i = 0; i < kWords; i++) w.codes[i] = run.word<kWords>(group, i, half);
    return w;
  }
  static ALWAYS_INLINE Sums add(Sums sums, const Weights& w, const Input* x) {
    sums = dot_shorts(sums, w.lowests, (Shorts)splat_word(x + kGroup));
    Shorts coded[2] = {};  // one alone would wait for itself
    UNROLL for (int i = 0; i < kWords; i++) coded[i % 2] = add_now(coded[i % 2], dot_byte_pairs(w.codes[i], splat_word(x + 2 * i)));
    return dot_shorts(sums, w.spacings, coded[0] + coded[1]);
  }
};

using Int4Product = std::conditional_t<kHasByteDot, Int4AsLevels, Int4AsCodes>;

}  // namespace INSTRUCTIONS
