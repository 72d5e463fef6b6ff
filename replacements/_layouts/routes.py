"""The ways to run a model so that a shared token is computed once. Probes choose among them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from replacements._layouts.attention import packed_attention
from replacements._layouts.fork import Fork
from replacements._layouts.prefix_tree import PrefixTree
from replacements._layouts.rows import Rows
from replacements._model.inspected import Inspected, takes
from replacements._model.patch import Forward, ModelPatch

# Forking runs a mixer twice, and has to spare it this share of its tokens.
_WORTHWHILE_SAVING = 0.3


class Route(NamedTuple):
    """Modules are given by their place in `Modules.all`."""

    on_tree: bool = True
    """Whether the model takes one packed row. If not, it takes padded rows."""
    mixers: tuple[int, ...] = ()
    """On the tree: the modules, other than attention, that need whole sequences."""
    position_wise: tuple[int, ...] = ()
    """Those that are called with rows, and need only the distinct tokens."""
    first_layer: tuple[int, ...] = ()
    """On padded rows: where noise that was drawn for each copy of a token is made equal."""
    forks: bool = False
    """Whether a mixer's state can be copied at the end of a prompt."""
    reason: str = ""
    """Why the model does not take the tree."""

    @property
    def has_rows(self) -> bool:
        return bool(self.mixers) or not self.on_tree

    @property
    def name(self) -> str:
        if not self.on_tree:
            return "distinct tokens"
        return "forked state" if self.forks else "unpacked mixers" if self.mixers else "prefix tree"


def tree_inputs(inspected: Inspected, tree: PrefixTree, device: torch.device) -> dict[str, Tensor]:
    inputs = tree.model_inputs(device)
    if not takes(inspected.model, "position_ids"):  # A model without attention needs none.
        del inputs["position_ids"]
    return inputs


def forwards_on_tree(
    inspected: Inspected, route: Route, tree: PrefixTree, device: torch.device, prompt_lengths: Sequence[int] | None
) -> dict[nn.Module, Forward]:
    """Without `prompt_lengths` the mixers just get whole rows, which adds the fewest operators."""
    if not route.mixers:
        return {}
    modules, rows = inspected.modules.all, Rows(tree, device)
    if route.forks and prompt_lengths is not None:
        fork = Fork(tree, prompt_lengths, device)
        if fork.size <= (1 - _WORTHWHILE_SAVING) * rows.places.size:
            return forked_mixers(inspected, route, fork)
    forwards = {modules[number]: rows.on_rows(modules[number].forward) for number in route.mixers}
    return forwards if prompt_lengths is None else forwards | forwards_on_rows(inspected, route, rows)


def forked_mixers(inspected: Inspected, route: Route, fork: Fork) -> dict[nn.Module, Forward]:
    modules = inspected.modules.all
    return {modules[number]: fork.forked(modules[number].forward) for number in route.mixers}


def forwards_on_rows(
    inspected: Inspected, route: Route, rows: Rows, *, has_pictures: bool = False
) -> dict[nn.Module, Forward]:
    modules = inspected.modules.all
    forwards = {modules[number]: rows.on_distinct_tokens(modules[number].forward) for number in route.position_wise}
    # The probe of noise sees only text.
    noisy = route.first_layer if inspected.has_dropout or has_pictures else ()
    return forwards | {modules[number]: rows.with_equal_copies(modules[number].forward) for number in noisy}


def on_tree(inspected: Inspected, tree: PrefixTree, forwards: dict[nn.Module, Forward]) -> ModelPatch:
    return packed_attention(inspected, tree) + ModelPatch(forwards=forwards)
