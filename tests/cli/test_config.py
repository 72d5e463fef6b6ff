"""`--config`. TRL's parser runs in this process, but for the one test that trains."""

import codecs
import dataclasses
import json
import os
from unittest import mock

import pytest

from patcher import _cli
from patcher._cli.exits import Stop
from patcher._cli.verifying import caveats, config_file, verdict
from patcher._cli.verifying.config_keys import config_from
from patcher._cli.verifying.job import AS_SAVED
from patcher._cli.verifying.options import job_from
from tests.cli.support import features_on
from tests.support.stacks import NEW, OLD, OLDEST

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
        return job_from(_cli._parser().parse_args(["verify", *map(str, arguments)]), config)

    with mock.patch.dict(os.environ):
        yield run


def test_the_set_up_comes_from_the_file(read):
    config, job = read(_YAML)
    assert (job.model, job.dtype, job.autocast, config.left_out) == ("org/model", "bfloat16", False, [])
    assert job.loading == {"revision": "v2", "attn_implementation": "eager"}
    assert job.quantization == {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    assert (job.lora["r"], job.lora["lora_alpha"], job.lora["target_modules"]) == (8, 32, ["q_proj", "v_proj"])
    assert job.settings == {
        "beta": 1e-5,
        "loss_type": "dr_grpo",
        "gradient_checkpointing": False,
        "max_completion_length": 512,
    }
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
    assert [each.partition(":")[0] for each in config.effects] == [
        f"{tmp_path}/missing.json cannot be read, so its engine may be one that we step aside for.",
        "ZeRO-3 on 8 ranks",
        "use_vllm",
        "model_init_kwargs.device_map",
    ]


def test_model_init_kwargs_win_over_the_models_keys_as_in_trl(read):
    quantization = "quantization_config: {load_in_4bit: true, bnb_4bit_compute_dtype: float16}"
    _, job = read(f"dtype: float16\nmodel_init_kwargs: {{dtype: auto, use_cache: false, {quantization}}}", "m")
    assert (job.dtype, job.loading) == (AS_SAVED, {"use_cache": False})
    assert job.quantization == {"load_in_4bit": True, "bnb_4bit_compute_dtype": "float16"}


def dtype_that_trl_loads(folder, keywords):
    from trl import ModelConfig
    from trl.trainer.utils import create_model_from_path

    return str(create_model_from_path(folder, **{"dtype": ModelConfig().dtype} | keywords).dtype)


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("keywords", [{"torch_dtype": "bfloat16"}, {"dtype": "bfloat16", "torch_dtype": "float16"}])
def test_the_dtype_is_the_one_that_trl_loads(read, workers, saved_model, keywords, as_text):
    table = json.dumps(keywords)
    config, job = read(f"model_init_kwargs: {json.dumps(table) if as_text else table}", "m")
    assert f"torch.{job.dtype}" == workers(NEW, True)(dtype_that_trl_loads, saved_model(), keywords)
    assert config.effects == [f"model_init_kwargs.torch_dtype: TRL loads {job.dtype} all the same, as here. Set dtype."]


def test_every_table_may_be_json_text(read):
    _, job = read("""chat_template_kwargs: '{"enable_thinking": "false"}'\ngeneration_kwargs: '{"top_k": 3}'""", "m")
    assert (job.settings["chat_template_kwargs"], job.settings["generation_kwargs"]) == (
        {"enable_thinking": False},
        {"top_k": 3},
    )


@pytest.mark.parametrize(
    ("content", "engine", "ranks", "reason"),
    [
        ("accelerate_config: fsdp1", "FSDP1", 8, "FSDP1"),
        ("accelerate_config: fsdp2\nnum_processes: 4", "FSDP2", 4, None),
        ("use_fsdp: true\nnum_processes: 2", "FSDP1", 2, "FSDP1"),
        ("fsdp: full_shard\nfsdp_config: {fsdp_version: 1}", "FSDP1", 1, "FSDP1"),
        ("""fsdp: true\nfsdp_config: '{"version": 1}'""", "FSDP1", 1, "FSDP1"),
        ("fsdp: true\nnproc_per_node: 4\nnnodes: 2", "FSDP2", 8, None),
        ("accelerate_config: multi_gpu", "DDP", 8, None),
        ("accelerate_config: single_gpu", None, 1, None),
        ("accelerate_config: zero2", "ZeRO-2", 8, None),
        ("deepspeed: {zero_optimization: {stage: 1}, tensor_parallel: {autotp_size: 2}}", "ZeRO-1", 1, "tensor or"),
        ("accelerate_config: fsdp2\nparallelism_config_cp_size: 2", "FSDP2", 8, "tensor, context"),
        ("dynamo_backend: inductor", None, 1, "torch.compile"),
    ],
)
def test_the_engine_is_found_wherever_it_is_named(read, content, engine, ranks, reason):
    launch = read(f"use_cpu: true\n{content}", "m")[0].launch
    assert (launch.engine, launch.ranks) == (engine, ranks)
    assert reason in launch.why_not_served if reason else launch.why_not_served is None


def test_what_an_engines_own_files_and_a_small_share_of_a_group_change_is_said(read, tmp_path):
    (tmp_path / "launch.yaml").write_text("mixed_precision: fp16\nnum_processes: 8\ndistributed_type: MULTI_GPU")
    fsdp = "fsdp: true\nfsdp_config: {activation_checkpointing: true}\nper_device_train_batch_size: 1"
    config, job = read(f"accelerate_config: {tmp_path}/launch.yaml\n{fsdp}", "m")
    said = " ".join(caveats.of_the_job(config, job))
    assert all(each in said for each in ("under float16 autocast", "FSDP's checkpointing", "1 row, and here 8")), said


def test_a_generation_batch_is_cut_and_reused_as_in_the_run_or_that_is_said(read):
    shape = "num_generations: 4\nper_device_train_batch_size: 2\ngradient_accumulation_steps: 2\nnproc_per_node: 2\n"
    config, job = read(shape + "generation_batch_size: 24\nnum_iterations: 2", "m")
    assert (job.rows, job.rows_in_a_step, job.steps_per_batch, config.left_out) == (12, 4, 6, ["nproc_per_node"])
    config, job = read(shape + "steps_per_generation: 3", "m")
    assert (job.steps_per_batch, "steps_per_generation: Here each step has" in config.effects[-1]) == (1, True)


def test_each_setting_of_trl_is_used_or_known_to_be_idle_or_has_its_effect_stated(read):
    from trl.scripts.grpo import make_parser

    parser = make_parser()
    names = {field.name for kind in parser.dataclass_types for field in dataclasses.fields(kind) if field.init}
    values = {name: parser.get_default(name) for name in names}
    values = {name: value if isinstance(value, int | float) else None for name, value in values.items()}
    assert config_from("grpo.yaml", values | {"dtype": "float32", "use_cpu": True}).effects == []
    (unknown,) = read("env: {PYTORCH_CUDA_ALLOC_CONF: x, WANDB_MODE: y}\nuse_cpu: true", "m")[0].effects
    assert unknown.startswith("env.PYTORCH_CUDA_ALLOC_CONF: It is not known")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("temperatur: 1\nzzz: 2", r"no setting 'temperatur'\. Did you mean temperature\? .* no setting 'zzz'\.$"),
        ("torch_dtype: bfloat16", r"no setting 'torch_dtype'\. Did you mean dtype\?$"),
        ("target_modules: [q_proj]", r"Did you mean lora_target_modules\?$"),
        ("beta1: 0.9", r"Did you mean adam_beta1\?$"),
        ("learning-rate: 1", r"Did you mean learning_rate\?$"),
        ("max_prompt_length: 9", r"no setting 'max_prompt_length'\.$"),
        ("min_completion_length: 9", r"no setting 'min_completion_length'\.$"),
        ("distributed_type: FSDP", "it is accelerate's config"),
        ("model_init_kwargs: '{dtype}'", "model_init_kwargs is not valid JSON"),
        ("steps_per_generation: 0", "steps_per_generation must be a whole number"),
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


@pytest.mark.slow
def test_a_config_is_verified_and_nothing_of_it_is_written(verify, saved_model, tmp_path):
    own = f"model_name_or_path: {saved_model()}\nattn_implementation: eager\nbf16: false\nbeta: 4e-2\n"
    own += "max_completion_length: 30\n"
    batch = "num_generations: 3\nper_device_train_batch_size: 2\ngradient_accumulation_steps: 3\n"
    (tmp_path / "grpo.yaml").write_text(own + batch + _UNUSABLE.format(folder=tmp_path), encoding="utf-16")
    code, output = verify("--config", tmp_path / "grpo.yaml")
    assert (code, features_on(output) >= {"head", "packing", "sharing"}) == (0, True), output
    for words in ("all weights trained, eager attention", "2 synthetic groups of 3", "batch 2 x 3", "the KL penalty"):
        assert words in output
    assert f"grpo.yaml: {', '.join(_UNUSABLE_KEYS)}." in output
    assert [each.name for each in tmp_path.iterdir()] == ["grpo.yaml"]
