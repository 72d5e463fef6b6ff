"""Releases that do not exist yet: the newest TRL, edited as the test runs, trains as it does without us."""

import re
import shutil
from dataclasses import replace

import pytest

from tests.matrix.cases import EVERYTHING
from tests.matrix.history import replay
from tests.support import training
from tests.support.comparing import active_features, assert_same_logs, assert_same_update, relative_error
from tests.support.stacks import NEW, OLD, trl_folder
from tests.support.training import Scenario

SCENARIO = Scenario({"temperature": 0.7, "loss_type": "grpo"}, prompts=2)
REGROUPED = {"PATCHER_MAX_TOKENS": "1"}
MERGING = {"batching", "merging"}

SCORING = r"(?m)^        logps = torch.cat\(all_logps, dim=0\)\n"
SIGNATURE = r"(?m)^        sampling_mask=None,\n(?=    \) -> tuple)"
END_OF_LOSS = r"(?m)^(?=        return loss\n\n    (#.*\n    )*def prediction_step)"
AFTER_STEP = r"(?m)^        self._step \+= 1\n"
SCORING_CALL = r"(?m)^            compute_entropy=True,\n"


def add(place, *lines):
    return place, r"\g<0>" + "".join(f"        {line}\n" for line in lines)


def edited_release(folder, release, edits):
    shutil.copytree(trl_folder(release) / "trl", folder / "trl")
    path = folder / "trl" / "trainer" / "grpo_trainer.py"
    for old, new in edits:
        source, count = re.subn(old, new, path.read_text())
        assert count == 1, old
        path.write_text(source)
    with (folder / "trl" / "__init__.py").open("a") as file:
        file.write("\nsys.modules[__name__].__version__ = '9.0.0'\n")
    return folder


def train_each(scenarios):
    return [training.train(scenario) for scenario in scenarios]


HARMLESS = [
    add(SCORING, "logps = logps.contiguous() * (1 + shift)", "self._scoring_calls = 1"),
    add(SIGNATURE, "shift=0,", "video=None,", "**others,"),
    add(SCORING_CALL, "    video=inputs.get('video'),"),
    add(END_OF_LOSS, "self._metrics[mode]['tokens'].append(mask.sum().item())", "loss = loss + 0"),
    add(AFTER_STEP, "self._device = next(model.parameters()).device", "self._last = output.detach()"),
    (r"inputs = self._buffered_inputs\[self._step % self.args.steps_per_generation\]", r"\g<0> or None"),
]


def test_harmless_edits_keep_every_feature_but_batching(forks, tmp_path):
    half = replace(SCENARIO, config={"bf16": True, "gradient_checkpointing": True, "max_steps": 1}, lora={})
    reference = replace(SCENARIO, config={"beta": 0.1, "num_iterations": 2}, evaluate=True)
    trl = edited_release(tmp_path, NEW, HARMLESS)
    runs = forks.both(NEW, train_each, [SCENARIO, half, reference], trl=trl)
    for (patched, stock), tolerance, lost in zip(
        zip(*runs, strict=True), (1e-4, 0.1, 1e-4), ([], [], ["skipping"]), strict=True
    ):
        assert active_features(patched) == EVERYTHING.difference(lost, ["batching"]), str(patched.status)
        assert patched.tokens < 0.8 * stock.tokens
        assert_same_update(patched, stock, tolerance)
    (patched, *_), (stock, *_) = runs
    assert_same_logs(patched, stock)
    assert patched.stock_scoring_calls == 1  # The check's.
    assert "is checked as it runs: _compute_loss, _prepare_inputs, scoring, training_step" in patched.status.note


