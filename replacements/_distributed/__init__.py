"""DDP, FSDP2, DeepSpeed and sequence parallelism: what they do to a model, and which calls all ranks must make."""
