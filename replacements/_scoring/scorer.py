"""Carries out a plan: which rows run together, with or without a gradient, against which records."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from patcher import _status
from replacements._model.swap import own_buffers
from replacements._packing.record import Record
from replacements._packing.rows import Row, Tokens
from replacements._packing.shelf import Shelf, Upcoming
from replacements._passes.batch import Batch
from replacements._passes.model_pass import ModelPass, PassResult, feed_without_scores
from replacements._passes.packed import packed_feed, recording_feed
from replacements._passes.padded import padded_feed
from replacements._passes.router_loss import router_loss
from replacements._reporting import savings
from replacements._scoring.lockstep import Lockstep
from replacements._scoring.memory import free_memory, keep_freed_host_memory
from replacements._scoring.plan import Plan

# A recorded element takes up to 4 bytes, and its gradient 4 more.
_BYTES_PER_ELEMENT = 8
_SHARE_OF_FREE_MEMORY = 0.5


class Scored(NamedTuple):
    logprobs: Tensor
    entropy: Tensor
    router_loss: Tensor | None


class Scorer:
    def __init__(self, model_pass: ModelPass, batch: Batch, plan: Plan) -> None:
        self._pass = model_pass
        self._batch = batch
        self._plan = plan
        self._device = batch.input_ids.device
        if self._device.type == "cpu":
            keep_freed_host_memory()

    def run(self, batch_size: int) -> Scored:
        """Never more rows in one model call than `batch_size`."""
        savings.scored(self._batch.input_ids)
        count = len(self._batch.input_ids)
        chunks = [list(range(start, min(start + batch_size, count))) for start in range(0, count, batch_size)]
        if self._pass.inspected.engine.joint_forward:
            # No shelf: recording a prompt is a model call that other ranks would not make.
            score = partial(self._score, shelf=None, upcoming=[])
            results = list(map(Lockstep(self._batch, self._plan.idle, score, self._zero_gradient).run, chunks))
        else:
            results = list(map(self._train, chunks) if torch.is_grad_enabled() else self._evaluate(chunks))
        flat = [result for of_chunk in results for result in of_chunk]
        balance = None
        if self._pass.with_router_loss:
            balance = torch.stack([router_loss(self._pass.inspected.model, of_chunk) for of_chunk in results]).mean()
        return Scored(self._spread(flat, "logprobs"), self._spread(flat, "entropy"), balance)

    def _spread(self, results: list[PassResult], field: str) -> Tensor:
        """Back to TRL's [batch, completion], with 0 wherever nothing was scored."""
        count, width = len(self._batch.input_ids), self._batch.completion_width
        flat = torch.zeros(count * width, dtype=torch.float32, device=self._device)
        if results:
            values = torch.cat([getattr(result, field).to(self._device) for result in results])
            flat = flat.index_copy(0, torch.cat([result.destinations for result in results]), values)
        return flat.view(count, width)

    def _evaluate(self, chunks: list[list[int]]) -> Iterator[list[PassResult]]:
        shelf, prompts = Shelf(), [self._prompts(chunk) for chunk in chunks]
        for done, chunk in enumerate(chunks, start=1):
            yield self._score(chunk, shelf, prompts[done:])
            shelf.settle(keep_for=next(iter(prompts[done:]), ()))

    def _train(self, chunk: list[int]) -> list[PassResult]:
        trained = [number for number in chunk if not self._plan.idle[number]]
        idle = [number for number in chunk if self._plan.idle[number]]
        savings.skipped(len(idle))
        window = self._plan.window
        # A record's gradient lands after this micro-step's backward pass, which must then be a local one.
        shelf = window.shelf if window and not window.reduces_gradients() else None
        upcoming = list(window.upcoming()) if window else []
        next_prompts = {*self._prompts(idle), *(upcoming[0] if upcoming else ())}
        results = self._score(trained, shelf, [next_prompts, *upcoming[1:]]) or [self._zero_gradient()]
        with torch.no_grad():
            return results + self._score(idle, shelf, upcoming)

    def _score(self, numbers: list[int], shelf: Shelf | None, upcoming: Upcoming) -> list[PassResult]:
        """One model call, or none if there is nothing to run."""
        if self._plan.rows is None:
            keep_padding = self._plan.keep_padding
            return [self._pass.run(padded_feed(self._batch, numbers, keep_padding=keep_padding))] if numbers else []
        rows = self._rows(numbers)
        if not rows:
            return []
        share = self._plan.record_elements is not None
        records: dict[Tokens, Record | None] = {}
        if share and shelf is not None:
            records = {prompt: shelf.record_for(prompt, upcoming, self._fill) for prompt in self._prompts(numbers)}
        width, every_token = self._batch.completion_width, self._pass.with_router_loss
        feed = packed_feed(
            self._pass.inspected, rows, records, width, self._device, share=share, every_token=every_token
        )
        return [self._pass.run(feed)]

    def _rows(self, numbers: list[int]) -> list[Row]:
        """Those that have to run. The router's loss counts even the prompt of a row with nothing to score."""
        rows = [self._plan.rows[number] for number in numbers] if self._plan.rows else []
        return [row for row in rows if (row.prompt if self._pass.with_router_loss else row.completion)]

    def _prompts(self, numbers: list[int]) -> list[Tokens]:
        return sorted({row.prompt for row in self._rows(numbers)})

    def _fill(self, record: Record, parent: Record | None) -> bool:
        size = len(record.tokens) * (self._plan.record_elements or 0) * _BYTES_PER_ELEMENT
        if size > _SHARE_OF_FREE_MEMORY * free_memory(self._device):
            _status.report_on("sharing", "within a micro-batch only: a prompt's record would not fit in memory")
            return False
        self._run_recording(record, parent)
        return True

    def _run_recording(self, record: Record, parent: Record | None) -> None:
        inspected = self._pass.inspected
        with own_buffers(inspected.modules if inspected.wrapped is not inspected.model else ()):
            self._pass.run(recording_feed(inspected, record, parent, self._device), reduce_gradients=False)

    def _zero_gradient(self) -> PassResult:
        """Stands for a micro-batch with nothing to train.

        TRL would leave a gradient of zero, which an optimizer tells from none, and other processes would wait for
        this one. Where either matters, two tokens run, and their backward pass brings the zeros.
        """
        window, inspected = self._plan.window, self._pass.inspected
        if window is not None and inspected.wrapped is inspected.model:
            last = window.trainer.accelerator.sync_gradients
            if not last or any(parameter.grad is not None for parameter in inspected.model.parameters()):
                nothing = torch.zeros(0, device=self._device, requires_grad=True)
                return PassResult(nothing, nothing, nothing.long(), nothing)
        tokens = self._batch.input_ids[:1, -2:]
        return self._pass.run(feed_without_scores({"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}))
