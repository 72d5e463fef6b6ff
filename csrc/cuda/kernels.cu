// The tile kernels for CUDA. One block takes one row, reads it once in 16-byte packs, and keeps it in registers.
#include "cuda/kernels.h"

#include "cuda/block.h"

namespace grpo::cuda {
namespace {

constexpr int kPerThread = kMaxColumns / kMaxThreads;

// This thread's share of the row, bias added.
template <class T>
GRPO_INLINE void load_products(const Tile& tile, const T* row, float* products) {
  const int columns = static_cast<int>(tile.columns);
  load<kPack<T>, kPerThread>(row, columns, products);
  if (!tile.bias) return;
  // A pack at a time: the bias comes from the cache, and registers are short.
#pragma unroll
  for (int first = 0; first < kPerThread; first += kPack<T>) {
    const int skipped = first * static_cast<int>(blockDim.x);
    if (skipped >= columns) break;
    float bias[kPack<T>];
    load<kPack<T>, kPack<T>>(tile.bias + skipped, columns - skipped, bias);
#pragma unroll
    for (int i = 0; i < kPack<T>; ++i) products[first + i] += bias[i];
  }
}

// The target's column in this tile, or -1.
GRPO_INLINE int target_column(const Tile& tile, int64_t index) {
  const int64_t target = tile.targets[index];
  const bool inside = target >= tile.first_column && target - tile.first_column < tile.columns;
  return inside ? static_cast<int>(target - tile.first_column) : -1;
}

GRPO_INLINE void rescale(float* direction, int size, float decay) {
  constexpr int kSize = kPack<float>;
  for (int done = 0; done < size; done += kSize * static_cast<int>(blockDim.x)) {
    float values[kSize];
    load<kSize, kSize>(direction + done, size - done, values);
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] *= decay;
    store<kSize>(direction + done, pack_start<kSize>(0), size - done, values);
  }
}

template <class T, bool Capped>
GRPO_KERNEL fold_kernel(const Fold job) {
  __shared__ float peaks[kMaxWarps], masses[kMaxWarps], moments[kMaxWarps];
  const Tile& tile = job.tile;
  const int64_t index = blockIdx.x;
  const int columns = static_cast<int>(tile.columns);
  const int target = target_column(tile, index);
  T* row = static_cast<T*>(tile.data) + index * tile.columns;
  RowSums& sums = job.sums[index];
  const float old_peak = sums.peak;

  float scores[kPerThread];
  load_products(tile, row, scores);
  float peak = old_peak;
#pragma unroll
  for (int pack = 0; pack < kPerThread / kPack<T>; ++pack) {
    float* mine = scores + pack * kPack<T>;
#pragma unroll
    for (int i = 0; i < kPack<T>; ++i) mine[i] = Row::score<Capped>(mine[i], tile.activation);
    const int start = pack_start<kPack<T>>(pack);
    leave_out<kPack<T>>(mine, columns - start, target - start, sums.target);
#pragma unroll
    for (int i = 0; i < kPack<T>; ++i) peak = Largest::of(peak, mine[i]);
  }
  peak = reduce_block<Largest>(peak, peaks);

  float mass = 0.0f, moment = 0.0f;
#pragma unroll
  for (int pack = 0; pack < kPerThread / kPack<T>; ++pack) {
    float weights[kPack<T>];
#pragma unroll
    for (int i = 0; i < kPack<T>; ++i) {
      const float score = scores[pack * kPack<T> + i];
      const float gap = Row::gap(score, peak, tile.activation);
      const float weight = Row::weight(gap);
      mass += weight;
      moment += weight * gap;
      weights[i] = Row::times_slope<Capped>(weight * job.gain, score);
    }
    if (job.direction) store<kPack<T>>(row, pack_start<kPack<T>>(pack), columns, weights);
  }
  mass = reduce_block<Sum>(mass, masses);
  moment = reduce_block<Sum>(moment, moments);

  const float shift = Row::gap(old_peak, peak, tile.activation);
  const float decay = Row::weight(shift);
  if (threadIdx.x == 0) Row::merge(sums, peak, shift, decay, mass, moment);
  if (job.direction && decay != 1.0f) {
    rescale(job.direction + index * job.hidden_size, static_cast<int>(job.hidden_size), decay);
  }
}

template <class T, bool Capped>
GRPO_KERNEL differentiate_kernel(const Differentiate job) {
  const Tile& tile = job.tile;
  const int64_t index = blockIdx.x;
  const int target = target_column(tile, index);
  T* row = static_cast<T*>(tile.data) + index * tile.columns;
  const RowGradient known = job.gradients[index];

  float products[kPerThread];
  load_products(tile, row, products);
#pragma unroll
  for (int pack = 0; pack < kPerThread / kPack<T>; ++pack) {
    const int start = pack_start<kPack<T>>(pack);
    float gradients[kPack<T>];
#pragma unroll
    for (int i = 0; i < kPack<T>; ++i) {
      const float score = Row::score<Capped>(products[pack * kPack<T> + i], tile.activation);
      const float other = Row::other_gradient(score, known, tile.activation);
      gradients[i] = Row::times_slope<Capped>(i == target - start ? known.target : other, score);
    }
    store<kPack<T>>(row, start, static_cast<int>(tile.columns), gradients);
  }
}

template <class Job>
void launch_on_tile(void (*kernel)(Job), const Job& job, uintptr_t stream) {
  const Tile& tile = job.tile;
  if (tile.columns > kMaxColumns) throw std::runtime_error("the tile is too wide");
  const int warps = static_cast<int>(tile.columns + kWarp * kPerThread - 1) / (kWarp * kPerThread);
  if (warps > 0) launch(kernel, job, tile.rows, warps * kWarp, stream);
}

}  // namespace

const char* obstacle() {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, Entry<Fold>{fold_kernel<float, false>});
  return error == cudaSuccess ? nullptr : cudaGetErrorName(error);
}

void fold(const Fold& job, uintptr_t stream) {
  if (job.hidden_size > kMaxLength) throw std::runtime_error("the hidden size is too large");
  with_element_type(job.tile.dtype, [&](auto element) {
    using T = decltype(element);
    launch_on_tile(job.tile.activation.capped ? fold_kernel<T, true> : fold_kernel<T, false>, job, stream);
  });
}

void differentiate(const Differentiate& job, uintptr_t stream) {
  with_element_type(job.tile.dtype, [&](auto element) {
    using T = decltype(element);
    const bool capped = job.tile.activation.capped;
    launch_on_tile(capped ? differentiate_kernel<T, true> : differentiate_kernel<T, false>, job, stream);
  });
}

}  // namespace grpo::cuda
