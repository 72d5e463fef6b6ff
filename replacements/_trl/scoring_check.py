"""Holds our scores and gradients against those of an untested TRL's own code, on a cut of a real batch.

Both run the model on the same padded rows, with the same random draws, so only the heads round differently. That our
other layouts equal those rows is the probes' part.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from patcher import _flags
from replacements._distributed.agreement import agreed, on_every_rank
from replacements._distributed.engine import engine_of
from replacements._distributed.sharding import whole_shape
from replacements._layouts.towers import PictureMemory
from replacements._model import checkpoints
from replacements._model.inspected import TOKEN_TYPES, Inspected
from replacements._model.modules import Modules
from replacements._model.precision import noting_precision
from replacements._model.swap import swapped
from replacements._probes.harness import embedding_gradients, probing, with_gradient
from replacements._probes.tolerance import BIAS, TOLERANCE
from replacements._probes.trial import stand_in_parameters
from replacements._scoring import extras, features
from replacements._scoring.execute import execute
from replacements._scoring.request import Request
from replacements._scoring.sampling_masks import SAMPLING_MASK
from replacements._step.arguments import Arguments
from replacements._step.protocol import Trainer
from replacements._step.retry import Snapshot
from replacements._step_aside import StepAside, require, step_aside_if
from replacements._trl.bytecode import mentions_of
from replacements._trl.loss_terms import why_padding_counts
from replacements._trl.requests import make_request
from replacements._trl.scores import as_trl_returns
from replacements._trl.state import state_of

# TRL's full logits must fit, in a run whose own batches may fit only with us.
_ROWS, _MOST_LOGITS = 2, 2**27
_LARGEST_PARAMETER, _SAMPLES = 2**24, 2**16
_WORST_OVER_MEAN, _ENOUGH_FOR_A_BIAS = 16, 64
_NAMES = ("log-probabilities", "entropies", "router loss")
_SETTINGS = (bool, int, float, str, type(None))


class _Result(NamedTuple):
    values: Any
    gradient: Tensor
    precision: torch.dtype


class TrlsWay(NamedTuple):
    """What ours can follow."""

    entropy_gradient: bool


def require_same_scoring(trainer: Trainer, asked: Arguments, compute_entropy: bool) -> TrlsWay:
    """Raises StepAside, from now on, if its scoring is not ours."""
    state, engine, step = state_of(trainer), engine_of(asked.model), trainer.state.global_step
    observed, kind = state.observed, _kind(trainer, asked, compute_entropy)
    step_aside_if(observed.other_scoring)
    if not on_every_rank(engine, not observed.checks[kind].is_due(step)):
        cut = _cut(asked, whole_shape(trainer.model.get_input_embeddings().weight)[0])  # type: ignore[operator]
        request = make_request(trainer, cut, "the scores are only compared")
        try:
            compare = functools.partial(_compare, trainer, cut, request, compute_entropy)
            observed.entropy_gradient[kind] = agreed(engine, compare)
        except StepAside as difference:
            observed.other_scoring = f"this TRL's scoring is not ours: {difference}"
            state.history.run.retract(*_flags.SCORING_FEATURES)
            raise StepAside(observed.other_scoring) from None
        observed.checks[kind].passed(step)
    return TrlsWay(observed.entropy_gradient[kind])


def _kind(trainer: Trainer, asked: Arguments, compute_entropy: bool) -> Hashable:
    """All that may send TRL's code another way, such as a setting or a step count that it reads."""
    names = sorted(mentions_of(trainer._patcher_scoring).names)
    owners = (vars(each) for each in (trainer, trainer.args, trainer.state))
    read = tuple(own[name] for own in owners for name in names if name in own and isinstance(own[name], _SETTINGS))
    given = tuple(name for name, value in asked.optional.items() if value is not None and value is not False)
    call = asked.model is trainer.ref_model, asked.model.training, asked.gradient, compute_entropy, given
    return call, read, asked.temperature, why_padding_counts(trainer) is None


