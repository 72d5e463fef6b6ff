"""Each transform's before and after, on a toy trainer."""

import ast
import textwrap

import pytest

from patcher.transforms import Mismatch, rewrite
from patcher.transforms._identify import Identity
from tests.patcher.toy_trainer import SOURCE
from tests.support.worker import NEW, OLD


def apply_all(source, release):
    """Takes the source for that release's, whatever its fingerprints."""
    return rewrite(source, Identity("GRPOTrainer", release, (), ""))


def methods(source):
    (trainer,) = [node for node in ast.parse(source).body if getattr(node, "name", "") == "GRPOTrainer"]
    return {node.name: node for node in trainer.body if isinstance(node, ast.FunctionDef)}


def assert_body(method, expected, release=NEW, source=SOURCE):
    body = methods(apply_all(source, release))[method].body
    assert "\n".join(map(ast.unparse, body)) == "\n".join(map(ast.unparse, ast.parse(textwrap.dedent(expected)).body))


@pytest.mark.parametrize(
    ("version", "temperature", "fused"), [(OLD, "temperature", False), (NEW, "_patcher_temperature", True)]
)
def test_the_logprob_method_asks_the_scorer_first(version, temperature, fused):
    expected = f"""
        'Scores.'
        _scores = _replacements.score(
            self, model, input_ids, attention_mask, logits_to_keep, batch_size, compute_entropy, {{'pixels': pixels}},
            temperature=self.{temperature}, autocast={fused}, entropy_gradient={fused},
        )
        if _scores is not None:
            return _scores
        return _replacements.with_mask(self, (model(input_ids), None), attention_mask, logits_to_keep)
    """
    assert_body("_get_per_token_logps_and_entropies", expected, version)


def test_before_0_20_the_logprob_method_returns_a_bare_tensor():
    source = SOURCE.replace("_and_entropies", "").replace("model(input_ids), None", "model(input_ids)")
    expected = """
        'Scores.'
        _scores = _replacements.score(
            self, model, input_ids, attention_mask, logits_to_keep, batch_size, compute_entropy, {'pixels': pixels},
            temperature=self.temperature, autocast=False, entropy_gradient=False,
        )
        if _scores is not None:
            return _scores.bare()
        return _replacements.with_mask(self, model(input_ids), attention_mask, logits_to_keep, bare=True)
    """
    assert_body("_get_per_token_logps", expected, "0.19.1", source)


def test_on_1_14_the_scorer_goes_behind_the_dispatch():
    dispatch = "    def _get_per_token_logps_and_entropies(self, *args): return self._full_logits_logps(*args)\n"
    source = SOURCE.replace("def _get_per_token_logps_and_entropies", "def _full_logits_logps") + dispatch
    assert_body("_get_per_token_logps_and_entropies", "return self._full_logits_logps(*args)", "1.14.2", source)
    assert "_replacements.score(" in ast.unparse(methods(apply_all(source, "1.14.2"))["_full_logits_logps"])


def test_the_loss_takes_the_returned_mask_and_derives_its_own_from_that():
    expected = """
        ids, counted = inputs["ids"], inputs["completion_mask"]
        attended = join(inputs["prompt_mask"], counted)
        _scores = self._get_per_token_logps_and_entropies(model, ids, attended, 3)
        logps, _ = _scores
        counted = _replacements.returned_mask(self, _scores, attended, counted)
        trained = counted * inputs["tool_mask"]
        return total(logps, trained)
    """
    assert_body("_compute_loss", expected)


def test_the_inherited_training_step_is_reached_through_us():
    expected = """
        loss = _replacements.micro_step(self, super().training_step, model, inputs, count)
        return loss
    """
    assert_body("training_step", expected)


def test_compute_loss_no_longer_refuses_outputs():
    expected = """
        with _replacements.loss_call(self, inputs, return_outputs) as (inputs, _result):
            return _result(self._compute_loss(model, inputs))
    """
    assert_body("compute_loss", expected)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("class GRPOTrainer", "class Other", "expected one class GRPOTrainer, found 0"),
        ("def _compute_loss", "def _loss", "expected one scoring call, found 0"),
        ("logits_to_keep, batch_size", "batch_size, logits_to_keep", "does not take"),
        ("super().training_step(", "self._own_step(", "call of the inherited training_step"),
        ("pixels=None", "*extra", "arguments that it does not name"),
        ('raise ValueError("no")', "return 0, 1", "refusal of return_outputs"),
        ('inputs["completion_mask"]', "mask_of(inputs)", "read of the completion mask"),
        ("trained = counted * ", "counted *= ", "used before scoring"),
        (
            "return total(",
            "again = self._get_per_token_logps_and_entropies()\n        return total(",
            "one scoring call",
        ),
        ("return total(", "return total((", "cannot parse"),
    ],
)
def test_a_trainer_of_another_shape_is_refused_with_the_reason(old, new, reason):
    assert old in SOURCE
    with pytest.raises(Mismatch, match=reason):
        apply_all(SOURCE.replace(old, new), NEW)


def test_comments_layout_and_local_names_do_not_matter():
    edited = ast.unparse(ast.parse(SOURCE)).replace("counted", "renamed").replace("(model, ids", "(  # why\nmodel, ids")
    expected = apply_all(SOURCE, NEW).replace("counted", "renamed")
    assert ast.dump(ast.parse(apply_all(edited, NEW))) == ast.dump(ast.parse(expected))
