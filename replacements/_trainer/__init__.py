"""What we know of the trainer: whose code runs, and which loss a scoring call serves."""
