"""Proves, on a few tokens, that a model gives padded, packed and shared rows what it gives each row alone."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from replacements._distributed.ulysses import Split
from replacements._model import checkpoints
from replacements._model.inspected import Inspected, once, takes
from replacements._model.swap import embedding_gradients, probe_tokens, probing
from replacements._packing.attention import KVCache, packed_attention
from replacements._packing.prefix_tree import PrefixTree, Tokens
from replacements._step_aside import StepAside

_Finding = TypeVar("_Finding")

_PROMPT = 5
_PADDING = 6
_MASKED_LOGIT = 1e4
# The typical relative error of a token's state. A wrong position or mask gives far more.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 8e-2}
# A trained model magnifies rounding at the odd token: SmolLM2 reaches 1.2e-4 where its median is 1e-6.
_WORST_OVER_TYPICAL = 10


def require_free_padding(inspected: Inspected, device: torch.device) -> None:
    """Raises StepAside if padding after a row changes its result."""
    _once(inspected, device, "padded rows", _Probe.check_padding)


def require_packing(inspected: Inspected, device: torch.device) -> list[Tensor]:
    """Raises StepAside unless this model can be packed. Returns the states of the probe's rows, run alone."""
    inspected.chunked_head()
    if inspected.attention not in ("sdpa", "eager") and "flash" not in inspected.attention:
        raise StepAside(f"the model's attention is {inspected.attention}, and not sdpa, eager or flash attention")
    checkpoints.require_known(inspected.modules)

    def prove(probe: _Probe) -> list[Tensor]:
        if not takes(inspected.model, "position_ids"):
            raise StepAside("the model takes no position ids")
        alone = [probe.run_alone(row) for row in probe.rows]
        tree = PrefixTree(probe.rows, share=False)
        probe.check_isolation()
        probe.compare(tree, probe.states(tree), alone, "packed")
        return alone

    return _once(inspected, device, "packed rows", prove)


def require_sharing(inspected: Inspected, device: torch.device, *, through_cache: bool) -> None:
    """Raises StepAside if a row's result changes when its prompt runs once for two rows."""
    alone = require_packing(inspected, device)

    def prove(probe: _Probe) -> None:
        cache: KVCache | None = {} if through_cache else None
        cached = _PROMPT - 2 if through_cache else 0
        if through_cache:
            probe.states(PrefixTree([probe.rows[0][:cached]], share=False), cache)
        tree = PrefixTree(probe.rows, share=True, cached=cached)
        probe.compare(tree, probe.states(tree, cache), alone, "shared")

    _once(inspected, device, "rows with a cached prompt" if through_cache else "shared rows", prove)


def require_splitting(inspected: Inspected, device: torch.device, group: dist.ProcessGroup) -> None:
    """Raises StepAside if a row's result changes when each rank of `group` runs one slice of it."""
    alone = require_packing(inspected, device)

    def prove(probe: _Probe) -> None:
        tree = PrefixTree(probe.rows, share=False)
        probe.compare(tree, probe.split_states(tree, Split(group, len(tree.tokens))), alone, "split")

    _once(inspected, device, f"rows split over {group.size()} ranks", prove)


def _once(inspected: Inspected, device: torch.device, subject: str, prove: Callable[["_Probe"], _Finding]) -> _Finding:
    def run() -> _Finding:
        with probing(inspected.model, device, subject):
            return prove(_Probe(inspected, device))

    return once(inspected.model, (subject, inspected.attention), run)


