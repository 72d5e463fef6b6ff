// What every CUDA kernel here is made of: wide loads and stores, reductions over a block, and the launch.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstring>
#include <stdexcept>
#include <string>

#include "row_math.h"

namespace grpo::cuda {
namespace {

constexpr int kWarp = 32;
constexpr int kMaxThreads = 512;
constexpr int kMaxWarps = kMaxThreads / kWarp;
// A row starts at a 64-bit offset. Within it an int counts, with room to step past the end.
constexpr int64_t kMaxLength = 1 << 30;

// With two blocks on a multiprocessor, one computes while the other waits for memory. Turing holds only 1,024
// threads, so that is the most that every architecture allows.
#define GRPO_KERNEL __global__ void __launch_bounds__(kMaxThreads, 2)

struct ScalarMath {
  using Value = float;
  static GRPO_INLINE float splat(float value) { return value; }
  static GRPO_INLINE float larger(float a, float b) { return a > b ? a : b; }
  static GRPO_INLINE float first(float value) { return value; }
  static GRPO_INLINE float log1p(float x) { return log1pf(x); }
  static GRPO_INLINE float exp(float x) { return expf(x); }
  static GRPO_INLINE float tanh(float x) { return tanhf(x); }
};
using Row = RowMath<ScalarMath>;

GRPO_INLINE float widen(float value) { return value; }
GRPO_INLINE float widen(__half value) { return __half2float(value); }
GRPO_INLINE float widen(__nv_bfloat16 value) { return __bfloat162float(value); }
GRPO_INLINE void narrow(float value, float& to) { to = value; }
GRPO_INLINE void narrow(float value, __half& to) { to = __float2half_rn(value); }
GRPO_INLINE void narrow(float value, __nv_bfloat16& to) { to = __float2bfloat16_rn(value); }

// The elements in 16 bytes, the most that one instruction moves.
template <class T>
constexpr int kPack = 16 / sizeof(T);

template <class T, int Size>
struct alignas(16) Pack {
  T items[Size];
};

// Whether every pack of a row is aligned, and either all inside or all outside. A block's threads agree on this.
template <int Size>
GRPO_INLINE bool has_whole_packs(const void* row, int columns) {
  return reinterpret_cast<uintptr_t>(row) % 16 == 0 && columns % Size == 0;
}

// Where this thread's pack number `pack` starts. Neighbouring threads hold neighbouring packs.
template <int Size>
GRPO_INLINE int pack_start(int pack) {
  return static_cast<int>(pack * blockDim.x + threadIdx.x) * Size;
}

// Reads this thread's `Count` values of a row; those past its end are 0. Which they are does not depend on alignment.
template <int Size, int Count, class T>
GRPO_INLINE void load(const T* row, int columns, float* values) {
  if (has_whole_packs<Size>(row, columns)) {
    // Nothing is widened until every load has been issued, so that they are all in flight together.
    using Words = Pack<uint32_t, Size * sizeof(T) / 4>;
    Words words[Count / Size] = {};
#pragma unroll
    for (int pack = 0; pack < Count / Size; ++pack) {
      const int start = pack_start<Size>(pack);
      if (start < columns) words[pack] = *reinterpret_cast<const Words*>(row + start);
    }
    T items[Count];
    memcpy(static_cast<void*>(items), words, sizeof(items));
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = widen(items[i]);
  } else {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int start = pack_start<Size>(i / Size);
      values[i] = i % Size < columns - start ? widen(row[int64_t{start} + i % Size]) : 0.0f;
    }
  }
}

// Writes row[start, start + Size), as far as the row goes.
template <int Size, class T>
GRPO_INLINE void store(T* row, int start, int columns, const float* values) {
  if (has_whole_packs<Size>(row, columns)) {
    Pack<T, Size> pack;
#pragma unroll
    for (int i = 0; i < Size; ++i) narrow(values[i], pack.items[i]);
    if (start < columns) *reinterpret_cast<Pack<T, Size>*>(row + start) = pack;
  } else {
#pragma unroll
    for (int i = 0; i < Size; ++i) {
      if (i < columns - start) narrow(values[i], row[int64_t{start} + i]);
    }
  }
}

// Gives the score -inf to what lies past the row's end, and to the target, once that is noted in `target_score`.
// Both are counted from the start of this pack. Few packs have either, so the others skip the comparisons.
template <int Size>
GRPO_INLINE void leave_out(float* scores, int end, int target, float& target_score) {
  if (end >= Size && static_cast<unsigned>(target) >= Size) return;
#pragma unroll
  for (int i = 0; i < Size; ++i) {
    if (i == target) target_score = scores[i];
    if (i == target || i >= end) scores[i] = -INFINITY;
  }
}

struct Largest {
  static constexpr float kNeutral = -INFINITY;
  static GRPO_INLINE float of(float a, float b) { return b > a ? b : a; }
};
struct Sum {
  static constexpr float kNeutral = 0.0f;
  static GRPO_INLINE float of(float a, float b) { return a + b; }
};

template <class Combine>
GRPO_INLINE float reduce_warp(float value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = Combine::of(value, __shfl_xor_sync(0xffffffffu, value, distance));
  }
  return value;
}

// Every thread gets the same result. `per_warp` is shared memory that no other reduction uses.
template <class Combine>
GRPO_INLINE float reduce_block(float value, float* per_warp) {
  const unsigned lane = threadIdx.x % kWarp;
  value = reduce_warp<Combine>(value);
  if (lane == 0) per_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  return reduce_warp<Combine>(lane < blockDim.x / kWarp ? per_warp[lane] : Combine::kNeutral);
}

// Older CUDA 12 toolkits take a kernel only as a plain address, and the tests' emulation needs its type.
template <class Job>
struct Entry {
  void (*kernel)(Job);
  operator const void*() const { return reinterpret_cast<const void*>(kernel); }
};

// Queues one block of `threads` for each row.
template <class Job>
void launch(void (*kernel)(Job), Job job, int64_t rows, int threads, uintptr_t stream) {
  if (rows > INT32_MAX) throw std::runtime_error("there are too many rows for one launch");
  if (rows == 0) return;
  void* arguments[] = {&job};
  const cudaError_t error = cudaLaunchKernel(Entry<Job>{kernel}, dim3(static_cast<unsigned>(rows)), dim3(threads),
                                             arguments, 0, reinterpret_cast<cudaStream_t>(stream));
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string(cudaGetErrorName(error)) + ": " + cudaGetErrorString(error));
  }
}

// Calls run(T{}) with the element type.
template <class Run>
void with_element_type(Dtype dtype, Run run) {
  switch (dtype) {
    case Dtype::float32: return run(float{});
    case Dtype::float16: return run(__half{});
    case Dtype::bfloat16: return run(__nv_bfloat16{});
  }
}

}  // namespace
}  // namespace grpo::cuda
