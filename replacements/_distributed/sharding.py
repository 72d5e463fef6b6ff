"""What FSDP2 and DeepSpeed do to a model's modules and parameters. Nothing here imports either."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from replacements._step_aside import StepAside

_ENGINES = ("deepspeed.", "torch.distributed.fsdp.", "torch.distributed._composable.fsdp.")
# What ZeRO-3 notes on each module while it runs.
ZERO_ATTRIBUTES = {"ds_grads_remaining", "ds_recompute_parameters", "applied_pre_backward_ref_cnt", "_external_params"}
ZERO_ATTRIBUTES |= {"ds_id"}  # It changes whenever TRL puts the hooks back, after each generation.


def is_fsdp_unit(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def is_zero_shard(parameter: Tensor | None) -> bool:
    return hasattr(parameter, "ds_id")


def has_zero_shards(model: nn.Module) -> bool:
    return "deepspeed" in sys.modules and is_zero_shard(next(model.parameters(), None))


def own_type(module: nn.Module) -> type:
    """FSDP2 moves each of its units to a subclass."""
    return type(module).__bases__[-1] if is_fsdp_unit(module) else type(module)


def have_hooks(tables: Iterable[Mapping[int, Callable[..., Any]] | None]) -> bool:
    """Other than an engine's own, which gather weights and reduce gradients. Any other library's count."""
    hooks = (hook for table in tables if table for hook in table.values())
    return any(not str(getattr(hook, "__module__", "")).startswith(_ENGINES) for hook in hooks)


def have_gradient_hooks(parameters: Sequence[Tensor]) -> bool:
    return have_hooks(each for p in parameters for each in (p._backward_hooks, p._post_accumulate_grad_hooks))


def whole_shape(parameter: Tensor) -> Sequence[int]:
    shape: Sequence[int] = getattr(parameter, "ds_shape", parameter.shape)
    return shape


def local_values(model: nn.Module, parameter: Tensor) -> Tensor:
    """This rank's shard of a parameter. Between calls, FSDP2 keeps that inside a DTensor."""
    values: Tensor = getattr(parameter, "_local_tensor", parameter) if is_fsdp_unit(model) else parameter
    return values.data


def shard_of(parameter: Tensor | None) -> Tensor | None:
    """This rank's part under ZeRO-3 or FSDP2. None for a weight that FSDP2 holds gathered just now."""
    return getattr(parameter, "ds_tensor", getattr(parameter, "_local_tensor", None))


def require_head_in_reach(model: nn.Module, head: nn.Module) -> None:
    """FSDP2 gathers a unit for the backward pass when its output gets a gradient, and ours skip all but these two."""
    if is_fsdp_unit(model):
        units = (module for module in model.modules() if is_fsdp_unit(module) and module not in (model, head))
        if any(head in unit.modules() for unit in units):
            raise StepAside("the model's head is inside another of FSDP2's units")


@contextmanager
def outputs_uncast(*modules: Any) -> Iterator[None]:
    """FSDP2's mixed precision may round what a unit returns, and our scores have to stay float32."""
    states = [module._get_fsdp_state() for module in modules if is_fsdp_unit(module)]
    policies = [(state, state._mp_policy) for state in states]
    try:
        for state, policy in policies:
            state._mp_policy = dataclasses.replace(policy, output_dtype=None)
        yield
    finally:
        for state, policy in policies:
            state._mp_policy = policy


@contextmanager
def unwound_on_failure(modules: Sequence[Any]) -> Iterator[None]:
    """After a failed call, ZeRO-3 would tie any parameter that is read to the module at which it stopped."""
    running = getattr(sys.modules.get("deepspeed.runtime.zero.parameter_offload"), "FWD_MODULE_STACK", [])
    depth = len(running)
    try:
        yield
    finally:
        for parameters in (module._parameters for module in modules if len(running) > depth):
            if hasattr(parameters, "_in_forward"):
                parameters._in_forward = False
        del running[depth:]


def gathers_separately(experts: nn.Module) -> bool:
    """Whether an expert's weights are gathered only when a token reaches it, which may differ between ranks."""
    first = next(experts.parameters(), None)
    by_zero = is_zero_shard(first) and getattr(first, "ds_z3_leaf_module", None) is None
    return by_zero or any(map(is_fsdp_unit, experts.children()))