class _Probe:
    def __init__(self, inspected: Inspected, device: torch.device) -> None:
        self._inspected = inspected
        self._device = device
        self._precision = torch.float32
        tokens = tuple(probe_tokens(inspected.model, _PROMPT + 20))
        self.rows = [tokens[:-8], tokens[:_PROMPT] + tokens[-8:]]

    def states(self, tree: PrefixTree, cache: KVCache | None = None) -> Tensor:
        with packed_attention(self._inspected, tree, cache):
            return self._run(tree.model_inputs(self._device))

    def split_states(self, tree: PrefixTree, split: Split) -> Tensor:
        with packed_attention(self._inspected, tree, split=split):
            return split.joined(self._run(split.own_slice(tree.model_inputs(self._device))))

    def compare(self, tree: PrefixTree, states: Tensor, alone: list[Tensor], how: str) -> None:
        for number, row in enumerate(alone):
            packed = states[(tree.paths[number][tree.cached :] - tree.cached).tolist()]
            self._require_close(packed, row[-len(packed) :].to(packed.device), how)

    def check_padding(self) -> None:
        tokens = self.rows[0]
        ids = torch.tensor([[*tokens, *[0] * _PADDING]], device=self._device)
        mask = (torch.arange(ids.size(1), device=self._device) < len(tokens)).long().unsqueeze(0)
        self._note_precision(ids)
        padded, alone = (
            self._last_values({"input_ids": ids[:, :length], "attention_mask": mask[:, :length]})
            for length in (None, len(tokens))
        )
        self._require_close(padded[-len(tokens) - _PADDING : -_PADDING], alone[-len(tokens) :], "padded")

    def _last_values(self, inputs: dict[str, Tensor]) -> Tensor:
        if not isinstance(self._inspected.head, str):
            return self._run(inputs)
        logits: Tensor = self._inspected.model(**inputs, use_cache=False).logits[0].float()
        return logits.where(logits.abs() < _MASKED_LOGIT, 0)

    def _require_close(self, actual: Tensor, expected: Tensor, how: str) -> None:
        errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
        # In half precision, rounding can send the odd token to another expert.
        error = errors.quantile(0.75)
        if self._precision == torch.float32:
            error = torch.maximum(error, errors.max() / _WORST_OVER_TYPICAL)
        if not error <= _TOLERANCE[self._precision]:
            raise StepAside(f"the model scores a {how} row differently from the same row alone")

    def check_isolation(self) -> None:
        """No gradient may flow from one row to another. Unlike values, that is exact in any precision."""
        tree = PrefixTree([row[-2:] for row in self.rows], share=False)
        inspected = self._inspected
        # Autograd would keep autocast's copy of every weight. ZeRO-3 cannot take this kind of checkpoint.
        lean = nullcontext() if inspected.engine.joint_forward else checkpoints.switched_on(inspected.modules)
        with embedding_gradients(inspected.model) as embeddings, lean, packed_attention(inspected, tree):
            later = self._run(tree.model_inputs(self._device))[2:]
            uneven = torch.arange(later.numel(), device=later.device).view_as(later).sin()
            gradients = torch.autograd.grad(later, embeddings, uneven.to(later.dtype))
        if any(gradient[0, :2].any() for gradient in gradients):
            raise StepAside("the model mixes tokens outside attention (a recurrent or convolutional layer, say)")

    def run_alone(self, row: Tokens) -> Tensor:
        tokens = torch.tensor([row], device=self._device)
        return self._run({"input_ids": tokens, "attention_mask": torch.ones_like(tokens)})

    def _run(self, inputs: dict[str, Tensor]) -> Tensor:
        """The states that reach the head, [tokens, hidden size]."""
        with self._inspected.states_given_to(self._note_precision):
            (states,), _ = self._inspected.model(**inputs, use_cache=False)
        result: Tensor = states[0].float()
        return result

    def _note_precision(self, states: Tensor) -> tuple[Tensor]:
        kind = states.device.type
        dtypes = {parameter.dtype for parameter in self._inspected.model.parameters()}
        if torch.is_autocast_enabled(kind):
            dtypes.add(torch.get_autocast_dtype(kind))
        if kind != "cpu" and _float32_is_reduced():
            dtypes.add(torch.float16)  # TF32 has as many digits.
        self._precision = max(dtypes & _TOLERANCE.keys() | {torch.float32}, key=_TOLERANCE.__getitem__)
        return (states.clone(),)  # FSDP2 warns of a view.


def _float32_is_reduced() -> bool:
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)
