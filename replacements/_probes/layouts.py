"""Proves, on a few tokens, that a model gives padded, packed and shared rows the values and gradients of plain ones."""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from replacements._distributed.agreement import on_every_rank
from replacements._distributed.ulysses import Split
from replacements._layouts import routes
from replacements._layouts.attention import KVCache, packed_attention
from replacements._layouts.fork import Fork
from replacements._layouts.prefix_tree import PrefixTree
from replacements._layouts.routes import Route
from replacements._layouts.rows import Rows
from replacements._model import checkpoints
from replacements._model.graph import nodes_behind
from replacements._model.inspected import Inspected
from replacements._model.modules import Modules
from replacements._model.patch import ModelPatch, Scope
from replacements._model.swap import without_own_router_loss
from replacements._probes import comparison
from replacements._probes.comparison import SPAN
from replacements._probes.harness import plain_batch, probe_tokens, probing_without_dropout
from replacements._probes.mixing import find_mixing
from replacements._probes.trial import Outputs, Trial, run_trial
from replacements._step_aside import StepAside

_Finding = TypeVar("_Finding")

_PADDING = 6
_CACHED = SPAN - 1
# Each row's, when a mixer's state is forked. They differ, so that the prompts get padding.
_PROMPT_LENGTHS = (SPAN, SPAN, SPAN + 2, 2)


class Leak(NamedTuple):
    reason: str | None
    """Set if one row's gradient reaches another."""
    kernels: frozenset[str]
    """The autograd functions of other packages that ran."""


