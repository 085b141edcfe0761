// Intel's AMX: eight registers of 16 rows by 64 bytes, and an instruction that multiplies two of them into a third.
#pragma once

#include <atomic>

#include "instructions.h"

namespace INSTRUCTIONS {

constexpr int kAmxRows = 16;

// Where the registers of one side of a product are loaded from, in bytes: `stride` to the next row,
// `second` to that side's other register, and `step` to the next 16 words of the sum.
struct AmxOperand {
  const void* at;
  int64_t stride, second, step;
};

#if defined(__AMX_BF16__)
constexpr bool kHasAmx = true;

// Each thread sets the registers' shape for itself, and torch may have left another.
inline void configure_amx() {
  alignas(64) static constexpr struct {
    uint8_t palette = 1, unused[15] = {};
    uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } kShape;
  _tile_loadconfig(&kShape);
}

// sums[row * across + v] = the sum over words i of a[row][i] * b[i][v], for `Down` times 16 rows and `Across` vectors.
// A word is two bfloat16, or with `Integers` four bytes, signed in `a` and unsigned in `b`. The unit works beside
// the rest of the core, so what `meanwhile` does in each step is nearly free.
template <int Down, int Across, bool Integers, class Meanwhile>
ALWAYS_INLINE void multiply_on_amx(AmxOperand a, AmxOperand b, int64_t steps, Vec* sums, int across, Meanwhile meanwhile) {
// Registers are named by literals: 0 to 3 hold the sums, 4 and 5 `a`, and 6 and 7 `b`.
#define ADD_PRODUCT(to, left, right) \
  if constexpr (Integers) _tile_dpbsud(to, left, right); else _tile_dpbf16ps(to, left, right)
  std::atomic_signal_fence(std::memory_order_seq_cst);  // GCC does not know that these loads read memory
  _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
  const char *from_a = static_cast<const char*>(a.at), *from_b = static_cast<const char*>(b.at);
  for (int64_t step = 0; step < steps; step++, from_a += a.step, from_b += b.step) {
    _tile_loadd(6, from_b, b.stride);
    _tile_loadd(4, from_a, a.stride);
    ADD_PRODUCT(0, 4, 6);
    if constexpr (Across == 2) { _tile_loadd(7, from_b + b.second, b.stride); ADD_PRODUCT(1, 4, 7); }
    if constexpr (Down == 2) { _tile_loadd(5, from_a + a.second, a.stride); ADD_PRODUCT(2, 5, 6); }
    if constexpr (Down == 2 && Across == 2) { ADD_PRODUCT(3, 5, 7); }
    meanwhile(step);
  }
#undef ADD_PRODUCT
  const int64_t stride = across * sizeof(Vec);
  _tile_stored(0, sums, stride);
  if constexpr (Across == 2) _tile_stored(1, sums + 1, stride);
  if constexpr (Down == 2) _tile_stored(2, sums + kAmxRows * across, stride);
  if constexpr (Down == 2 && Across == 2) _tile_stored(3, sums + kAmxRows * across + 1, stride);
}

#else
constexpr bool kHasAmx = false;
// Named only in code that these builds discard.
void configure_amx();
template <int Down, int Across, bool Integers, class Meanwhile>
void multiply_on_amx(AmxOperand a, AmxOperand b, int64_t steps, Vec* sums, int across, Meanwhile meanwhile);
#endif

}  // namespace INSTRUCTIONS
