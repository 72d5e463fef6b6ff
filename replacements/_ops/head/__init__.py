"""Log-probabilities from hidden states, a tile at a time, so that full logits never exist."""
