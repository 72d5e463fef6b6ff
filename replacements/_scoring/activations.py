"""Chooses a call's rung, and makes its layers keep, recompute, tile or offload as that says."""

import functools
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from patcher import _status
from replacements._distributed.agreement import all_reduce_max, is_in_company
from replacements._distributed.sharding import is_fsdp_unit
from replacements._distributed.zero import gathered_together, reduced_together
from replacements._layouts.tiles import in_tiles, on_one_row
from replacements._model import checkpoints
from replacements._model.checkpoints import Checkpoint
from replacements._model.inspected import Inspected
from replacements._model.kept_attention import keeping_attention
from replacements._model.patch import Forward, ModelPatch
from replacements._probes.capabilities import mlps_of
from replacements._scoring import schedule
from replacements._scoring.ladder import Rung, peak_bytes
from replacements._scoring.plan import Plan
from replacements._scoring.request import Request
from replacements._scoring.schedule import Call


class Chosen(NamedTuple):
    rung: Rung
    tokens: float
    kept: list[nn.Module]
    """The calls add each layer that they keep. A reentrant checkpoint may have to stay."""


def choose(request: Request, plan: Plan, calls: list[Call]) -> Chosen:
    """One rung for all the calls. Those with a gradient hold their memory at the same time."""
    if (ladder := plan.ladder) is None:
        return Chosen(Rung(), 0, [])
    sizes = [schedule.memory_of(call.rows, plan.policy) + len(call.prefill) for call in calls]
    tokens = max([sum(size for size, call in zip(sizes, calls, strict=True) if call.gradient), *sizes])
    place = ladder.place_for(tokens)
    # The rung decides which collective calls a backward pass makes, and in what order.
    if is_in_company(request.inspected.engine):
        (place,) = all_reduce_max([place])
    elif request.group:
        (place,) = all_reduce_max([place], request.group)
    return Chosen(ladder.take(place, tokens), tokens, [])


def report(plan: Plan, chosen: Chosen, backward_passes: int) -> dict[str, int]:
    """Tells the status what the calls did. Gives their savings."""
    if plan.ladder is None or not plan.policy.gradient:
        return {}
    (rung, tokens, kept), footprint = chosen, plan.ladder.footprint
    megabytes = math.ceil(peak_bytes(footprint, rung, tokens) / 2**20)
    rung = rung._replace(kept_layers=len(set(kept))) if backward_passes else rung
    words = f"{_in_words(rung, footprint.layers)}, in an estimated {megabytes:,} MB"
    _status.report_on("activations", words, plan.ladder.note)
    calls = {"layers": footprint.layers, "attention": rung.keeps_attention, "tiled": rung.tile is not None}
    return {name: backward_passes * each for name, each in calls.items()} | {"kept": len(kept)}


def patch_for(request: Request, plan: Plan, call: Call, chosen: Chosen) -> ModelPatch:
    """The compiled layers, and the rung."""
    inspected, device, fused = request.inspected, request.batch.input_ids.device, plan.fused
    # Idle rows are not expected to get a backward pass.
    rung = chosen.rung if call.gradient else Rung(tile=chosen.rung.tile)

    def forward_of(module: nn.Module) -> Forward:
        own = fused.forward(module) if fused and module in fused and call.rows else checkpoints.forward_without(module)
        return gathered_together(module, own)

    forwards = {}
    if fused or rung.tile:
        for mlp in mlps_of(inspected, device):
            forwards[mlp] = on_one_row(in_tiles(mlp, forward_of(mlp), rung.tile) if rung.tile else forward_of(mlp))
        if inspected.engine.joint_backward and not is_fsdp_unit(inspected.model):
            changed = {it: reduced_together(it, forward_of(it)) for it in checkpoints.unwrapped_layers(inspected.model)}
        else:
            changed = {each: forward_of(each) for each in fused.layers} if fused else {}
        forwards |= {layer: checkpoints.forward_with(layer, forward) for layer, forward in changed.items()}
    layers = plan.ladder.footprint.text_layers if plan.ladder else ()
    return ModelPatch(forwards=forwards) + _checkpoints_for(inspected, rung, layers, chosen.kept, device)


def _checkpoints_for(
    inspected: Inspected, rung: Rung, layers: tuple[int, ...], kept: list[nn.Module], device: torch.device
) -> ModelPatch:
    """`layers` are the text's, by their place in `Modules.all`. A vision tower's stay as they are."""
    if not (rung.spends or rung.offloads):
        return ModelPatch()
    modules, is_reentrant = inspected.modules, checkpoints.kind(inspected.modules) == checkpoints.REENTRANT
    to_keep = {modules.all[at] for at in layers[::-1][: rung.kept_layers]}

    def run(owner: nn.Module, checkpoint: Checkpoint, layer: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Before transformers 4.52 the decoder holds the checkpoint, and hands it each layer's `__call__`.
        module = getattr(getattr(layer, "func", layer), "__self__", owner)
        if module in to_keep and not (
            is_reentrant and _loses_a_gradient(args, getattr(layer, "keywords", {}) | kwargs)
        ):
            kept.append(module)
            return layer(*args, **kwargs)
        with torch.autograd.graph.save_on_cpu(device.type != "cpu", device.type) if rung.offloads else nullcontext():
            return checkpoint(keeping_attention(layer) if rung.keeps_attention else layer, *args, **kwargs)

    def change(owner: nn.Module, checkpoint: Checkpoint) -> Checkpoint:
        return functools.partial(run, owner, checkpoint)

    return ModelPatch(changes=(functools.partial(checkpoints.changed, modules, change),))


def _loses_a_gradient(args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """A reentrant checkpoint follows only the tensors among its positional arguments. Stock's update lacks the rest."""
    followed = any(isinstance(each, Tensor) and each.requires_grad for each in args)
    hidden = any(isinstance(each, Tensor) and each.requires_grad for each in keywords.values())
    return not followed or hidden or any(isinstance(each, Mapping | list) for each in (*args, *keywords.values()))


def _in_words(rung: Rung, layers: int) -> str:
    if rung.kept_layers >= layers:
        return f"keeps all {layers} layers"
    if rung.kept_layers:
        others = ", and attention's output in the others" * rung.keeps_attention
        return f"keeps {rung.kept_layers} of {layers} layers{others}"
    if rung.keeps_attention:
        return "keeps attention's output, and recomputes the rest"
    tiles = f", runs MLPs on {rung.tile:,} tokens at a time" if rung.tile else ""
    return f"recomputes as TRL does{tiles}" + ", and moves the layers' inputs to the host" * rung.offloads
