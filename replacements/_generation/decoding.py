"""One call of `generate`. The decoder gets only the rows that need it, and the loop gets logits for all."""

import inspect
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replacements._generation import cache, prefix_caching, replay, sampling, turns, weights
from replacements._generation.decoder_call import DecoderCall, decoder_of, tensors_in
from replacements._generation.parts import KEEP_EVERY_CALL, RUNNER, Part, Parts, Reasons
from replacements._generation.runner import Runner
from replacements._model.compiling import Compilation
from replacements._model.costs import size_of
from replacements._model.inspected import Inspected
from replacements._model.modules import without_adapters
from replacements._model.patch import Forward, around, cudnn_attention_off
from replacements._model.sizes import needs_few_sizes, next_size
from replacements._model.swap import swapped
from replacements._step_aside import StepAside, why_not

# Rows are dropped once this share of them has finished, since that copies the cache.
_FINISHED_SHARE = 1 / 16
# Dropping rows adds operators. That pays once the cache holds this many calls' worth of tokens.
_LARGE_CACHE, _LARGE_CACHE_IF_COMPILED = 4, 1 / 2
# A survey costs the host's time of a few steps, and about this many tokens' arithmetic.
_STEPS_TO_REPAY_A_SURVEY, _TOKENS_OF_A_SURVEY = 12, 100
# One layer is also traced for each new cache, which takes as long as surveying this many.
_LAYERS_TO_TRACE_ONE = 4
_TOO_SMALL = "the batch is too small for that to pay"


@dataclass
class Carryover:
    """What outlives one `generate`."""

    kept: list[turns.Kept] = field(default_factory=list)
    compilation: Compilation = field(default_factory=Compilation)
    usual_steps: float = math.inf
    """The decode steps of a `generate`, so far."""


