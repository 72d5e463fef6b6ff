"""However a step ends, the micro-batches that waited for its last micro-step are not lost."""

import dataclasses

import pytest

from tests.features.test_training import ONE_AT_A_TIME, assert_parity
from tests.support import training
from tests.support.comparing import active_features, assert_same_update, relative_error
from tests.support.training import Scenario, is_training
from tests.support.worker import NEW

_CONFIG = ONE_AT_A_TIME | {"max_steps": 4, "learning_rate": 0.005}


@dataclasses.dataclass
class StopFromACallback:
    flag: str

    def __call__(self, trainer):
        from transformers import TrainerCallback

        steps = []

        class Stopping(TrainerCallback):
            def on_step_begin(_, args, state, control, **ignored):
                steps.append(state.global_step)
                setattr(control, self.flag, len(steps) == 2)

        trainer.add_callback(Stopping())


@dataclasses.dataclass
class BetweenMicroSteps:
    """Acts after the third micro-step of the second step, where only a signal handler or another thread could."""

    act: object

    def __call__(self, trainer):
        calls = []

        def floating_point_ops(inputs):
            calls.append(inputs)
            if len(calls) == 8 + 3:
                self.act(trainer)
            return 0

        trainer.floating_point_ops = floating_point_ops


def end_the_epoch(trainer):
    trainer.control.should_epoch_stop = True


def end_the_run(trainer):
    trainer.control.should_training_stop = True


def fail(trainer):
    raise OSError("the disk is full")


@pytest.mark.parametrize(
    "stop", [StopFromACallback("should_epoch_stop"), BetweenMicroSteps(end_the_epoch)], ids=["a callback", "a signal"]
)
def test_an_epoch_that_ends_inside_a_step_carries_its_gradients_into_the_next(train_both, release, stop):
    patched, stock = train_both(release, Scenario(_CONFIG, prompts=6, rewards="distinct", customise=stop))
    assert "merging" in active_features(patched)
    assert_same_update(patched, stock)
    losses = [[log["loss"] for log in run.logs if "loss" in log] for run in (patched, stock)]
    assert losses[0] == pytest.approx(losses[1], abs=2e-4)


@pytest.mark.parametrize("accumulation", [3, 5])
def test_data_that_ends_inside_a_step(train_both, release, accumulation):
    config = _CONFIG | {"gradient_accumulation_steps": accumulation, "steps_per_generation": 4, "max_steps": 6}
    assert_parity(*train_both(release, Scenario(config, prompts=2, rewards="distinct")))


def gradients_left_behind(scenario):
    trainer = training.build_trainer(scenario)
    try:
        trainer.train()
    except OSError as error:
        assert str(error) == "the disk is full"  # noqa: PT017 (only some of the stops raise)
    return {name: parameter.grad for name, parameter in trainer.model.named_parameters()}


@pytest.mark.parametrize(
    "stop",
    [StopFromACallback("should_training_stop"), BetweenMicroSteps(end_the_run), BetweenMicroSteps(fail)],
    ids=["a callback", "a signal", "an exception"],
)
def test_a_run_that_ends_inside_a_step_leaves_stocks_gradients(workers, release, stop):
    scenario = Scenario(_CONFIG, rewards="distinct", customise=stop)
    patched, stock = (workers(release, side)(gradients_left_behind, scenario) for side in (True, False))
    assert all(gradient.any() for gradient in stock.values())
    assert relative_error(patched, stock) < 1e-4


def weights_after_a_second_try(scenario):
    """The second step's first model call fails. Under stock TRL that is its first micro-batch's."""
    trainer, failures = training.build_trainer(scenario), []

    def fail_once(module, arguments):
        if is_training(trainer.model) and trainer.state.global_step == 1 and not failures:
            failures.append(module)
            fail(trainer)

    trainer.model.model.layers[0].register_forward_pre_hook(fail_once)
    before = {name: each.detach().clone() for name, each in trainer.model.named_parameters()}
    with pytest.raises(OSError, match="the disk is full"):
        trainer.train()
    trainer.train()
    return {name: each.detach() - before[name] for name, each in trainer.model.named_parameters()}


def test_after_a_failed_call_a_second_try_passes_over_no_micro_batch(workers):
    scenario = Scenario(_CONFIG | {"steps_per_generation": 16}, rewards="distinct")
    patched, stock = (workers(NEW, side)(weights_after_a_second_try, scenario) for side in (True, False))
    assert relative_error(patched, stock) < 1e-4
