"""Puts every call of a patched run on one rung of the ladder."""

import contextlib
from unittest import mock

from benchmarks.operators import Operators
from tests.support import training

TILE = 8
RUNGS = {
    "all kept": (lambda rung: True, "keeps all "),
    "some kept": (lambda rung: rung.kept_layers == 1, "keeps 1 of "),
    "attention": (lambda rung: rung.keeps_attention and not rung.kept_layers, "keeps attention's output"),
    "recomputed": (lambda rung: not any(rung), "recomputes as TRL does, in an"),
    "tiled": (lambda rung: rung.tile, f"runs MLPs on {TILE} tokens at a time, in an"),
    "offloaded": (lambda rung: rung.offloads, "inputs to the host"),
}


@contextlib.contextmanager
def small_tiles():
    """With offloading, which a CPU has no use for."""
    from replacements._step import budget

    with mock.patch.multiple(budget, _SMALLEST_TILE=TILE, _LARGEST_TILE=TILE, _HAVE_OWN_MEMORY=("cpu", "cuda")):
        yield


@contextlib.contextmanager
def on_rung(name):
    from replacements._scoring.ladder import Ladder

    def place_for(ladder, tokens):
        return next((at for at, rung in enumerate(ladder.rungs) if RUNGS[name][0](rung)), 0)

    with small_tiles(), mock.patch.object(Ladder, "place_for", place_for):
        yield


def train_on_rung(name, scenario):
    with on_rung(name):
        return training.train(scenario)


def flops_on_rung(name, scenario):
    """Of a warm run."""
    trainer = training.build_trainer(scenario)
    with on_rung(name):
        trainer.train()
        with Operators() as operators:
            trainer.train()
    return operators.flops


def assert_on_rung(run, name):
    feature = run.status.features["activations"]
    assert feature.active, feature
    assert RUNGS[name][1] in feature.reason, feature
