"""One call of `generate`. The decoder gets only the rows that need it, and the loop gets logits for all."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replacements._generation import adapters, cache, common_start, graphs, replay, sampling, turns, weights
from replacements._generation.decoder_call import DecoderCall, decoder_of, tensors_in
from replacements._generation.parts import KEEP_EVERY_CALL, Part, Parts, Reasons
from replacements._model.inspected import Inspected, without_adapters
from replacements._model.swap import swapped
from replacements._scoring.samples import Samples
from replacements._step_aside import StepAside, why_not

# Rows are dropped once this share of them has finished. That copies the cache, or under graphs needs a new capture.
_FINISHED_SHARE, _FINISHED_SHARE_UNDER_GRAPHS = 1 / 16, 1 / 2
# The share of tokens that a typical step generates in rows without a gradient.
_IDLE_SHARE = 1 / 4
# Writing in place and dropping rows add operators. That pays once the cache holds this many calls' worth of tokens.
_LARGE_CACHE = 4
_TOO_SMALL = "the batch is too small for that to pay"
_Forward = Callable[..., Any]


@dataclass
class Carryover:
    """What outlives one `generate`."""

    kept: list[turns.Kept] = field(default_factory=list)
    samples: Samples | None = None


class Decoding:
    def __init__(
        self, inspected: Inspected, parts: Parts, memory: Carryover, call_cost: float, *, strict: bool = False
    ) -> None:
        """`call_cost` is the host's time for a call, in tokens. `strict` is for probes."""
        self._inspected, self._parts, self._memory = inspected, set(parts), memory
        self._call_cost, self._strict = call_cost, strict
        self.ran: set[Part] = set()
        self.reasons: Reasons = {}
        self.tokens_saved = 0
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
        self._logits: Tensor | None = None
        self._graph: graphs.Graph | None = None
        self._has_tried_a_graph = False

    @contextmanager
    def active(self) -> Iterator[None]:
        base, decoder = without_adapters(self._inspected.model), decoder_of(self._inspected)
        forwards = [(base, _around(base.forward, self._model)), (decoder, _around(decoder.forward, self._decoder))]
        with swapped("forward", forwards), sampling.watched(base, self._begin, self._after_token):
            try:
                with self._undo:
                    yield
            finally:
                device = self._outer["input_ids"].device if self._has_tried_a_graph else None
                self._graph = self._cache = self._logits = None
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
        reshaping = Part.COMMON_START, Part.TURNS, Part.SCORES, Part.GRAPHS
        self._off(traits.depends_on_longest_row(max_length), Part.FINISHED_ROWS, *reshaping)
        self._off(traits.depends_on_packed_index(max_length), *reshaping)

    def _model(self, forward: _Forward, *args: Any, **kwargs: Any) -> Any:
        self._outer = kwargs
        if not (self._max_length and isinstance(kwargs.get("input_ids"), Tensor)):
            self._off("the model's generate does not use transformers' loop on token ids", *Part)
        is_prefill, output = not self._running, forward(*args, **kwargs)
        if self._spread is not None:
            output["logits"] = output.logits[:, -1:].index_select(0, self._spread.to(output.logits.device))
        if is_prefill and self._chosen is None:
            self._spread = None
        self._logits = output.logits if Part.SCORES in self._parts else None
        return output

    def _decoder(self, forward: _Forward, *args: Any, **kwargs: Any) -> Any:
        if not (self._parts and self._outer):
            return forward(*args, **kwargs)
        named = dict(zip(inspect.signature(forward).parameters, args, strict=False)) if args else {}
        call = DecoderCall(named | kwargs, self._outer)
        if not self._running:
            return self._prefill(forward, call)
        if self._length == self._width:
            self._before_decoding(call)
        self._drop_finished_rows(call)
        call = call if self._chosen is None else call.rows(self._chosen)
        output = self._replayed(forward, call) if Part.GRAPHS in self._parts else None
        self._length += 1
        self.tokens_saved += (len(self._outer["input_ids"]) - len(call.tokens)) * call.tokens.size(1)
        return forward(**call.arguments) if output is None else output

    def _prefill(self, forward: _Forward, call: DecoderCall) -> Any:
        count, self._width = call.tokens.shape
        self._running, self._length, self._cache = list(range(count)), self._width, call.cache
        self._off(why_not(call.require_known), *set(Part) - KEEP_EVERY_CALL)
        self._give_up_what_cannot_pay(count * self._max_length)
        if self._parts & {Part.TURNS, Part.SCORES}:
            self._prepare_to_remember(call)
        if Part.TURNS in self._parts and self._memory.kept and (output := self._next_turn(forward, call)) is not None:
            return output
        self._memory.kept.clear()
        return self._shared_prefill(forward, call)

    def _shared_prefill(self, forward: _Forward, call: DecoderCall) -> Any:
        places: dict[int, int] = {}
        contents = map(id, call.contents()) if Part.PREFILL in self._parts else self._running
        spread = [places.setdefault(each, len(places)) for each in contents]
        if repeats := len(spread) - len(places):
            call = call.rows(call.tokens.new_tensor([spread.index(at) for at in places.values()]))
            self.ran.add(Part.PREFILL)
            self.tokens_saved += repeats * self._width
        done = None
        if Part.COMMON_START in self._parts:
            with self._trying(Part.COMMON_START):
                done = common_start.prefilled(forward, call, self._call_cost)
        if done is not None:
            spread = [done.rows.index(at) for at in spread]
            self.ran.add(Part.COMMON_START)
            self.tokens_saved += call.tokens.numel() - done.tokens
        output = forward(**call.arguments) if done is None else done.output
        if spread != self._running:
            self._spread = call.tokens.new_tensor(spread)
            self._cache.reorder_cache(self._spread)
        return output

    def _give_up_what_cannot_pay(self, tokens: int) -> None:
        """Each of these parts costs the host some time. `tokens` is the most that the batch can grow to."""
        shares = {Part.TURNS: 1, Part.SCORES: _IDLE_SHARE} | dict.fromkeys(
            (Part.CACHE, Part.FINISHED_ROWS), 1 / _LARGE_CACHE
        )
        self._off(_TOO_SMALL, *(part for part, share in shares.items() if share * tokens < self._call_cost))

    def _prepare_to_remember(self, call: DecoderCall) -> None:
        self._prompts = call.attended_tokens()
        if Part.TURNS in self._parts:
            self._embeddings = [turns.prompt_embeddings(call, at, len(row)) for at, row in enumerate(self._prompts)]

    def _next_turn(self, forward: _Forward, call: DecoderCall) -> Any:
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

    def _before_decoding(self, call: DecoderCall) -> None:
        """After the prefill, whose memory has been freed by now."""
        device = call.tokens.device
        reason = why_not(call.require_known) or (
            None if call.tokens.size(1) == 1 else "the model decodes without its cache"
        )
        self._off(reason, Part.FINISHED_ROWS, Part.GRAPHS)
        if Part.ADAPTERS in self._parts and (calls := adapters.plain_lora_layers(self._inspected.modules)):
            with self._trying(Part.ADAPTERS):
                self._undo.enter_context(adapters.called_directly(calls))
                self.ran.add(Part.ADAPTERS)
        if Part.CACHE in self._parts:
            with self._trying(Part.CACHE):
                dtype = cache.stored_dtype(self._inspected.attention, device)
                self._undo.enter_context(cache.written_in_place(self._cache, dtype, self._max_length - self._length))
                self.ran.add(Part.CACHE)
        if Part.WEIGHTS in self._parts and (layers := weights.layers_to_cast(self._inspected, device)):
            held = tensors_in(
                [vars(each) for each in getattr(self._cache, "layers", [self._cache]) if each is not None]
            )
            grown = sum(each.nbytes for each in held) * self._max_length / self._length
            with self._trying(Part.WEIGHTS):
                self._undo.enter_context(weights.cast_once(layers, device, grown))
                self.ran.add(Part.WEIGHTS)

    def _drop_finished_rows(self, call: DecoderCall) -> None:
        if Part.FINISHED_ROWS not in self._parts or not self._ends:
            return
        # A rank that is done goes on calling its sharded model, so one row always stays.
        staying = [at for at, row in enumerate(self._running) if row not in self._ends] or [0]
        share = _FINISHED_SHARE_UNDER_GRAPHS if self._graph and not self._graph.is_full else _FINISHED_SHARE
        if len(staying) <= (1 - share) * len(self._running):
            self._end_graph()
            self._cache.reorder_cache(call.tokens.new_tensor(staying))
            self._run_only([self._running[at] for at in staying], call.tokens)
            self.ran.add(Part.FINISHED_ROWS)

    def _replayed(self, forward: _Forward, call: DecoderCall) -> Any:
        """None if the step has to run eagerly."""
        if self._graph and self._graph.is_full:
            self._end_graph()
        remaining = self._max_length - 1 - self._length
        with self._trying(Part.GRAPHS):
            if self._graph is None and remaining >= graphs.FEWEST_STEPS:
                attention, self._has_tried_a_graph = self._inspected.attention, True
                self._graph = graphs.Graph(forward, call, attention, self._length, remaining, strict=self._strict)
            output = self._graph(call) if self._graph else None
            self.ran |= {Part.GRAPHS} if self._graph and self._graph.is_replaying else set()
            return output
        self._end_graph()
        return None

    def _end_graph(self) -> None:
        if self._graph:
            self._graph.settle()
            self._graph = None

    def _after_token(self, sequences: Tensor, done: Tensor) -> None:
        if not (self._running and self._parts & {Part.FINISHED_ROWS, Part.TURNS, Part.SCORES}):
            return
        samples = self._memory.samples if Part.SCORES in self._parts else None
        if samples is not None and self._logits is not None:
            samples.add_step(self._logits[:, -1], sequences[:, -1])
            self._logits = None
        # transformers is about to wait for `done` itself, except on mps.
        finished = [row for row, is_done in enumerate(done.tolist()) if is_done and row not in self._ends]
        self._ends |= dict.fromkeys(finished, sequences.size(1) - self._width)
        all_done = len(self._ends) == len(sequences)
        if finished and Part.TURNS in self._parts:
            with self._trying(Part.TURNS):
                self._keep(finished, sequences, as_views=all_done and not self._inspected.engine.joint_forward)
        if finished and all_done and samples is not None:
            completions = [row[: self._ends[at]] for at, row in enumerate(sequences[:, self._width :].tolist())]
            samples.finish(self._prompts, completions)
            self.ran.add(Part.SCORES)

    def _keep(self, rows: list[int], sequences: Tensor, *, as_views: bool) -> None:
        """At once: a recurrent state would go on to take in the padding."""
        cache.require_known_layers(self._cache)
        if self._graph:
            self._graph.settle()
        for row, seen in zip(rows, sequences[rows, self._width : -1].tolist(), strict=True):
            layers = turns.row_of(self._cache, self._running.index(row), as_views=as_views)
            self._memory.kept.append(turns.Kept(np.array(self._prompts[row] + seen), self._embeddings[row], layers))


def _around(forward: _Forward, wrapper: _Forward) -> _Forward:
    """`generate` reads the signature, to know which arguments the model takes."""

    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(forward, *args, **kwargs)

    return functools.wraps(forward)(replacement)
