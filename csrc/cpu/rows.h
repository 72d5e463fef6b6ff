// The kernels on whole rows of logits, for a CPU. Pieces and vectors are counted from the row's start, never from
// an aligned address, so a row's bits do not depend on where it lies.
#pragma once

#include "cpu/halves.h"
#include "cpu/vector.h"

namespace grpo::cpu {
namespace {

// A row is read from memory once, in pieces that stay in the first-level cache between their two sweeps.
constexpr int kPiece = 2048;

template <class T>
void score_row(const ScoreRows job, int64_t index) {
  const Rows rows = job.rows;
  if (!Row::is_inside(rows, index)) {
    constexpr float kNan = __builtin_nanf("");
    job.scores[index] = {kNan, kNan, kNan, kNan};
    return;
  }
  const T* row = static_cast<const T*>(rows.data) + rows.starts[index];
  const int64_t target = rows.targets[index];
  const Activation activation{1.0f, rows.scale, false};
  const Ints lanes = lane_numbers();
  RowSums sums = Row::begin(load(row + target, 1)[0]);

  Floats piece[kPiece / kLanes];
  for (int64_t first = 0; first < rows.vocabulary; first += kPiece) {
    const int64_t length = rows.vocabulary - first < kPiece ? rows.vocabulary - first : kPiece;
    Floats peaks = VectorMath::splat(sums.peak);
    Floats* end = piece;
    for_each_vector(length, GRPO_VISITOR(start, count) {
      Floats scores = load(row + first + start, count);
      if (count < kLanes) scores = lanes < count ? scores : VectorMath::splat(kLeftOut);
      peaks = VectorMath::larger(scores, peaks);
      *end++ = scores;
    });
    const int64_t place = target - first;
    if (place >= 0 && place < length) piece[place / kLanes][place % kLanes] = kLeftOut;
    const float peak = largest_of(peaks);

    Floats mass{}, moment{};
    uintptr_t ahead = reinterpret_cast<uintptr_t>(row + first + length);
#pragma GCC unroll 4
    for (const Floats* scores = piece; scores < end; ++scores, ahead += kLanes * sizeof(T)) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead));  // The next piece arrives while this one is summed.
      const Floats gaps = Row::gap(*scores, peak, activation);
      const Floats weights = Row::weight(gaps);
      mass += weights;
      moment += weights * gaps;
    }
    Row::merge(sums, peak, sum_of(mass), sum_of(moment), activation);
  }
  job.scores[index] = Row::finish(sums, activation);
}

template <class T>
void differentiate_whole_row(const DifferentiateRows job, int64_t index) {
  if (!Row::is_inside(job, index)) return;
  const Rows rows = job.rows;
  const T* row = static_cast<const T*>(rows.data) + rows.starts[index];
  T* into = static_cast<T*>(job.into) + job.places[index] * rows.vocabulary;
  const RowGradient known = job.gradients[index];
  const Activation activation{1.0f, rows.scale, false};
  for_each_vector(rows.vocabulary, GRPO_VISITOR(start, count) {
    store(into + start, Row::other_gradient(load(row + start, count), known, activation), count);
  });
  store(into + rows.targets[index], VectorMath::splat(known.target), 1);
}

// Calls run(T{}) with the element type.
template <class Run>
void with_element_type(Dtype dtype, Run run) {
  switch (dtype) {
    case Dtype::float32: return run(float{});
    case Dtype::float16: return run(Float16{});
    case Dtype::bfloat16: return run(Bfloat16{});
  }
}

void score_rows(const ScoreRows& job, int threads) {
  with_element_type(job.rows.dtype, [&](auto element) {
    for_each_row(job, job.rows.count, threads, score_row<decltype(element)>);
  });
}

void differentiate_rows(const DifferentiateRows& job, int threads) {
  with_element_type(job.rows.dtype, [&](auto element) {
    for_each_row(job, job.rows.count, threads, differentiate_whole_row<decltype(element)>);
  });
}

}  // namespace
}  // namespace grpo::cpu
