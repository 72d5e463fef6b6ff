// As much of CUDA as the kernels use, so that their own source compiles for a CPU. scheduler.cpp runs the threads.
#pragma once

#include <cstddef>
#include <functional>

#define __global__
#define __launch_bounds__(...)
// One block runs at a time. AddressSanitizer guards each static array, and, as on a GPU, it starts with stale values.
#define __shared__ static

struct dim3 {
  unsigned x;
  explicit dim3(unsigned size) : x(size) {}
};
extern dim3 threadIdx, blockIdx, blockDim;

using cudaStream_t = struct Stream*;
struct cudaFuncAttributes {};
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
inline const char* cudaGetErrorName(cudaError_t) { return "cudaErrorInvalidConfiguration"; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return cudaSuccess; }

namespace emulation {

// Whether blocks, warps and lanes take their turns from the last to the first.
extern bool backwards;

cudaError_t run_grid(dim3 grid, dim3 block, const std::function<void()>& kernel);

template <class Job>
void call(void (*kernel)(Job), void** arguments) {
  kernel(*static_cast<Job*>(arguments[0]));
}

}  // namespace emulation

void __syncthreads();
float __shfl_xor_sync(unsigned mask, float value, int distance);

template <class Entry>
cudaError_t cudaLaunchKernel(Entry entry, dim3 grid, dim3 block, void** arguments, size_t, cudaStream_t) {
  return emulation::run_grid(grid, block, [&] { emulation::call(entry.kernel, arguments); });
}
