// The kernels on whole rows of logits, for CUDA. One block takes one row, and reads it once.
//
// The vocabulary's size alone decides which thread takes which column, and the order of every sum.
#include "cuda/block.h"
#include "cuda/kernels.h"

namespace grpo::cuda {
namespace {

constexpr int kRowPack = 8;  // the same for every dtype
constexpr int kPerStep = 32;

template <class T>
GRPO_KERNEL score_row_kernel(const ScoreRows job) {
  __shared__ float peaks[kMaxWarps], masses[kMaxWarps], moments[kMaxWarps];
  const Rows& rows = job.rows;
  const int64_t index = blockIdx.x;
  if (!Row::is_inside(rows, index)) {
    if (threadIdx.x == 0) job.scores[index] = {NAN, NAN, NAN, NAN};
    return;
  }
  const T* row = static_cast<const T*>(rows.data) + rows.starts[index];
  const int columns = static_cast<int>(rows.vocabulary), target = static_cast<int>(rows.targets[index]);
  const Activation activation{1.0f, rows.scale, false};

  // Each thread keeps sums against its own peak, so the loop needs no barrier.
  RowSums sums = Row::begin(widen(row[target]));
  for (int done = 0; done < columns; done += kPerStep * static_cast<int>(blockDim.x)) {
    float scores[kPerStep];
    load<kRowPack, kPerStep>(row + done, columns - done, scores);
    float peak = sums.peak, mass = 0.0f, moment = 0.0f;
#pragma unroll
    for (int pack = 0; pack < kPerStep / kRowPack; ++pack) {
      const int start = done + pack_start<kRowPack>(pack);
      leave_out<kRowPack>(scores + pack * kRowPack, columns - start, target - start, sums.target);
    }
#pragma unroll
    for (int i = 0; i < kPerStep; ++i) peak = Largest::of(peak, scores[i]);
#pragma unroll
    for (int i = 0; i < kPerStep; ++i) {
      const float gap = Row::gap(scores[i], peak, activation);
      const float weight = Row::weight(gap);
      mass += weight;
      moment += weight * gap;
    }
    Row::merge(sums, peak, mass, moment, activation);
  }

  Row::merge(sums, reduce_block<Largest>(sums.peak, peaks), 0.0f, 0.0f, activation);
  sums.mass = reduce_block<Sum>(sums.mass, masses);
  sums.moment = reduce_block<Sum>(sums.moment, moments);
  if (threadIdx.x == 0) job.scores[index] = Row::finish(sums, activation);
}

template <class T>
GRPO_KERNEL differentiate_row_kernel(const DifferentiateRows job) {
  const Rows& rows = job.rows;
  const int64_t index = blockIdx.x;
  if (!Row::is_inside(job, index)) return;
  const T* row = static_cast<const T*>(rows.data) + rows.starts[index];
  T* into = static_cast<T*>(job.into) + job.places[index] * rows.vocabulary;
  const int columns = static_cast<int>(rows.vocabulary), target = static_cast<int>(rows.targets[index]);
  const Activation activation{1.0f, rows.scale, false};
  const RowGradient known = job.gradients[index];

  constexpr int kPacks = 4, kCount = kPacks * kPack<T>;
  for (int done = 0; done < columns; done += kCount * static_cast<int>(blockDim.x)) {
    float values[kCount];
    load<kPack<T>, kCount>(row + done, columns - done, values);
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const int start = done + pack_start<kPack<T>>(pack);
      float* mine = values + pack * kPack<T>;
#pragma unroll
      for (int i = 0; i < kPack<T>; ++i) {
        const float other = Row::other_gradient(mine[i], known, activation);
        mine[i] = i == target - start ? known.target : other;
      }
      store<kPack<T>>(into, start, columns, mine);
    }
  }
}

template <class Job>
void launch_on_rows(void (*kernel)(Job), const Job& job, uintptr_t stream) {
  const int64_t vocabulary = job.rows.vocabulary;
  if (vocabulary > kMaxLength) throw std::runtime_error("the vocabulary is too large");
  launch(kernel, job, job.rows.count, vocabulary <= 128 ? kWarp : vocabulary <= 4096 ? 128 : kMaxThreads, stream);
}

}  // namespace

void score_rows(const ScoreRows& job, uintptr_t stream) {
  with_element_type(job.rows.dtype, [&](auto element) {
    launch_on_rows(score_row_kernel<decltype(element)>, job, stream);
  });
}

void differentiate_rows(const DifferentiateRows& job, uintptr_t stream) {
  with_element_type(job.rows.dtype, [&](auto element) {
    launch_on_rows(differentiate_row_kernel<decltype(element)>, job, stream);
  });
}

}  // namespace grpo::cuda
