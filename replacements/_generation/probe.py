"""Proves each part on the user's own model: `generate` runs with and without it, on tokens that we force."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from replacements._distributed.agreement import agreed
from replacements._generation import replay, runner
from replacements._generation.decoding import Carryover, Decoding
from replacements._generation.parts import KEEP_EVERY_CALL, RUNNER, Part, Parts, Reasons
from replacements._generation.sampling import without_bound_arguments
from replacements._generation.state_probe import checking_states
from replacements._model import dropout
from replacements._model.compiling import require_compiler_for
from replacements._model.inspected import Inspected
from replacements._model.modules import without_adapters
from replacements._model.precision import noting_precision
from replacements._model.random_streams import RandomStreams
from replacements._probes.harness import probe_tokens, probing
from replacements._probes.noise import changed_statistic, statistics_of
from replacements._probes.tolerance import GROSS, TIMES_OWN_NOISE, TOLERANCE, logit_errors, typical
from replacements._step_aside import StepAside, require, step_aside_if, why_not

# Two rows have one prompt, and all but the second are padded. Half of them end early, one after the other.
_PROMPTS, _PROMPT_LENGTHS, _COMPLETION_LENGTHS = (0, 1, 0, 2), (4, 8, 3), (2, 10, 4, 10)
# These tokens come before each prompt. The two short prompts then share a call, and the long one has its own.
_SHARED_PREFIX = 5
# Three rows go on, in another order and with other padding. At this cost of a call, two of them share one.
_TOOL_RESULTS, _CALL_COST = {2: 4, 0: 3, 3: 1}, 1.5
_NOISE = "the model draws random numbers outside its adapters' dropout, and would draw others for other rows"
_KEPT_NOISE = "the adapters' dropout draws anew for the earlier turns"

_Rows = list[list[int]]


class _Run(NamedTuple):
    logits: list[Tensor]
    """For each row of each turn, those that its tokens were drawn from."""
    precision: torch.dtype
    why_calls_stay: str | None


def reasons_against(inspected: Inspected, device: torch.device, wanted: Parts) -> Reasons:
    """Those of the `wanted` parts that must stay off. Raises StepAside if all must."""
    # Kept keys would carry the very noise that the earlier turn's tokens were drawn under.
    is_noisy = Part.TURNS in wanted and any(each.training for each in dropout.in_adapters(inspected.modules))
    with_turns = Part.TURNS in wanted and not is_noisy
    probe = inspected.findings.once(("generation", with_turns), lambda: _Probe.verdicts(inspected, device, with_turns))
    reasons = ({Part.TURNS: _KEPT_NOISE} if is_noisy else {}) | probe
    if reason := reasons.get(Part.CACHE) or why_not(lambda: runner.require_resident_weights(inspected)):
        reasons = dict.fromkeys(RUNNER - {Part.CACHE}, reason) | reasons
    # The survey runs other rows than the batch's. What it finds is compared with each layer on the real batch.
    if reason := reasons.get(Part.FINISHED_ROWS):
        reasons = dict.fromkeys((Part.TRACES, Part.COMPILE), reason) | reasons
    if reason := why_not(lambda: require_compiler_for(device)):
        reasons.setdefault(Part.COMPILE, reason)
    if Part.GRAPHS in wanted and Part.GRAPHS not in reasons:
        others = frozenset(_eager_parts(with_turns) - reasons.keys())

        def prove() -> None:
            replay.require_graphs_on(device)
            _Probe(inspected, device, with_turns).require_same(others | {Part.GRAPHS}, Part.GRAPHS)

        if reason := why_not(lambda: inspected.findings.once(("graphs", with_turns), prove)):
            reasons[Part.GRAPHS] = reason
    return {part: reason for part, reason in reasons.items() if part in wanted}


def _eager_parts(with_turns: bool) -> Parts:
    return frozenset(
        {
            *KEEP_EVERY_CALL,
            Part.CACHE,
            Part.PREFILL,
            Part.PREFIX_CACHING,
            Part.FINISHED_ROWS,
            *[Part.TURNS] * with_turns,
        }
    )


class _Probe:
    def __init__(self, inspected: Inspected, device: torch.device, with_turns: bool) -> None:
        self._inspected, self._device = inspected, device
        # Few distinct tokens may exist, so the end token and the padding are kept out of the rows.
        self._end, self._pad, *others = probe_tokens(inspected.model, 128)
        tokens = iter(each for each in others if each not in (self._end, self._pad))

        def text(length: int) -> list[int]:
            return [next(tokens, self._pad) for _ in range(length)]

        common = text(_SHARED_PREFIX)
        starts = [common + text(length) for length in _PROMPT_LENGTHS]
        prompts, completions = [starts[at] for at in _PROMPTS], [[*text(n - 1), self._end] for n in _COMPLETION_LENGTHS]
        self._turns = [(prompts, completions)]
        if with_turns:
            conversations = [prompts[row] + completions[row] + text(length) for row, length in _TOOL_RESULTS.items()]
            self._turns.append((conversations, [[*text(2), self._end] for _ in conversations]))
        self._stock = self._generate(None)
        unpadded = self._scored_alone(prompts[1], completions[1])
        own_noise = min(TIMES_OWN_NOISE * self._gaps([self._stock.logits[1]], [unpadded])[0], GROSS)
        is_half = self._stock.precision != torch.float32
        self._tolerance = max(TOLERANCE[self._stock.precision].output, own_noise if is_half or own_noise < 1e-2 else 0)

    @classmethod
    def verdicts(cls, inspected: Inspected, device: torch.device, with_turns: bool) -> Reasons:
        probe, parts, reasons = cls(inspected, device, with_turns), _eager_parts(with_turns), Reasons()

        def failure(check: Callable[[], object]) -> str | None:
            return why_not(lambda: agreed(inspected.engine, check))

        if reason := failure(lambda: step_aside_if(probe._stock.why_calls_stay)):
            reasons, parts = dict.fromkeys(set(Part) - KEEP_EVERY_CALL, reason), KEEP_EVERY_CALL
        if inspected.engine.joint_forward:
            reasons[Part.PREFIX_CACHING], parts = "ranks have to make the same calls", parts - {Part.PREFIX_CACHING}
        if Part.CACHE in parts and (reason := failure(lambda: runner.require_static(inspected))):
            reasons[Part.CACHE], parts = reason, parts - {Part.CACHE}
        if failure(lambda: probe.require_same(parts, *parts - KEEP_EVERY_CALL)):
            for part in (each for each in Part if each in parts):  # In one order on all ranks.
                if reason := failure(lambda: probe.require_same(frozenset({part}), part)):  # noqa: B023
                    reasons[part] = reason
            agreed(inspected.engine, lambda: probe.require_same(parts.difference(reasons)))
        return reasons

    def require_same(self, parts: Parts, *must_run: Part) -> None:
        memory, decodings = Carryover(), []

        def decoding() -> Decoding:
            decodings.append(Decoding(self._inspected, parts, memory, _CALL_COST, strict=True))
            return decodings[-1]

        with checking_states(self._inspected, self._device):
            gaps = self._gaps(self._generate(decoding).logits, self._stock.logits)
        for part in set(must_run) - {Part.WEIGHTS}.union(*(each.ran for each in decodings)):
            reasons = (each.reasons[part] for each in decodings if part in each.reasons)
            raise StepAside(next(reasons, "the model's generate does not reach its decoder as we expect"))
        require(max(gaps) <= self._tolerance, "it changes the model's logits")

    def _gaps(self, actual: list[Tensor], expected: list[Tensor]) -> list[float]:
        pairs = zip(actual, expected, strict=True)
        return [typical(logit_errors(*pair), self._stock.precision) for pair in pairs]

    def _padded(self, rows: _Rows, *, left: bool) -> dict[str, Tensor]:
        width = max(map(len, rows))

        def table(values: _Rows, filler: int) -> Tensor:
            padded = [[filler] * (width - len(row)) * left + row + [filler] * width for row in values]
            return torch.tensor([row[:width] for row in padded], device=self._device)

        return {"input_ids": table(rows, self._pad), "attention_mask": table([[1] * len(row) for row in rows], 0)}

    def _scored_alone(self, prompt: list[int], completion: list[int]) -> Tensor:
        """In the precision of `generate`, which passes by accelerate's autocast if there are adapters."""
        model, inputs = self._inspected.model, self._padded([prompt + completion], left=False)
        with probing(model, self._device, "a short batch"):
            caller = model if self._inspected.engine.joint_forward else without_adapters(model)
            logits: Tensor = caller(**inputs, use_cache=False).logits.float()
        return logits[0, len(prompt) - 1 : -1]

    def _generate(self, decoding: Callable[[], Decoding] | None) -> _Run:
        from transformers import GenerationConfig, LogitsProcessorList

        model: Any = self._inspected.model
        base, modules, device = without_adapters(model), self._inspected.modules, self._device
        statistics, logits, drew = statistics_of(modules), list[Tensor](), list[bool]()
        quiet = dropout.in_adapters(modules)
        with probing(model, device, "a short generate", keep_mode=True, quiet=quiet), ExitStack() as hooks:
            steps, streams = list[Tensor](), list[RandomStreams]()

            def note(module: Any, arguments: Any, output: Any) -> None:
                steps.append(output.logits[:, -1].float().clone())
                drew.append(streams.pop().have_moved())

            hooks.enter_context(without_bound_arguments(model))
            hooks.enter_context(base.register_forward_pre_hook(lambda *_: streams.append(RandomStreams(device))))
            hooks.enter_context(base.register_forward_hook(note))
            precision = hooks.enter_context(noting_precision(model, modules))
            for prompts, completions in self._turns:
                forced, inputs = self._padded(completions, left=False)["input_ids"], self._padded(prompts, left=True)

                def force(sequences: Tensor, scores: Tensor, forced: Tensor = forced) -> Tensor:
                    return torch.full_like(scores, -torch.inf).scatter(1, forced[:, len(steps) - 1, None], 0)

                ends = {"eos_token_id": self._end, "pad_token_id": self._pad, "max_new_tokens": forced.size(1)}
                config = GenerationConfig(do_sample=True, num_beams=1, use_cache=True, disable_compile=True, **ends)
                steps.clear()
                with decoding().active() if decoding else ExitStack():
                    model.generate(**inputs, generation_config=config, logits_processor=LogitsProcessorList([force]))
                logits += [row[: len(own)] for row, own in zip(torch.stack(steps, 1), completions, strict=True)]
            reason = _NOISE if any(drew) else changed_statistic(statistics)
        return _Run(logits, precision(), reason)
