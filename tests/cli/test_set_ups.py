"""`verify` and `doctor` on picture models and quantized ones. The trials run in forks."""

import json
import re

import pytest

from tests.cli.support import features_on, with_bitsandbytes
from tests.cli.test_verify import gradients_one_percent_high
from tests.support.stacks import NEW, skip_before_torch_2_6


def save_picture_model(folder, family):
    from tests.setups.processors import model_of, processor_of

    model_of(family).save_pretrained(folder)
    processor_of(family).save_pretrained(folder)


@pytest.fixture
def picture_model(forks, tmp_path):
    def save(family):
        skip_before_torch_2_6("the masks of models with pictures")
        forks(NEW, False, save_picture_model, tmp_path / family, family)
        return tmp_path / family

    return save


def from_referee(output):
    """The gradient's error: stock's, and the patched run's."""
    return tuple(map(float, re.search(r"from the referee .* gradient, relative (\S+) (\S+)", output).groups()))


def test_recorded_groups_get_pictures_and_one_prompt_has_one_picture(verify, picture_model, tmp_path):
    parts = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "<5> <6>"}]}]
    completions = ["<8> <9>", "<10>", "<11> <12> <13>"]
    lines = [{"prompt": each, "completions": completions, "rewards": [0, 1, 3]} for each in (parts, "<5> <6>")]
    (tmp_path / "rollouts").write_text("\n".join(map(json.dumps, lines)))
    code, output = verify(picture_model("idefics3"), "--rollouts", tmp_path / "rollouts")
    assert (code, "2 recorded groups of 3, each with a made-up picture in one tile" in output) == (0, True), output
    assert re.search(r"sharing on saved [^:]+; route: distinct tokens", output)


def test_the_referee_sees_the_pictures(verify, picture_model):
    code, output = verify(picture_model("gemma3"), "--lora-rank", 0, fault=gradients_one_percent_high)
    stock, patched = from_referee(output)
    assert (code, stock < 1e-4, patched) == (1, True, pytest.approx(0.01, rel=0.05)), output


def save_in_four_bits(base, folder):
    with_bitsandbytes()
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    # Packed into bfloat16, as for FSDP, the weights look like ones that the referee should widen.
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype="bfloat16", bnb_4bit_quant_storage="bfloat16")
    AutoModelForCausalLM.from_pretrained(base, quantization_config=config, device_map="cpu").save_pretrained(folder)
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)


def gradients_twice_as_large():
    from tests.cli.test_verify import _tamper

    _tamper(lambda scores: 2 * scores - scores.detach())


def test_a_model_is_quantized_on_request(verify, saved_model):
    code, output = verify(saved_model(hidden_size=64, intermediate_size=128), "--load-in-4bit")
    assert (code, "in 4 bits, LoRA" in output, "float32 on cpu" in output) == (0, True, True), output
    assert features_on(output) >= {"head", "packing", "sharing"}


def test_a_quantized_checkpoint_has_its_own_precision_and_a_referee(verify, saved_model, forks, tmp_path):
    forks(NEW, False, save_in_four_bits, saved_model(hidden_size=64, intermediate_size=128), tmp_path / "4bit")
    code, output = verify(tmp_path / "4bit", fault=gradients_twice_as_large)
    assert (code, "in 4 bits, LoRA" in output, "bfloat16 on cpu" in output) == (1, True, True), output
    stock, patched = from_referee(output)
    assert (1e-4 < stock < 0.05, patched) == (True, pytest.approx(1, rel=0.1)), output


def test_doctor_says_what_a_picture_model_gets_with_pictures_and_without(doctor, picture_model):
    code, output = doctor(folder := picture_model("gemma3"))
    section = output.partition("\nModel\n")[2]
    assert (code, "made-up picture" in section) == (0, True), output
    assert re.search(r"sharing +on +route: distinct tokens", section)
    assert re.search(r"generation +on", section), section
    assert "has its own" not in section  # The trial's watchers are not the user's methods.
    model = json.loads(doctor(folder, "--no-pictures", "--json")[1])["model"]
    assert model["features"]["sharing"] == {"active": True, "reason": "route: prefix tree"}


def test_doctor_follows_a_config(doctor, saved_model, tmp_path):
    settings = "beta: 0.1\nbf16: false\nuse_vllm: true\ngradient_accumulation_steps: 8"
    (tmp_path / "grpo.yaml").write_text(f"model_name_or_path: {saved_model()}\n{settings}")
    code, output = doctor("--config", tmp_path / "grpo.yaml", "--json")
    model = json.loads(output)["model"]
    off = {name: each["reason"] for name, each in model["features"].items() if not each["active"]}
    assert (code, list(off), model["left_out"]) == (0, ["skipping", "fusion", "balancing", "generation"], ["use_vllm"])
    assert "`verify` tries" in off["fusion"]
    assert ("KL penalty" in off["skipping"], "use_vllm" in off["generation"]) == (True, True)


def test_doctor_names_a_model_that_does_not_load(doctor, monkeypatch, tmp_path):
    from patcher._cli import model_check
    from patcher._cli.verifying.launching import launch

    code, output = doctor(tmp_path)
    assert (code, "holds no model" in output.partition("\nProblems\n")[2]) == (1, True)
    monkeypatch.setattr(model_check, "launch", launch)
    (tmp_path / "config.json").write_text('{"model_type": "unheard_of"}')
    code, output = doctor(tmp_path, "--json")
    (problem,) = json.loads(output)["problems"]
    assert (code, json.loads(output)["model"], "Traceback" in problem) == (1, None, False)
    assert re.search("does not load .*unheard_of", problem)


def test_a_picture_model_that_was_saved_without_its_processor_gets_text_alone(verify, picture_model):
    folder = picture_model("gemma3")
    for path in folder.glob("*processor_config.json"):
        path.unlink()
    code, output = verify(folder)
    assert (code, "without pictures" in output) == (0, True), output
