"""What `doctor` and `verify` say of a config or a recording, held against the run itself."""

import dataclasses
import json
import re
import tempfile

import pytest
import yaml

from tests.cli.support import with_bitsandbytes
from tests.distributed import engines
from tests.distributed.launch import Job, launch
from tests.support import training
from tests.support.models import EOS, word
from tests.support.stacks import NEW
from tests.support.training import Replay, Scenario

_BATCH = {"num_generations": 4, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
_COMMON = _BATCH | {"use_cpu": True, "bf16": False, "max_completion_length": 24, "max_steps": 3, "report_to": "none"}
_LORA = {"use_peft": True, "lora_target_modules": ["q_proj", "down_proj"]}
CONFIGS = {
    "LoRA with dropout": _LORA | {"lora_dropout": 0.05, "beta": 0.04},
    "long completions": {"max_completion_length": 400, "max_steps": 1},
    "4 bits": _LORA | {"load_in_4bit": True, "lora_dropout": 0.0},
    "a KL penalty": {"beta": 0.04, "num_iterations": 2},
    "vLLM": {"use_vllm": True},
    "NEFTune": {"neftune_noise_alpha": 5},
}
_EAGER = {"PATCHER_COMPILE": "0"}


def run_as_trl_does(path):
    """With TRL's own parser and script, for as long as its trainer runs. Only the data and vLLM are stood in for."""
    values = yaml.safe_load(path.read_text())
    if values.get("load_in_4bit"):
        with_bitsandbytes()
    from datasets import Dataset
    from trl import GRPOTrainer, get_peft_config, get_quantization_config
    from trl.scripts.grpo import make_parser

    import patcher

    with tempfile.TemporaryDirectory() as folder:
        _, config, model, _ = make_parser().parse_args_and_config(["--config", str(path), "--output_dir", folder])
        uses_vllm, config.use_vllm, config.model_init_kwargs = config.use_vllm, False, {"dtype": model.dtype}
        trainer = GRPOTrainer(
            model.model_name_or_path,
            lambda completion_ids, **ignored: [float(sum(ids) % 5) for ids in completion_ids],
            config,
            Dataset.from_dict({"prompt": [" ".join(map(word, range(5 + n, 30 + 3 * n))) for n in range(6)]}),
            quantization_config=get_quantization_config(model),
            peft_config=get_peft_config(model),
        )
        trainer.generation_config.sequence_bias = [[[EOS], -50.0]]
        if uses_vllm:
            trainer.use_vllm, trainer._generate_single_turn = True, Replay(Scenario(source="vllm"), trainer).vllm_turn
        trainer.train()
    return patcher.status(trainer).features


def said_by_verify(output):
    table = re.findall(r"\b(\w+) (on|off)\b", output.partition("back end")[2].partition("a step, once settled")[0])
    return {name: state == "on" for name, state in table}


def share_saved(text):
    return sum(int(share) for share in re.findall(r"[\d,]+ tokens \((\d+)%\)", text))


@pytest.fixture
def written(saved_model, tmp_path):
    def write(values):
        model = saved_model(hidden_size=64, intermediate_size=128)
        (tmp_path / "grpo.yaml").write_text(yaml.safe_dump({"model_name_or_path": model} | _COMMON | values))
        return tmp_path / "grpo.yaml"

    return write


@pytest.mark.parametrize("name", CONFIGS)
def test_each_feature_is_as_in_the_run_or_is_said_to_be_untried(name, written, doctor, verify, forks):
    path = written(CONFIGS[name])
    run = forks(NEW, True, run_as_trl_does, path)
    code, report = doctor("--config", path, "--json")
    model = json.loads(report)["model"]
    tried = {name: each for name, each in model["features"].items() if not each["reason"].startswith("not tried")}
    assert (code, model["features"].keys() - tried.keys() <= {"fusion"}) == (0, True), report
    assert {name: each["active"] for name, each in tried.items()} == {name: run[name].active for name in tried}

    generate = ["--generate"] * (name not in ("vLLM", "long completions"))
    code, output = verify("--config", path, *generate, flags=_EAGER, batch=())
    said = said_by_verify(output)
    assert (code, "are made up" in output) == (0, True), output
    for feature in run.keys() - {"skipping", "generation"}:
        assert said[feature] == run[feature].active, (feature, output)
    assert said["generation"] == (run["generation"].active and bool(generate))
    assert ("KL penalty" in output) == ("KL penalty" in run["skipping"].reason)

    draws_differ = "dropout draws differ" in run["generation"].reason
    assert draws_differ == (name == "LoRA with dropout")
    assert ("dropout draws differ" in output, "dropout draws differ" in report) == (draws_differ, draws_differ)
    assert ("very same tokens" in output) == (name in ("4 bits", "a KL penalty"))
    if name == "long completions":
        assert re.search(r"completions of 3[6-9]\d tokens", output)
        # The run has no padding but its prompts', and generates too.
        assert share_saved(output) <= share_saved(" ".join(each.saved for each in run.values())) + 8 < 20
        assert "not up to 400" in model["not_tried"][-1]
    if name == "vLLM":
        assert "use_vllm: That engine generates" in output


def test_under_fsdp1_neither_promises_a_gain(written, doctor, verify):
    """It cannot start on a CPU. So the run's side is its own check of the engine, on accelerate's settings."""
    from replacements._step_aside import why_not
    from replacements._trl.eligibility import require_known_engine
    from tests.distributed.test_other_engines import trainer

    reason = why_not(lambda: require_known_engine(trainer("FSDP", fsdp_version=1)))
    code, report = doctor("--config", path := written({"accelerate_config": "fsdp1"}))
    assert (code, reason in report.partition("\nProblems\n")[2], "No problems" in report) == (1, True, False)
    assert not re.search(r"\w+ +on\b", report.partition("accumulation steps")[2].partition("\n\n")[0])
    code, output = verify("--config", path)
    assert (code, reason in output) == (3, True)


@pytest.mark.slow
def test_under_deepspeed_what_one_process_cannot_show_is_said(written, doctor):
    code, report = doctor("--config", written({"accelerate_config": "zero3", "num_processes": 2}), "--json")
    model = json.loads(report)["model"]
    config = _BATCH | {"gradient_checkpointing": True, "max_completion_length": 24}
    run, _ = launch("zero3", {"job": Job(Scenario(config, source="model"))}, patched=True)["job"]
    differing = {name for name, each in model["features"].items() if each["active"] != run.status.features[name].active}
    assert (code, differing, model["features"]["balancing"]["reason"][:9]) == (0, {"balancing"}, "not tried")
    assert "without traced layers, compiled layers" in run.status.features["generation"].reason
    assert re.match(
        "ZeRO-3 on 2 ranks: One process .* `generation` has no traced or compiled layers", model["not_tried"][0]
    )


def savings(text):
    return re.findall(
        r"(packing|sharing|skipping|batching|merging) +on +(saved [^;]*?(?:%\)|rows|prompt|calls|nothing))", text
    )


_RECORDED = Scenario(
    _BATCH | {"max_steps": 4, "max_completion_length": 300},
    model={"hidden_size": 64, "intermediate_size": 128},
    source="vllm",
    calls_are_free=False,
    prompt_lengths=(20, 60),
    completion_lengths=(100, 300),
)


@pytest.mark.parametrize(
    "config", [{}, {"beta": 0.1, "steps_per_generation": 8, "max_steps": 8}], ids=["plain", "reused"]
)
def test_a_recorded_file_gives_verify_the_runs_savings(workers, verify, saved_model, tmp_path, config):
    scenario = dataclasses.replace(_RECORDED, config=_RECORDED.config | config, prompts=16)
    run = workers(NEW, True)(training.train, scenario, flags={"PATCHER_RECORD": str(path := tmp_path / "Run.jsonl")})
    model = saved_model(hidden_size=64, intermediate_size=128)
    code, output = verify(model, "--rollouts", path, "--lora-rank", 0, flags=_EAGER, batch=("--device", "cpu"))
    assert (code, "4 batches of" in output, "are made up" in output) == (0, True, False), output
    said, done = (savings(text) for text in (output, str(run.status)))
    if config:  # TRL deals such a batch's rows to its steps at random, so only the shares agree.
        said, done = ([(name, re.sub(r"[\d,]+ tokens", "", words)) for name, words in each] for each in (said, done))
    assert said == done, output
    assert len(savings(output)) == (4 if config else 5)
    assert config or "saved the backward pass of" in output


def test_a_recording_brings_its_dropout_and_its_lengths(workers, verify, saved_model, tmp_path):
    scenario = Scenario({"max_completion_length": 9}, lora={"lora_dropout": 0.1}, source="model")
    workers(NEW, True)(training.train, scenario, flags={"PATCHER_RECORD": str(path := tmp_path / "run.jsonl")})
    code, output = verify(saved_model(), "--rollouts", path, "--generate", flags=_EAGER)
    assert (code, "with dropout" in output, "very same tokens" in output) == (0, True, False), output
    assert re.search(r"completions of \d tokens .* are not recorded", output)


def test_an_untested_release_is_not_taken_for_one_that_asks_for_no_scores(verify, saved_model):
    code, output = verify(saved_model(), fault=as_an_untested_release, flags=_EAGER)
    assert (code, "head on" in output) == (0, True), output


def as_an_untested_release():
    from trl import GRPOTrainer

    GRPOTrainer._patcher_release = GRPOTrainer._patcher_release._replace(unknown=("_compute_loss",))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "zero3"])
def test_ranks_record_whole_groups_into_one_file(tmp_path, engine):
    from patcher._replay.rollouts import read_rollouts

    # Each rank has a group and a half.
    scenario = Scenario({"per_device_train_batch_size": 3, "max_steps": 5}, prompts=15)
    job = Job(scenario, {"PATCHER_RECORD": str(path := tmp_path / "run.jsonl")}, function=engines.train)
    first, second = launch(engine, {"job": job}, patched=True)["job"]
    sampled = [
        row for batches in zip(first.samples[:4], second.samples, strict=False) for rows in batches for row in rows
    ]
    assert [row for group in read_rollouts(path) for row in group.recorded.completion_ids] == sampled
    assert list(tmp_path.iterdir()) == [path]
