"""One optimizer step: its waiting micro-batches, their plan, the memory budget and the retry."""