def _cut(asked: Arguments, vocabulary: int) -> Arguments:
    """The longest row and the shortest, the last position of which is padding."""
    by_length = asked.attention_mask.sum(1).argsort(descending=True, stable=True).tolist() or [0]
    rows = [by_length[0], by_length[-1]][: min(_ROWS, asked.batch_size)]
    excess = max(asked.completion_width - _MOST_LOGITS // (len(rows) * vocabulary), 0)
    by_row = {name: asked.optional.get(name) for name in (*extras.KNOWN, SAMPLING_MASK) if name in asked.optional}
    taken = extras.take(by_row | {"prompt_ids": asked.input_ids, "mask": asked.attention_mask}, rows)
    for name in ("prompt_ids", "mask", SAMPLING_MASK, *TOKEN_TYPES):
        if isinstance(values := taken.get(name), Tensor):
            taken[name] = values[:, : values.size(1) - excess]
    ids, mask, width = taken.pop("prompt_ids"), taken.pop("mask"), asked.completion_width - excess
    if width > 1:
        mask[-1, -1] = 0
        if taken.get(SAMPLING_MASK) is not None:
            taken[SAMPLING_MASK][-1, -1] = -1
    return asked._replace(
        input_ids=ids, attention_mask=mask, completion_width=width, batch_size=len(ids), optional=asked.optional | taken
    )


def _compare(trainer: Trainer, cut: Arguments, request: Request, compute_entropy: bool) -> bool:
    inspected = request.inspected._replace(wrapped=request.inspected.model)  # DDP must not expect a backward pass.
    attended = cut.attention_mask[:, -cut.completion_width :] != 0
    counted = attended | (why_padding_counts(trainer) is not None)
    expected = _result(inspected, cut, counted, lambda: _trls_own(trainer, cut, inspected.model, compute_entropy))
    theirs, entropy_gradient = expected.values, False
    if type(theirs) is tuple and theirs and isinstance(theirs[0], Tensor) and theirs[0].shape == attended.shape:
        entropy_gradient = len(theirs) > 1 and isinstance(theirs[1], Tensor) and theirs[1].requires_grad
        if not attended.all():
            state_of(trainer).observed.scores_padding = bool(theirs[0][~attended.to(theirs[0].device)].any())
    request = request._replace(
        inspected=inspected, pictures=PictureMemory(), why_padding_counts=why_padding_counts(trainer)
    )

    def ours() -> tuple[Any, ...]:
        plan = features.plain_plan(request)
        values = as_trl_returns(execute(request, plan, [plan.rows]), cut.optional, compute_entropy, entropy_gradient)
        return values[:1] if trainer._patcher_scoring.__name__ == "_get_per_token_logps" else values

    _require_close(_result(inspected, cut, counted, ours), expected, counted)
    return entropy_gradient


def _trls_own(trainer: Trainer, cut: Arguments, model: nn.Module, compute_entropy: bool) -> Any:
    state, method, before = state_of(trainer), trainer._patcher_scoring, _contents(trainer)
    snapshot = Snapshot(trainer)
    entropy = {"compute_entropy": True} if compute_entropy else {}
    try:
        with swapped("is_comparing", [(state.observed, True)]):
            rows = cut.input_ids.clone(), cut.attention_mask.clone()
            values = method(trainer, model, *rows, cut.completion_width, **entropy, **cut.optional)
        written = {
            name for name, held in _contents(trainer).items() if [*map(id, held)] != [*map(id, before.get(name, ()))]
        }
    finally:
        snapshot.restore()
    for name, other in trainer._patcher_stock_methods.items():
        is_another = inspect.isfunction(other) and name not in ("__init__", method.__name__)
        if is_another and (shared := written & mentions_of(other).names):
            raise StepAside(f"it sets {min(shared)}, which {name} uses")
    return values


def _contents(trainer: Trainer) -> dict[str, list[object]]:
    """Each attribute, and what it holds."""

    def held_by(value: object) -> Iterable[object]:
        return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()

    return {name: [value, *held_by(value)] for name, value in vars(trainer).items()}


def _result(inspected: Inspected, cut: Arguments, counted: Tensor, score: Callable[[], Any]) -> _Result:
    model: Any = inspected.model
    with ExitStack() as stack:
        stack.enter_context(probing(model, cut.input_ids.device, "the check of TRL's scoring", keep_mode=True))
        leaves = stack.enter_context(_leaves(inspected)) if cut.gradient else []
        with noting_precision(model, inspected.modules) as precision:
            values = score()
        parts = [_weighted(each, counted, at) for at, each in enumerate(values if type(values) is tuple else ())]
        trained = [each for each in parts if each is not None and each.requires_grad]
        gradients = torch.autograd.grad(trained, leaves, materialize_grads=True) if trained and leaves else ()
    samples = [each.to_dense().flatten()[:: each.numel() // _SAMPLES | 1].float().cpu() for each in gradients]
    return _Result(values, torch.cat([torch.zeros(0), *samples]), precision())


@contextmanager
def _leaves(inspected: Inspected) -> Iterator[list[Tensor]]:
    """What the gradient is taken at: the head and the last layers, so that most of the backward pass is spared."""
    model: Any = inspected.model
    modules = inspected.modules
    if inspected.engine.joint_forward:  # The engine would take a parameter's gradient as the step's.
        with checkpoints.switched_off(modules), embedding_gradients(model) as zeros:
            yield zeros
        return
    stacks = Modules(model, inside_layers=False).of_class(lambda kind: issubclass(kind, nn.ModuleList))
    last = [each for stack in stacks if len(stack) for each in stack[-1].parameters() if each.requires_grad]
    chosen = [each for each in last or modules.trained_parameters if each.numel() <= _LARGEST_PARAMETER]
    head = model.get_output_embeddings()
    chosen += [each for each in (head.parameters() if head else ()) if each.requires_grad]
    with stand_in_parameters(modules, chosen) as leaves, checkpoints.non_reentrant(modules), with_gradient():
        yield leaves


def _weighted(values: Any, counted: Tensor, seed: int) -> Tensor | None:
    """A sum with uneven weights of either sign, as advantages are."""
    if not isinstance(values, Tensor) or values.shape not in (counted.shape, ()):
        return None
    if values.ndim == 0:
        return values
    weights = torch.arange(seed, seed + values.numel(), device=values.device).view_as(values).mul(2.4).cos()
    return (values.where(counted.to(values.device), 0) * weights).sum()


def _require_close(ours: _Result, theirs: _Result, counted: Tensor) -> None:
    def form(values: Any) -> object:
        return type(values) is tuple and [each.shape if isinstance(each, Tensor) else each is None for each in values]

    require(form(ours.values) == form(theirs.values), "it returns other things")
    limit = TOLERANCE[theirs.precision]
    for name, actual, expected in zip(_NAMES, ours.values, theirs.values, strict=False):
        if actual is not None:
            pair = [each.detach().float().cpu() for each in (actual, expected)]
            actual, expected = (each[counted.cpu()] if each.ndim else each[None] for each in pair)
            if len(expected) and not _are_close(actual, expected, limit.output, may_be_biased=name != _NAMES[0]):
                raise StepAside(f"its {name} differ by up to {(actual - expected).abs().max():.2g}")
    require(ours.gradient.shape == theirs.gradient.shape, "its gradients differ")
    error, expected = (ours.gradient - theirs.gradient).double(), theirs.gradient.double()
    is_close = error.norm() <= limit.gradient * expected.norm()
    is_unbiased = (error @ expected).abs() <= BIAS * limit.gradient * (expected @ expected)
    require(is_close and is_unbiased, "its gradients differ")


def _are_close(actual: Tensor, expected: Tensor, limit: float, *, may_be_biased: bool) -> bool:
    errors = (actual - expected) / expected.abs().mean().clamp(min=2)
    is_unbiased = may_be_biased or len(errors) < _ENOUGH_FOR_A_BIAS or errors.mean().abs() <= BIAS * limit
    return bool(is_unbiased and errors.abs().mean() <= limit and errors.abs().max() <= _WORST_OVER_MEAN * limit)
