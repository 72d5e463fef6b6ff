"""Proves, on a few tokens, that a model gives padded, packed and shared rows the values and gradients of plain ones.

Each layout's proof covers the simpler ones, so a model that can share prompts needs only that.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad

from patcher import _flags
from replacements._distributed.agreement import on_every_rank
from replacements._distributed.ulysses import Split
from replacements._model import checkpoints
from replacements._model.inspected import Inspected, takes
from replacements._model.modules import HOOKS, Modules, user_hooks, users_hooks_on
from replacements._model.probing import probe_tokens, probing
from replacements._model.trial import Outputs, Trial, run_trial
from replacements._packing import comparison
from replacements._packing.attention import KVCache, packed_attention
from replacements._packing.comparison import SPAN
from replacements._packing.prefix_tree import PrefixTree
from replacements._step_aside import StepAside, why_not

_Finding = TypeVar("_Finding")

_PADDING = 6
_CACHED = SPAN - 1


def require_free_padding(inspected: Inspected, device: torch.device) -> None:
    """Raises StepAside if a row's result changes with the padding after it, or with the rows beside it."""
    if "packing" in _flags.current().disable or why_not(lambda: require_packing(inspected, device)):
        probe = _Probe(inspected, device)
        probe.once("a batch of rows", probe.check_isolation_in_a_batch, always=True)
        probe.once("padded rows", probe.check_padding)


def require_packing(inspected: Inspected, device: torch.device) -> None:
    """Raises StepAside unless this model can be packed."""
    inspected.chunked_head()
    if inspected.attention not in ("sdpa", "eager") and "flash" not in inspected.attention:
        raise StepAside(f"the model's attention is {inspected.attention}, and not sdpa, eager or flash attention")
    checkpoints.require_known(inspected.modules)
    probe = _Probe(inspected, device)
    probe.once("packed rows", probe.check_isolation_in_a_row, always=True)
    if "sharing" in _flags.current().disable or why_not(lambda: probe.once("shared rows", probe.check_sharing)):
        probe.once("packed rows", probe.check_packing)


def require_sharing(inspected: Inspected, device: torch.device, *, through_cache: bool) -> None:
    """For a model that can be packed. Raises StepAside if a row's result changes when its prompt runs once for two."""
    probe = _Probe(inspected, device)
    probe.once("shared rows", probe.check_sharing)
    if through_cache:
        probe.once("rows with a cached prompt", probe.check_cache, always=True)


def require_splitting(inspected: Inspected, device: torch.device, group: dist.ProcessGroup) -> None:
    """Raises StepAside if a row's result changes when each rank of `group` runs one slice of it."""
    require_packing(inspected, device)
    probe = _Probe(inspected, device)
    probe.once(f"rows split over {group.size()} ranks", lambda: probe.check_splitting(group), always=True)


def reaches_every_checkpoint(inspected: Inspected, device: torch.device) -> bool:
    """Whether a setting that we make for a call will also hold wherever its layers are recomputed."""
    probe = _Probe(inspected, device)
    if why_not(lambda: checkpoints.require_known(inspected.modules)):
        return False
    return not (torch.is_grad_enabled() and why_not(lambda: probe.once("its checkpoints", probe.check_reach)))


