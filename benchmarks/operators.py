"""Counts what torch dispatches."""

from torch.utils._python_dispatch import TorchDispatchMode


class Operators(TorchDispatchMode):
    """Counts operators, and the FLOPs of products and of the pairs of tokens that a causal mask leaves attention."""

    def __init__(self):
        super().__init__()
        self.count = self.flops = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        name = function.overloadpacket.__name__.rstrip("_")
        if name in ("mm", "bmm", "addmm", "baddbmm", "_grouped_mm"):
            left, right = args[1:3] if "add" in name else args[:2]
            self.flops += 2 * left.numel() * right.size(-1)
        elif name == "_linear_pointwise":
            self.flops += 2 * args[0].numel() * args[1].size(0)
        elif name.startswith(("_scaled_dot_product", "_efficient_attention")):
            backward = name.endswith("backward")
            query, key = args[1:3] if backward else args[:2]
            axis = 1 if name.startswith("_efficient") else 2
            mean_keys = key.size(axis) - (query.size(axis) - 1) / 2
            self.flops += int((10 if backward else 4) * query.numel() * mean_keys)
        return function(*args, **(kwargs or {}))
