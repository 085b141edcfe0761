// The few x86 intrinsics that the kernels use, as plain loops, so that any CPU can run any build.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

typedef long long __m128i __attribute__((vector_size(16)));
typedef long long __m256i __attribute__((vector_size(32)));
typedef long long __m512i __attribute__((vector_size(64)));
typedef short __m512bh __attribute__((vector_size(64)));
typedef float __m256 __attribute__((vector_size(32)));
typedef float __m512 __attribute__((vector_size(64)));

namespace emulated {

template <class T, class V>
T at(const V& v, int index) {
  T element;
  std::memcpy(&element, reinterpret_cast<const char*>(&v) + index * sizeof(T), sizeof(T));
  return element;
}

// A vector of 32-bit lanes.
template <class V, class Lane>
V each(Lane lane) {
  V v;
  for (unsigned i = 0; i < sizeof(V) / 4; i++) {
    const auto value = lane(i);
    static_assert(sizeof value == 4);
    std::memcpy(reinterpret_cast<char*>(&v) + 4 * i, &value, 4);
  }
  return v;
}

inline float from_half(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                     : exponent     ? std::ldexp(float(1024 + fraction), exponent - 25)
                                    : std::ldexp(float(fraction), -24);
  return bits >> 15 ? -size : size;
}

inline float from_bfloat16(uint16_t bits) { return bits & 0x7f80 ? at<float>(uint32_t(bits) << 16, 0) : 0.f; }

template <class V>
V madd(V a, V b) {
  const auto product = [&](int j) { return uint32_t(at<int16_t>(a, j) * at<int16_t>(b, j)); };
  return each<V>([&](int i) { return product(2 * i) + product(2 * i + 1); });
}

template <class V>
V dpbusd(V sums, V a, V b) {
  return each<V>([&](int i) {
    uint32_t sum = at<uint32_t>(sums, i);
    for (int j = 4 * i; j < 4 * i + 4; j++) sum += at<uint8_t>(a, j) * at<int8_t>(b, j);
    return sum;
  });
}

// AMX's registers. As on the hardware, a thread that has not configured them dies.
struct Tile {
  __m512i rows[16];
};
inline thread_local bool is_configured = false;
inline Tile& tile(int number) {
  static thread_local Tile tiles[8];
  if (!is_configured) std::abort();
  return tiles[number];
}

template <class Step>
void multiply_tiles(int to, int a, int b, Step step) {
  for (int row = 0; row < 16; row++)
    for (int i = 0; i < 16; i++) {
      const __m512i word = each<__m512i>([&](int) { return at<uint32_t>(tile(a).rows[row], i); });
      tile(to).rows[row] = step(tile(to).rows[row], word, tile(b).rows[i]);
    }
}

}  // namespace emulated

#define EMULATED __attribute__((noinline)) inline

EMULATED __m256 _mm256_cvtph_ps(__m128i a) {
  return emulated::each<__m256>([&](int i) { return emulated::from_half(emulated::at<uint16_t>(a, i)); });
}
EMULATED __m512 _mm512_maskz_cvtph_ps(uint16_t mask, __m256i a) {
  return emulated::each<__m512>([&](int i) { return mask >> i & 1 ? emulated::from_half(emulated::at<uint16_t>(a, i)) : 0.f; });
}
EMULATED __m256i _mm256_cvtepu16_epi32(__m128i a) {
  return emulated::each<__m256i>([&](int i) { return uint32_t(emulated::at<uint16_t>(a, i)); });
}
EMULATED __m512i _mm512_maskz_cvtepu16_epi32(uint16_t mask, __m256i a) {
  return emulated::each<__m512i>([&](int i) { return (mask >> i & 1u) * emulated::at<uint16_t>(a, i); });
}
EMULATED __m256i _mm256_madd_epi16(__m256i a, __m256i b) { return emulated::madd(a, b); }
EMULATED __m512i _mm512_madd_epi16(__m512i a, __m512i b) { return emulated::madd(a, b); }
EMULATED __m256i _mm256_dpbusd_avx_epi32(__m256i sums, __m256i a, __m256i b) { return emulated::dpbusd(sums, a, b); }
EMULATED __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) { return emulated::dpbusd(sums, a, b); }
EMULATED __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  using namespace emulated;
  const auto product = [&](int j) { return from_bfloat16(at<uint16_t>(a, j)) * from_bfloat16(at<uint16_t>(b, j)); };
  return each<__m512>([&](int i) { return sums[i] + product(2 * i + 1) + product(2 * i); });
}

EMULATED void _tile_loadconfig(const void*) { emulated::is_configured = true; }
EMULATED void _tile_zero(int number) { emulated::tile(number) = {}; }
EMULATED void _tile_loadd(int number, const void* from, int64_t stride) {
  for (int row = 0; row < 16; row++) std::memcpy(emulated::tile(number).rows + row, (const char*)from + row * stride, 64);
}
EMULATED void _tile_stored(int number, void* to, int64_t stride) {
  for (int row = 0; row < 16; row++) std::memcpy((char*)to + row * stride, emulated::tile(number).rows + row, 64);
}
EMULATED void _tile_dpbsud(int to, int a, int b) {
  emulated::multiply_tiles(to, a, b, [](__m512i sums, __m512i x, __m512i w) { return _mm512_dpbusd_epi32(sums, w, x); });
}
EMULATED void _tile_dpbf16ps(int to, int a, int b) {
  emulated::multiply_tiles(to, a, b, [](__m512i sums, __m512i x, __m512i w) {
    return (__m512i)_mm512_dpbf16_ps((__m512)sums, (__m512bh)x, (__m512bh)w);
  });
}
