"""Chooses how a model's rows may be laid out, from what `proofs` finds. Each proof runs once.

A layout's proof covers the simpler ones, so a model that can share prompts on a prefix tree needs only that.
"""

import torch
import torch.distributed as dist

from patcher import _flags
from replacements._model import checkpoints
from replacements._model.inspected import Inspected, takes
from replacements._model.modules import Modules, layers_of
from replacements._packing.proofs import Proofs
from replacements._packing.routes import Route
from replacements._step_aside import StepAside, refuse, why_not


def find_route(
    inspected: Inspected,
    device: torch.device,
    *,
    why_no_tree: str | None = None,
    plain_tree_only: bool = False,
    token_types: tuple[str, ...] = (),
) -> Route:
    """The first route that shares prompts, or else one that packs. Raises StepAside if there is none."""
    if plain_tree_only:
        refuse(why_no_tree)
    inspected.chunked_head()
    checkpoints.require_known(inspected.modules)
    proofs, unshared = Proofs(inspected, device), None
    try:
        refuse(why_no_tree)
        unshared = _on_tree(inspected, proofs, plain_tree_only)
        if not (plain_tree_only or _sharing_is_off()):
            require_sharing(inspected, device, unshared)
        return _with_fork(inspected, proofs, unshared)
    except StepAside as failure:
        if plain_tree_only:
            raise
        reason = str(failure)
    try:
        return _on_rows(inspected, proofs, token_types)._replace(reason=reason)
    except StepAside:
        if unshared is None:
            raise
        return unshared


def require_sharing(inspected: Inspected, device: torch.device, route: Route, *, through_cache: bool = False) -> None:
    """Raises StepAside if a row's result changes when its prompt runs once for two."""
    if route.on_tree:
        proofs = Proofs(inspected, device)
        _require_one_draw_for_each_token(inspected, route)
        proofs.once("shared rows", proofs.check_tree, route, True)
        if through_cache:
            proofs.once("rows with a cached prompt", proofs.check_cache, always=True)


def require_router_logits(inspected: Inspected, device: torch.device, route: Route) -> None:
    """Raises StepAside unless each row's router logits can be found among a call's."""
    if route.has_rows:
        proofs = Proofs(inspected, device)
        proofs.once("a probe of its router", proofs.check_router, route, always=True)


def require_free_padding(inspected: Inspected, device: torch.device) -> None:
    """Raises StepAside if a row's result changes with the padding after it, or with the rows beside it."""
    proofs, flags = Proofs(inspected, device), _flags.current()
    if "packing" in flags.disable or why_not(lambda: _on_tree(inspected, proofs, bool(flags.promise))):
        _require_free_padding(proofs)


def require_splitting(inspected: Inspected, device: torch.device, group: dist.ProcessGroup) -> None:
    """Raises StepAside if a row's result changes when each rank of `group` runs one slice of it."""
    find_route(inspected, device, plain_tree_only=True)
    proofs = Proofs(inspected, device)
    proofs.once(f"rows split over {group.size()} ranks", lambda: proofs.check_splitting(group), always=True)


def reaches_every_checkpoint(inspected: Inspected, device: torch.device) -> bool:
    """Whether a setting that we make for a call will also hold wherever its layers are recomputed."""
    proofs = Proofs(inspected, device)
    if why_not(lambda: checkpoints.require_known(inspected.modules)):
        return False
    return not (torch.is_grad_enabled() and why_not(lambda: proofs.once("its checkpoints", proofs.check_reach)))


def _on_tree(inspected: Inspected, proofs: Proofs, plain_only: bool) -> Route:
    """One that packs. It may not share."""
    inspected.chunked_head()
    checkpoints.require_known(inspected.modules)
    if inspected.attention not in ("sdpa", "eager") and "flash" not in inspected.attention:
        raise StepAside(f"the model's attention is {inspected.attention}, and not sdpa, eager or flash attention")
    refuse("the model takes no position ids" if plain_only and not takes(inspected.model, "position_ids") else None)
    route = Route()
    if reason := proofs.once("packed rows", proofs.find_leak, route, always=True).reason:
        refuse(reason if plain_only else None)
        _require_free_padding(proofs)  # A mixer gets padded rows.
        route = proofs.once("packed rows", proofs.find_mixers, always=True)
        refuse(proofs.once("packed rows", proofs.find_leak, route, always=True).reason if route.mixers else reason)
    if _sharing_is_off() or why_not(lambda: proofs.once("shared rows", proofs.check_tree, route, True)):
        proofs.once("packed rows", proofs.check_tree, route, False)
    return route


def _with_fork(inspected: Inspected, proofs: Proofs, route: Route) -> Route:
    # A start that two prompts have in common would get two draws. Sharded weights need the same calls on all ranks.
    if not route.mixers or inspected.has_dropout or inspected.findings.engine.joint_forward or _sharing_is_off():
        return route
    forked = route._replace(forks=True)

    def prove() -> None:
        whole, parts = (proofs.once("packed rows", proofs.find_leak, each, always=True) for each in (route, forked))
        refuse(parts.reason or ("a mixer would lose its fused kernel" if whole.kernels - parts.kernels else None))
        proofs.once("forked rows", proofs.check_tree, forked, True)

    return route if why_not(prove) else forked


def _on_rows(inspected: Inspected, proofs: Proofs, token_types: tuple[str, ...]) -> Route:
    _require_free_padding(proofs)
    route = proofs.once("a batch of rows", proofs.find_position_wise, always=True)
    _require_one_draw_for_each_token(inspected, route)
    refuse(proofs.once("distinct tokens", proofs.find_leak, route, always=True).reason)
    proofs.once("distinct tokens", proofs.check_distinct_tokens, route, token_types)
    return route


def _require_free_padding(proofs: Proofs) -> None:
    proofs.once("a batch of rows", proofs.check_isolation_in_a_batch, always=True)
    proofs.once("padded rows", proofs.check_padding)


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


def _sharing_is_off() -> bool:
    return "sharing" in _flags.current().disable
