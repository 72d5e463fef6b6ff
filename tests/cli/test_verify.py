"""One test starts real processes. The others run the same trials in forks, which import only TRL anew."""

import itertools
import json
import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.cli.support import FEATURES, SMALL, features_on, grpo_patcher
from tests.support.stacks import NEW, OLD, OLDEST, ROOT

# Stands for a machine whose kernel kills stock TRL at 4 rows a micro-batch.
_SHORT_OF_MEMORY = """
import os, pickle, signal, sys
if sys.orig_argv[2:4] == ["patcher._cli.verifying.trial", "stock"]:
    folder = sys.orig_argv[4]
    with open(f"{folder}/job", "rb") as file:
        if pickle.load(file).batch_size == 4:
            open(f"{folder}/training", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
"""


def test_in_real_processes_it_survives_a_killed_stock_run_and_reports_everything(saved_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(_SHORT_OF_MEMORY)
    chat = [{"role": "user", "content": "<5> <6> <7>"}]
    completions = ["<8> <9>", "<10>", "<11> <12> <13>", ""]
    lines = [(chat, [0, 0, 0, 0]), ("<20> <21>", [1, 1, 1, 1]), (chat, [0, 1, 0, 0.5])]
    rollouts = tmp_path / "rollouts.jsonl"
    rollouts.write_text(
        "\n".join(json.dumps({"prompt": p, "completions": completions, "rewards": r}) for p, r in lines)
    )

    path = os.pathsep.join([str(tmp_path), str(ROOT)])
    done = grpo_patcher("verify", saved_model(), "--rollouts", rollouts, *SMALL, PYTHONPATH=path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Stock TRL ran out of memory. Going on at a batch size of 2." in done.stdout
    assert "2 recorded groups of 4" in done.stdout
    assert features_on(done.stdout) == set(FEATURES) - {"skipping"}  # So few idle tokens do not pay for a call.
    assert 0 < float(re.search(r"gradient, relative +(\S+)", done.stdout)[1]) < 1e-4
    times = re.search(
        r"without generation +\S+ s +(\S+) s .*x the speed\ncompiling, once for a run +(\S+) s\n", done.stdout
    )
    assert 0 < float(times[1]) < float(times[2])
    assert re.search(r"Only a run of over [\d,]+ steps compiles its layers to train", done.stdout)
    assert re.search(r"\npeak memory above idle +\d+ MB +\d+ MB", done.stdout)
    assert re.search(
        r"activations +on .*keeps all 2 layers.*\n +fusion +on .*2 layers and 2 MLPs compiled", done.stdout
    )
    assert "\nMATCH: " in done.stdout
    assert "patched: step 2 of 2, micro-batch 4 of 4" in done.stderr


@pytest.mark.parametrize(
    ("release", "options"),
    [
        (OLDEST, ["--batch-size", "2"]),
        (OLD, ["--lora-rank", "0", "--batch-size", "1", "--set", "beta=0.1", "--set", "temperature=0.7"]),
        (NEW, ["--dtype", "bfloat16", "--lora-targets", "q_proj,v_proj"]),
    ],
)
def test_it_matches_on_each_library_stack_with_dropout_in_the_model(verify, saved_model, release, options):
    code, output = verify(saved_model(release=release, attention_dropout=0.3), *options, release=release)
    assert code == 0, output
    assert f"TRL {release}, {'bfloat16' if 'bfloat16' in options else 'float32'} on cpu" in output
    assert {"head", "packing", "sharing"} <= features_on(output)
    assert "Stock TRL is wrong" not in output
    assert "The model's own dropout was off" in output


def test_a_batch_with_no_row_to_skip_proves_nothing_about_skipping(verify, saved_model):
    code, output = verify(saved_model(), "--groups", "1")
    assert (code, "what did not run: skipping, fusion, balancing, generation." in output) == (0, True), output


@pytest.mark.parametrize(("release", "options"), [(NEW, ["--set", "beta=0.1"]), (OLD, []), (OLDEST, [])])
def test_a_whole_step_draws_the_same_tokens_and_times_each_phase(verify, saved_model, release, options):
    code, output = verify(saved_model(release=release), "--generate", *options, release=release)
    assert (code, "It draws the very same tokens." in output) == (0, True), output
    assert re.search(r"generation on .*shared prefill.* whole step .* generation .* update .*x the speed", output)
    is_compiled = re.search(r"generation on [^;]*; [^;]*compiled layers.* compiling, once for a run [\d.]+ s", output)
    assert bool(is_compiled) == (release != OLDEST), output
    assert int(re.search(r"other tokens, of (\d+) 0 ", output)[1]) > 200


_EAGER = {"PATCHER_COMPILE": "0"}


def test_where_rounding_changes_a_draw_the_updates_are_still_compared(verify, saved_model):
    code, output = verify(saved_model(), "--generate", "--dtype", "bfloat16", fault=one_draw_differs, flags=_EAGER)
    assert (code, "both runs trained on stock's tokens" in output) == (0, True), output


def one_draw_differs():
    import torch

    draw, steps = torch.multinomial, itertools.cycle(range(64))
    torch.multinomial = lambda *args, **kwargs: draw(*args, **kwargs) ^ (next(steps) == 40)


def generation_a_little_cold():
    from replacements._generation.decoding import Decoding

    right = Decoding._model

    def wrong(self, *args, **kwargs):
        output = right(self, *args, **kwargs)
        output["logits"] = output.logits * (1 if self._strict else 1.01)
        return output

    Decoding._model = wrong


def test_a_fault_in_the_logits_of_generation_alone_is_a_mismatch(verify, saved_model):
    code, output = verify(saved_model(), "--generate", fault=generation_a_little_cold)
    assert (code, "does not sample as stock TRL does" in output) == (1, True), output


def save_adapter(base, folder):
    from transformers import AutoModelForCausalLM

    from tests.support.models import with_lora

    with_lora(AutoModelForCausalLM.from_pretrained(base), lora_dropout=0.5).save_pretrained(folder)


def test_a_saved_adapter_is_trained_on_its_base_model(verify, saved_model, forks, tmp_path):
    forks(NEW, False, save_adapter, saved_model(), tmp_path)
    code, output = verify(tmp_path)
    assert code == 0, output
    assert f"the adapter in {tmp_path}" in output


def _tamper(change):
    from replacements._scoring import execute

    spread = execute._spread
    execute._spread = lambda *args: change(spread(*args))


def gradients_one_percent_high():
    _tamper(lambda scores: scores + 0.01 * (scores - scores.detach()))


def logprobs_a_little_high():
    _tamper(lambda scores: scores + 0.002)


def test_a_fault_in_the_gradient_alone_is_a_mismatch(verify, saved_model):
    code, output = verify(saved_model(), fault=gradients_one_percent_high)
    assert (code, "MISMATCH" in output) == (1, True), output
    assert "gradient, relative 1.0e-02" in output


def reference_logprobs_a_little_high():
    _tamper(lambda scores: scores if scores.requires_grad else scores + 0.002)


def test_a_fault_in_the_reference_pass_alone_is_a_mismatch(verify, saved_model):
    code, output = verify(saved_model(), "--set", "beta=0.001", fault=reference_logprobs_a_little_high)
    assert (code, "log-probabilities, mean 2.0e-03" in output) == (1, True), output


def test_where_stock_is_wrong_the_referee_decides_and_still_catches_a_fault(verify, saved_model):
    code, output = verify(saved_model("gpt2"))
    assert (code, "Stock TRL is wrong on this model" in output) == (0, True), output
    code, output = verify(saved_model("gpt2"), fault=logprobs_a_little_high)
    assert (code, "MISMATCH" in output) == (1, True), output


def ineligible():
    from replacements._step_aside import StepAside
    from replacements._trl import requests

    def refuse(*args):
        raise StepAside("of a planted reason")

    requests.inspect_for = refuse


def test_a_run_that_fell_back_proves_nothing(verify, saved_model):
    code, output = verify(saved_model(), fault=ineligible)
    assert code == 3, output
    assert "NOTHING PROVED: the patched run fell back to TRL's own scoring (of a planted reason)" in output


def scripted(monkeypatch, capsys, launch, *arguments):
    from patcher import _cli

    monkeypatch.setattr(_cli.verify, "launch", launch)
    try:
        code = _cli.main(["verify", *arguments])
    except SystemExit as stop:
        code = stop.code
    return code, " ".join("".join(capsys.readouterr()).split())


def test_the_batch_shrinks_by_rows_and_then_by_length_until_nothing_is_left(monkeypatch, capsys):
    from patcher._cli.verifying.launching import TrialFailed

    tried = []

    def launch(who, job, folder):
        tried.append((job.batch_size, job.share_of_text))
        raise TrialFailed("", out_of_memory=True, was_training=True)

    code, output = scripted(monkeypatch, capsys, launch, "model", "--groups", "3", "--batch-size", "6")
    assert tried == [(6, 1), (3, 1), (1, 1), (1, 1 / 2), (1, 1 / 4), (1, 1 / 8), (1, 1 / 16)]
    assert (code, "even on the smallest batch" in output) == (3, True)


def test_an_allocation_that_fails_counts_as_out_of_memory_and_another_error_does_not(monkeypatch, tmp_path):
    import torch

    from patcher._cli.verifying import trial

    (tmp_path / "job").write_bytes(b"N.")  # None, pickled.
    monkeypatch.setattr(sys, "stdout", sys.stdout)
    monkeypatch.setattr(trial, "run_trial", lambda *args: torch.empty(2**60, dtype=torch.uint8))
    assert trial.main("stock", tmp_path) == trial.OUT_OF_MEMORY
    monkeypatch.setattr(trial, "run_trial", lambda *args: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError):
        trial.main("stock", tmp_path)


def test_a_full_disk_is_no_mismatch(monkeypatch, tmp_path):
    from patcher._cli.exits import Stop
    from patcher._cli.verifying import launching, trial

    (tmp_path / "job").write_bytes(b"N.")
    monkeypatch.setattr(sys, "stdout", sys.stdout)
    monkeypatch.setattr(trial, "run_trial", lambda *args: trial._save(({}, {}, {}), Path("/dev/full")))
    ended = SimpleNamespace(returncode=trial.main("patched", tmp_path))
    monkeypatch.setattr(launching.subprocess, "run", lambda *args, **kwargs: ended)
    with pytest.raises(Stop, match="Set TMPDIR") as stop:
        launching.launch("patched", SimpleNamespace(device="cpu"), tmp_path)
    assert stop.value.code == 3


NAN = float("nan")


@pytest.mark.parametrize(
    ("precision", "gradient_norm", "from_stock", "from_referee", "expected"),
    [
        ("bfloat16", 1, 0.02, None, (0, "MATCH: the patched run makes")),
        ("float32", 1, 0.02, (0, 0.02), (1, "MISMATCH")),
        ("float32", 1, NAN, (0, NAN), (1, "MISMATCH")),
        ("bfloat16", 1, 0.1, (0.07, 0.08), (0, "stock TRL has as much")),
        ("bfloat16", 1, 0.1, (0.02, 0.08), (1, "MISMATCH")),
        ("bfloat16", 1, 0.9, (0.9, 0.3), (1, "MISMATCH")),  # That stock is wrong is no excuse.
        ("float32", 0, 0, None, (3, "both are zero")),
        ("float16", NAN, NAN, None, (3, "not finite")),
    ],
)
def test_the_verdict(monkeypatch, capsys, precision, gradient_norm, from_stock, from_referee, expected):
    from patcher._cli.verifying.job import Differences, Outcome
    from patcher._status import Status

    def launch(who, job, folder):
        errors = zip(("stock", "patched"), from_referee if who == "referee" else [from_stock], strict=False)
        outcome = Outcome("", precision, 1, NAN, gradient_norm, Status(NEW, "cpu", {}))
        return replace(outcome, differences={name: Differences(0, 0, error) for name, error in errors})

    code, output = scripted(monkeypatch, capsys, launch, "model")
    assert (code, expected[1] in output) == (expected[0], True), output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name one model"),
        (["./no/such/folder"], "neither a folder nor the name of a model"),
        ([str(Path(__file__).parent)], "it has no config.json"),
        (["model", "--rollouts", str(Path(__file__))], "line 1: it is not JSON"),
        (["x.yaml"], "Write `--config x.yaml`"),
        (["x.jsonl"], "Write `--rollouts x.jsonl`"),
        ([__file__], "is a file. Name the model's folder"),
        (["model", "--generate", "--batches", "2"], "times one batch"),
        (["model", "--batch-size", "3"], "does not divide"),
        (["model", "--groups", "0"], "at least 1"),
        (["model", "--device", "gpu"], "not a device"),
        (["model", "--set", "max_steps=3"], "sets max_steps itself"),
    ],
)
def test_bad_input_is_refused_before_anything_is_loaded(monkeypatch, capsys, arguments, message):
    code, output = scripted(monkeypatch, capsys, None, *arguments)
    assert (code, message in output) == (2, True), output
