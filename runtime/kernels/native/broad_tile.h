// The inner loop for many rows on an older Xeon: six rows times two panels. Its sums are those of tile.h, bit for bit.
//
// Such a CPU widens a weight on the same two ports that multiply, so here the weights are unpacked once for all the tiles.
// This shape also takes fewer loads for each product than a high tile of one panel.
#pragma once

#include "tile.h"

namespace INSTRUCTIONS {

constexpr int kBroadRows = 6;
constexpr int kBroadFrom = 64;  // rows: for fewer, unpacking costs more than it saves
constexpr int kBroadTiles = 44;  // that share one unpacking, at most
constexpr int kSliceBytes = 128 << 10;  // of one panel, unpacked

// For each panel, two vectors a row.
using BroadSums = Vec[2][2 * kBroadRows];

// Two panels are taken a slice of their runs at a time, since deep ones would not stay in L2.
template <class Run>
struct Slice {
  const Run* panels[2];
  int64_t runs;
  bool is_first;  // or else it adds to the sums of those before
};

// What a tile fetches while it computes: `bytes` a run of each of the next two panels, and the rows that it will write.
struct BroadAhead {
  const char* weights;
  int64_t apart, bytes;
  const float* results;
  int64_t width, rows, columns;

  ALWAYS_INLINE void fetch(int64_t run) const {
    for (int64_t at = run * bytes; at < (run + 1) * bytes; at += kCacheLine)
      fetch_lines<kCacheLine, false>(weights + at), fetch_lines<kCacheLine, false>(weights + apart + at);
    for (int64_t at = 0; run < rows && at < columns; at += kLanes) __builtin_prefetch(results + run * width + at, 1);
  }
};

template <class Product, int Rows = kBroadRows>
__attribute__((noinline)) void multiply_broad_tile(const typename Product::Input* tile, int rows, const Slice<typename Product::Run>& slice,
                                                   const BroadAhead& ahead, BroadSums& sums) {
  if constexpr (Rows > 1)
    if (rows < Rows) return multiply_broad_tile<Product, Rows - 1>(tile, rows, slice, ahead, sums);
  using Sums = typename Product::Sums;
  constexpr int kRun = Product::kRun, kSteps = Product::kSteps, kWord = kRun / Product::kGroups / kSteps;
  Sums held[Rows][4];
  UNROLL for (int row = 0; row < Rows; row++)
    UNROLL for (int v = 0; v < 4; v++) held[row][v] = slice.is_first ? Sums{} : (Sums)sums[v / 2][2 * row + v % 2];
  for (int64_t run = 0; run < slice.runs; run++, tile += Rows * kRun) {
    ahead.fetch(run);
#pragma GCC unroll 1
    for (int group = 0; group < Product::kGroups; group++)
      UNROLL for (int step = 0; step < kSteps; step++) {
        decltype(Product::weights(*slice.panels[0], 0, 0, 0)) w[4];
        UNROLL for (int v = 0; v < 4; v++) w[v] = Product::weights(slice.panels[v / 2][run], group, step, v % 2);
        UNROLL for (int row = 0; row < Rows; row++) {
          const auto* const x = tile + group * kSteps * kWord + (row * kRun + step * kWord);
          UNROLL for (int v = 0; v < 4; v++) held[row][v] = Product::add(held[row][v], w[v], x);
        }
      }
  }
  UNROLL for (int row = 0; row < Rows; row++)
    UNROLL for (int v = 0; v < 4; v++) sums[v / 2][2 * row + v % 2] = (Vec)held[row][v];
}

}  // namespace INSTRUCTIONS
