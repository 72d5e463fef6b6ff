"""The kernels that work on a tile or on whole rows of logits, and the choice among them."""
