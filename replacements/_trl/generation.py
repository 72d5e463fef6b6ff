"""Stands where TRL calls the model's `generate`, and remembers what serves later turns and the update."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from patcher import _announcements, _flags, _status
from replacements._distributed.agreement import agreed, waiting_for_all
from replacements._distributed.engine import engine_of
from replacements._generation import generate as generation
from replacements._generation.generate import FEATURE, Choice, Rollout
from replacements._generation.parts import Part
from replacements._generation.sampling import is_the_libraries, require_no_code_between_tokens
from replacements._model.costs import size_of
from replacements._model.swap import swapped
from replacements._model.weights import Weights
from replacements._scoring.features import require_enabled
from replacements._step.clock import GENERATION
from replacements._step.protocol import Trainer
from replacements._step_aside import StepAside, require, why_not
from replacements._trl import release
from replacements._trl.state import speaks, state_of

_TEXT = {"input_ids", "attention_mask", "generation_config", "disable_compile", "token_type_ids", "mm_token_type_ids"}


def rolling_out(trainer: Trainer, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Wraps the method that ends with the last turn, so that no cache is held beyond it."""
    state, rollout = state_of(trainer), Rollout()
    if not getattr(trainer, "use_vllm", False) and why_not(lambda: require_enabled(FEATURE)) is None:
        rollout.begins_compiling = state.compile_policy.decide(trainer)
    clock = state.history.clock
    timing = clock.timing(GENERATION if state.in_micro_step else clock.phase)
    with _status.recording(state.history.run), swapped("rollout", [(state, rollout)]), timing:
        result = method(*args, **kwargs)
        if not rollout.calls:
            _status.report_off(why_not(lambda: require_enabled(FEATURE)) or _other_engine(trainer), FEATURE)
    return result


def _other_engine(trainer: Trainer) -> str:
    if getattr(trainer, "rollout_func", None) is not None:
        return "rollout_func generates"
    if getattr(trainer, "use_vllm", False):
        return "vLLM generates"
    if any(getattr(trainer, f"use_transformers_{name}", False) for name in ("continuous_batching", "paged")):
        return "continuous batching generates"
    return "the trainer generates with code of its own"


def generate(trainer: Trainer, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    rollout = state_of(trainer).rollout or Rollout()
    rollout.calls += 1
    state_of(trainer).history.savings.count(plain_generations=1)
    # TRL's first turn is one call on every rank. A `rollout_func` may make none on some.
    waits = rollout.begins_compiling and rollout.calls == 1 and getattr(trainer, "rollout_func", None) is None
    with waiting_for_all() if waits else nullcontext():
        return _generate(trainer, model, rollout, args, kwargs)


def _generate(trainer: Trainer, model: Any, rollout: Rollout, args: Any, kwargs: dict[str, Any]) -> Any:
    state, tokens = state_of(trainer), args[0] if args else kwargs.get("input_ids")
    call = functools.partial(model.generate, *args, **kwargs)
    has_pictures = bool(kwargs.keys() - _TEXT)
    try:
        require_enabled(FEATURE)
        require(not release.unsloth_is_loaded(), "Unsloth is loaded")
        if not isinstance(tokens, Tensor):
            raise StepAside("generate is given no token ids")
        config, flags = kwargs.get("generation_config"), _flags.current()
        if not (has_pictures or getattr(trainer, "tools", None) or flags.graphs or flags.compile == "1"):
            generation.require_enough_work(model, tokens, config)
        agreed(engine_of(model), lambda: generation.require_plain_call(model, config))
        choice = _choice(trainer, model, tokens.device, rollout)
    except StepAside as reason:
        _status.report_off(str(reason), FEATURE)
        sequences = call()
        if is_the_libraries(model.generate):  # Another function may not have run the model at all.
            _count(trainer, sequences, 0)
        return sequences

    choice = choice.without(Part.PREFIX_CACHING if has_pictures else Part.PICTURES)
    if between_tokens := why_not(lambda: require_no_code_between_tokens(model, kwargs)):
        for part in choice.parts & {Part.TRACES, Part.COMPILE, Part.GRAPHS, Part.TURNS}:
            choice = choice.without(part, between_tokens)
    pictures, policy = state.pictures or rollout.pictures, state.compile_policy
    rollout.memory.compilation, rollout.memory.usual_steps = policy.compilation, policy.usual_steps
    policy.compilation.say = _announcements.say if speaks(trainer) else None
    if (can_compile := Part.COMPILE in choice.parts) and (too_early := policy.why_not()):
        choice = choice.without(Part.COMPILE, too_early)
    sequences, saved, steps = generation.run(call, choice, tokens.device, rollout.memory, pictures, rollout.report)
    policy.count(trainer, steps, size_of(choice.inspected.model).layers if can_compile else 0)
    _count(trainer, sequences, saved)
    state_of(trainer).history.savings.count(lighter=bool(rollout.report.ran))
    return sequences


def _choice(trainer: Trainer, model: nn.Module, device: torch.device, rollout: Rollout) -> Choice:
    """Once for all the turns. The kept cache goes if a tool has moved the weights."""
    if rollout.choice is None:
        unwanted = {Part.GRAPHS} if not _flags.current().graphs else set()
        unwanted |= set() if getattr(trainer, "tools", None) and state_of(trainer).rollout else {Part.TURNS}
        inspector = state_of(trainer).inspector
        rollout.choice = generation.choose(inspector, model, device, frozenset(set(Part) - unwanted))
        for part in rollout.choice.parts & {Part.GRAPHS, Part.TURNS} if _flags.current().max_memory == 0 else ():
            rollout.choice = rollout.choice.without(part, "PATCHER_MAX_MEMORY_MB=0 is set")
    if Part.TURNS in rollout.choice.parts and (rollout.weights is None or not rollout.weights.is_current()):
        rollout.memory.kept.clear()
        rollout.weights = Weights(rollout.choice.inspected)
    return rollout.choice


def _count(trainer: Trainer, sequences: Any, saved: int) -> None:
    if isinstance(sequences, Tensor):
        stock = sequences[..., 1:].numel()  # The last token is drawn, and never run.
        state_of(trainer).history.savings.count(stock_tokens=stock, tokens=stock - saved, not_generated=saved)
