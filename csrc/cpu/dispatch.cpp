#include <vector>

#include "cpu/kernels.h"

namespace grpo::cpu {

extern const Kernels portable;
#ifdef GRPO_X86
extern const Kernels avx2;
extern const Kernels avx512;
#endif

const Kernels* const* supported_kernels() {
  static const std::vector<const Kernels*> supported = [] {
    std::vector<const Kernels*> found;
#ifdef GRPO_X86
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      found.push_back(&avx512);
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&avx2);
#endif
    found.push_back(&portable);
    found.push_back(nullptr);
    return found;
  }();
  return supported.data();
}

}  // namespace grpo::cpu
