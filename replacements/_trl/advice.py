"""The one or two changes that would gain a finished run most.

Each is weighed by the measured share of the time that it touches, times a rough guess at what it would save of that.
"""

from collections.abc import Iterator

from patcher import _flags, _status
from replacements._step.clock import GENERATION, REWARDS, UPDATE
from replacements._step.protocol import Trainer
from replacements._trl.loss_terms import TRAINS_EVERY_ROW
from replacements._trl.state import State, state_of

_MOST_CHANGES, _LEAST_GAIN = 2, 0.03
# The share of its phase that a feature commonly saves, with those that need it.
_WORTH = {"head": 0.6, "generation": 0.6, "packing": 0.4, "merging": 0.4, "sharing": 0.3, "balancing": 0.3}
_WORTH |= {"skipping": 0.2, "activations": 0.2, "fusion": 0.2, "batching": 0.05, "native": 0.05}
_BACKWARD_SHARE = 2 / 3
_SECONDS_TO_REPAY_COMPILING = 600
_Change = tuple[float, str]


def advice(trainer: Trainer) -> list[str]:
    state = state_of(trainer)
    changes = [*_features_off(state), *_compiling(state), *_equal_rewards(state)]
    changes += [*_memory(trainer, state), *_other_phases(trainer, state)]
    return [text for gain, text in sorted(changes, reverse=True)[:_MOST_CHANGES] if gain >= _LEAST_GAIN]


def _features_off(state: State) -> Iterator[_Change]:
    run, clock = state.history.run, state.history.clock
    names: dict[str, list[str]] = {}
    for name in _flags.FEATURES:
        if name in run.latest and not run.has_been_on(name):
            names.setdefault(run.latest[name].reason, []).append(name)
    for reason, off in names.items():
        gain = max(_WORTH[name] * clock.share(GENERATION if name == "generation" else UPDATE) for name in off)
        if reason == _status.SWITCHED_OFF:
            yield gain, f"Take {', '.join(off)} out of PATCHER_DISABLE."
        elif _flags.TRUST in reason:
            yield gain, f"{'Every feature' if 'head' in off else ', '.join(off)} stayed off, since {reason}."
        elif "head" in off:
            yield gain, f"The update ran as in stock TRL, since {reason}."
        elif "native" in off and run.has_been_on("head"):
            yield gain, f"The head ran without our kernels, since {reason}."
        elif "generation" in off and state.history.savings.total["plain_generations"] and clock.seconds[REWARDS]:
            # Without that time, rewards count as generation, and may be what took long.
            yield gain, f"Generation ran as in stock TRL, since {reason}."


def _compiling(state: State) -> Iterator[_Change]:
    clock, run = state.history.clock, state.history.run
    for phase, feature, policy in (
        (GENERATION, "generation", state.compile_policy),
        (UPDATE, "head", state.fusion_policy),
    ):
        gain = _WORTH["generation" if phase == GENERATION else "fusion"] * clock.share(phase) * run.has_been_on(feature)
        if _flags.current().compile == "0" and clock.seconds[phase] > _SECONDS_TO_REPAY_COMPILING:
            yield gain, f"Unset PATCHER_COMPILE: the {phase} of so long a run repays compiling."
        elif reason := next(iter(policy.compilation.failures.values()), None):
            yield gain, f"Layers were not compiled for the {phase}, since {reason}."


def _equal_rewards(state: State) -> Iterator[_Change]:
    total, skipping = state.history.savings.total, state.history.run.latest.get("skipping")
    if skipping is None or not total["groups"]:
        return
    tied = total["tied"] / total["groups"]
    backward = _BACKWARD_SHARE * state.history.clock.share(UPDATE)
    if skipping.active:
        noisy = tied - max(total["idle"], total["skipped"]) / max(total["rows"], 1)
        fact = f"{noisy:.0%} of groups had equal rewards that left advantages of rounding noise, on which TRL trains"
        yield backward * noisy, f"{fact}. Rewards whose weighted sum is a multiple of 1/64 leave none."
    elif skipping.reason.endswith(TRAINS_EVERY_ROW):
        fact = f"{tied:.0%} of groups had equal rewards, but {skipping.reason}"
        yield backward * tied, f"{fact}. Without that term, which changes the loss, they would need no backward pass."


def _memory(trainer: Trainer, state: State) -> Iterator[_Change]:
    total, activations = state.history.savings.total, state.history.run.latest.get("activations")
    if activations is None or not activations.active or not total["layers"]:
        return
    recomputed = 1 - total["kept"] / total["layers"]
    gain = _WORTH["activations"] * recomputed * state.history.clock.share(UPDATE)
    fact = f"{recomputed:.0%} of layers were recomputed"
    is_colocated = getattr(trainer, "use_vllm", False) and getattr(trainer.args, "vllm_mode", None) == "colocate"
    if _flags.current().max_memory_mb is not None:
        yield gain, f"Raise PATCHER_MAX_MEMORY_MB, if there is room: {fact}."
    elif is_colocated and getattr(trainer.args, "vllm_enable_sleep_mode", None) is False:
        yield gain, f"Try vllm_enable_sleep_mode=True, which frees vLLM's memory for the update: {fact}."


def _other_phases(trainer: Trainer, state: State) -> Iterator[_Change]:
    clock = state.history.clock
    if (rewards := clock.share(REWARDS)) > 1 / 4:
        yield rewards / 2, f"Speed up the reward functions: they took {rewards:.0%} of the time."
    generating = clock.share(GENERATION) * state.history.run.has_been_on("generation")
    if generating > 1 / 2 and trainer.accelerator.device.type == "cuda":
        graphs = "" if _flags.current().graphs else "PATCHER_GRAPHS=1, after `grpo-patcher verify --generate`, or "
        yield generating / 4, f"Generation took {generating:.0%} of the time. Try {graphs}use_vllm=True."
