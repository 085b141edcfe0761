// The two operations of a Gated DeltaNet layer, which reference.py defines. Both go token by token, so where a run
// of tokens ends changes no bit. A run may read what an earlier one wrote: threads share the channels, not the runs.
#pragma once

#include "memory.h"
#include "threads.h"

namespace INSTRUCTIONS {

// One of `Batch.state_runs` in batch.py. A negative `read` stands for zeros.
struct StateRun {
  int32_t row_begin, row_end, read, write;
};

// `taps` is [tap][channel], the oldest first, and `states` [slot][taps - 1][channel].
inline void causal_conv(const float* x, int64_t channels, const float* taps, int past, float* states,
                        const std::vector<StateRun>& runs, float* y) {
  constexpr int kChannelsAtOnce = 256;
#pragma omp parallel for schedule(static)
  for (int64_t first = 0; first < channels; first += kChannelsAtOnce)
    for (const StateRun& run : runs) {
      const int64_t end = std::min(first + kChannelsAtOnce, channels);
      const auto input = [&](int64_t row, int64_t c) {
        if (row >= run.row_begin) return widen(x + row * channels + c, end - c);
        return run.read < 0 ? Vec{} : widen(states + ((run.read + 1) * past + row - run.row_begin) * channels + c, end - c);
      };
      for (int64_t row = run.row_begin; row < run.row_end; row++)
        for (int64_t c = first; c < end; c += kLanes) {
          __builtin_prefetch(x + (row + 2) * channels + c), __builtin_prefetch(y + (row + 2) * channels + c, 1);
          Vec sum{};
          for (int tap = 0; tap <= past; tap++)
            sum = multiply_add(input(row - past + tap, c), widen(taps + tap * channels + c, end - c), sum);
          store(y + row * channels + c, silu(sum), end - c);
        }
      for (int64_t tap = 0; tap < past; tap++)
        for (int64_t c = first; c < end; c += kLanes)
          store(states + (int64_t(run.write) * past + tap) * channels + c, input(run.row_end - past + tap, c), end - c);
    }
}

struct DeltaRule {
  int64_t key_heads, heads, key_size, value_size;
  const float *rates, *biases;
  float* states;  // [slot][head][key size][value size]

  static constexpr int kVecs = 4;  // of a state's columns, which depend on no others and so can stay in L1 for a run

  void apply(const float* qkv, const float* gates, const std::vector<StateRun>& runs, float* y, Buffer& scratch) const {
    const int64_t width = 2 * key_heads * key_size + heads * value_size;
    Vec* const held = reinterpret_cast<Vec*>(scratch.floats(omp_get_max_threads() * key_size * kVecs * kLanes));
#pragma omp parallel for schedule(static)
    for (int64_t head = 0; head < heads; head++)
      for (const StateRun& run : runs)
        for (int64_t column = 0; column < value_size; column += kVecs * kLanes) {
          Vec* const state = held + omp_get_thread_num() * key_size * kVecs;
          const auto in = [&](int64_t slot, int64_t i) { return states + ((slot * heads + head) * key_size + i) * value_size + column; };
          for (int64_t i = 0; i < key_size; i++) {
            if (run.read < 0) std::fill_n(state + i * kVecs, kVecs, Vec{});
            else read(in(run.read, i), value_size - column, state + i * kVecs);
          }
          for (int64_t row = run.row_begin; row < run.row_end; row++) {
            const float* const q = qkv + row * width + head / (heads / key_heads) * key_size;
            Vec values[kVecs];
            read(qkv + row * width + 2 * key_heads * key_size + head * value_size + column, value_size - column, values);
            const float a = gates[2 * row * heads + head] + biases[head], b = gates[(2 * row + 1) * heads + head];
            const float decay = exp(splat(-rates[head] * (a > 20 ? a : std::log1p(std::exp(a)))))[0];
            step(state, q, q + key_heads * key_size, decay, 1 / (1 + std::exp(-b)), values);
            write(values, value_size - column, y + (row * heads + head) * value_size + column);
          }
          for (int64_t i = 0; i < key_size; i++) write(state + i * kVecs, value_size - column, in(run.write, i));
        }
  }

  // One token. Its values are replaced by its result. Not inlined, so that every token runs the same instructions.
  __attribute__((noinline)) void step(Vec* __restrict state, const float* q, const float* k, float decay, float strength, Vec* values) const {
    const int64_t size = key_size;
    const auto to_unit_length = [&](const float* x) { return 1 / std::sqrt(dot(x, x, size) + 1e-6f); };
    const float k_scale = to_unit_length(k), q_scale = to_unit_length(q) / std::sqrt(float(size));
    Vec recalled[kVecs] = {}, correction[kVecs], out[kVecs] = {};
    for (int64_t i = 0; i < size; i++) UNROLL for (int v = 0; v < kVecs; v++) recalled[v] += k[i] * state[i * kVecs + v];
    UNROLL for (int v = 0; v < kVecs; v++) correction[v] = (values[v] - recalled[v] * (decay * k_scale)) * (strength * k_scale);
    for (int64_t i = 0; i < size; i++)
      UNROLL for (int v = 0; v < kVecs; v++) out[v] += q[i] * (state[i * kVecs + v] = state[i * kVecs + v] * decay + k[i] * correction[v]);
    UNROLL for (int v = 0; v < kVecs; v++) values[v] = out[v] * q_scale;
  }

  static ALWAYS_INLINE void read(const float* from, int64_t room, Vec* to) {
    UNROLL for (int v = 0; v < kVecs; v++) to[v] = widen(from + v * kLanes, room - v * kLanes);
  }
  static ALWAYS_INLINE void write(const Vec* from, int64_t room, float* to) {
    UNROLL for (int v = 0; v < kVecs; v++) store(to + v * kLanes, from[v], room - v * kLanes);
  }
};

}  // namespace INSTRUCTIONS
