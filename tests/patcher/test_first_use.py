"""Our run time loads when a trainer is first used. Forks keep that order, where the workers load it ahead."""

import pickle
import sys
from unittest import mock

import torch

from tests.support.training import Scenario, build_trainer
from tests.support.worker import NEW


def train_after_evaluating_with_another_attention():
    import patcher

    trainer = build_trainer(Scenario())
    assert "replacements._layouts.batched" not in sys.modules
    attention = torch.nn.functional.scaled_dot_product_attention
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", wraps=attention) as other:
        trainer.evaluate(trainer.train_dataset)
    assert other.called
    other.reset_mock()
    trainer.train()
    return other.call_count, patcher.status(trainer).features["sharing"].active


def test_a_function_that_was_replaced_during_first_use_is_not_kept(forks):
    assert forks(NEW, True, train_after_evaluating_with_another_attention) == (0, True)


def methods_after_pickling():
    from trl import GRPOTrainer

    methods = [
        getattr(GRPOTrainer, name) for name in ("train", "get_batch_samples", "training_step", "evaluation_loop")
    ]
    return [pickle.loads(pickle.dumps(method)) is method for method in methods]


def test_the_wrapped_methods_can_be_pickled(forks):
    assert forks.both(NEW, methods_after_pickling) == [[True] * 4] * 2
