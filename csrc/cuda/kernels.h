#pragma once

#include <cstdint>

#include "tile.h"

namespace grpo::cuda {

// A block keeps its whole row in registers, which bounds the width of a tile.
constexpr int64_t kMaxColumns = 16384;

// The name of the CUDA error that keeps the kernels from running on the current device, or null. Launches nothing.
const char* obstacle();

// Each queues one kernel on `stream` of the current device, and throws std::runtime_error if it cannot.
void fold(const Fold& job, uintptr_t stream);
void differentiate(const Differentiate& job, uintptr_t stream);
void score_rows(const ScoreRows& job, uintptr_t stream);
void differentiate_rows(const DifferentiateRows& job, uintptr_t stream);

}  // namespace grpo::cuda
