"""Holds a loss that we do not know to what the features assume of it, before its backward pass.

| assumed                            | by                | observed                       | if it is not so            |
|------------------------------------|-------------------|--------------------------------|----------------------------|
| rows without an advantage are idle | skipping          | their gradient                 | they run again, to get it  |
| the loss needs only its scores     | merging, batching | what a chunk's first loss uses | the rest train one by one  |
| padded positions do not count      | packing, sharing  | their gradient, and a `Shadow` | the losses run again       |
"""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch._functorch import config as compiler_config
from torch.utils._python_dispatch import _disable_current_modes

from patcher import _flags, _status
from replacements._distributed.agreement import alone, largest
from replacements._model.modules import Modules
from replacements._scoring.request import Scored
from replacements._trl import overrides, release, savings, snapshots
from replacements._trl.parameter_watch import ParameterWatch
from replacements._trl.protocol import Inputs, Trainer
from replacements._trl.shadow import Shadow
from replacements._trl.state import state_of

Loss = tuple[Inputs, Callable[[], Tensor]]
Rescore = Callable[[list[bool]], Scored]
"""Scores a call's rows again, given those that need no gradient."""

_SHADOW = "other values at padding"
_UNMERGEABLE = (None, "makes model calls of its own", "touches weights or gradients", "runs a backward pass of its own")
_MODEL_CALL, _TOUCH, _OWN_BACKWARD = 1, 2, 3


class Contradicted(BaseException):
    """The losses have read padding that was not scored. They have been undone, and have to run again."""


class _Aborted(BaseException):
    """Not an Exception, which the loss might catch."""


class _HandedOut(NamedTuple):
    scores: Tensor
    place: int
    """Among log-probabilities and entropies."""
    padded: Tensor | None
    """The positions that have 0, where TRL would give a score."""
    scored: Scored
    rescore: Rescore


def watch_for(trainer: Trainer) -> "LossWatch | None":
    """None if the loss is a tested release's own on every rank. A logging tool may have wrapped it on one."""
    if "head" in _flags.current().disable:
        return None
    whose = overrides.why_not_trls_loss(trainer)
    is_the_users = overrides.why_the_users(trainer, *overrides.LOSS_METHODS) is not None
    is_the_users, is_final = map(bool, largest([is_the_users, is_the_users and not snapshots.is_complete(trainer)]))
    if not (whose or is_the_users):
        return None
    whose, observed = whose or "another rank has its own loss", state_of(trainer).observed
    if is_final and not observed.reads_padding:
        observed.reads_padding = f"{whose}, which may read padding, and has state that we could not put back"
    return LossWatch(trainer, whose, is_the_users=is_the_users, can_run_again=not is_final)


