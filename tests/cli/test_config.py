"""`--config`. TRL's parser runs in this process, but for the one test that trains."""

import codecs
import os
from unittest import mock

import pytest

from patcher import _cli
from patcher._cli.exits import Stop
from patcher._cli.verifying import config_file, verdict
from patcher._cli.verifying.config_keys import config_from
from patcher._cli.verifying.job import AS_SAVED
from patcher._cli.verifying.options import job_from
from tests.cli.support import features_on
from tests.support.stacks import OLD, OLDEST

_YAML = """\
# Für die Übung
model_name_or_path: org/model
model_revision: v2
dtype: bfloat16
attn_implementation: eager
load_in_4bit: true
use_bnb_nested_quant: true
use_peft: true
lora_r: 8
lora_target_modules: [q_proj, v_proj]
beta: 1e-5
loss_type: dr_grpo
bf16: "false"
activation_checkpointing: false
num_generations: 6
per_device_train_batch_size: 3
gradient_accumulation_steps: 4
"""
_UNUSABLE = """\
output_dir: {folder}/output
push_to_hub: true
hub_model_id: org/trained
report_to: wandb
log_completions: true
log_completions_hub_repo: org/completions
save_strategy: steps
save_steps: 1
resume_from_checkpoint: {folder}/output/checkpoint-1
use_vllm: true
vllm_mode: server
deepspeed: {folder}/missing.json
datasets: [{{path: org/data}}]
reward_funcs: [missing.module.reward]
reward_weights: [0.5, 2]
learning_rate: 1e-5
num_processes: 8
accelerate_config: zero3
"""
_UNUSABLE_KEYS = sorted(line.partition(":")[0] for line in _UNUSABLE.splitlines())


@pytest.fixture
def read(tmp_path):
    """The config and the job that a file's content and some options make."""

    def run(content, *arguments):
        (path := tmp_path / "grpo.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        config = config_from(str(path), config_file.load(str(path)))
        return config, job_from(_cli._parser().parse_args(["verify", *map(str, arguments)]), config)

    with mock.patch.dict(os.environ):
        yield run


def test_the_set_up_comes_from_the_file(read):
    config, job = read(_YAML)
    assert (job.model, job.dtype, job.autocast, config.left_out) == ("org/model", "bfloat16", False, [])
    assert job.loading == {"revision": "v2", "attn_implementation": "eager"}
    assert job.quantization == {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    assert (job.lora["r"], job.lora["lora_alpha"], job.lora["target_modules"]) == (8, 32, ["q_proj", "v_proj"])
    assert job.settings == {"beta": 1e-5, "loss_type": "dr_grpo", "gradient_checkpointing": False}
    assert (job.group_count, job.group_size, job.batch_size) == (2, 6, 3)


def test_what_the_file_does_not_say_is_as_in_trl(read):
    config, job = read("model_name_or_path: m\nlora_r: 4\nbnb_4bit_quant_type: fp4")
    assert (job.lora, job.quantization, job.dtype, job.autocast) == (None, None, "float32", True)
    assert (job.group_count, job.group_size, job.batch_size) == (1, 8, 8)
    assert config.left_out == ["bnb_4bit_quant_type", "lora_r"]


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + _YAML.encode(),
        _YAML.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + _YAML.encode("utf-16-be"),
        "---\n" + _YAML.replace("1e-5", "1.0e-5").replace("true", "yes").replace(": 6", ": '6'"),
    ],
    ids=["marked", "Windows", "big-endian", "respelled"],
)
def test_however_it_was_saved(read, saved):
    assert read(saved) == read(_YAML)


def test_options_win(read):
    options = "other --dtype float32 --bf16 --no-load-in-4bit --attn-implementation sdpa --lora-rank 2 --set beta=0"
    config, job = read(_YAML, *options.split(), "--batch-size", 4, "--groups", 4)
    assert (job.model, job.dtype, job.autocast, job.quantization) == ("other", "float32", True, None)
    assert (job.loading, job.settings["beta"]) == ({"attn_implementation": "sdpa"}, 0)
    assert (job.lora["r"], job.lora["target_modules"]) == (2, ["q_proj", "v_proj"])
    assert "per_device_train_batch_size is 4, not 3" in verdict.not_used(config, job)
    assert read(_YAML, "--load-in-4bit", "--lora-rank", 0)[1].quantization == config.quantization


