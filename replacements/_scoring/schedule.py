"""Rows and a budget in, model calls out. No model, tensor or trainer is in sight."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple

from replacements._layouts.prefix_tree import Tokens, TreeSize

# A token with a gradient costs about three without one.
TRAINING_COST = 3
# With sharded weights a second call gathers them once more, which a smaller saving would not pay for.
_LOCKSTEP_SAVING = 0.1
# Past the point where the host's time matters, a micro-batch is merged only if it reuses this share of its tokens.
_WORTHWHILE_REUSE = 0.25
# A reused token does not run, but attention copies its keys and values. That takes about this share of its memory.
_REUSED_TOKEN_MEMORY = 1 / 8
# Where some modules need whole rows, a reused token or padding still takes about this share of a token's arithmetic.
_WHOLE_ROWS_WORK = 1 / 4
# Moving tokens between layouts adds operators to each layer. It has to save this many times the call's host cost.
_WORTHWHILE_MOVES = 1.5


class Row(NamedTuple):
    number: int
    """Its place in the padded batch."""
    tokens: Tokens
    """Those that have to run. A completion's last token predicts nothing, so it is usually not among them.

    In a row with pictures the first is a negative number, which stands for its whole prompt and those pictures.
    """
    prompt_length: int
    targets: Tokens
    trains: bool = True
    pictures: int = 0
    """Equal for rows with the same pictures, and 0 for a row without."""
    pixels: int = 0
    fingerprint: int = 0
    """Of its pictures, for other ranks."""

    @property
    def prompt(self) -> Tokens:
        return self.tokens[: self.prompt_length]


class Budget(NamedTuple):
    """Limits on one merged call, in tokens."""

    tokens: float = math.inf
    memory: float = math.inf
    saturation: float = math.inf
    """From here on, the host's time is a small share of the call's."""
    pixels: float = math.inf
    """Those that the vision tower gets."""


class Policy(NamedTuple):
    layout: Literal["padded", "packed", "shared"]
    gradient: bool
    call_cost: float
    """The host's time for one call, as the number of tokens whose arithmetic takes as long."""
    needs_backward: bool = True
    """Even rows that do not train must bring a gradient, of zero: an engine or the optimizer expects one."""
    lockstep: bool = False
    """Every model call is a collective one, so all ranks make the same calls, whatever their rows."""
    batch_invariant: bool = False
    """No row shares a call, so that every operator sees shapes that depend on the row alone."""
    ranks_per_call: int = 1
    """Under sequence parallelism, the ranks that share out each call's tokens."""
    width_multiple: int = 1
    """A padded call's width is rounded up to this."""
    has_rows: bool = False
    """Even in a packed or shared layout, some modules run on padded rows."""
    shares_pictures: bool = False
    """The vision tower gets each distinct picture of a call once."""

    @property
    def pads(self) -> bool:
        return self.has_rows or self.layout == "padded"


class Chunk(NamedTuple):
    """Consecutive micro-batches that are scored together, and share a backward pass."""

    micro_batches: range
    tokens: int


class Call(NamedTuple):
    rows: list[Row]
    """Without rows and a prefill, the call is a stand-in: it only takes part in collectives, or brings zeros."""
    gradient: bool
    prefill: Tokens = ()
    """A prompt's tokens to run into the KV cache, which the following calls read."""
    cached: int = 0
    moves: bool = False
    """Whether it pays to move tokens between padded rows and the tree around every position-wise module."""


AllReduceMax = Callable[[list[int]], list[int]]
"""Gives each value's maximum over the ranks that have to agree. `list` does that for a rank on its own."""


class Size:
    """What some rows take in one call."""

    def __init__(self, policy: Policy, rows: Sequence[Row] = ()) -> None:
        self._policy, self._tree = policy, TreeSize()
        self.rows = self.longest = self.unshared = self._squares = 0
        self._pixels: dict[int, int] = {}
        self.add(rows)

    def add(self, rows: Sequence[Row]) -> None:
        for row in (each for each in rows if each.tokens):
            self.rows += 1
            self.unshared += len(row.tokens)
            self._squares += len(row.tokens) ** 2
            self.longest = max(self.longest, len(row.tokens) + -len(row.tokens) % self._policy.width_multiple)
            self._pixels[row.pictures if self._policy.shares_pictures else row.number] = row.pixels
            if self._policy.layout == "shared":
                self._tree.add(row.tokens)

    @property
    def distinct(self) -> int:
        return self._tree.tokens if self._policy.layout == "shared" else self.unshared

    @property
    def keys(self) -> float:
        """Those that attention reads, counted for each token."""
        return self._tree.keys if self._policy.layout == "shared" else self._squares / 2

    @property
    def pixels(self) -> int:
        return sum(self._pixels.values())

    @property
    def moves(self) -> bool:
        return bool(_moves(self.rows * self.longest - self.distinct, self._policy))

    @property
    def tokens(self) -> int:
        """The most that any module gets."""
        return self.rows * self.longest if self._policy.pads else self.distinct

    @property
    def work(self) -> int:
        return int(work_of(self.distinct, self.rows * self.longest, self._policy))

    @property
    def memory(self) -> float:
        return float(memory_in_tokens(self.tokens, self.unshared))

    def fits(self, budget: Budget) -> bool:
        return self.tokens <= budget.tokens and self.memory <= budget.memory and self.pixels <= budget.pixels


# These three take numbers, or arrays with a number for each of many calls.
def work_of(distinct: Any, padded: Any, policy: Policy) -> Any:
    """A call's arithmetic, in tokens."""
    others = (padded - distinct) * policy.pads
    return distinct + others * (1 - (1 - _WHOLE_ROWS_WORK) * _moves(others, policy))


