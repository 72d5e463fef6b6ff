"""Runs transformers' own `generate` on less work. Its loop and its draws stay, and the calls beneath it change."""
