"""Asks the probes how a model's rows may be laid out, and gives their verdicts as one `Capabilities`.

A layout's proof covers the simpler ones, so a model that can share prompts on a prefix tree needs only that.
"""

from contextlib import suppress
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from patcher import _flags
from replacements._distributed.sharding import is_fsdp_unit
from replacements._layouts.fork import takes_a_cache
from replacements._layouts.routes import Route
from replacements._model import checkpoints
from replacements._model.inspected import Inspected, takes
from replacements._model.modules import Modules, layers_of
from replacements._probes.layouts import LayoutProbes
from replacements._step_aside import StepAside, require, step_aside_if, why_not


class Needs(NamedTuple):
    """What a batch asks of the model. No probe runs for what is not needed. Sharded ranks must have the same."""

    why_not_packed: str | None = None
    why_no_tree: str | None = None
    token_types: tuple[str, ...] = ()
    router_logits: bool = False
    own_shapes: bool = False
    """Padded calls may get other shapes than TRL's."""


class Capabilities(NamedTuple):
    why_padding_stays: str | None = None
    """Set if a row's result changes with the padding after it, or with the rows beside it."""
    route: Route | None = None
    why_not_packed: str | None = None
    why_not_shared: str | None = None
    reaches_checkpoints: bool = False
    """For a padded call: a setting that we make will also hold wherever its layers are recomputed."""


def capabilities(inspected: Inspected, device: torch.device, needs: Needs) -> Capabilities:
    probes, flags = LayoutProbes(inspected, device), _flags.current()
    takes_tree = "packing" not in flags.disable and why_not(lambda: _on_tree(inspected, probes)) is None
    if not takes_tree and (reason := why_not(lambda: _require_free_padding(probes))):
        return Capabilities(why_padding_stays=reason, why_not_packed=reason)
    route: Route | None = None
    try:
        step_aside_if(needs.why_not_packed)
        found = _find_route(inspected, probes, needs)
        if needs.router_logits and found.has_rows:
            probes.once("a probe of its router", probes.check_router, found, always=True)
        route, why_not_packed = found, None
    except StepAside as failure:
        why_not_packed = str(failure)
    why_not_shared = why_not(lambda: _require_sharing(inspected, probes, route, through_cache=flags.batch_invariant))
    reaches = needs.own_shapes and not (route and route.on_tree) and _reaches_every_checkpoint(inspected, probes)
    return Capabilities(None, route, why_not_packed, why_not_shared, reaches)


def require_splitting(inspected: Inspected, device: torch.device, group: dist.ProcessGroup) -> None:
    """Raises StepAside if a row's result changes when each rank of `group` runs one slice of it."""
    step_aside_if(capabilities(inspected, device, Needs()).why_not_packed)
    probes = LayoutProbes(inspected, device)
    probes.once(f"rows split over {group.size()} ranks", lambda: probes.check_splitting(group), always=True)


def mlps_of(inspected: Inspected, device: torch.device) -> list[nn.Module]:
    """The layers' own parts that take each token alone: MLPs, or mixtures of experts."""
    probes, modules = LayoutProbes(inspected, device), inspected.modules.all

    def find() -> tuple[int, ...]:
        found = probes.once("a batch of rows", probes.find_position_wise, always=True).position_wise
        layers = checkpoints.unwrapped_layers(inspected.model)
        parts = {each for layer in layers for each in layer.children() if each._modules}
        # FSDP2 would gather a unit inside one for each tile.
        whole = (at for at in found if not any(map(is_fsdp_unit, Modules(modules[at]).all[1:])))
        return tuple(at for at in whole if modules[at] in parts)

    with suppress(StepAside):
        return [modules[at] for at in inspected.findings.once("MLPs", find, on_this_rank=True)]
    return []


def _find_route(inspected: Inspected, probes: LayoutProbes, needs: Needs) -> Route:
    """The first route that shares prompts, or else one that packs. Raises StepAside if there is none."""
    if _plain_tree_only():
        step_aside_if(needs.why_no_tree)
        return _on_tree(inspected, probes)
    inspected.chunked_head()
    checkpoints.require_known(inspected.modules)
    unshared = None
    try:
        step_aside_if(needs.why_no_tree)
        unshared = _on_tree(inspected, probes)
        if not _sharing_is_off():
            _require_sharing(inspected, probes, unshared)
        return _with_fork(inspected, probes, unshared)
    except StepAside as failure:
        reason = str(failure)
    try:
        return _on_rows(inspected, probes, needs.token_types)._replace(reason=reason)
    except StepAside:
        if unshared is None:
            raise
        return unshared


