"""Log-probabilities from logits that already exist, the same bits for a row in any batch."""
