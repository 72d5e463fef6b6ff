"""A short GRPO run on replayed completions. It runs in a worker, stock or patched."""

import contextlib
import importlib
import inspect
import math
import random
import sys
import tempfile
import types
import warnings
from dataclasses import dataclass, field
from unittest import mock

import torch

from benchmarks.tokens import watching_tokens
from tests.support.graphs import recorded_graphs
from tests.support.models import DEVICE, EOS, VOCABULARY, tiny_model, tokenizer, with_lora, word

DEFAULTS = {
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "num_generations": 4,
    "max_completion_length": 12,
    "max_steps": 2,
    # Plain SGD without clipping: the change in the weights is the gradient.
    "optim": "sgd",
    "learning_rate": 0.03,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "gradient_checkpointing": False,
    "bf16": False,
    "use_cpu": DEVICE == "cpu",
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


@dataclass
class Scenario:
    config: dict = field(default_factory=dict)
    """Arguments of GRPOConfig."""
    family: str = "llama"
    model: dict = field(default_factory=dict)
    lora: dict | None = None
    adapt: object = None
    """A function from the model to the one to train, for anything but plain LoRA."""
    dtype: str = "float32"
    prompts: int = 8
    prompt_lengths: tuple = (1, 9)
    system_prompt: int = 0
    """The length of a start that all prompts have in common."""
    completion_lengths: tuple = (1, 12)
    spread: float = 0
    """Each group's lengths are scaled by a log-normal factor with this sigma."""
    rewards: str = "mixed"
    """`mixed`: some groups have equal rewards. `equal`: all do. `distinct`: none does."""
    source: str = "generate"
    """Replayed as if from this, `vllm`, `vllm with sampling masks` or `tools`. With `model`, it really samples."""
    pad_is_eos: bool = False
    evaluate: bool = False
    calls_are_free: bool = True
    """As for a large model. A tiny one would never give its idle rows a call of their own."""
    keeps_layers: bool = False
    """As on default flags. A tiny model would keep them all, and no test would meet a recomputation."""
    seed: int = 0
    customise: object = None
    """A function that is given the trainer before it trains."""
    subclass: object = None
    """A function from GRPOTrainer to the class to use."""
    trainer: str = "trl.GRPO"
    """A module, and the start of the names of a trainer and its config there."""


@dataclass
class Run:
    update: dict
    gradients: list
    """For each optimizer step, each parameter's gradient or None."""
    logs: list
    stock_scoring_calls: int
    tokens: int
    tokens_with_gradient: int
    calls: list
    """The tokens of each model call."""
    random_state: torch.Tensor
    warnings: list
    status: object
    samples: list
    """The completions of each generation batch."""


class Replay:
    """Completions that depend on the prompt and the seed alone, and never on the model."""

    def __init__(self, scenario, trainer):
        self.scenario, self.trainer = scenario, trainer

    def completions(self, prompts):
        low, high = self.scenario.completion_lengths
        result = []
        for row, prompt in enumerate(prompts):
            rng = random.Random(f"{self.scenario.seed} {prompt} {row} {self.trainer.accelerator.process_index}")
            factor = random.Random(str(prompt)).lognormvariate(0, self.scenario.spread)
            tokens = [rng.randrange(3, VOCABULARY) for _ in range(math.ceil(factor * rng.randint(low, high)))]
            truncated = len(tokens) == high and rng.random() < 0.7
            result.append(tokens if truncated else [*tokens[:-1], EOS])
        return result

    def generate(self, input_ids, attention_mask, **ignored):
        prompts = [ids[mask.bool()].tolist() for ids, mask in zip(input_ids, attention_mask, strict=True)]
        completions = [torch.tensor(tokens) for tokens in self.completions(prompts)]
        pad = self.trainer.processing_class.pad_token_id
        padded = torch.nn.utils.rnn.pad_sequence(completions, batch_first=True, padding_value=pad)
        return torch.cat([input_ids, padded.to(input_ids.device)], dim=1)

    def sampler_logprobs(self, prompts, completions):
        """Near the policy's own, as vLLM's are."""
        result = []
        for prompt, completion in zip(prompts, completions, strict=True):
            with torch.no_grad():
                logprobs, _ = scored_alone(self.trainer.model, prompt, completion, self.trainer.temperature)
            rng = random.Random(str(completion))
            result.append([value + rng.gauss(0, 0.3) for value in logprobs.tolist()])
        return result

    def vllm_turn(self, prompts, *ignored):
        takes_text = isinstance(prompts[0], str)  # TRL 0.24
        ids = self.trainer.processing_class(prompts)["input_ids"] if takes_text else prompts
        completions = self.completions(ids)
        logprobs = self.sampler_logprobs(ids, completions)
        if takes_text:
            return ids, completions, logprobs, {}
        candidates = [[[token, 2] for token in completion] for completion in completions]
        return completions, logprobs, candidates if "masks" in self.scenario.source else None

    def tool_rollout(self, prompts, trainer):
        ids = trainer.processing_class(prompts)["input_ids"]
        completions = self.completions(ids)
        tool_masks = [[int(token % 3 > 0) for token in completion] for completion in completions]
        return {"prompt_ids": ids, "completion_ids": completions, "logprobs": None, "env_mask": tool_masks}


def scored_alone(model, prompt, completion, temperature=1.0):
    """The truth: one row, unpadded, from the model's own logits. Returns log-probabilities and entropies."""
    tokens = torch.tensor([[*prompt, *completion]], device=model.device)
    logits = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
    logprobs = (logits[0, -len(completion) - 1 : -1].double() / temperature).log_softmax(1)
    chosen = logprobs.gather(1, tokens[0, len(prompt) :, None]).squeeze(1)
    return chosen, -(logprobs.exp() * logprobs).sum(1)


def _dataset(scenario):
    from datasets import Dataset

    rng = random.Random(scenario.seed)

    def text(length):
        return [word(rng.randrange(3, VOCABULARY)) for _ in range(length)]

    system = text(scenario.system_prompt)
    prompts = [" ".join(system + text(rng.randint(*scenario.prompt_lengths))) for _ in range(scenario.prompts)]
    tied = [{"mixed": n % 3 == 1, "equal": True, "distinct": False}[scenario.rewards] for n in range(len(prompts))]
    return Dataset.from_dict({"prompt": prompts, "tied": tied})


def build_trainer(scenario, output_dir=None):
    from accelerate.state import AcceleratorState

    module, _, prefix = scenario.trainer.rpartition(".")
    module = importlib.import_module(module)
    base = getattr(module, f"{prefix}Trainer")
    config_class = getattr(module, f"{prefix}Config", None) or importlib.import_module("trl").GRPOConfig

    samples = []

    def reward(completions, tied, completion_ids=None, **ignored):
        if completion_ids is None:  # Before TRL 0.18.
            completion_ids = processor(completions)["input_ids"]
        samples.append(completion_ids)
        if scenario.rewards == "distinct":
            return [random.Random(f"{row} {ids}").random() for row, ids in enumerate(completion_ids)]
        return [1.0 if same else sum(ids) % 3 / 2 for ids, same in zip(completion_ids, tied, strict=True)]

    if not torch.distributed.is_initialized():
        AcceleratorState._reset_state(reset_partial_state=True)
    folder = tempfile.TemporaryDirectory()
    # On some GPUs TRL would pad to a multiple of 128, and the tests count tokens.
    unpadded = {"pad_to_multiple_of": None} if "pad_to_multiple_of" in config_class.__dataclass_fields__ else {}
    config = config_class(output_dir or folder.name, **DEFAULTS | unpadded | {"seed": scenario.seed} | scenario.config)
    dtype = getattr(torch, scenario.dtype)
    model = tiny_model(scenario.family, scenario.seed, **scenario.model)
    if scenario.lora is not None:
        model = with_lora(model.to(dtype), scenario.seed, **scenario.lora)
    else:
        if config.beta:  # TRL loads its reference model from here. Other weights give a KL at once.
            tiny_model(scenario.family, scenario.seed + 1, **scenario.model).save_pretrained(folder.name)
            model.config._name_or_path = folder.name
        model = scenario.adapt(model.to(dtype)) if scenario.adapt else model.to(dtype)

    dataset = _dataset(scenario)
    trainer_class = scenario.subclass(base) if scenario.subclass else base
    processor = tokenizer(scenario.pad_is_eos)
    trainer = trainer_class(
        model=model,
        reward_funcs=reward,
        args=config,
        train_dataset=dataset,
        eval_dataset=dataset,
        processing_class=processor,
    )
    trainer.temporary_folder, trainer.samples = folder, samples
    if trainer.ref_model is not None:
        _pull_towards(trainer.ref_model, model)
    replay = Replay(scenario, trainer)
    if scenario.source != "model":
        model.generate = replay.generate
    if scenario.source.startswith("vllm"):
        trainer.use_vllm, trainer._generate_single_turn = True, replay.vllm_turn
    elif scenario.source == "tools":
        trainer.rollout_func = replay.tool_rollout
    if config.gradient_checkpointing and hasattr(trainer, "_patcher_release") and not scenario.keeps_layers:
        importlib.import_module("replacements._trl.state").state_of(trainer).history.ceiling.limits.spare = 0
    if scenario.customise:
        scenario.customise(trainer)
    return trainer


@torch.no_grad()
def _pull_towards(reference, policy):
    for theirs, ours in zip(reference.parameters(), policy.parameters(), strict=True):
        theirs.lerp_(ours.to(theirs.dtype), 0.97)


def _trampoline(*args, _run, **kwargs):
    return _run(*args, **kwargs)


@contextlib.contextmanager
def _stock_scoring():
    """Counts calls of the functions that TRL's own scoring ends in. Each gets other code, and keeps its identity."""
    from trl.trainer import utils

    ends = [getattr(utils, f"selective_log_softmax{more}", None) for more in ("", "_and_entropy")]
    ends.append(getattr(getattr(utils, "_ChunkedLogProbFunction", None), "forward", None))
    counter = mock.Mock(return_value=None)
    with contextlib.ExitStack() as undo:
        for function in map(inspect.unwrap, filter(None, ends)):
            original = types.FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
            original.__kwdefaults__ = function.__kwdefaults__
            for name in ("__code__", "__kwdefaults__"):
                undo.callback(setattr, function, name, getattr(function, name))
            function.__code__ = _trampoline.__code__
            function.__kwdefaults__ = {"_run": lambda *a, run=original, **k: counter() or run(*a, **k)}
        yield counter


def is_training(model):
    """False in a probe, which runs the embedding in evaluation mode."""
    return model.get_input_embeddings().training


@contextlib.contextmanager
def counting_tokens(model):
    """Gives [all tokens, those with a gradient, each call's]. The probes are left out, as in `is_training`."""
    counts = [0, 0, []]

    def count(module, ids):
        if module.training:
            counts[0] += ids.numel()
            counts[1] += ids.numel() * torch.is_grad_enabled()
            counts[2].append(ids.numel())

    with watching_tokens(model, count):
        yield counts


def free_calls(scenario):
    if "replacements._trl" not in sys.modules or not scenario.calls_are_free:
        return contextlib.nullcontext()
    from replacements._scoring import schedule

    calls = schedule.calls
    stack = contextlib.ExitStack()
    stack.enter_context(
        mock.patch.object(
            schedule, "calls", lambda rows, it, all_reduce_max: calls(rows, it._replace(call_cost=0), all_reduce_max)
        )
    )
    stack.enter_context(mock.patch("replacements._generation.generate.call_cost", return_value=2))
    stack.enter_context(mock.patch("replacements._generation.decoding._STEPS_TO_REPAY_A_SURVEY", 0))
    return stack


def train(scenario, output_dir=None, resume_from=None):
    from transformers import TrainerCallback

    trainer = build_trainer(scenario, output_dir)
    trained = {name: value for name, value in trainer.model.named_parameters() if value.requires_grad}
    before = {name: value.detach().to("cpu", torch.float64, copy=True) for name, value in trained.items()}
    gradients = []

    class KeepGradients(TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            gradients.append({n: p.grad if p.grad is None else p.grad.cpu().clone() for n, p in trained.items()})

    trainer.add_callback(KeepGradients())
    seen = train_and_watch(trainer, scenario, resume_from)
    update = {name: value.detach().cpu().double() - before[name] for name, value in trained.items()}
    return Run(update=update, gradients=gradients, **seen)


def train_and_watch(trainer, scenario, resume_from=None):
    """The fields of a Run that do not depend on how weights are read."""
    patcher = sys.modules.get("patcher")
    if patcher:
        patcher._status._warned.clear()
    graphs = recorded_graphs() if patcher and patcher._flags.current().graphs else contextlib.nullcontext()
    with _stock_scoring() as stock, counting_tokens(trainer.model) as tokens, free_calls(scenario), graphs:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.train(resume_from_checkpoint=resume_from)
        if scenario.evaluate:
            trainer.evaluate()
    return {
        "logs": trainer.state.log_history,
        "stock_scoring_calls": stock.call_count,
        "tokens": tokens[0],
        "tokens_with_gradient": tokens[1],
        "calls": tokens[2],
        "random_state": torch.get_rng_state(),
        "warnings": [str(warning.message) for warning in caught if "grpo-patcher" in str(warning.message)],
        "status": patcher.status(trainer) if patcher else None,
        "samples": getattr(trainer, "samples", []),
    }
