// Vectors (GCC and Clang vector extensions), and all that differs between the builds for each instruction set.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// For the inner loops, whose accumulators stay in registers only when unrolled and inlined.
#define ALWAYS_INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace INSTRUCTIONS {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef int32_t IntVec __attribute__((vector_size(kLanes * 4)));
typedef uint32_t BitVec __attribute__((vector_size(kLanes * 4)));
typedef uint16_t Shorts __attribute__((vector_size(kLanes * 4)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes * 4)));
typedef uint16_t HalfVec __attribute__((vector_size(kLanes * 2)));
typedef uint8_t ByteVec __attribute__((vector_size(kLanes)));

// The top half of a float32.
enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

template <class V = Vec>
ALWAYS_INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

// Less than a vector's bytes, or none if that is negative.
ALWAYS_INLINE void copy_part(void* to, const void* from, int64_t bytes) {
#if defined(__AVX512BW__)
  const uint64_t mask = (uint64_t(1) << (bytes > 0 ? bytes : 0)) - 1;
  _mm512_mask_storeu_epi8(to, mask, _mm512_maskz_loadu_epi8(mask, from));
#else
  if (bytes > 0) std::memcpy(to, from, bytes);
#endif
}

ALWAYS_INLINE Vec widen(const float* from) { return load(from); }

ALWAYS_INLINE Vec widen(const BFloat16* from) {
#if defined(__AVX512F__)
  return (Vec)((BitVec)_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from)) << 16);
#elif defined(__AVX2__)
  return (Vec)((BitVec)_mm256_cvtepu16_epi32(load<__m128i>(from)) << 16);
#else
  return (Vec)(__builtin_convertvector(load<HalfVec>(from), BitVec) << 16);
#endif
}

ALWAYS_INLINE Vec widen(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#else
  const BitVec bits = __builtin_convertvector(load<HalfVec>(from), BitVec);
  const BitVec size = bits & 0x7fff;
  const Vec normal = (Vec)((size << 13) + ((127 - 15) << 23));
  const Vec subnormal = __builtin_convertvector((IntVec)size, Vec) * 0x1p-24f;
  const Vec not_finite = (Vec)(size << 13 | 0x7f800000);
  const Vec magnitude = size < 0x400 ? subnormal : size < 0x7c00 ? normal : not_finite;
  return (Vec)((BitVec)magnitude | (bits & 0x8000) << 16);
#endif
}

// a * b + c, rounded once wherever the CPU can, whichever way the compiler would choose.
ALWAYS_INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__FMA__) && defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__FMA__) && defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// `spread_byte` puts one byte of each lane in all four of its places. `dot_byte_pairs` multiplies two bytes of `a` by
// two signed ones of `b` in each 16 bits, where their sum must fit.
#if defined(__FMA__) && defined(__AVX512F__)
ALWAYS_INLINE BitVec spread_byte(BitVec v, int byte) {
  return (BitVec)_mm512_shuffle_epi8((__m512i)v, (__m512i)(BitVec{0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101 + byte * 0x01010101));
}
ALWAYS_INLINE Shorts dot_byte_pairs(BitVec a, BitVec b) { return (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b); }
#elif defined(__FMA__) && defined(__AVX2__)
ALWAYS_INLINE BitVec spread_byte(BitVec v, int byte) {
  return (BitVec)_mm256_shuffle_epi8((__m256i)v, (__m256i)(BitVec{0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101 + byte * 0x01010101));
}
ALWAYS_INLINE Shorts dot_byte_pairs(BitVec a, BitVec b) { return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
#else
ALWAYS_INLINE BitVec spread_byte(BitVec v, int byte) { return (v >> 8 * byte & 0xff) * 0x01010101; }
ALWAYS_INLINE Shorts dot_byte_pairs(BitVec a, BitVec b) {
  const auto high = [](Shorts v) { return ((v >> 8) ^ 0x80) - 0x80; };  // with its sign
  return ((Shorts)a >> 8) * high((Shorts)b) + ((Shorts)a & 0xff) * high((Shorts)b << 8);
}
#endif

// The dot products below work within each 32-bit lane, and add to `sums`.

#if defined(__AVX512BF16__)
constexpr bool kHasBFloat16 = true;
ALWAYS_INLINE Vec dot_bfloat16(Vec sums, BitVec a, BitVec b) { return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b); }
#else
constexpr bool kHasBFloat16 = false;
Vec dot_bfloat16(Vec sums, BitVec a, BitVec b);  // named only in code that these builds discard
#endif

// GCC would else regroup an unrolled loop's additions, and hold all their terms on the stack.
template <class V>
ALWAYS_INLINE V add_now(V sums, V terms) {
  terms += sums;
#if defined(__FMA__)
  asm("" : "+v"(terms));
#endif
  return terms;
}

// Two int16 by two.
ALWAYS_INLINE IntVec dot_shorts(IntVec sums, Shorts a, Shorts b) {
#if defined(__AVX512F__)
  return (IntVec)add_now((BitVec)sums, (BitVec)_mm512_madd_epi16((__m512i)a, (__m512i)b));
#elif defined(__AVX2__)
  return (IntVec)add_now((BitVec)sums, (BitVec)_mm256_madd_epi16((__m256i)a, (__m256i)b));
#else
  const auto high = [](BitVec v) { return (BitVec)((IntVec)v >> 16); };
  return (IntVec)((BitVec)sums + high((BitVec)a) * high((BitVec)b) + high((BitVec)a << 16) * high((BitVec)b << 16));
#endif
}

// Four bytes of `a` by four signed ones of `b`. Only NEON takes bytes of `a` with a sign, so elsewhere `a` holds its
// numbers plus an offset. Without an instruction for this, the limit of `dot_byte_pairs` holds.
#if defined(__AVX512VNNI__)
constexpr bool kHasByteDot = true, kNeedsOffset = true;
ALWAYS_INLINE IntVec dot_bytes(IntVec sums, BitVec a, BitVec b) { return (IntVec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)b); }
#elif defined(__AVXVNNI__)
constexpr bool kHasByteDot = true, kNeedsOffset = true;
ALWAYS_INLINE IntVec dot_bytes(IntVec sums, BitVec a, BitVec b) { return (IntVec)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b); }
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr bool kHasByteDot = true, kNeedsOffset = false;
ALWAYS_INLINE IntVec dot_bytes(IntVec sums, BitVec a, BitVec b) { return (IntVec)vdotq_s32((int32x4_t)sums, (int8x16_t)a, (int8x16_t)b); }
#else
constexpr bool kHasByteDot = false, kNeedsOffset = true;
ALWAYS_INLINE IntVec dot_bytes(IntVec sums, BitVec a, BitVec b) { return dot_shorts(sums, dot_byte_pairs(a, b), Shorts{} + 1); }
#endif

}  // namespace INSTRUCTIONS
