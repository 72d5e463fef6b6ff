// Vectors of GRPO_LANES floats, in the compiler's generic notation: one source serves every instruction set.
//
// Everything here has internal linkage. The linker must never pick one variant's copy for another.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "row_math.h"

namespace grpo::cpu {
namespace {

constexpr int kLanes = GRPO_LANES;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

struct VectorMath {
  using Value = Floats;

  static GRPO_INLINE Floats splat(float value) { return value - Floats{}; }


  // `a` if it is the larger, else `b`. GCC does not see that this is one instruction.
  static GRPO_INLINE Floats larger(Floats a, Floats b) {
#if defined(__AVX2__) && GRPO_LANES == 8
    return _mm256_max_ps(a, b);
#else
    return a > b ? a : b;
#endif
  }

  static GRPO_INLINE float first(Floats values) { return values[0]; }
  static GRPO_INLINE float log1p(float x) { return __builtin_log1pf(x); }

  // For x in [-87, 87].
  static GRPO_INLINE Floats exp(Floats x) {
    const Split parts = split(x);
    return parts.power * parts.rest + parts.power;
  }

  // Through exp(x) - 1, which keeps its relative accuracy near 0, where a soft cap mostly works.
  static GRPO_INLINE Floats tanh(Floats x) {
    const Bits sign = (Bits)x & 0x80000000u;
    const Floats exponent = (Floats)((Bits)x | 0x80000000u) * 2.0f;
    const Split parts = split(exponent < -40.0f ? splat(-40.0f) : exponent);
    const Floats expm1 = parts.power * parts.rest + (parts.power - 1.0f);
    return (Floats)(((Bits)(expm1 / (expm1 + 2.0f)) & 0x7fffffffu) | sign);
  }

 private:
  struct Split {  // exp(x) = power * (1 + rest)
    Floats power;
    Floats rest;
  };

  static GRPO_INLINE Split split(Floats x) {
    constexpr float kRounder = 12582912.0f;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
    const Floats rounded = x * 1.44269504f + kRounder;
    const Floats twos = rounded - kRounder;
    const Floats r = (x - twos * 0.693359375f) + twos * 2.12194440e-4f;  // ln 2 in two parts
    // In pairs of terms, so that fewer steps wait for one another.
    const Floats square = r * r;
    const Floats low = r * (1.0f / 6) + 0.5f, middle = r * (1.0f / 120) + 1.0f / 24;
    const Floats high = r * (1.0f / 5040) + 1.0f / 720;
    const Floats series = (high * square + middle) * square + low;
    return {(Floats)(((Bits)rounded + 127u) << 23), series * square + r};
  }
};

using Row = RowMath<VectorMath>;
constexpr float kLeftOut = -__builtin_inff();

// Reads `count` <= kLanes values; the other lanes are 0.
GRPO_INLINE Floats load(const float* from, int count) {
  Floats values{};
  std::memcpy(&values, from, sizeof(float) * count);
  return values;
}

GRPO_INLINE void store(float* to, Floats values, int count) { std::memcpy(to, &values, sizeof(float) * count); }

GRPO_INLINE Ints lane_numbers() {
  Ints numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

GRPO_INLINE float sum_of(Floats values) {
  float total = 0.0f;
  for (int lane = 0; lane < kLanes; ++lane) total += values[lane];
  return total;
}

GRPO_INLINE float largest_of(Floats values) {
  float largest = values[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = values[lane] > largest ? values[lane] : largest;
  return largest;
}

// Calls visit(start, count) over [0, length). `count` is a constant in the loop, so only the tail pays for it.
template <class Visit>
GRPO_INLINE void for_each_vector(int64_t length, Visit visit) {
  int64_t start = 0;
  for (; start + kLanes <= length; start += kLanes) visit(start, kLanes);
  if (start < length) visit(start, static_cast<int>(length - start));
}

#define GRPO_VISITOR(start, count) [&](int64_t start, int count) __attribute__((always_inline))

// A row is never split between threads, so their number changes no bit.
template <class Job>
void for_each_row(const Job& job, int64_t rows, [[maybe_unused]] int threads, void (*run)(Job, int64_t)) {
#ifdef _OPENMP
#pragma omp parallel for num_threads(threads) schedule(static)
#endif
  for (int64_t index = 0; index < rows; ++index) run(job, index);
}

}  // namespace
}  // namespace grpo::cpu
