"""What a model can do, found by probes on first use, and temporary changes to it."""