class Decoding:
    def __init__(
        self, inspected: Inspected, parts: Parts, memory: Carryover, call_cost: float, *, strict: bool = False
    ) -> None:
        """`call_cost` is the host's time for a call, in tokens. `strict` is for probes."""
        self._inspected, self._parts, self._memory = inspected, set(parts), memory
        self._call_cost, self._strict = call_cost, strict
        self.ran: set[Part] = set()
        self.reasons: Reasons = {}
        self.tokens_saved = self.steps = 0
        self.slower_layers: dict[int, str] = {}
        """Those that were not compiled or traced as the others, by their number, and why."""
        self._undo = ExitStack()
        self._outer: dict[str, Any] = {}
        self._cache: Any = None
        self._max_length = self._width = self._length = 0
        self._prompts: list[list[int]] = []
        self._embeddings: list[Tensor | None] = []
        self._ends: dict[int, int] = {}
        """How many tokens each finished row was given."""
        self._running: list[int] = []
        """The rows that the cache holds, in its order."""
        self._chosen: Tensor | None = None
        self._spread: Tensor | None = None
        """For each row of the batch, its place among those that ran. Both are None while all run, in order."""
        self._runner: Runner | None = None
        self._has_drawn = False
        """A token, since the loop last called the model."""

    @contextmanager
    def active(self) -> Iterator[None]:
        base, decoder = without_adapters(self._inspected.model), decoder_of(self._inspected)
        with (
            around({base: self._model, decoder: self._decoder}).applied(),
            sampling.watched(base, self._begin, self._after_token),
        ):
            try:
                with self._undo:
                    if self._parts - KEEP_EVERY_CALL:  # Our calls have shapes that stock's do not.
                        self._undo.enter_context(cudnn_attention_off())
                    yield
            finally:
                device = self._outer["input_ids"].device if Part.GRAPHS in self.ran else None
                self._runner = self._cache = None
                self._outer, self._embeddings = {}, []
                if device is not None:
                    replay.release(device)

    def _off(self, reason: str | None, *parts: Part) -> None:
        if reason:
            self.reasons |= dict.fromkeys(self._parts.intersection(parts), reason)
            self._parts.difference_update(parts)

    @contextmanager
    def _trying(self, part: Part) -> Iterator[None]:
        try:
            yield
        except StepAside as reason:
            if self._strict:
                raise
            self._off(str(reason), part)

    def _begin(self, config: Any, max_length: int, pads_finished_rows: bool) -> None:
        self._max_length, traits = max_length, self._inspected.traits
        self._off(why_not(lambda: sampling.require_plain(config)), *Part)
        self._off(None if pads_finished_rows else "no end token is set", Part.FINISHED_ROWS)
        reshaping = Part.PREFIX_CACHING, Part.TURNS, Part.TRACES, Part.COMPILE, Part.GRAPHS
        self._off(traits.depends_on_longest_row(max_length), Part.FINISHED_ROWS, *reshaping)
        self._off(traits.depends_on_packed_index(max_length), Part.CACHE, *reshaping)

    def _model(self, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        if self._running and not self._has_drawn and DecoderCall(kwargs, {}).cache is not self._cache:
            return self._not_the_loops(forward, *args, **kwargs)
        self._outer, self._has_drawn = kwargs, False
        if not (self._max_length and isinstance(kwargs.get("input_ids"), Tensor)):
            self._off("the model's generate does not use transformers' loop on token ids", *Part)
        is_prefill, output = not self._running, forward(*args, **kwargs)
        if self._spread is not None:
            output["logits"] = output.logits[:, -1:].index_select(0, self._spread.to(output.logits.device))
        if is_prefill and self._chosen is None:
            self._spread = None
        return output

    def _not_the_loops(self, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        """A logits processor calls the model itself, and gets it as it is."""
        if self._runner:
            self._runner.release()
        with swapped("_outer", [(self, {})]):
            return forward(*args, **kwargs)

    def _decoder(self, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        if not (self._parts and self._outer):
            return forward(*args, **kwargs)
        named = dict(zip(inspect.signature(forward).parameters, args, strict=False)) if args else {}
        call = DecoderCall(named | kwargs, self._outer)
        if not self._running:
            return self._prefill(forward, call)
        self._cache = call.cache
        if call.tokens.size(1) > 1:
            return self._prefill_again(forward, call)
        if not self.steps:
            self._before_decoding(forward, call)
        self._choose_rows(call)
        call = call if self._chosen is None else call.rows(self._chosen)
        output = self._step(forward, call)
        self._length += 1
        self.steps += 1
        self.tokens_saved += len(self._outer["input_ids"]) - len(call.tokens)
        return output

    def _step(self, forward: Forward, call: DecoderCall) -> Any:
        while runner := self._runner:
            with self._trying(Part.GRAPHS if runner.captures else Part.CACHE):
                output = runner.step(forward, call, self._length)
                self.ran |= runner.parts_that_ran()
                return output
            runner.release()
            self._runner, runner.captures = runner if runner.captures else None, False
        return forward(**call.arguments)

    def _prefill_again(self, forward: Forward, call: DecoderCall) -> Any:
        """The model has thrown its cache away, as Phi-3 does at its original context length. Every row runs again."""
        if self._runner:
            self._runner.release()
        self._running, self._chosen, self._spread = list(range(len(call.tokens))), None, None
        self._length += 1
        output = forward(**call.arguments)
        self._cache = DecoderCall(dict(output), {}).cache
        return output

    def _prefill(self, forward: Forward, call: DecoderCall) -> Any:
        count, self._width = call.tokens.shape
        self._running, self._length, self._cache = list(range(count)), self._width, call.cache
        self._off(why_not(call.require_known), *set(Part) - KEEP_EVERY_CALL)
        self._give_up_what_cannot_pay(count)
        if Part.TURNS in self._parts:
            self._prepare_to_remember(call)
        if Part.TURNS in self._parts and self._memory.kept and (output := self._next_turn(forward, call)) is not None:
            return output
        self._memory.kept.clear()
        return self._shared_prefill(forward, call)

    def _shared_prefill(self, forward: Forward, call: DecoderCall) -> Any:
        places: dict[int, int] = {}
        contents = map(id, call.contents()) if Part.PREFILL in self._parts else self._running
        spread = [places.setdefault(each, len(places)) for each in contents]
        firsts = cache.with_company(call, np.unique(spread, return_index=True)[1].tolist())
        if (repeats := len(spread) - len(firsts)) > 0:
            call = call.rows(call.tokens.new_tensor(firsts))
            self.ran.add(Part.PREFILL)
            self.tokens_saved += repeats * self._width
        else:
            spread = self._running
        done = None
        if Part.PREFIX_CACHING in self._parts:
            with self._trying(Part.PREFIX_CACHING):
                done = prefix_caching.prefilled(forward, call, self._call_cost)
        if done is not None:
            spread = np.unique(done.rows, return_index=True)[1][spread].tolist()
            self.ran.add(Part.PREFIX_CACHING)
            self.tokens_saved += call.tokens.numel() - done.tokens
        output = forward(**call.arguments) if done is None else done.output
        if spread != self._running:
            self._spread = call.tokens.new_tensor(spread)
            self._cache.reorder_cache(self._spread)
        return output

    def _give_up_what_cannot_pay(self, rows: int) -> None:
        """Each of these parts costs the host some time."""
        tokens = rows * self._max_length  # The most that the batch can grow to.
        large = _LARGE_CACHE_IF_COMPILED if Part.COMPILE in self._parts else _LARGE_CACHE
        shares = {Part.TURNS: 1, Part.FINISHED_ROWS: 1 / large}
        self._off(_TOO_SMALL, *(part for part, share in shares.items() if share * tokens < self._call_cost))
        steps = min(self._max_length - self._width - 1, self._memory.usual_steps)
        extra = _TOKENS_OF_A_SURVEY / self._call_cost + _LAYERS_TO_TRACE_ONE / size_of(self._inspected.model).layers
        is_short = steps < _STEPS_TO_REPAY_A_SURVEY * (1 + extra)
        self._off("the completions are too short for that to pay" if is_short else None, Part.TRACES)

    def _prepare_to_remember(self, call: DecoderCall) -> None:
        self._prompts = call.attended_tokens()
        self._embeddings = [turns.prompt_embeddings(call, at, len(row)) for at, row in enumerate(self._prompts)]

    def _next_turn(self, forward: Forward, call: DecoderCall) -> Any:
        lockstep = self._inspected.engine.joint_forward
        try:
            plan = turns.planned(call, self._prompts, self._memory.kept, self._call_cost, one_call=lockstep)
        except StepAside as reason:  # The turn after this one may go on from it.
            self.reasons[Part.TURNS] = str(reason)
            return None
        if plan.cost >= call.tokens.numel():
            return None
        self._memory.kept.clear()
        done = turns.continued(forward, call, plan)
        self._run_only(done.rows, call.tokens)
        self.ran.add(Part.TURNS)
        self.tokens_saved += call.tokens.numel() - done.tokens
        return done.output

    def _run_only(self, rows: list[int], tokens: Tensor) -> None:
        """A finished row gets another's logits. Its draw is thrown away, and moves the random stream all the same."""
        spread = np.zeros(len(tokens), np.int64)
        spread[rows] = np.arange(len(rows))
        both = torch.as_tensor(np.concatenate([rows, spread]), device=tokens.device)
        self._running, self._chosen, self._spread = rows, both[: len(rows)], both[len(rows) :]

    def _before_decoding(self, forward: Forward, call: DecoderCall) -> None:
        """After the prefill, whose memory has been freed by now."""
        device = call.tokens.device
        self._off(why_not(call.require_known), Part.FINISHED_ROWS, *RUNNER)
        if Part.WEIGHTS in self._parts and (layers := weights.layers_to_cast(self._inspected, device)):
            held = tensors_in(
                [vars(each) for each in getattr(self._cache, "layers", [self._cache]) if each is not None]
            )
            grown = sum(each.nbytes for each in held) * self._max_length / self._length
            with self._trying(Part.WEIGHTS):
                self._undo.enter_context(weights.cast_once(layers, device, len(call.tokens), grown))
                self.ran.add(Part.WEIGHTS)
        if Part.CACHE in self._parts:
            with self._trying(Part.CACHE):
                self._runner = Runner(self._inspected, call, self._max_length - 1, strict=self._strict)
                self._undo.callback(self._runner.release)
        if self._runner is None:
            self._off(self.reasons.get(Part.CACHE), *RUNNER)
            return
        self._runner.captures = Part.GRAPHS in self._parts
        if self._parts & {Part.TRACES, Part.COMPILE}:
            compiles, runner = Part.COMPILE in self._parts, self._runner
            reason = why_not(lambda: runner.survey(forward, call, self._memory.compilation, compiles=compiles))
            self._off(reason, Part.TRACES, Part.COMPILE)
            self.reasons |= {Part.COMPILE: reason} if reason else {}  # However long the run may be.
            self.slower_layers = runner.layers.reasons if runner.layers else {}

    def _choose_rows(self, call: DecoderCall) -> None:
        """Drops finished rows, but for those that fill the batch up to one of its sizes."""
        # A rank that is done goes on calling its sharded model. A compiled layer takes two rows or more.
        fewest, count = 2 if Part.COMPILE in self._parts else 1, len(self._running)
        ended = self._ends if Part.FINISHED_ROWS in self._parts else ()
        if not ended and count >= fewest:
            return
        order = sorted(range(count), key=lambda at: self._running[at] in ended)
        size = max(sum(row not in ended for row in self._running), fewest)
        if needs_few_sizes(call.tokens.device) or Part.GRAPHS in self._parts:
            size = next_size(size)
        if size <= (1 - _FINISHED_SHARE) * count or count < fewest:
            if self._runner:
                self._runner.release()
            staying = (order * fewest)[:size]
            self._cache.reorder_cache(call.tokens.new_tensor(staying))
            self._run_only([self._running[at] for at in staying], call.tokens)
            self.ran |= {Part.FINISHED_ROWS} if size < count else set()

    def _after_token(self, sequences: Tensor, done: Tensor) -> None:
        self._has_drawn = True
        if not (self._running and self._parts & {Part.FINISHED_ROWS, Part.TURNS}):
            return
        # transformers is about to wait for `done` itself, except on mps.
        finished = [row for row, is_done in enumerate(done.tolist()) if is_done and row not in self._ends]
        self._ends |= dict.fromkeys(finished, sequences.size(1) - self._width)
        all_done = len(self._ends) == len(sequences)
        if finished and Part.TURNS in self._parts:
            with self._trying(Part.TURNS):
                self._keep(finished, sequences, as_views=all_done and not self._inspected.engine.joint_forward)

    def _keep(self, rows: list[int], sequences: Tensor, *, as_views: bool) -> None:
        """At once: a recurrent state would go on to take in the padding."""
        cache.require_known_layers(self._cache)
        if self._runner:
            self._runner.settle()
        places = {row: at for at, row in enumerate(self._running)}
        for row, seen in zip(rows, sequences[rows, self._width : -1].tolist(), strict=True):
            layers = turns.row_of(self._cache, places[row], as_views=as_views)
            self._memory.kept.append(turns.Kept(np.array(self._prompts[row] + seen), self._embeddings[row], layers))