def test_one_ranks_share_of_a_group_grows_and_rollouts_keep_their_own_size(read, tmp_path):
    _, job = read("num_generations: 6\nper_device_train_batch_size: 4", "m")
    assert (job.group_count, job.batch_size) == (2, 4)
    (tmp_path / "rollouts").write_text('{"prompt": "a", "completions": ["b", "c"], "rewards": [0, 1]}')
    config, job = read(_YAML, "--rollouts", tmp_path / "rollouts")
    assert (job.group_count, job.group_size, job.batch_size) == (1, 2, 2)
    assert "num_generations is 2, not 6" in verdict.not_used(config, job)


def test_what_a_trial_cannot_use_is_named_and_changes_nothing(read, tmp_path):
    extra = "model_init_kwargs: {device_map: auto, cache_dir: out}\nenv: {WANDB_PROJECT: p, PATCHER_MAX_TOKENS: 9}\n"
    config, job = read(_YAML + extra + _UNUSABLE.format(folder=tmp_path))
    nested = ["env.WANDB_PROJECT", "model_init_kwargs.cache_dir", "model_init_kwargs.device_map"]
    assert (config.left_out, config.other_engine) == (sorted(_UNUSABLE_KEYS + nested), "use_vllm")
    assert (os.environ["PATCHER_MAX_TOKENS"], os.environ.get("WANDB_PROJECT") == "p") == ("9", False)
    assert job == read(_YAML)[1]


def test_model_init_kwargs_win_over_the_models_keys_as_in_trl(read):
    quantization = "quantization_config: {load_in_4bit: true, bnb_4bit_compute_dtype: float16}"
    _, job = read(f"dtype: float16\nmodel_init_kwargs: {{dtype: auto, use_cache: false, {quantization}}}", "m")
    assert (job.dtype, job.loading) == (AS_SAVED, {"use_cache": False})
    assert job.quantization == {"load_in_4bit": True, "bnb_4bit_compute_dtype": "float16"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("temperatur: 1\nzzz: 2", r"no setting 'temperatur'\. Did you mean temperature\? .* no setting 'zzz'\.$"),
        ("1: 2", "no setting '1'"),
        ("beta: 0,04", "beta: invalid float value: '0,04'"),
        ("beta: [1]", "beta takes one number"),
        ("num_generations: 1", "num_generations must be a whole number from 2"),
        ("dtype: bf16", "dtype must be auto, float32"),
        ("load_in_4bit: true\nload_in_8bit: true", "8 bit and 4 bit"),
        ("model_init_kwargs: [a]", "model_init_kwargs must hold"),
        ("env: 3", "env must hold"),
        ("beta: 0.1", "name one model, .* model_name_or_path"),
        ("", "holds no settings"),
        ("beta: 1\n\tseed: 2", "not valid YAML: .* line 2"),
        ("run_name: 2025-13-45", "not valid YAML: month"),
        (_YAML.encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(read, content, message):
    with pytest.raises(Stop, match=message) as stop:
        read(content)
    assert stop.value.code == 2


@pytest.mark.parametrize("release", [OLD, OLDEST])
def test_an_earlier_release_has_its_own_keys_and_defaults(forks, release):
    values = {"torch_dtype": "float16", "trust_remote_code": True, "max_prompt_length": "64", "dataset_name": "d"}
    config = forks(release, True, config_from, "grpo.yaml", values)
    assert (config.dtype, config.loading["trust_remote_code"], config.left_out) == ("float16", True, ["dataset_name"])
    assert config.settings["max_prompt_length"] == 64
    assert (config.settings["beta"], config.autocast) == ((0, True) if release == OLD else (0.04, False))


def test_a_config_is_verified_and_nothing_of_it_is_written(verify, saved_model, tmp_path):
    own = f"model_name_or_path: {saved_model()}\nattn_implementation: eager\nbf16: false\nbeta: 4e-2\n"
    batch = "num_generations: 3\nper_device_train_batch_size: 2\ngradient_accumulation_steps: 3\n"
    (tmp_path / "grpo.yaml").write_text(own + batch + _UNUSABLE.format(folder=tmp_path), encoding="utf-16")
    code, output = verify("--config", tmp_path / "grpo.yaml")
    assert (code, features_on(output) >= {"head", "packing", "sharing"}) == (0, True), output
    for words in ("all weights trained, eager attention", "2 synthetic groups of 3", "batch 2 x 3", "the KL penalty"):
        assert words in output
    assert f"grpo.yaml: {', '.join(_UNUSABLE_KEYS)}." in output
    assert [each.name for each in tmp_path.iterdir()] == ["grpo.yaml"]