class LossWatch:
    def __init__(self, trainer: Trainer, whose: str, *, is_the_users: bool, can_run_again: bool) -> None:
        self._trainer, self._whose, self._observed = trainer, whose, state_of(trainer).observed
        self.is_the_users, self.can_run_again = is_the_users, can_run_again
        self.inputs: Inputs | None = None
        """Those of the loss that is running."""
        self._handed_out: list[_HandedOut] = []
        self._shadow: Shadow | None = None
        self._uses: ParameterWatch | None = None
        self._trained_before: set[Tensor] | None = None
        """What trained before the loss switched its adapter off."""
        self._hooks = ExitStack()
        self._unmergeable, self._has_padding = 0, False

    def run(self, losses: Sequence[Loss]) -> tuple[Tensor, int]:
        """The sum of the first so many losses, for one backward pass. Raises Contradicted, on every rank if on any."""
        trainer, state = self._trainer, state_of(self._trainer)
        lacks_padding = not self._observed.reads_padding and release.may_score_padding(trainer)
        may_be_stopped = self.can_run_again and (lacks_padding or not self._observed.trains_idle_rows)
        restore = snapshots.of_everything(trainer, [inputs for inputs, _ in losses]) if may_be_stopped else None
        streams = snapshots.of_random_streams(trainer)
        check = self._observed.checks[_SHADOW]
        self._shadow = Shadow() if lacks_padding and check.is_due(trainer.state.global_step) else None
        self._unmergeable, self._has_padding = 0, False
        try:
            return self._checked_sum(losses)
        except _Aborted:
            if restore is None:
                raise _status.FallbackError(self._why_there_is_no_way_on()) from None
        finally:
            self.inputs, self._handed_out, self._shadow, self._observed.has_watched = None, [], None, True
        with savings.keeping_the_work(trainer):
            restore()
        streams()
        state.run.retract(*_flags.ROW_FEATURES)
        if state.pictures:
            state.pictures.have_trained = False
        raise Contradicted

    def _why_there_is_no_way_on(self) -> str:
        return f"{self._observed.trains_idle_rows}, and has state that we cannot put back. Set PATCHER_DISABLE=skipping"

    @property
    def may_skip(self) -> bool:
        """A backward pass of the loss's own might have to be stopped, which one rank cannot do alone."""
        return not self.is_the_users or self._observed.has_watched or (alone() and self.can_run_again)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """While our scorer runs."""
        uses = self._uses.paused() if self._uses else nullcontext()
        with uses, _disable_current_modes() if self._shadow else nullcontext():
            yield

    def note_model_call(self) -> None:
        """The loss has asked for scores with a gradient that its chunk does not have."""
        self._unmergeable = max(self._unmergeable, _MODEL_CALL)

    def hand_out(self, scored: Scored, padded: Tensor | None, rescore: Rescore, *, entropy_gradient: bool) -> Scored:
        """Gives copies, which the loss may change in place."""
        self._has_padding |= self._shadow is not None and padded is not None and bool(padded.any())
        copies = []
        for place, scores in enumerate(scored[:2]):
            if torch.is_grad_enabled() and (entropy_gradient or place == 0):
                scores = scores if scores.requires_grad else scores.detach().requires_grad_()  # Every row was skipped.
                self._handed_out.append(each := _HandedOut(scores, place, padded, scored, rescore))
                self._hooks.enter_context(scores.register_hook(partial(self._on_own_backward, each)))
            copies.append(copy := scores.clone())
            if self._shadow is not None and padded is not None:
                self._shadow.follow(copy, torch.where(padded, _other_values(copy, place), copy))
        return scored._replace(logprobs=copies[0], entropy=copies[1])

    def _checked_sum(self, losses: Sequence[Loss]) -> tuple[Tensor, int]:
        observed, shadow = self._observed, self._shadow
        with shadow or nullcontext(), _keeping_buffers():
            total, count = self._sum(losses)
            gradients = self._gradients(total)
        on_padding, on_idle_rows, anywhere = _where_not_zero(gradients or [])
        if shadow:
            on_padding |= shadow.escaped or any(map(shadow.differs, (total, *(it for _, it in gradients or []))))
        skipped = any(any(each.scored.without_graph) for each in self._handed_out)
        lacks_padding = any(each.padded is not None for each in self._handed_out)
        findings = [on_padding, on_idle_rows, skipped, lacks_padding, gradients is None]
        unmergeable, *agreed = largest([self._unmergeable, *findings])
        on_padding, on_idle_rows, skipped, lacks_padding, is_blind = map(bool, agreed)
        if is_blind:
            self._give_up("whose gradient cannot be taken twice")
        if unmergeable == _OWN_BACKWARD:
            self._stop_skipping(_UNMERGEABLE[unmergeable])
            observed.unmergeable = f"{self._whose}, which {_UNMERGEABLE[unmergeable]}"
        if on_padding:
            observed.reads_padding = f"{self._whose}, which reads the scores of padded positions"
        if on_padding or (is_blind and (skipped or lacks_padding)):
            raise _Aborted
        if on_idle_rows:
            total = total + self._missing_gradient(gradients or []) if skipped else total
            self._stop_skipping("trains on rows without an advantage")
        if self._has_padding and anywhere:  # Otherwise the shadow had nothing to show.
            observed.checks[_SHADOW].passed(self._trainer.state.global_step)
        return total, count

    def _sum(self, losses: Sequence[Loss]) -> tuple[Tensor, int]:
        (self.inputs, first), *others = losses
        with self._hooks:
            self._uses = ParameterWatch(self._on_use) if others else None
            try:
                with self._uses or nullcontext():
                    total = first()
            finally:
                self._uses, before, self._trained_before = None, self._trained_before, None
            if before is not None and before != self._trained():
                self._unmergeable = max(self._unmergeable, _TOUCH)
            if others and (unmergeable := largest([self._unmergeable])[0]):
                self._observed.unmergeable = f"{self._whose}, which {_UNMERGEABLE[unmergeable]}"
                return total, 1
            for self.inputs, loss in others:
                total = total + loss()
        return total, len(losses)

    def _gradients(self, total: Tensor) -> list[tuple[_HandedOut, Tensor]] | None:
        """None if autograd cannot give them and still run the real backward pass."""
        assumed = [each for each in self._handed_out if each.padded is not None or any(each.scored.idle)]
        if not (assumed and total.requires_grad):
            return []
        try:
            scores = [each.scores for each in assumed]
            found = torch.autograd.grad(total.sum(), scores, retain_graph=True, allow_unused=True)
        except RuntimeError as error:
            if not any(sign in str(error) for sign in ("use_reentrant", "donated buffers", "retain_graph")):
                raise
            return None
        return [(each, gradient) for each, gradient in zip(assumed, found, strict=True) if gradient is not None]

    def _missing_gradient(self, gradients: list[tuple[_HandedOut, Tensor]]) -> Tensor | float:
        """A term of zero that brings the gradient of the rows that ran without a graph. All ranks make these calls."""
        term: Tensor | float = 0.0
        for first in (each for each in self._handed_out if each.place == 0):
            missing = list(first.scored.without_graph)
            again = first.rescore([not each for each in missing])
            savings.count(self._trainer, tokens=again.work["tokens"], calls=again.work["calls"])
            rows = torch.tensor(missing, device=again.logprobs.device).unsqueeze(1)
            term = term + 0 * again.logprobs.sum()
            for each, gradient in gradients:
                if each.scored is first.scored:
                    scores = again[:2][each.place]
                    term = term + (gradient.where(rows, 0) * (scores - scores.detach())).sum()
        return term

    def _on_use(self, name: str) -> None:
        if name == "embedding" and torch.is_grad_enabled():
            self.note_model_call()  # The chunk would hold a graph for each micro-batch, and so more than stock TRL.
        elif name == "requires_grad_" and _is_in_disable_adapter():  # Harmless, if peft puts back what it found.
            self._trained_before = self._trained() if self._trained_before is None else self._trained_before
        elif name in ("grad", "data", "detach") or (name.endswith("_") and not name.endswith("__")):
            self._unmergeable = max(self._unmergeable, _TOUCH)

    def _trained(self) -> set[Tensor]:
        return set(Modules(self._trainer.model).trained_parameters)

    def _on_own_backward(self, handed_out: _HandedOut, gradient: Tensor) -> None:
        """No parameter has this gradient yet."""
        self._unmergeable = _OWN_BACKWARD
        skipped = handed_out.scored._replace(idle=handed_out.scored.without_graph)
        if any(_where_not_zero([(handed_out._replace(scored=skipped), gradient)])[:2]):
            self._observed.unmergeable = f"{self._whose}, which {_UNMERGEABLE[_OWN_BACKWARD]}"
            self._give_up(f"which {_UNMERGEABLE[_OWN_BACKWARD]}")
            raise _Aborted

    def _give_up(self, why: str) -> None:
        self._observed.reads_padding = self._observed.trains_idle_rows = f"{self._whose}, {why}"

    def _stop_skipping(self, why: str | None) -> None:
        self._observed.trains_idle_rows = f"{self._whose}, which {why}"
        state_of(self._trainer).run.retract("skipping")
        _status.report_off(self._observed.trains_idle_rows, "skipping")