def _require_sharing(
    inspected: Inspected, probes: LayoutProbes, route: Route | None, *, through_cache: bool = False
) -> None:
    """Raises StepAside if a row's result changes when its prompt runs once for two."""
    if route is None or _sharing_is_off():
        raise StepAside(_flags.needs("sharing"))
    if route.on_tree:
        _require_one_draw_for_each_token(inspected, route)
        probes.once("shared rows", probes.check_tree, route, True)
        if through_cache:
            probes.once("rows with a cached prompt", probes.check_cache, always=True)


def _reaches_every_checkpoint(inspected: Inspected, probes: LayoutProbes) -> bool:
    if why_not(lambda: checkpoints.require_known(inspected.modules)):
        return False
    return not (torch.is_grad_enabled() and why_not(lambda: probes.once("its checkpoints", probes.check_reach)))


def _on_tree(inspected: Inspected, probes: LayoutProbes) -> Route:
    """One that packs. It may not share."""
    inspected.chunked_head()
    checkpoints.require_known(inspected.modules)
    if inspected.attention not in ("sdpa", "eager") and "flash" not in inspected.attention:
        raise StepAside(f"the model's attention is {inspected.attention}, and not sdpa, eager or flash attention")
    plain_only, route = _plain_tree_only(), Route()
    require(not plain_only or takes(inspected.model, "position_ids"), "the model takes no position ids")
    if reason := probes.once("packed rows", probes.find_leak, route, always=True).reason:
        require(not plain_only, reason)
        _require_free_padding(probes)  # A mixer gets padded rows.
        route = probes.once("packed rows", probes.find_mixers, always=True)
        require(route.mixers, reason)
        step_aside_if(probes.once("packed rows", probes.find_leak, route, always=True).reason)
    if _sharing_is_off() or why_not(lambda: probes.once("shared rows", probes.check_tree, route, True)):
        probes.once("packed rows", probes.check_tree, route, False)
    return route


def _with_fork(inspected: Inspected, probes: LayoutProbes, route: Route) -> Route:
    # A prefix that two prompts share would get two draws. Sharded weights need the same calls on all ranks.
    if not route.mixers or inspected.has_dropout or inspected.findings.engine.joint_forward or _sharing_is_off():
        return route
    forked = route._replace(forks=True)

    def require_caches() -> None:
        require(all(takes_a_cache(inspected.modules.all[at].forward) for at in route.mixers), "a mixer takes no cache")

    def prove() -> None:
        inspected.findings.once(("mixers' arguments", route), require_caches)
        whole, parts = (probes.once("packed rows", probes.find_leak, each, always=True) for each in (route, forked))
        step_aside_if(parts.reason)
        require(whole.kernels <= parts.kernels, "a mixer would lose its fused kernel")
        probes.once("forked rows", probes.check_tree, forked, True)

    return route if why_not(prove) else forked


def _on_rows(inspected: Inspected, probes: LayoutProbes, token_types: tuple[str, ...]) -> Route:
    _require_free_padding(probes)
    route = probes.once("a batch of rows", probes.find_position_wise, always=True)
    _require_one_draw_for_each_token(inspected, route)
    step_aside_if(probes.once("distinct tokens", probes.find_leak, route, always=True).reason)
    probes.once("distinct tokens", probes.check_distinct_tokens, route, token_types)
    return route


def _require_free_padding(probes: LayoutProbes) -> None:
    probes.once("a batch of rows", probes.check_isolation_in_a_batch, always=True)
    probes.once("padded rows", probes.check_padding)


def _require_one_draw_for_each_token(inspected: Inspected, route: Route) -> None:
    """Where a module sees every copy of a shared token, its dropout would tell them apart."""

    def check() -> None:
        modules = inspected.modules.all
        on_rows = [modules[number] for number in route.mixers] if route.on_tree else layers_of(inspected.model)
        exposed = {each for module in on_rows for each in Modules(module).all}
        exposed -= {each for number in route.position_wise for each in Modules(modules[number]).all}
        if any(modules[number] in exposed for number in inspected.noise.sources):
            raise StepAside("the model has dropout in a module that needs whole rows")

    if route.has_rows and inspected.has_dropout:
        inspected.findings.once(("dropout", route), check)


def _plain_tree_only() -> bool:
    """Batch invariance and sequence parallelism take no other route."""
    return _flags.current().required_mode is not None


def _sharing_is_off() -> bool:
    return "sharing" in _flags.current().disable
