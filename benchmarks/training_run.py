"""One training run of the benchmark. It needs a process of its own, in which TRL has not been imported."""

import contextlib
import io
import math
import os
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import patcher
from benchmarks import measure
from benchmarks.workloads import WORKLOADS, Workload
from patcher._replay.trainer import load_model, load_tokenizer, replaying_trainer

OURS, FAIR, AS_IT_IS = "grpo-patcher", "TRL", "TRL, scoring padding"
INVARIANT, LIGER = "grpo-patcher, batch invariant", "TRL with Liger Kernel"
OLD, OURS_ON_OLD = "TRL 0.24", "grpo-patcher on TRL 0.24"
# Each has the features of the one before it, and one more.
FEATURE_BY_FEATURE = {
    "head": "native,packing,skipping,batching",
    "+ native": "packing,skipping,batching",
    "+ packing": "sharing,skipping,batching",
    "+ sharing": "skipping,batching",
    "+ skipping": "batching",
}
_FLAGS = {
    OURS: {},
    OURS_ON_OLD: {},
    INVARIANT: {"PATCHER_BATCH_INVARIANT": "1"},
    **{name: {"PATCHER_DISABLE": switched_off} for name, switched_off in FEATURE_BY_FEATURE.items()},
}
OLD_STACK = Path(__file__).parents[1] / ".stacks" / "trl-0.24"


@dataclass(frozen=True)
class Setting:
    workload: str | Workload
    """One that is given by name is one of WORKLOADS."""
    model: str
    rollouts: str | None
    device: str
    dtype: str
    steps: int | None


@dataclass
class Result:
    seconds: float
    megabytes: float
    tokens: int
    flops: int
    update: object
    """A NumPy array: a tensor would not outlive the process that sends it."""


class MatrixFlops(TorchDispatchMode):
    """Counts matrix products and attention. Attention is charged only for the pairs that a causal mask leaves."""

    def __init__(self):
        super().__init__()
        self.total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__.rstrip("_")
        if name in ("mm", "bmm", "addmm", "baddbmm"):
            left, right = args[1:3] if "add" in name else args[:2]
            self.total += 2 * left.numel() * right.size(-1)
        elif name == "_linear_pointwise":
            self.total += 2 * args[0].numel() * args[1].size(0)
        elif name.startswith(("_scaled_dot_product", "_efficient_attention")):
            backward = name.endswith("backward")
            query, key = args[1:3] if backward else args[:2]
            axis = 1 if name.startswith("_efficient") else 2
            mean_keys = key.size(axis) - (query.size(axis) - 1) / 2
            self.total += int((10 if backward else 4) * query.numel() * mean_keys)
        return function(*args, **(kwargs or {}))


def build_trainer(setting, folder, *, liger=False):
    from peft import LoraConfig, get_peft_model

    workload = WORKLOADS[setting.workload] if isinstance(setting.workload, str) else setting.workload
    groups = workload.groups(setting.rollouts)
    model = load_model(setting.model, setting.dtype)
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))
    return replaying_trainer(
        model,
        load_tokenizer(setting.model),
        groups,
        folder,
        generate=bool(workload.generated_tokens),
        per_device_train_batch_size=workload.batch_size,
        gradient_accumulation_steps=workload.accumulation,
        generation_batch_size=math.lcm(workload.batch_size * workload.accumulation, len(groups[0].completions)),
        max_completion_length=workload.generated_tokens or 1024,
        max_steps=setting.steps or workload.steps,
        gradient_checkpointing=True,
        use_cpu=setting.device == "cpu",
        bf16=setting.dtype == "bfloat16",
        use_liger_kernel=liger,
    )


def train(who, setting, count_flops):
    patched = who in _FLAGS
    os.environ |= {"PATCHER_STRICT": "1", "PATCHER_BATCH_INVARIANT": "0"} | _FLAGS.get(who, {"PATCHER_DISABLE": "1"})
    if who in (OLD, OURS_ON_OLD):
        sys.path.insert(0, str(OLD_STACK))
    if who == FAIR and setting.device == "cpu":
        from trl.trainer import utils

        utils._use_triton = lambda device: True  # The head then scores only completion tokens, as on a GPU.

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        if setting.device == "cuda":  # Triton compiles, and cuBLAS and the kernels load, on first use.
            build_trainer(replace(setting, steps=1), folder, liger=who == LIGER).train()
        trainer = build_trainer(setting, folder, liger=who == LIGER)
        trained = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
        before = torch.nn.utils.parameters_to_vector(trained).detach()
        tokens, flops = [], MatrixFlops()
        trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: tokens.append(ids[0].numel()))
        peak, start = measure.PeakMemory(setting.device), measure.now(setting.device)
        with flops if count_flops else contextlib.nullcontext():
            trainer.train()
        seconds, megabytes = measure.now(setting.device) - start, peak.megabytes()
    update = torch.nn.utils.parameters_to_vector(trained).detach() - before
    if patched:
        for name, feature in patcher.status().features.items():
            if not feature.active and who not in FEATURE_BY_FEATURE:
                print(f"{name} was off: {feature.reason}", file=sys.stderr)
    return Result(seconds, megabytes, sum(tokens), flops.total, update.float().cpu().numpy())
