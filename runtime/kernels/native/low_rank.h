// LoRA: each row adds its own adapter's B (A x) to the shared product, while the sums are still at hand.
#pragma once

#include <numeric>

#include "memory.h"

namespace INSTRUCTIONS {

// A x is computed in blocks of this many rows and ranks, whose sums fill half the registers.
constexpr int kGroupRows = kRegisters / 8, kRankBlock = 4;

// One adapter's update to one matrix.
class LowRank {
 public:
  LowRank() = default;

  // `down` is [rank][inputs], and `up` [output][rank]. `outputs` names the output in each column of the panels, or -1.
  LowRank(const float* down, const float* up, int rank, int64_t inputs, const std::vector<int64_t>& outputs, Arena& arena)
      : blocks(ceil_div(rank, kRankBlock)), steps_(ceil_div(inputs, kLanes)) {
    // Where matrices are stacked, an output has only the ranks of its own. The zeros around those are left out.
    std::vector<Vec> kept, column(rank);
    for (size_t at = 0; at < outputs.size(); at += kLanes) {
      int first = rank, stop = 0;
      for (int r = 0; r < rank; r++)
        for (int lane = 0; lane < kLanes; lane++) {
          column[r][lane] = outputs[at + lane] < 0 ? 0 : up[outputs[at + lane] * rank + r];
          if (column[r][lane] != 0) first = std::min(first, r), stop = r + 1;
        }
      first = std::min(first, stop);
      spans_.push_back({int64_t(kept.size()), first, stop - first});
      kept.insert(kept.end(), column.begin() + first, column.begin() + stop);
    }
    const int64_t down_vectors = blocks * kRankBlock * steps_;
    memory_ = arena.take(ceil_div((down_vectors + kept.size()) * sizeof(Vec), 64) * 64);
    down_ = reinterpret_cast<Vec*>(memory_.get()), up_ = down_ + down_vectors;
    std::copy(kept.begin(), kept.end(), up_);
    for (int r = 0; r < rank; r++)  // a block's ranks take turns, so that it is one stream
      for (int64_t step = 0; step < steps_; step++)
        down_[(r / kRankBlock * steps_ + step) * kRankBlock + r % kRankBlock] =
            widen(down + r * inputs + step * kLanes, inputs - step * kLanes);
  }

  // One block of A x, for a group of rows.
  void project(int block, const float* const* x, int64_t inputs, float* const* low) const {
    Vec sums[kGroupRows][kRankBlock] = {};
    const Vec* a = down_ + block * steps_ * kRankBlock;
    const auto step = [&](auto read) __attribute__((always_inline)) {
      UNROLL for (int at = 0; at < int(kRankBlock * sizeof(Vec)); at += 64)
        __builtin_prefetch(reinterpret_cast<const char*>(a) + kAheadBytes + at, 0, 2);
      UNROLL for (int row = 0; row < kGroupRows; row++) {
        const Vec v = read(x[row]);
        UNROLL for (int r = 0; r < kRankBlock; r++) sums[row][r] += v * a[r];
      }
      a += kRankBlock;
    };
    int64_t k = 0;
    for (; k + kLanes <= inputs; k += kLanes) step([k](const float* from) { return load(from + k); });
    if (k < inputs) step([=](const float* from) { return widen(from + k, inputs - k); });
    UNROLL for (int row = 0; row < kGroupRows; row++)
      UNROLL for (int r = 0; r < kRankBlock; r++) low[row][block * kRankBlock + r] = sum_lanes(sums[row][r]);
  }

  // One vector of B low.
  ALWAYS_INLINE Vec expand(int64_t vector, const float* low) const {
    const Span span = spans_[vector];
    const Vec* b = up_ + span.at;
    low += span.first_rank;
    Vec sums[4] = {};  // several, so that no sum waits for the last
    int r = 0;
    for (; r + 4 <= span.ranks; r += 4) UNROLL for (int i = 0; i < 4; i++) sums[i] += low[r + i] * b[r + i];
    for (; r < span.ranks; r++) sums[0] += low[r] * b[r];
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  ALWAYS_INLINE void prefetch(int64_t panel) const {
    const Span left = spans_[2 * panel], right = spans_[2 * panel + 1];
    const char* const end = reinterpret_cast<const char*>(up_ + right.at + right.ranks);
    for (const char* at = reinterpret_cast<const char*>(up_ + left.at); at < end; at += 64) __builtin_prefetch(at, 0, 2);
  }

  int blocks = 0;  // none if the adapter leaves this matrix alone

 private:
  struct Span {
    int64_t at;
    int first_rank, ranks;
  };

  static constexpr int kAheadBytes = 4096;
  int64_t steps_ = 0;
  std::vector<Span> spans_;
  std::shared_ptr<char> memory_;
  Vec *down_ = nullptr, *up_ = nullptr;
};

// What a row is to add: B low.
struct Update {
  const LowRank* adapter = nullptr;
  float* low = nullptr;
};

// A batch's rows in groups of one adapter, and their updates to the matrix in hand.
class AdaptedRows {
 public:
  // A negative number is no adapter.
  explicit AdaptedRows(const std::vector<int32_t>& adapters) : numbers(adapters), updates(adapters.size()) {
    std::vector<int64_t> rows(adapters.size());
    std::iota(rows.begin(), rows.end(), 0);
    std::stable_sort(rows.begin(), rows.end(), [&](int64_t a, int64_t b) { return adapters[a] < adapters[b]; });
    for (int64_t row : rows) {
      if (adapters[row] < 0) continue;
      if (groups_.empty() || groups_.back().adapter != size_t(adapters[row]) || groups_.back().count == kGroupRows)
        groups_.push_back({size_t(adapters[row]), 0, {}});
      Group& group = groups_.back();
      std::fill(group.rows + group.count++, group.rows + kGroupRows, row);  // a short group repeats its last row
    }
  }

  // Turns to the next matrix. Returns whether any row has an update to it.
  bool turn_to(const std::vector<LowRank>& adapters) {
    blocks_ = 0, active.clear();
    for (const LowRank& one : adapters) blocks_ = std::max(blocks_, one.blocks);
    float* const low = low_.floats(updates.size() * blocks_ * kRankBlock);
    for (const Group& group : groups_) {
      const LowRank* const own = group.adapter < adapters.size() && adapters[group.adapter].blocks ? &adapters[group.adapter] : nullptr;
      if (own && (active.empty() || active.back() != own)) active.push_back(own);
      for (int64_t row : group.rows) updates[row] = {own, low + row * blocks_ * kRankBlock};
    }
    return !active.empty();
  }

  // For all threads of a parallel region together.
  void project(const float* x, int64_t inputs) {
#pragma omp for collapse(2) schedule(static)
    for (size_t number = 0; number < groups_.size(); number++)
      for (int block = 0; block < blocks_; block++) {
        const Group& group = groups_[number];
        const LowRank* const adapter = updates[group.rows[0]].adapter;
        if (!adapter || block >= adapter->blocks) continue;
        const float* from[kGroupRows];
        float* to[kGroupRows];
        for (int i = 0; i < kGroupRows; i++) from[i] = x + group.rows[i] * inputs, to[i] = updates[group.rows[i]].low;
        adapter->project(block, from, inputs, to);
      }
  }

  const std::vector<int32_t> numbers;
  std::vector<Update> updates;
  std::vector<const LowRank*> active;

 private:
  struct Group {
    size_t adapter;
    int count;
    int64_t rows[kGroupRows];
  };

  std::vector<Group> groups_;
  int blocks_ = 0;
  Buffer low_;
};

}  // namespace INSTRUCTIONS