def memory_in_tokens(tokens: Any, unshared: Any) -> Any:
    return tokens + _REUSED_TOKEN_MEMORY * (unshared - tokens) * (unshared > tokens)


def _moves(spared: Any, policy: Policy) -> Any:
    return policy.has_rows & (spared > _WORTHWHILE_MOVES * policy.call_cost)


def memory_of(rows: Sequence[Row], policy: Policy) -> float:
    """What these rows take on each rank, as one call, in tokens."""
    return Size(policy, rows).memory / policy.ranks_per_call


def chunks(
    micro_batches: Sequence[Sequence[Row]], policy: Policy, budget: Budget, all_reduce_max: AllReduceMax
) -> list[Chunk]:
    """Merges greedily, in order, while that fits on every rank and pays on any. A micro-batch is never cut."""
    size = Size(policy, micro_batches[0])
    result = [Chunk(range(1), size.tokens)]
    for number, rows in enumerate(micro_batches[1:], start=1):
        alone, before = Size(policy, rows), size.work
        size.add(rows)
        pays = size.work <= budget.saturation or size.work - before <= (1 - _WORTHWHILE_REUSE) * alone.work
        added_padding = size.work - before - alone.work
        allowed = budget.tokens > 1 and size.fits(budget) and added_padding <= policy.call_cost
        refused, worthwhile = all_reduce_max([not allowed, pays])
        if worthwhile and not refused:
            result[-1] = Chunk(range(result[-1].micro_batches.start, number + 1), size.tokens)
        else:
            size = alone
            result.append(Chunk(range(number, number + 1), size.tokens))
    return result


def calls(rows: Sequence[Row], policy: Policy, all_reduce_max: AllReduceMax) -> list[Call]:
    """The model calls of one chunk. Only under lockstep do they depend on the other ranks."""
    running = [row for row in rows if row.tokens]
    trained = [row for row in running if row.trains and policy.gradient]
    idle = [row for row in running if not (row.trains and policy.gradient)]
    backward = policy.gradient and (bool(trained) or policy.needs_backward)
    if policy.batch_invariant:
        return [*_row_by_row(running, policy), *[Call([], True)] * (backward and not trained)]
    if backward and not _skipping_pays(trained, idle, policy, all_reduce_max):
        made = [Call(running, True)]
    else:  # Idle rows first: ZeRO-3 frees a module's weights after its backward pass only if no call came between.
        made = [Call(idle, False)] * (bool(idle) or policy.lockstep) + [Call(trained, True)] * backward
    return [call._replace(moves=policy.has_rows and Size(policy, call.rows).moves) for call in made]


def _skipping_pays(trained: list[Row], idle: list[Row], policy: Policy, all_reduce_max: AllReduceMax) -> bool:
    """Whether idle rows should get a call of their own. In the call that trains, they add exactly zero."""
    if not (idle or policy.lockstep):
        return False
    sizes = [Size(policy, rows).work for rows in (trained, idle, trained + idle)]
    # The slowest rank sets the pace.
    with_gradient, without, together = all_reduce_max(sizes) if policy.lockstep else sizes
    apart = TRAINING_COST * with_gradient + without + policy.call_cost * policy.ranks_per_call
    return apart < TRAINING_COST * together * (1 - _LOCKSTEP_SAVING * policy.lockstep)


def _row_by_row(rows: list[Row], policy: Policy) -> list[Call]:
    """A prompt, less its last token, is one call, whether or not other rows share it. The rest of a row is another."""
    if policy.layout != "shared":
        return [Call([row], row.trains and policy.gradient) for row in rows]
    result = []
    for prompt, group in groupby(sorted(rows, key=lambda row: row.prompt), key=lambda row: row.prompt):
        completions = [Call([row], row.trains and policy.gradient, cached=len(prompt) - 1) for row in group]
        prefill = Call([], any(call.gradient for call in completions), prompt[:-1])
        result += [prefill] * (len(prompt) > 1) + completions
    return result


def by_prompt(rows: Sequence[Row]) -> list[Row]:
    """An order in which a group's rows are neighbours. Groups with nothing to train go last, on every rank."""
    trained = {row.prompt for row in rows if row.trains}
    return sorted(rows, key=lambda row: (row.prompt not in trained, row.pictures, row.prompt, not row.trains))


def regrouping_pays(
    rows: Sequence[Row], batch_size: int, policy: Policy, budget: Budget, all_reduce_max: AllReduceMax
) -> bool:
    """Whether `by_prompt` saves work. It can add padding, since TRL gives a micro-batch rows of similar length."""

    def work(order: Sequence[Row]) -> int:
        merged = rows_of(chunks(split(order, batch_size), policy, budget, list), order, batch_size)
        made = [call for each in merged for call in calls(each, policy, list)]
        arithmetic = sum((TRAINING_COST if call.gradient else 1) * Size(policy, call.rows).work for call in made)
        return int(arithmetic + len(made) * policy.call_cost)

    # A vision tower's work is not known, and is taken to outweigh the padding.
    may_lose = policy.pads and not policy.shares_pictures
    regrouped, as_it_is = all_reduce_max([work(by_prompt(rows)), work(rows)] if may_lose else [0, 0])
    return regrouped <= as_it_is


def prompt_runs(rows: Sequence[Row], batch_size: int, chunks: Sequence[Chunk]) -> int:
    """How often a prompt runs, if it does once in each chunk that has it."""
    return sum(len({row.prompt for row in each}) for each in rows_of(chunks, rows, batch_size))


def rows_of(chunks: Sequence[Chunk], rows: Sequence[Row], batch_size: int) -> list[Sequence[Row]]:
    return [rows[span.start * batch_size : span.stop * batch_size] for span, _ in chunks]


def split(rows: Sequence[Row], batch_size: int) -> list[Sequence[Row]]:
    return [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
