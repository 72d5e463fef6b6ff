"""Training on recorded completions, and measuring it: what `verify` and the benchmarks share."""
