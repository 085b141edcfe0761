// The inner loop of a linear layer: a tile of rows times a panel, with the sums in registers.
//
// The rows of a tile take turns in memory, a run each, so that it is read as one stream.
#pragma once

#include "amx.h"
#include "integer_products.h"

namespace INSTRUCTIONS {

// A build's instructions tell which CPUs mostly take it, and so what it is tuned for.
constexpr bool kIsOlderXeon = kLanes == 16 && !kHasBFloat16;
constexpr bool kIsOlderZen = kLanes == 8 && !kHasByteDot, kIsZen = kIsOlderZen || (kHasBFloat16 && !kHasAmx);
// A row has two accumulators. An older Xeon gains from the highest tile that fits; the others leave a quarter of the registers.
constexpr int kTileRows = kIsOlderXeon ? 14 : kRegisters * 3 / 8;
constexpr int kCodedTileRows = 16;
constexpr int kCacheLine = 64;

// Which weights a tile fetches while it computes: the bytes from one run's to the next, and from one group's to the next.
struct Ahead {
  const char* at;
  int64_t stride, gap;
  bool into_l1 = false;  // or else into L2; a Zen is always quicker with L1
};

template <size_t Bytes, bool IntoL1>
ALWAYS_INLINE void fetch_lines(const char* at) {
  UNROLL for (size_t line = 0; line < Bytes; line += kCacheLine) __builtin_prefetch(at + line, 0, IntoL1 ? 3 : 2);
}

// Gives two vectors of sums a row. Vector registers need the row count as a template argument.
template <class Product, int Rows>
__attribute__((noinline)) void multiply_tile(const typename Product::Input* tile, int rows, const typename Product::Run* run,
                                             int64_t runs, Ahead ahead, Vec* sums) {
  if constexpr (Rows > 1)
    if (rows < Rows) return multiply_tile<Product, Rows - 1>(tile, rows, run, runs, ahead, sums);
  constexpr int kRun = Product::kRun, kSteps = Product::kSteps, kWord = kRun / Product::kGroups / kSteps;
  constexpr size_t kGroupBytes = sizeof *run / Product::kGroups;
  typename Product::Sums left[Rows], right[Rows];
  UNROLL for (int row = 0; row < Rows; row++) left[row] = right[row] = typename Product::Sums{};
  for (const auto* const end = run + runs; run < end; run++, tile += Rows * kRun, ahead.at += ahead.stride) {
    const char* at = ahead.at;
#pragma GCC unroll 1
    for (int group = 0; group < Product::kGroups; group++, at += ahead.gap) {
      kIsZen || (kIsOlderXeon && ahead.into_l1) ? fetch_lines<kGroupBytes, true>(at) : fetch_lines<kGroupBytes, false>(at);
      // A tile of middling height would else wait for L2.
      if (kIsOlderXeon && Rows > 4 && Rows < 12) fetch_lines<kGroupBytes, true>(reinterpret_cast<const char*>(run + 1) + group * kGroupBytes);
      UNROLL for (int step = 0; step < kSteps; step++) {
        const auto w_left = Product::weights(*run, group, step, 0), w_right = Product::weights(*run, group, step, 1);
        UNROLL for (int row = 0; row < Rows; row++) {
          const auto* const x = tile + group * kSteps * kWord + (row * kRun + step * kWord);
          left[row] = Product::add(left[row], w_left, x), right[row] = Product::add(right[row], w_right, x);
        }
      }
    }
  }
  UNROLL for (int row = 0; row < Rows; row++) sums[2 * row] = (Vec)left[row], sums[2 * row + 1] = (Vec)right[row];
}

// Int4AsCodes' weights for one half fill the registers, so its sums stay in memory.
__attribute__((noinline)) inline void multiply_coded_tile(const int16_t* tile, int rows, const Int4Run* run, int64_t runs, Ahead ahead, Vec* sums) {
  constexpr int kRun = Int4AsCodes::kRun, kGroups = Int4AsCodes::kGroups;
  std::fill_n(sums, 2 * rows, Vec{});
  for (const auto* const end = run + runs; run < end; run++, tile += rows * kRun, ahead.at += ahead.stride)
    UNROLL for (int group = 0; group < kGroups; group++) {
      fetch_lines<sizeof *run / kGroups, kIsZen>(ahead.at + group * ahead.gap);
      UNROLL for (int half = 0; half < 2; half++) {
        const auto w = Int4AsCodes::weights(*run, group, half);
        for (int row = 0; row < rows; row++)
          sums[2 * row + half] = (Vec)Int4AsCodes::add((IntVec)sums[2 * row + half], w, tile + row * kRun + group * kRun / kGroups);
      }
    }
}

// The same layouts serve AMX: a run of 16 rows is one register, and so is a run of a panel's half.
template <class Product, class Meanwhile>
ALWAYS_INLINE void multiply_tile_on_amx(const typename Product::Input* tile, int rows, const typename Product::Run* run, int64_t runs,
                                        Ahead ahead, Vec* sums, Meanwhile meanwhile) {
  constexpr bool kIntegers = std::is_same_v<typename Product::Sums, IntVec>;
  const AmxOperand a{tile, kCacheLine, kAmxRows * kCacheLine, rows * kCacheLine}, b{run, 2 * kCacheLine, kCacheLine, sizeof *run};
  const auto fetch = [&](int64_t step) __attribute__((always_inline)) {
    for (int64_t at = 0; at < ahead.stride; at += kCacheLine) __builtin_prefetch(ahead.at + at, 0, 2);
    ahead.at += ahead.stride;
    meanwhile(step);
  };
  if (rows > kAmxRows) multiply_on_amx<2, 2, kIntegers>(a, b, runs, sums, 2, fetch);
  else multiply_on_amx<1, 2, kIntegers>(a, b, runs, sums, 2, fetch);
}

// Where many tiles share a panel, it is unpacked once for them all.
template <class Product>
void unpack(const typename Product::Run* __restrict from, int64_t runs, BitVec* __restrict to) {
  for (int64_t run = 0; run < runs; run++)
    UNROLL for (int group = 0; group < Product::kGroups; group++)
      UNROLL for (int i = 0; i < 2 * Product::kSteps; i++) *to++ = (BitVec)Product::weights(from[run], group, i / 2, i % 2);
}

}  // namespace INSTRUCTIONS
