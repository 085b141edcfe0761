// What is done to each row by itself: as a kernel reads its operand, and as it writes its result.
#pragma once

#include "memory.h"
#include "threads.h"

namespace INSTRUCTIONS {

// No gain means no normalisation.
struct Norm {
  const float* gain = nullptr;
  float epsilon = 0;
  const float* bias = nullptr;
  bool centres = false;  // LayerNorm does, and RMSNorm does not
};

inline void normalise(const float* x, int64_t size, Norm norm, float* to) {
  if (norm.centres) subtract_mean(x, size, to), x = to;
  const float scale = inverse_rms(x, size, norm.epsilon);
  for (int64_t k = 0; k < size; k += kLanes) {
    const Vec v = widen(x + k, size - k) * scale * widen(norm.gain + k, size - k);
    store(to + k, norm.bias ? v + widen(norm.bias + k, size - k) : v, size - k);
  }
}

// [row][cosine or sine][pair]
inline std::vector<float> cos_and_sin(const int32_t* positions, int64_t rows, const float* frequencies, int64_t pairs, float gain) {
  std::vector<float> table(2 * rows * pairs);
#pragma omp parallel for schedule(static) if (rows > 16)
  for (int64_t row = 0; row < rows; row++)
    for (int64_t pair = 0; pair < pairs; pair++) {
      const float angle = positions[row] * frequencies[pair];
      table[2 * row * pairs + pair] = std::cos(angle) * gain, table[(2 * row + 1) * pairs + pair] = std::sin(angle) * gain;
    }
  return table;
}

// Rows that are read in pieces of `size`, such as heads. Each piece is normalised, rotated and scaled.
struct Source {
  const float* x;
  int64_t stride, width, size;
  Norm norm;
  float scale = 1;
  const float* rotation = nullptr;  // from cos_and_sin
  int64_t pairs = 0;                // RoPE leaves the rest of a piece as it is

  // `normed` has room for a piece, and may be `to`.
  template <class T>
  ALWAYS_INLINE void read(int64_t row, int64_t column, float* normed, T* to) const {
    const float* from = x + row * stride + column;
    if (norm.gain) normalise(from, size, norm, normed), from = normed;
    for (int64_t d = 0; d < pairs; d += kLanes) {
      const int64_t room = pairs - d;
      const Vec a = widen(from + d, room), b = widen(from + pairs + d, room);
      const Vec c = widen(rotation + 2 * row * pairs + d, room), s = widen(rotation + (2 * row + 1) * pairs + d, room);
      store(to + d, (a * c - b * s) * scale, room);
      store(to + pairs + d, (b * c + a * s) * scale, room);
    }
    for (int64_t d = 2 * pairs; d < size; d += kLanes) store(to + d, widen(from + d, size - d) * scale, size - d);
  }
};

enum class Activation { none, silu_and_mul, gelu_tanh, gelu_erf, gelu_quick, sigmoid, silu };

// y = added + scale * activation(what a kernel has computed). `added` may be `y` itself.
struct Into {
  float* y;
  Activation activation = Activation::none;
  float scale = 1;
  const float* added = nullptr;

  int64_t width(int64_t computed) const { return activation == Activation::silu_and_mul ? computed / 2 : computed; }

  // But for silu_and_mul, which takes two vectors for one.
  ALWAYS_INLINE void activate(Vec* v, int count) const {
    if (activation < Activation::gelu_tanh) return;
    for (int i = 0; activation == Activation::gelu_tanh && i < count; i++) v[i] = gelu_tanh(v[i]);
    for (int i = 0; activation == Activation::gelu_erf && i < count; i++) v[i] = gelu_erf(v[i]);
    for (int i = 0; activation == Activation::gelu_quick && i < count; i++) v[i] = gelu_quick(v[i]);
    for (int i = 0; activation >= Activation::sigmoid && i < count; i++)
      v[i] = times_sigmoid(activation == Activation::silu ? v[i] : splat(1), v[i]);
  }

  ALWAYS_INLINE void put(float* to, Vec v, int64_t room) const {
    store(to, added ? widen(added + (to - y), room) + v * scale : v * scale, room);
  }
};

// For what has no product or attention to go with.
inline void map_rows(const Source source, int64_t rows, const Into into, Buffer& scratch) {
  float* const floats = scratch.floats(omp_get_max_threads() * source.width);
  const int64_t width = into.width(source.width);
#pragma omp parallel for schedule(static) if (rows * width > 8192)
  for (int64_t row = 0; row < rows; row++) {
    float* const own = floats + omp_get_thread_num() * source.width;
    for (int64_t column = 0; column < source.width; column += source.size) source.read(row, column, own + column, own + column);
    for (int64_t k = 0; k < width; k += kLanes) {
      Vec v = widen(own + k, width - k);
      into.activate(&v, 1);
      if (into.activation == Activation::silu_and_mul) v = silu(v) * widen(own + width + k, width - k);
      into.put(into.y + row * width + k, v, width - k);
    }
  }
}

// y = x * activation(gate). A row has a gate for each of its numbers, or one for all.
inline void gate_rows(const Source source, int64_t rows, const float* gates, int64_t each, Activation activation, float* y) {
  const int64_t width = source.width;
#pragma omp parallel for schedule(static) if (rows * width > 8192)
  for (int64_t row = 0; row < rows; row++) {
    float* const own = y + row * width;
    for (int64_t column = 0; column < width; column += source.size) source.read(row, column, own + column, own + column);
    for (int64_t k = 0; k < width; k += kLanes) {
      Vec gate = each == 1 ? splat(gates[row]) : widen(gates + row * width + k, width - k);
      Into{y, activation}.activate(&gate, 1);
      store(own + k, widen(own + k, width - k) * gate, width - k);
    }
  }
}

}  // namespace INSTRUCTIONS
