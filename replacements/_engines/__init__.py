"""What we know of DDP, FSDP2 and DeepSpeed: what they do to a model, and which calls all ranks must make."""
