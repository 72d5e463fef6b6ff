// The tile kernels for a CPU. A row is small enough to stay in the cache between its two sweeps.
#include "cpu/kernels.h"

#include "cpu/rows.h"
#include "cpu/vector.h"

namespace grpo::cpu {
namespace {

template <bool Capped>
GRPO_INLINE Floats scores_at(const Tile& tile, const float* row, int64_t start, int count) {
  Floats products = load(row + start, count);
  if (tile.bias) products += load(tile.bias + start, count);
  return Row::score<Capped>(products, tile.activation);
}

// The target's column in this tile, or -1.
int64_t target_column(const Tile& tile, int64_t index) {
  const int64_t target = tile.targets[index];
  const bool inside = target >= tile.first_column && target - tile.first_column < tile.columns;
  return inside ? target - tile.first_column : -1;
}

template <bool Capped>
void fold_row(const Fold job, int64_t index) {
  const Tile tile = job.tile;
  float* row = static_cast<float*>(tile.data) + index * tile.columns;
  RowSums& sums = job.sums[index];
  const int64_t target = target_column(tile, index);
  const Ints lanes = lane_numbers();
  const Floats left_out = VectorMath::splat(kLeftOut);

  Floats peaks = VectorMath::splat(sums.peak);
  for_each_vector(tile.columns, GRPO_VISITOR(start, count) {
    Floats scores = scores_at<Capped>(tile, row, start, count);
    if (static_cast<uint64_t>(target - start) < kLanes) {
      const int lane = static_cast<int>(target - start);
      sums.target = scores[lane];
      scores = lanes == lane ? left_out : scores;
    }
    if (count < kLanes) scores = lanes < count ? scores : left_out;
    peaks = VectorMath::larger(scores, peaks);
    store(row + start, scores, count);
  });
  const float peak = largest_of(peaks);

  Floats mass{}, moment{};
  for_each_vector(tile.columns, GRPO_VISITOR(start, count) {
    Floats scores = load(row + start, count);
    if (count < kLanes) scores = lanes < count ? scores : left_out;
    const Floats gaps = Row::gap(scores, peak, tile.activation);
    const Floats weights = Row::weight(gaps);
    mass += weights;
    moment += weights * gaps;
    if (job.direction) store(row + start, Row::times_slope<Capped>(weights * job.gain, scores), count);
  });

  const Floats shift = Row::gap(VectorMath::splat(sums.peak), peak, tile.activation);
  const float decay = Row::weight(shift)[0];
  Row::merge(sums, peak, shift[0], decay, sum_of(mass), sum_of(moment));
  if (job.direction && decay != 1.0f) {
    float* direction = job.direction + index * job.hidden_size;
    for (int64_t i = 0; i < job.hidden_size; ++i) direction[i] *= decay;
  }
}

template <bool Capped>
void differentiate_row(const Differentiate job, int64_t index) {
  const Tile tile = job.tile;
  float* row = static_cast<float*>(tile.data) + index * tile.columns;
  const RowGradient known = job.gradients[index];
  const int64_t target = target_column(tile, index);
  const Ints lanes = lane_numbers();

  for_each_vector(tile.columns, GRPO_VISITOR(start, count) {
    const Floats scores = scores_at<Capped>(tile, row, start, count);
    Floats gradients = Row::other_gradient(scores, known, tile.activation);
    if (static_cast<uint64_t>(target - start) < kLanes) {
      gradients = lanes == static_cast<int>(target - start) ? VectorMath::splat(known.target) : gradients;
    }
    store(row + start, Row::times_slope<Capped>(gradients, scores), count);
  });
}

void fold(const Fold& job, int threads) {
  for_each_row(job, job.tile.rows, threads, job.tile.activation.capped ? fold_row<true> : fold_row<false>);
}

void differentiate(const Differentiate& job, int threads) {
  const bool capped = job.tile.activation.capped;
  for_each_row(job, job.tile.rows, threads, capped ? differentiate_row<true> : differentiate_row<false>);
}

}  // namespace

#define GRPO_QUOTE(name) #name
#define GRPO_NAME(name) GRPO_QUOTE(name)
extern const Kernels GRPO_VARIANT = {GRPO_NAME(GRPO_VARIANT), fold, differentiate, score_rows, differentiate_rows};

}  // namespace grpo::cpu
