#pragma once

#include "tile.h"

namespace grpo::cpu {

// The kernels as compiled for one instruction set. Tiles are float32.
struct Kernels {
  const char* name;
  void (*fold)(const Fold&, int threads);
  void (*differentiate)(const Differentiate&, int threads);
  void (*score_rows)(const ScoreRows&, int threads);
  void (*differentiate_rows)(const DifferentiateRows&, int threads);
};

// The variants that this processor can run, fastest first, ending with a null pointer.
const Kernels* const* supported_kernels();

}  // namespace grpo::cpu