class _Probe:
    def __init__(self, inspected: Inspected, device: torch.device) -> None:
        self._inspected, self._device, self._findings = inspected, device, inspected.findings
        # A pass without a gradient follows training's verdict, which has also seen the parts that start at zero.
        if torch.is_grad_enabled():
            trained = inspected.modules.trained_parameters
            self._findings.training = checkpoints.kind(inspected.modules), hash(tuple(each.shape for each in trained))
        self._training = self._findings.training

    def once(self, subject: str, prove: Callable[[], _Finding], *, always: bool = False) -> _Finding:
        """With `always`, the finding holds with or without a gradient, whatever trains, and under any checkpointing."""

        def run() -> _Finding:
            modules = self._inspected.modules.all
            quiet = [each for number in self._inspected.noise.sources for each in Modules(modules[number]).all]
            with probing(self._inspected.model, self._device, subject, keep_mode=True, quiet=quiet):
                return prove()

        return self._findings.once((subject, "always" if always else self._training), run)

    def check_isolation_in_a_row(self) -> None:
        if not takes(self._inspected.model, "position_ids"):
            raise StepAside("the model takes no position ids")
        tree = PrefixTree([row[-2:] for row in self._rows], share=False)
        scope = functools.partial(packed_attention, self._inspected, tree)
        if self._leaks(
            run_trial(self._inspected, tree.model_inputs(self._device), scope, upstream=self._for_the_middle)
        ):
            raise StepAside("the model mixes tokens outside attention (a recurrent or convolutional layer, say)")

    def check_isolation_in_a_batch(self) -> None:
        trial = run_trial(self._inspected, self._batch(self._ids), upstream=self._for_the_middle)
        if trial.embedding_gradient is not None and self._leaks(trial):
            raise StepAside("the model mixes the rows of a batch")

    def check_padding(self) -> None:
        """The rows get padding, and one more row beside them."""
        count, length = self._ids.shape
        ids = pad(torch.cat([self._ids, self._ids[-1:].flip(1)]), (0, _PADDING))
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

        @contextmanager
        def scope() -> Iterator[None]:
            with marked(), checkpoints.recomputing_within(self._inspected.modules, marked):
                yield

        with nn.modules.module.register_module_forward_pre_hook(lambda *_: missed.append(not within)):
            inputs = self._batch(self._ids[:1])
            run_trial(self._inspected, inputs, scope, upstream=torch.zeros_like, as_in_training=True)
        if any(missed):
            raise StepAside("the model has checkpoints of its own")

    def check_packing(self) -> None:
        self._check_tree("packed", share=False)

    def check_sharing(self) -> None:
        self._check_tree("shared", share=True)

    def check_cache(self) -> None:
        cache: KVCache = {}
        prefill = PrefixTree([self._rows[0][:_CACHED]], share=False)
        rest = PrefixTree(self._rows[:2], share=True, cached=_CACHED)
        places, parts = _places(rest), []
        origins = _origins(places, _CACHED + len(rest.tokens)).split([_CACHED, len(rest.tokens)])
        for tree, own in zip((prefill, rest), origins, strict=True):
            scope = functools.partial(packed_attention, self._inspected, tree, cache)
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
        scope = functools.partial(packed_attention, self._inspected, tree, split=split)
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

    def _batch(self, ids: Tensor) -> dict[str, Tensor]:
        token_types = dict.fromkeys(self._inspected.noise.token_types, torch.zeros_like(ids))
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)} | token_types

    def _trial(
        self, inputs: dict[str, Tensor], places: Tensor, forced: Outputs, tree: PrefixTree | None = None
    ) -> Trial:
        upstream = None if self._training is None else comparison.upstream_at(places)
        scope = [] if tree is None else [functools.partial(packed_attention, self._inspected, tree)]
        return run_trial(
            self._inspected, inputs, *scope, forced=forced, upstream=upstream, as_in_training=bool(upstream)
        )

    def _plain(self) -> Trial:
        """The rows as a batch without padding, through the model's own attention."""
        places = torch.arange(self._ids.numel())
        return self._findings.once(("plain", self._training), lambda: self._trial(self._batch(self._ids), places, {}))

    def _check_tree(self, how: str, *, share: bool) -> None:
        """One more row is in the call, so that whatever is taken over all its tokens comes out differently."""
        tree = PrefixTree([*self._rows, tuple(probe_tokens(self._inspected.model, 6 * SPAN)[-SPAN:])], share=share)
        places = _places(tree)[:-SPAN]
        forced = comparison.forced_at(self._plain(), _origins(places, len(tree.tokens)))
        self._require_close(self._trial(tree.model_inputs(self._device), places, forced, tree), places, how)

    def _require_close(self, trial: Trial, places: Tensor, how: str) -> None:
        plain = self._plain()

        def own_noise() -> comparison.Gap:
            every = torch.arange(self._ids.numel())
            return comparison.gap(self._trial(self._batch(self._ids), every, comparison.nudged(plain)), plain, every)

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
        """A gradient for the second of three rows alone.

        NaN survives a weight of zero, so it finds paths that only training will open. But a user's hook might keep it,
        or raise an alarm. With hooks, such paths are left to the comparison of the parameters' gradients.
        """
        everywhere = (getattr(nn.modules.module, f"_global{kind}") for kind in HOOKS)
        is_watched = any(map(users_hooks_on, self._inspected.modules.all)) or any(map(user_hooks, everywhere))
        middle = torch.arange(len(states)).view(3, -1)[1]
        upstream = comparison.upstream_at(middle)(states)
        return upstream if is_watched else upstream.index_fill(0, middle.to(states.device), torch.nan)

    @staticmethod
    def _leaks(trial: Trial) -> bool:
        if trial.embedding_gradient is None:
            raise StepAside("the model does not give each token one embedding")
        return bool(trial.embedding_gradient.unflatten(0, (3, -1))[::2].any())


def _places(tree: PrefixTree) -> Tensor:
    """Where each token of the plain batch is in the tree."""
    return torch.as_tensor(np.concatenate([tree.paths[number] for number in range(len(tree.paths))]))


def _origins(places: Tensor, count: int) -> Tensor:
    """For each of a call's `count` tokens, one of the plain batch's that it stands for. Padding takes the first."""
    return torch.zeros(count, dtype=torch.long).scatter_(0, places, torch.arange(len(places)))
