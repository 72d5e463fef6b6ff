// The arithmetic on a row, shared by the CPU and CUDA kernels.
//
// `Math` supplies `Value` (a float on the GPU, a vector of floats on the CPU), `splat`, `larger`, `exp` and `tanh`,
// and for single floats `first` (of a Value) and `log1p`.
// Every comparison is written so that a NaN passes through it.
#pragma once

#include <cfloat>

#include "tile.h"

#ifdef __CUDACC__
#define GRPO_INLINE __device__ __forceinline__
#else
#define GRPO_INLINE inline __attribute__((always_inline))
#endif

namespace grpo {

// exp(-60) is far below float32's resolution of any sum, and dropping it keeps denormals, which are
// slow on a CPU, out of the next matrix product.
constexpr float kSmallestGap = -60.0f;

template <class Math>
struct RowMath {
  using Value = typename Math::Value;

  template <bool Capped>
  static GRPO_INLINE Value score(Value product, Activation activation) {
    const Value scaled = product * activation.inner;
    return Capped ? Math::tanh(scaled) : scaled;
  }

  // Bounded below, so that a score of -inf gives 0 * gap = 0 rather than NaN.
  static GRPO_INLINE Value bounded(Value gap) {
    return Math::larger(Math::splat(kSmallestGap), gap);
  }

  static GRPO_INLINE Value gap(Value score, float peak, Activation activation) {
    return bounded((score - peak) * activation.outer);
  }

  static GRPO_INLINE Value weight(Value gap) {
    return gap <= kSmallestGap ? Math::splat(0.0f) : Math::exp(gap);
  }

  // A column that was left out has the score -inf, and must stay 0.
  template <bool Capped>
  static GRPO_INLINE Value times_slope(Value value, Value score) {
    if (!Capped) return value;
    return value == 0.0f ? value : value * (1.0f - score * score);
  }

  // The gradient of a column that is not the target, before the slope.
  static GRPO_INLINE Value other_gradient(Value score, RowGradient row, Activation activation) {
    const Value log_p = bounded((score - row.peak) * activation.outer - row.log_mass);
    return weight(log_p) * (row.constant + row.per_log_p * log_p);
  }

  // Adds a tile's sums to the row's. `shift` is the old peak's gap to the new one, `decay` its weight.
  static GRPO_INLINE void merge(RowSums& sums, float peak, float shift, float decay, float mass, float moment) {
    sums.moment = decay * (sums.moment + sums.mass * shift) + moment;
    sums.mass = decay * sums.mass + mass;
    sums.peak = peak;
  }

  static GRPO_INLINE void merge(RowSums& sums, float peak, float mass, float moment, Activation activation) {
    const Value shift = gap(Math::splat(sums.peak), peak, activation);
    merge(sums, peak, Math::first(shift), Math::first(weight(shift)), mass, moment);
  }

  // The sums of a whole row, before any column. Here the peak takes in the target, though the mass does not.
  static GRPO_INLINE RowSums begin(float target) { return {target > -FLT_MAX ? target : -FLT_MAX, 0.0f, 0.0f, target}; }

  static GRPO_INLINE RowScore finish(RowSums sums, Activation activation) {
    const float target_gap = (sums.target - sums.peak) * activation.outer;
    const Value near = bounded(Math::splat(target_gap));
    const float target_weight = Math::first(weight(near));
    // The peak's weight is exactly 1, so this is the whole mass less 1, with nothing cancelled.
    const float excess = target_gap == 0.0f ? sums.mass : (sums.mass - 1.0f) + target_weight;
    const float log_mass = Math::log1p(excess);
    const float moment = sums.moment + target_weight * Math::first(near);
    return {target_gap - log_mass, log_mass - moment / (1.0f + excess), sums.peak, log_mass};
  }

  // These values live on the device, where the bindings cannot look at them.
  static GRPO_INLINE bool is_inside(const Rows& rows, int64_t index) {
    const int64_t start = rows.starts[index], target = rows.targets[index];
    return start >= 0 && start <= rows.size - rows.vocabulary && target >= 0 && target < rows.vocabulary;
  }

  static GRPO_INLINE bool is_inside(const DifferentiateRows& job, int64_t index) {
    return is_inside(job.rows, index) && job.places[index] >= 0 && job.places[index] < job.into_rows;
  }
};

}  // namespace grpo
