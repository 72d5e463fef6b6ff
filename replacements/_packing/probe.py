"""Proves, on a few tokens, that a model gives padded, packed and shared rows what it gives each row alone."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from replacements._model.inspected import Inspected
from replacements._model.swap import probe_tokens, probing, with_gradient
from replacements._packing.attention import packed_attention
from replacements._packing.layout import Layout, Strand
from replacements._packing.record import Record
from replacements._packing.split import Split
from replacements._step_aside import StepAside

_PROMPT = 5
_PADDING = 6
_MASKED_LOGIT = 1e4
# The typical relative error of a token's state. A wrong position or mask gives far more.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 8e-2}
# A trained model magnifies rounding at the odd token: SmolLM2 reaches 1.2e-4 where its median is 1e-6.
_WORST_OVER_TYPICAL = 10


def prove_padding(inspected: Inspected, device: torch.device) -> None:
    """Raises StepAside if padding after a row changes its result."""
    with probing(inspected.model, device, "padded rows"):
        _Probe(inspected, device).check_padding()


def prove_packing(inspected: Inspected, device: torch.device) -> list[Tensor]:
    """Raises StepAside if packing changes a row's result. Returns the states of the probe's rows, run alone."""
    with probing(inspected.model, device, "packed rows"):
        probe = _Probe(inspected, device)
        alone = [probe.run_alone(strand) for strand in probe.strands]
        layout = Layout(probe.strands, share=False)
        probe.check_isolation()
        probe.compare(layout, probe.states(layout), alone, "packed")
        return alone


def prove_sharing(inspected: Inspected, device: torch.device, alone: list[Tensor]) -> int:
    """Likewise for a prompt that is part recorded, part shared. Returns a record's elements for each token."""
    with probing(inspected.model, device, "shared rows"):
        probe = _Probe(inspected, device)
        record = Record(probe.strands[0].tokens[: _PROMPT - 2], trains=False)
        probe.states(Layout([Strand(record.tokens, _PROMPT)], share=False), record)
        layout = Layout([strand._replace(record=record) for strand in probe.strands], share=True)
        probe.compare(layout, probe.states(layout), alone, "shared")
        return record.elements() // len(record.tokens)


def prove_splitting(inspected: Inspected, device: torch.device, alone: list[Tensor], group: dist.ProcessGroup) -> None:
    """Likewise for a packed row of which each rank of `group` runs one slice."""
    with probing(inspected.model, device, "split rows"):
        probe = _Probe(inspected, device)
        layout = Layout(probe.strands, share=False)
        probe.compare(layout, probe.split_states(layout, Split(group, len(layout.tokens))), alone, "split")


class _Probe:
    def __init__(self, inspected: Inspected, device: torch.device) -> None:
        self._inspected = inspected
        self._device = device
        self._precision = torch.float32
        tokens = tuple(probe_tokens(inspected.model, _PROMPT + 20))
        prompt, completions = tokens[:_PROMPT], (tokens[_PROMPT:-8], tokens[-8:])
        self.strands = [Strand(prompt + completion, _PROMPT) for completion in completions]

    def states(self, layout: Layout, recording: Record | None = None) -> Tensor:
        with packed_attention(self._inspected, layout, recording):
            return self._run(layout.model_inputs(self._device))

    def split_states(self, layout: Layout, split: Split) -> Tensor:
        with packed_attention(self._inspected, layout, split=split):
            return split.joined(self._run(split.own_slice(layout.model_inputs(self._device))))

    def compare(self, layout: Layout, states: Tensor, alone: list[Tensor], how: str) -> None:
        for number, row in enumerate(alone):
            packed = states[layout.packed_indices(number)]
            expected = row[-len(packed) :].to(packed.device)
            self._require_close(packed, expected, how)

    def check_padding(self) -> None:
        tokens = self.strands[0].tokens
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
        layout = Layout([Strand(strand.tokens[-2:], 1) for strand in self.strands], share=False)
        nudges = []

        def nudge(module: Any, arguments: Any, embeddings: Tensor) -> Tensor:
            nudges.append(torch.zeros_like(embeddings, requires_grad=True))
            return embeddings + nudges[-1]

        model: Any = self._inspected.model
        with with_gradient(), model.get_input_embeddings().register_forward_hook(nudge):
            later = self.states(layout)[layout.segments[0].length :]
            uneven = torch.arange(later.numel(), device=later.device).view_as(later).sin()
            gradients = torch.autograd.grad(later, nudges, uneven.to(later.dtype))
        if any(gradient[0, : layout.segments[0].length].any() for gradient in gradients):
            raise StepAside("the model mixes tokens outside attention (a recurrent or convolutional layer, say)")

    def run_alone(self, strand: Strand) -> Tensor:
        tokens = torch.tensor([strand.tokens], device=self._device)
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