class LayoutProbes:
    def __init__(self, inspected: Inspected, device: torch.device) -> None:
        self._inspected, self._device, self._findings = inspected, device, inspected.findings
        # A pass without a gradient follows training's verdict, which has also seen the parts that start at zero.
        if torch.is_grad_enabled():
            trained = inspected.modules.trained_parameters
            self._findings.training = checkpoints.kind(inspected.modules), hash(tuple(each.shape for each in trained))
        self._training = self._findings.training

    def once(
        self, subject: str, prove: Callable[..., _Finding], *arguments: Hashable, always: bool = False
    ) -> _Finding:
        """With `always`, the finding holds with or without a gradient, whatever trains, and under any checkpointing."""

        def run() -> _Finding:
            with probing_without_dropout(self._inspected, self._device, subject):
                return prove(*arguments)

        return self._findings.once((subject, prove.__name__, arguments, "always" if always else self._training), run)

    def find_leak(self, route: Route) -> Leak:
        tree, kernels = PrefixTree([row[-6 if route.forks else -2 :] for row in self._rows], share=False), set()

        def upstream(states: Tensor) -> Tensor:
            kernels.update(_kernels_behind(states))
            return self._for_the_middle(states)

        if route.on_tree:
            inputs, scope = (
                routes.tree_inputs(self._inspected, tree, self._device),
                self._on_tree(route, tree, (3, 5, 4)),
            )
        else:
            inputs, scope = self._batch(self._ids[:, -2:]), self._on_rows(route, Rows(tree, self._device))
        leaks = self._leaks(run_trial(self._inspected, inputs, scope, upstream=upstream))
        reason = "the model mixes tokens outside attention (a recurrent or convolutional layer, say)"
        return Leak(reason if leaks else None, frozenset(kernels))

    def find_mixers(self) -> Route:
        """A prime number of tokens is no weight's size, so a tensor's shape tells whether it has one entry for each."""
        tree = PrefixTree([self._rows[0][:4], self._rows[1][-3:], self._rows[2][:4]], share=False)
        scope = self._scope(packed_attention(self._inspected, tree))
        inputs = routes.tree_inputs(self._inspected, tree, self._device)
        found = find_mixing(self._inspected, inputs, slice(4, 7), scope)
        modules = self._inspected.modules.all
        inside = {each for number in found.mixers for each in Modules(modules[number]).all}
        return Route(True, found.mixers, tuple(number for number in found.position_wise if modules[number] in inside))

    def find_position_wise(self) -> Route:
        ids = plain_batch(self._inspected.model, self._device, 2, 11)["input_ids"]
        found = find_mixing(self._inspected, self._batch(ids), slice(18, 19))
        if not found.position_wise:
            raise StepAside("no module in the model's layers works on each token alone")
        return Route(False, (), found.position_wise, found.first_layer)

    def check_isolation_in_a_batch(self) -> None:
        trial = run_trial(self._inspected, self._batch(self._ids), upstream=self._for_the_middle)
        if trial.embedding_gradient is not None and self._leaks(trial):
            raise StepAside("the model mixes the rows of a batch")

    def check_padding(self) -> None:
        """The rows get padding, and one more row beside them."""
        count, length = self._ids.shape
        ids = nn.functional.pad(torch.cat([self._ids, self._ids[-1:].flip(1)]), (0, _PADDING))
        inputs = self._batch(ids)
        inputs["attention_mask"][:count, length:] = 0
        places = torch.arange(ids.numel()).view(ids.shape)[:count, :length].flatten()
        forced = comparison.forced_at(self._plain(), _origins(places, ids.numel()))
        self._require_close(self._trial(inputs, places, forced), places, "padded")

    def check_reach(self) -> None:
        """A model may call torch's checkpoint itself."""
        within, missed = [], []

        @contextmanager
        def marked() -> Iterator[None]:
            within.append(True)
            try:
                yield
            finally:
                within.pop()

        scope = self._scope(ModelPatch(settings=(marked,)))
        with nn.modules.module.register_module_forward_pre_hook(lambda *_: missed.append(not within)):
            inputs = self._batch(self._ids[:1])
            run_trial(self._inspected, inputs, scope, upstream=torch.zeros_like, as_in_training=True)
        if any(missed):
            raise StepAside("the model has checkpoints of its own")

    def check_tree(self, route: Route, share: bool) -> None:
        tree = self._tree(share)
        places, inputs = _places(tree)[:-SPAN], routes.tree_inputs(self._inspected, tree, self._device)
        forced = comparison.forced_at(self._plain(), _origins(places, len(tree.tokens)))
        trial = self._trial(inputs, places, forced, self._on_tree(route, tree, _PROMPT_LENGTHS))
        self._require_close(trial, places, "shared" if share else "packed")

    def check_distinct_tokens(self, route: Route, token_types: tuple[str, ...]) -> None:
        """With `token_types` of 0, since those let some models look ahead."""
        tree = self._tree(share=True)
        rows, places = Rows(tree, self._device), _places(tree)[:-SPAN]
        in_tree = torch.as_tensor(rows.places, device=self._device)
        inputs = self._batch(torch.tensor(tree.tokens, device=self._device)[in_tree], token_types)
        inputs["attention_mask"][-1, SPAN:] = 0
        plain = self._plain(token_types)
        forced = comparison.forced_at(plain, _origins(places, len(tree.tokens))[in_tree.flatten().cpu()])
        trial = self._trial(inputs, torch.arange(len(places)), forced, self._on_rows(route, rows))
        outputs = {key: output[rows.firsts] for key, output in trial.outputs.items()}
        if (gradient := trial.embedding_gradient) is not None:  # Only its sum over a token's copies has to be right.
            total = gradient.new_zeros(len(tree.tokens), gradient.size(1))
            gradient = total.index_add(0, in_tree.flatten().to(gradient.device), gradient)
        self._require_close(trial._replace(outputs=outputs, embedding_gradient=gradient), places, "shared", token_types)

    def check_router(self, route: Route) -> None:
        """Its logits must come for the tree's tokens or for the padded rows', so that each row can be given its own."""
        inspected, tree = self._inspected, self._tree(share=True)
        rows = Rows(tree, self._device)
        if route.on_tree:
            inputs, scope = (
                routes.tree_inputs(inspected, tree, self._device),
                self._on_tree(route, tree, _PROMPT_LENGTHS),
            )
        else:
            inputs = self._batch(torch.tensor(np.take(tree.tokens, rows.places), device=self._device))
            scope = self._on_rows(route, rows)
        with scope(), without_own_router_loss(inspected.modules), inspected.states_given_to(lambda it: (it.clone(),)):
            _, logits = inspected.model(**inputs, use_cache=False, output_router_logits=True)
        if {len(each) for each in logits or ()} not in (set(), {len(tree.tokens)}, {inputs["input_ids"].numel()}):
            raise StepAside("the model's routers do not all see the same tokens")

    def check_cache(self) -> None:
        cache: KVCache = {}
        prefill = PrefixTree([self._rows[0][:_CACHED]], share=False)
        rest = PrefixTree(self._rows[:2], share=True, cached=_CACHED)
        places, parts = _places(rest), []
        origins = _origins(places, _CACHED + len(rest.tokens)).split([_CACHED, len(rest.tokens)])
        for tree, own in zip((prefill, rest), origins, strict=True):
            scope = self._scope(packed_attention(self._inspected, tree, cache))
            forced = comparison.forced_at(self._plain(), own)
            parts.append(run_trial(self._inspected, tree.model_inputs(self._device), scope, forced=forced))
        first, second = (part.outputs for part in parts)
        outputs = {key: torch.cat([first[key], second[key]]) for key in first if key in second}
        self._require_close(parts[0]._replace(outputs=outputs), places, "shared")

    def check_splitting(self, group: dist.ProcessGroup) -> None:
        tree = PrefixTree(self._rows, share=False)
        split, places = Split(group, len(tree.tokens)), _places(tree)
        inputs = split.own_slice(tree.model_inputs(self._device) | {"origins": places.to(self._device).unsqueeze(0)})
        forced = comparison.forced_at(self._plain(), inputs.pop("origins").squeeze(0))
        scope = self._scope(packed_attention(self._inspected, tree, split=split))
        trial = run_trial(self._inspected, inputs, scope, forced=forced)
        outputs = {key: split.joined(own.flatten(1).float()) for key, own in trial.outputs.items()}
        self._require_close(trial._replace(outputs=outputs), places, "split")

    @functools.cached_property
    def _rows(self) -> list[tuple[int, ...]]:
        """Two with one prompt, and a third."""
        tokens = tuple(probe_tokens(self._inspected.model, 5 * SPAN))
        return [tokens[: 2 * SPAN], tokens[:SPAN] + tokens[2 * SPAN : 3 * SPAN], tokens[3 * SPAN :]]

    @functools.cached_property
    def _ids(self) -> Tensor:
        return torch.tensor(self._rows, device=self._device)

    def _batch(self, ids: Tensor, token_types: tuple[str, ...] = ()) -> dict[str, Tensor]:
        zeros = dict.fromkeys((*self._inspected.noise.token_types, *token_types), torch.zeros_like(ids))
        return {"input_ids": ids.contiguous(), "attention_mask": torch.ones_like(ids)} | zeros

    def _tree(self, share: bool) -> PrefixTree:
        """One more row is in it, so that whatever is taken over all of a call's tokens comes out differently."""
        return PrefixTree([*self._rows, tuple(probe_tokens(self._inspected.model, 6 * SPAN)[-SPAN:])], share=share)

    def _on_tree(self, route: Route, tree: PrefixTree, prompt_lengths: tuple[int, ...]) -> Scope:
        if route.forks:
            forwards = routes.forked_mixers(self._inspected, route, Fork(tree, prompt_lengths, self._device))
        else:
            forwards = routes.forwards_on_tree(self._inspected, route, tree, self._device, prompt_lengths)
        return self._scope(routes.on_tree(self._inspected, tree, forwards))

    def _on_rows(self, route: Route, rows: Rows) -> Scope:
        forwards = routes.forwards_on_rows(self._inspected, route, rows)
        return self._scope(ModelPatch(forwards=forwards))

    def _scope(self, patch: ModelPatch) -> Scope:
        return functools.partial(patch.applied, self._inspected.modules)

    def _trial(self, inputs: dict[str, Tensor], places: Tensor, forced: Outputs, scope: Scope = nullcontext) -> Trial:
        upstream = None if self._training is None else comparison.upstream_at(places)
        return run_trial(
            self._inspected, inputs, scope, forced=forced, upstream=upstream, as_in_training=bool(upstream)
        )

    def _plain(self, token_types: tuple[str, ...] = ()) -> Trial:
        """The rows as a batch without padding, through the model's own attention."""
        places, inputs = torch.arange(self._ids.numel()), self._batch(self._ids, token_types)
        return self._findings.once(("plain", token_types, self._training), lambda: self._trial(inputs, places, {}))

    def _require_close(self, trial: Trial, places: Tensor, how: str, token_types: tuple[str, ...] = ()) -> None:
        plain = self._plain(token_types)

        def own_noise() -> comparison.Gap:
            every, inputs = torch.arange(self._ids.numel()), self._batch(self._ids, token_types)
            return comparison.gap(self._trial(inputs, every, comparison.nudged(plain)), plain, every)

        found, allowed = comparison.gap(trial, plain, places), comparison.allowed(plain.precision)
        if not on_every_rank(
            self._findings.engine, found.values <= allowed.values and found.gradients <= allowed.gradients
        ):
            allowed = comparison.allowed(plain.precision, self._findings.once(("noise", self._training), own_noise))
        if found.values > allowed.values:
            raise StepAside(f"the model scores a {how} row differently from the same row alone")
        if found.gradients > allowed.gradients:
            raise StepAside(f"the model gives a {how} row another gradient than the same row alone")

    def _for_the_middle(self, states: Tensor) -> Tensor:
        """A gradient for the second of three rows alone. NaN also finds paths whose weight is still zero."""
        middle = torch.arange(len(states), device=states.device).view(3, -1)[1]
        return torch.zeros_like(states).index_fill(0, middle, torch.nan)

    @staticmethod
    def _leaks(trial: Trial) -> bool:
        if trial.embedding_gradient is None:
            raise StepAside("the model does not give each token one embedding")
        return bool(trial.embedding_gradient.unflatten(0, (3, -1))[::2].any())


def _kernels_behind(states: Tensor) -> set[str]:
    functions = filter(None, (getattr(node, "_forward_cls", None) for node in nodes_behind(states)))
    return {each.__qualname__ for each in functions if not each.__module__.startswith(("replacements.", "torch."))}


def _places(tree: PrefixTree) -> Tensor:
    """Where each token of the plain batch is in the tree."""
    return torch.as_tensor(np.concatenate([tree.paths[number] for number in range(len(tree.paths))]))


def _origins(places: Tensor, count: int) -> Tensor:
    """For each of a call's `count` tokens, one of the plain batch's that it stands for. Padding takes the first."""
    return torch.zeros(count, dtype=torch.long).scatter_(0, places, torch.arange(len(places)))