_LATER = "if self.state.global_step > 0: "
_SCALED = add(END_OF_LOSS, "loss = loss * getattr(self, 'temperature_scale', 1)")
HARMFUL = {
    "values": (NEW, [add(SCORING, "logps = logps * 1.01")], EVERYTHING, "log-probabilities differ"),
    "gradients alone": (NEW, [add(SCORING, "logps = (logps + logps.detach()) / 2")], EVERYTHING, "gradients differ"),
    "no temperature": (OLD, [("logits / self.temperature", "logits")], EVERYTHING, "log-probabilities differ"),
    "scoring, later": (NEW, [add(SCORING, _LATER + "logps = logps * 1.2")], EVERYTHING, "log-probabilities differ"),
    "a value for the loss": (
        NEW,
        [add(SCORING, "self._scale = logps.detach().mean()"), add(END_OF_LOSS, "loss = loss * self._scale / 4")],
        EVERYTHING,
        "it sets _scale, which _compute_loss uses",
    ),
    "a new argument": (
        NEW,
        [add(SIGNATURE, "scale=1,"), add(SCORING, "logps = logps * scale"), add(SCORING_CALL, "    scale=2,")],
        EVERYTHING,
        "the batch has scale",
    ),
    "idle rows": (
        NEW,
        [add(END_OF_LOSS, "loss = loss - 0.1 * per_token_logps.sum() / mask.sum()")],
        {"skipping", "batching"},
        "trains on rows without an advantage",
    ),
    "idle rows' entropy, later": (
        NEW,
        [add(END_OF_LOSS, _LATER + "loss = loss - 0.1 * entropies.sum() / mask.sum()")],
        {"skipping", "batching"},
        "trains on rows without an advantage",
    ),
    "padding": (
        OLD,
        [add(END_OF_LOSS, "loss = loss - (per_token_logps.mean(1) * advantages).mean()")],
        {"packing", "sharing", "batching"},
        "reads no score of a padded position",
    ),
    "clipping each micro-step": (
        NEW,
        [add(AFTER_STEP, "torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)")],
        MERGING,
        "touches gradients or weights between micro-steps",
    ),
    "clipping, later": (
        NEW,
        [add(AFTER_STEP, _LATER + "torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)")],
        MERGING,
        "touches gradients or weights between micro-steps",
    ),
    "a setting for each micro-step": (
        NEW,
        [add(AFTER_STEP, "self.current_gradient_accumulation_steps *= 2")],
        set(),
        "",
    ),
    "a controller that reads the loss's metrics": (
        NEW,
        [add(AFTER_STEP, "self.temperature_scale = self._metrics['train']['entropy'][-1]"), _SCALED],
        MERGING,
        "reads the loss's entropy",
    ),
    "a tensor for each micro-step": (
        NEW,
        [
            (
                r"(?m)^(?=        return inputs\n)",
                "        self.temperature_scale = inputs['completion_mask'].sum() / 10\n",
            ),
            _SCALED,
        ],
        {"batching"},
        "",
    ),
    "a loss that clips, later": (
        NEW,
        [add(END_OF_LOSS, "if self._step % 4 == 3: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)")],
        MERGING,
        "touches weights or gradients",
    ),
    "a mean over the micro-batch": (
        NEW,
        [add(END_OF_LOSS, "loss = loss * mask.sum() / 10")],
        {"batching"},
        "gets TRL's own micro-batches",
    ),
}


@pytest.mark.parametrize("name", HARMFUL)
def test_a_harmful_edit_makes_its_own_update_from_the_first_step(forks, workers, tmp_path, name):
    release, edits, lost, reason = HARMFUL[name]
    trl, flags = edited_release(tmp_path, release, edits), REGROUPED if lost == {"batching"} else {}
    patched, stock = forks.both(release, training.train, SCENARIO, trl=trl, flags=flags)
    assert relative_error(stock.update, workers(release, False)(training.train, SCENARIO).update) > 5e-3
    assert_same_update(patched, stock)
    assert active_features(patched) == EVERYTHING - lost
    assert reason in str(patched.status)


def test_a_release_with_a_new_loss_and_new_scoring_is_patched_without_fingerprints(forks):
    lost, _ = replay(forks, "0.24.0")
    assert {name for what in lost for name in what.partition(" (")[0].split(", ")} == {"batching", "packing", "sharing"}
