"""One call of the logprob method: from TRL's padded batch to scores of the same shape."""