def _is_in_disable_adapter() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(it.f_code.co_name == "disable_adapter" and it.f_globals["__name__"].startswith("peft.") for it in frames)


def _keeping_buffers() -> AbstractContextManager[object]:
    """A compiled loss may otherwise write over what it saved, and so allow only one backward pass."""
    patch: AbstractContextManager[object] = compiler_config.patch(donated_buffer=False)
    return patch


def _other_values(scores: Tensor, place: int) -> Tensor:
    """From near zero to beyond any real score, so that a threshold, a quantile or an extreme moves too."""
    uneven = torch.arange(scores.numel(), device=scores.device).view_as(scores).mul(2.4).cos()
    return (0.01 + 20 * (1 + uneven)) * (1 if place else -1)


def _where_not_zero(gradients: list[tuple[_HandedOut, Tensor]]) -> tuple[bool, bool, bool]:
    """At padding, in an idle row, and anywhere. The host waits once."""
    if not gradients:
        return False, False, False
    padding: list[Tensor] = []
    idle: list[Tensor] = []
    anywhere: list[Tensor] = []
    for handed_out, gradient in gradients:
        anywhere.append(moves := gradient != 0)
        padding += [] if handed_out.padded is None else [moves & handed_out.padded]
        idle += [moves[row] for row, is_idle in enumerate(handed_out.scored.idle) if is_idle]
    nowhere = anywhere[0].new_zeros(1)
    answers = [torch.cat([nowhere, *(each.flatten() for each in kind)]).any() for kind in (padding, idle, anywhere)]
    on_padding, on_idle_rows, somewhere = torch.stack(answers).tolist()
    return on_padding, on_idle_rows, somewhere
