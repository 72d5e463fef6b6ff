// What the kernels are given. replacements/_ops/backends/base.py describes the same contract for Python.
#pragma once

#include <cstdint>

namespace grpo {

enum class Dtype { float32, float16, bfloat16 };

// A product x becomes the score u = tanh(inner * x) under a soft cap, or inner * x without one.
// Its logit is outer * u, with outer > 0.
struct Activation {
  float inner;
  float outer;
  bool capped;
};

// A contiguous block of hidden @ weight.T: some tokens (rows) against a range of the vocabulary.
struct Tile {
  void* data;
  Dtype dtype;
  int64_t rows;
  int64_t columns;
  int64_t first_column;
  const float* bias;       // [columns], or null
  const int64_t* targets;  // [rows]; only ever compared with a column, never used as an index
  Activation activation;
};

// One token's running sums. The first three leave the target out, so that 1 - p never cancels.
struct RowSums {
  float peak;    // the largest score
  float mass;    // sum of exp(gap), where gap = outer * (score - peak)
  float moment;  // sum of exp(gap) * gap
  float target;  // the target's score
};

// What the backward pass knows about one token.
struct RowGradient {
  float peak;       // the largest score, target included
  float log_mass;   // log p = outer * (score - peak) - log_mass
  float constant;   // the gradient of a column is slope * p * (constant + per_log_p * log p) ...
  float per_log_p;
  float target;     // ... and slope * target for the target's own column
};

// Folds a tile into `sums`. Given `direction`, it also rescales that to the new peak, and overwrites
// the tile with gain * slope * exp(gap), ready to be multiplied into it.
struct Fold {
  Tile tile;
  RowSums* sums;     // [rows]
  float* direction;  // [rows, hidden_size], or null
  int64_t hidden_size;
  float gain;
};

// Overwrites a tile with the gradient of its products.
struct Differentiate {
  Tile tile;
  const RowGradient* gradients;  // [rows]
};

// Whole rows of a model's own logits, which may lie anywhere in one buffer. They are only read.
struct Rows {
  const void* data;
  Dtype dtype;
  int64_t size;  // of `data`, in elements
  int64_t count;
  int64_t vocabulary;
  const int64_t* starts;   // [count]
  const int64_t* targets;  // [count]
  float scale;             // 1 / temperature
};

struct RowScore {
  float logprob;
  float entropy;
  float peak;  // as in RowGradient
  float log_mass;
};

// Scores each row, in an order of operations that depends on the vocabulary's size alone.
// A row whose start or target is out of range gets NaN.
struct ScoreRows {
  Rows rows;
  RowScore* scores;  // [count]
};

// Writes each row's gradient to its place in `into`. A row whose start, target or place is out of range is skipped.
struct DifferentiateRows {
  Rows rows;
  const RowGradient* gradients;  // [count]
  void* into;                    // [into_rows, vocabulary], in the logits' dtype
  int64_t into_rows;
  const int64_t* places;  // [count], all different
};

}  // namespace grpo
