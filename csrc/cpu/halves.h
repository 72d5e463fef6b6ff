// Loads and stores of float16 and bfloat16, by integer arithmetic where there is no instruction.
#pragma once

#include "cpu/vector.h"

namespace grpo::cpu {
namespace {

enum class Float16 : uint16_t {};
enum class Bfloat16 : uint16_t {};
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr uint32_t kRebias = (127u - 15u) << 23;  // from float16's exponent to float32's

GRPO_INLINE Bits load_bits(const void* from, int count) {
#if defined(__AVX2__) && GRPO_LANES == 8
  if (count == kLanes) return (Bits)_mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from)));
#endif
  uint16_t halves[kLanes] = {};
  std::memcpy(halves, from, sizeof(uint16_t) * count);
  Bits bits;
  for (int lane = 0; lane < kLanes; ++lane) bits[lane] = halves[lane];
  return bits;
}

GRPO_INLINE void store_bits(void* to, Bits bits, int count) {
  const Halves halves = __builtin_convertvector(bits, Halves);
  std::memcpy(to, &halves, sizeof(uint16_t) * count);
}

// bits >> shift, rounded to the nearest, and a tie to even.
GRPO_INLINE Bits shift_rounding(Bits bits, int shift) {
  return (bits + ((1u << (shift - 1)) - 1) + (bits >> shift & 1)) >> shift;
}

GRPO_INLINE Floats load(const Bfloat16* from, int count) { return (Floats)(load_bits(from, count) << 16); }

GRPO_INLINE void store(Bfloat16* to, Floats values, int count) {
  store_bits(to, values == values ? shift_rounding((Bits)values, 16) : Bits{} + 0x7fc0, count);
}

GRPO_INLINE Floats load(const Float16* from, int count) {
#if defined(__F16C__) && GRPO_LANES == 8
  if (count == kLanes) return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
#endif
  const Bits bits = load_bits(from, count);
  const Ints size = (Ints)(bits & 0x7fff);
  Bits wide = ((Bits)size << 13) + kRebias;
  wide = size > 0x7bff ? wide + kRebias : wide;  // infinity or NaN
  wide = size < 0x400 ? (Bits)(__builtin_convertvector(size, Floats) * 0x1p-24f) : wide;
  return (Floats)(wide | (bits ^ (Bits)size) << 16);
}

GRPO_INLINE void store(Float16* to, Floats values, int count) {
  const Floats size = (Floats)((Bits)values & 0x7fffffffu);
  Bits bits = shift_rounding((Bits)size - kRebias, 13);
  // The last place of 0.5 is float16's smallest step, so adding it rounds a subnormal.
  bits = size < 0x1p-14f ? (Bits)(size + 0.5f) & 0x7ff : bits;
  bits = size >= 0x1p16f ? Bits{} + 0x7c00 : bits;
  bits = size == size ? bits : Bits{} + 0x7e00;
  store_bits(to, bits | ((Bits)values >> 16 & 0x8000), count);
}

}  // namespace
}  // namespace grpo::cpu
