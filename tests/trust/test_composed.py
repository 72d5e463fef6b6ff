"""Losses and hooks that are composed of small behaviours get stock's update on default flags."""

import contextlib
import functools
import random

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.matrix.cases import score_once_more
from tests.support.comparing import active_features, assert_same_logs, assert_same_update
from tests.support.training import Scenario

WHEN = {
    "always": lambda trainer: True,
    "from the second step": lambda trainer: trainer.state.global_step > 0,
    "in the last micro-step": lambda trainer: trainer.accelerator.sync_gradients,
    "in every third call": lambda trainer: trainer.calls % 3 == 0,
    "at random": lambda trainer: random.random() < 0.5,
}


# Each of these runs before the loss. It gives a context for the loss, or a function of the loss, or neither.
def scale_advantages(trainer, model, inputs):
    inputs["advantages"] *= 0.5 + 0.1 * trainer.calls


def shift_advantages(trainer, model, inputs):
    inputs["advantages"] = inputs["advantages"] + 0.3 * np.random.rand()


def drop_rows(trainer, model, inputs):
    inputs["advantages"].mul_((torch.rand(len(inputs["advantages"])) < 0.7).to(model.device))


def cut_completions(trainer, model, inputs):
    inputs["completion_mask"][:, 5:] = 0


def clip_gradients(trainer, model, inputs):
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)


def drop_gradients(trainer, model, inputs):
    model.zero_grad(set_to_none=False)


def shrink_a_weight(trainer, model, inputs):
    model.get_base_model().model.norm.weight.data *= 0.95


def rescale_the_adapter(trainer, model, inputs):
    from peft.helpers import rescale_adapter_scale

    return rescale_adapter_scale(model, 0.5 + trainer.calls % 4 / 4)


@contextlib.contextmanager
def freeze_a_layer(trainer, model, inputs):
    trained = [each for each in model.get_base_model().model.layers[0].parameters() if each.requires_grad]
    for each in trained:
        each.requires_grad_(False)
    yield
    for each in trained:
        each.requires_grad_(True)


def steer_for_this_loss(trainer, model, inputs):
    return model.get_base_model().model.norm.register_forward_hook(lambda module, _, states: steer_late(states))


def add_a_likelihood(trainer, model, inputs):
    return lambda loss: loss - 0.01 * (score_once_more(trainer, model, inputs) * inputs["completion_mask"]).sum()


def read_padding(trainer, model, inputs):
    return lambda loss: loss * np.mean(score_once_more(trainer, model, inputs).tolist()) / 5


def run_a_backward_pass(trainer, model, inputs):
    (0.01 * score_once_more(trainer, model, inputs)[:, 0].sum()).backward()


IN_THE_LOSS = [
    *(scale_advantages, shift_advantages, drop_rows, cut_completions, clip_gradients, drop_gradients, shrink_a_weight),
    *(rescale_the_adapter, freeze_a_layer, steer_for_this_loss, add_a_likelihood, read_padding, run_a_backward_pass),
]


def steer_late(states):
    return states + (torch.arange(states.size(1), device=states.device) >= 14)[:, None] * states.flip(2) / 2


def add_noise(states):
    return states + 0.1 * torch.randn_like(states)


def centre(states):
    return states - states.mean((0, 1)) / 2


def clip_its_gradient(states):
    states = states.clone()
    if states.requires_grad:
        states.register_hook(lambda gradient: gradient * (0.01 / gradient.norm().clamp(min=0.01)))
    return states


IN_THE_MODEL = [steer_late, add_noise, centre, clip_its_gradient]


def with_behaviours(behaviours, base):
    class Composed(base):
        def compute_loss(self, model, inputs, *args, **kwargs):
            with contextlib.ExitStack() as stack:
                results = [act(self, model, inputs) for act, when in behaviours if WHEN[when](self)]
                for each in results:
                    if hasattr(each, "__exit__"):
                        stack.enter_context(each)
                loss = super().compute_loss(model, inputs, *args, **kwargs)
                for each in results:
                    loss = each(loss) if callable(each) and not hasattr(each, "__exit__") else loss
            self.calls += 1
            return loss

    return Composed if behaviours else base


def put_into_the_model(behaviours, trainer):
    def put(act, when, as_hook, mlp):
        def change(states):
            return act(states) if WHEN[when](trainer) else states

        if as_hook:
            mlp.register_forward_hook(lambda module, inputs, states: change(states))
        else:
            mlp.forward = functools.partial(lambda forward, states: change(forward(states)), mlp.forward)

    trainer.calls = 0
    for behaviour, layer in zip(behaviours, trainer.model.get_base_model().model.layers, strict=False):
        put(*behaviour, layer.mlp)


_WHEN = st.sampled_from(sorted(WHEN))
_IN_THE_LOSS = st.lists(st.tuples(st.sampled_from(IN_THE_LOSS), _WHEN), min_size=1, max_size=3)
_IN_THE_MODEL = st.lists(st.tuples(st.sampled_from(IN_THE_MODEL), _WHEN, st.booleans()), min_size=1, max_size=2)


@settings(max_examples=20)
@given(
    code=st.tuples(_IN_THE_LOSS, st.just([]))
    | st.tuples(st.just([]) | _IN_THE_LOSS, _IN_THE_MODEL)
    | st.tuples(_IN_THE_LOSS, st.just(())),
    batch_size=st.sampled_from([1, 2, 4]),
    iterations=st.sampled_from([1, 2]),
    seed=st.integers(0, 3),
)
def test_any_composition_makes_stocks_update(train_both, release, code, batch_size, iterations, seed):
    in_the_loss, in_the_model = code
    batches = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": 8 // batch_size}
    scenario = Scenario(
        batches | {"num_iterations": iterations, "learning_rate": 0.01},
        lora={},
        prompts=4,
        seed=seed,
        subclass=functools.partial(with_behaviours, in_the_loss),
        customise=functools.partial(put_into_the_model, in_the_model),
    )
    patched, stock = train_both(release, scenario)
    assert_same_update(patched, stock)
    assert_same_logs(patched, stock)
    if not in_the_model and all(act is not steer_for_this_loss for act, _ in in_the_loss):
        assert (patched.stock_scoring_calls, "head" in active_features(patched)) == (0, True)
