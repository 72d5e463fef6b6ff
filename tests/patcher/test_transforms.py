"""Each transform's before and after, on a toy trainer and on TRL's own source."""

import ast
import importlib.util
import textwrap
from pathlib import Path

import pytest

from patcher.transforms import Mismatch, apply_all
from tests.patcher.toy_trainer import SOURCE
from tests.support.worker import NEW, OLD, ROOT


def trl_source(release):
    old = ROOT / ".stacks" / "trl-0.24" / "trl"
    folder = old if release == OLD else Path(importlib.util.find_spec("trl").origin).parent
    return (folder / "trainer" / "grpo_trainer.py").read_text()


def methods(source):
    (trainer,) = [node for node in ast.parse(source).body if getattr(node, "name", "") == "GRPOTrainer"]
    return {node.name: node for node in trainer.body if isinstance(node, ast.FunctionDef)}


def assert_body(method, expected, release=NEW):
    body = methods(apply_all(SOURCE, release))[method].body
    assert "\n".join(map(ast.unparse, body)) == "\n".join(map(ast.unparse, ast.parse(textwrap.dedent(expected)).body))


@pytest.mark.parametrize(
    ("version", "temperature", "fused"), [(OLD, "temperature", False), (NEW, "_patcher_temperature", True)]
)
def test_the_logprob_method_asks_the_scorer_first(version, temperature, fused):
    expected = f"""
        'Scores.'
        _scores = _replacements.score(
            self, model, input_ids, attention_mask, logits_to_keep, batch_size, compute_entropy,
            temperature=self.{temperature}, autocast={fused}, entropy_gradient={fused}, pixels=pixels,
        )
        if _scores is not None:
            return _scores
        return _replacements.with_mask((model(input_ids), None), attention_mask, logits_to_keep)
    """
    assert_body("_get_per_token_logps_and_entropies", expected, version)


def test_the_loss_takes_the_returned_mask_and_derives_its_own_from_that():
    expected = """
        ids, counted = inputs["ids"], inputs["completion_mask"]
        attended = join(inputs["prompt_mask"], counted)
        _scores = self._get_per_token_logps_and_entropies(model, ids, attended, 3)
        logps, _ = _scores
        counted = _replacements.returned_mask(_scores, attended, counted)
        trained = counted * inputs["tool_mask"]
        return total(logps, trained)
    """
    assert_body("_compute_loss", expected)


def test_buffered_micro_batches_are_served_through_us():
    expected = """
        inputs = _replacements.micro_batch(self, self._buffered_inputs, self._step % 2)
        return inputs
    """
    assert_body("_prepare_inputs", expected)


def test_compute_loss_no_longer_refuses_outputs():
    expected = """
        with _replacements.LossCall(self, inputs, return_outputs) as _call:
            return _call.result(self._compute_loss(model, inputs))
    """
    assert_body("compute_loss", expected)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("class GRPOTrainer", "class Other", "expected one class GRPOTrainer, found 0"),
        ("def _compute_loss", "def _loss", "expected one method _compute_loss"),
        ("model(input_ids), None", "model(input_ids)", "expected it to return 2 values"),
        ("logits_to_keep, batch_size", "batch_size, logits_to_keep", "does not take"),
        ("_buffered_inputs[self._step % 2]", "_buffered_inputs.pop()", "read of a buffered micro-batch"),
        ("temperature=self.temperature", "temperature=1", "does not give its temperature"),
        ("pixels=None", "**extra", "arguments that it does not name"),
        ('raise ValueError("no")', "return 0, 1", "refusal of return_outputs"),
        ('inputs["completion_mask"]', "mask_of(inputs)", "read of the completion mask"),
        ("trained = counted * ", "counted *= ", "used before scoring"),
        ("return total(", "self._get_per_token_logps_and_entropies()\n        return total(", "one scoring call"),
        ("return total(", "return total((", "cannot parse"),
    ],
)
def test_a_trainer_of_another_shape_is_refused_with_the_reason(old, new, reason):
    assert old in SOURCE
    with pytest.raises(Mismatch, match=reason):
        apply_all(SOURCE.replace(old, new), NEW)


@pytest.mark.parametrize("version", ["0.23.1", "1.17.1", "1.21.0", "1.20.0.dev0", "unknown"])
def test_other_releases_are_refused(version):
    with pytest.raises(Mismatch, match=r"supported releases are 0\.24\.0 and 1\.20\.0|not a version"):
        apply_all(SOURCE, version)


def test_trl_keeps_its_signatures_its_other_methods_and_every_line_of_its_loss(release):
    source = trl_source(release)
    before, after = methods(source), methods(apply_all(source, release))
    assert {name: ast.dump(method.args) for name, method in after.items()} == {
        name: ast.dump(method.args) for name, method in before.items()
    }
    changed = {name for name in before if ast.dump(before[name]) != ast.dump(after[name])}
    assert changed - {"__init__"} == {
        "_get_per_token_logps_and_entropies",
        "compute_loss",
        "_compute_loss",
        "_prepare_inputs",
    }
    lines_before, lines_after = (set(map(ast.unparse, each["_compute_loss"].body)) for each in (before, after))
    (gone,) = lines_before - lines_after
    assert "_get_per_token_logps_and_entropies" in gone


def test_comments_layout_and_local_names_do_not_matter():
    edited = ast.unparse(ast.parse(SOURCE)).replace("counted", "renamed").replace("(model, ids", "(  # why\nmodel, ids")
    expected = apply_all(SOURCE, NEW).replace("counted", "renamed")
    assert ast.dump(ast.parse(apply_all(edited, NEW))) == ast.dump(ast.parse(expected))
