"""One release of each kind trains as stock does, and the transforms fit them all. `make matrix` trains them all."""

import ast
import json
import re

import pytest

from patcher.transforms import identify, rewrite
from patcher.transforms._identify import SUBCLASS_LOSSES, TESTED
from tests.generation.sampling import assert_same_run, parts, sampled
from tests.matrix.__main__ import PAGE, line_of, with_table
from tests.matrix.cases import EVERYTHING
from tests.matrix.check import Row, check_release
from tests.matrix.fingerprints import MODULES, releases_with, subclass_losses
from tests.support import training
from tests.support.stacks import ALL_RELEASES, EARLIER_PATCHES, NEW, OLDER_TRANSFORMERS, trl_source

KINDS = {
    "0.16.1": "the loss in compute_loss",
    "0.18.2": "a bare tensor, and the reference scored in the loss",
    "0.26.2": "two values, and a tool mask only with tools",
    "1.9.2": "three values, and luspo counts padding",
    "1.14.2": "a dispatching method",
    "1.20.0": "a fused head",
}
_EDITED = {"__init__", "compute_loss", "_compute_loss", "_prepare_inputs", "training_step", "_full_logits_logps"}
_EDITED |= {"_generate", "_generate_single_turn", "_generate_and_score_completions"}
_EDITED |= {"_get_per_token_logps", "_get_per_token_logps_and_entropies"}


@pytest.mark.parametrize("version", KINDS)
def test_a_release_of_each_kind_trains_as_stock_does(forks, version):
    assert check_release(forks, version).features >= {"head", "native", "packing", "sharing", "skipping"}


@pytest.mark.parametrize("stack", OLDER_TRANSFORMERS)
def test_the_newest_release_trains_as_stock_does_on_an_older_transformers(forks, stack):
    row = check_release(forks, NEW, stack)
    assert (row.transformers, row.features) == (f"{stack.removeprefix('transformers-')}.0", EVERYTHING)


@pytest.mark.parametrize("stack", OLDER_TRANSFORMERS)
def test_and_a_hybrid_samples_stocks_tokens_from_one_padded_prompt(forks, stack):
    batch = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1, "num_generations": 8}
    hybrid = {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16}
    scenario = sampled(batch | {"pad_to_multiple_of": 16}, family="lfm2", model=hybrid, rewards="distinct")
    patched, stock = forks.both(NEW, training.train, scenario, stack=stack)
    assert_same_run(patched, stock)
    assert ("shared prefill" in parts(patched)) == (stack != "transformers-5.0")  # There it has a cache of its own.


def methods(source):
    (trainer,) = [node for node in ast.parse(source).body if getattr(node, "name", "") == "GRPOTrainer"]
    return {node.name: node for node in trainer.body if isinstance(node, ast.FunctionDef)}


def simple_statements(method):
    return {ast.unparse(node) for node in ast.walk(method) if isinstance(node, ast.Assign | ast.AugAssign | ast.Expr)}


@pytest.mark.parametrize("version", ALL_RELEASES)
def test_the_transforms_fit_and_keep_signatures_other_methods_and_the_loss(version):
    source = trl_source(version)
    identity = identify(source, version, trl_source(version, "trainer/utils"))
    assert identity == ("GRPOTrainer", version, (), "")
    rewritten = rewrite(source, identity)
    assert rewritten.count("_replacements.score(") == rewritten.count("_replacements.returned_mask(") == 1
    before, after = methods(source), methods(rewritten)
    assert list(after) == list(before)
    for name, method in before.items():
        kept = [method.args, *method.decorator_list] if name in _EDITED else [method]
        now = [after[name].args, *after[name].decorator_list] if name in _EDITED else [after[name]]
        assert list(map(ast.dump, now)) == list(map(ast.dump, kept)), name
    loss = "_compute_loss" if "_compute_loss" in before else "compute_loss"
    gone = simple_statements(before[loss]) - simple_statements(after[loss])
    assert [line for line in gone if not re.search("_get_per_token_logps|num_iterations > 1", line)] == []


def test_the_fingerprints_and_the_table_list_every_release():
    tested = json.loads(TESTED.read_text())
    for trainer in MODULES:
        assert list(tested[trainer]) == releases_with(trainer, ALL_RELEASES + EARLIER_PATCHES)
    listed = re.findall(r"^\| (\d+\.\d+\.\d+) \|", PAGE.read_text(), re.MULTILINE)
    assert listed == [*tested["GRPOTrainer"], *[NEW] * len(OLDER_TRANSFORMERS)]


def test_the_fingerprints_list_the_losses_of_trls_own_subclasses():
    assert json.loads(TESTED.read_text())[SUBCLASS_LOSSES] == subclass_losses() != []


def test_writing_the_table_leaves_the_rest_of_the_page():
    page = PAGE.read_text()
    line = line_of(Row("9.9.9", "6.0", {"head", "native", "packing", "sharing"}, 2, 3e-6))
    assert line == "| 9.9.9 | 6.0 | all but `batching`, `merging`, `skipping` | 2 | 3e-06 |\n"
    others = [each for each in page.splitlines(True) if not re.match(r"\| \d+\.\d+\.\d+ \|", each)]
    assert [each for each in with_table(page, [line]).splitlines(True) if each != line] == others
