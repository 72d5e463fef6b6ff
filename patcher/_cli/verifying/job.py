"""What `verify` asks of a trial, and what it gets back."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from patcher._replay.rollouts import Group
from patcher._status import Status

STOCK, PATCHED, REFEREE = "stock", "patched", "referee"
SURVEY = "trial"
"""`doctor`'s: a patched run that is compared with nothing."""
AS_SAVED = "as saved"
"""A dtype: the checkpoint's own."""
DEFAULT_LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
OUR_SETTINGS = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "generation_batch_size", "steps_per_generation"),
    *("num_generations", "num_iterations", "max_steps", "learning_rate", "output_dir", "use_cpu", "use_vllm"),
    *("bf16", "fp16"),
)
"""These make a trial one measurable step on recorded completions."""
_LEAST_SHARE_OF_TEXT = 1 / 16


class Launch(NamedTuple):
    ranks: int = 1
    engine: str | None = None
    why_not_served: str | None = None
    """If there is a reason, TRL's own scoring runs."""
    unread: tuple[str, ...] = ()
    """Files that the config names, and that cannot be read."""
    has_float16: bool = False
    has_fsdps_checkpoints: bool = False


@dataclass(frozen=True)
class Config:
    """What holds where no option says otherwise: a `--config` file's values, or these. Most go into the job."""

    path: str | None = None
    model: str | None = None
    loading: dict[str, Any] = field(default_factory=dict)
    device: str = "auto"
    dtype: str = "auto"
    autocast: bool | None = None
    lora: dict[str, Any] | None = field(default_factory=DEFAULT_LORA.copy)
    quantization: dict[str, Any] | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    group_size: int = 4
    batch_size: int | None = None
    accumulation: int | None = None
    updates_per_batch: int = 1
    iterations: int = 1
    max_steps: int = -1
    other_engine: str | None = None
    """The key by which something other than `generate` samples."""
    launch: Launch = field(default_factory=Launch)
    left_out: list[str] = field(default_factory=list)
    """The file's keys that a trial does not use."""
    effects: list[str] = field(default_factory=list)
    """What those do to the run, in sentences."""


@dataclass(frozen=True)
class Job:
    model: str
    adapter: str | None
    loading: dict[str, Any]
    """Arguments of `from_pretrained`."""
    device: str
    dtype: str
    autocast: bool | None
    """To bfloat16. None: if the weights are bfloat16."""
    quantization: dict[str, Any] | None
    """Arguments of BitsAndBytesConfig."""
    pictures: bool
    """Whether a model that takes pictures gets them."""
    lora: dict[str, Any] | None
    """Arguments of LoraConfig."""
    settings: dict[str, Any]
    """Arguments of GRPOConfig."""
    recorded: list[Group] = field(default_factory=list)
    """Batch after batch. Empty: the trial makes groups up, from the model's vocabulary."""
    batches: int = 1
    """The generation batches that are timed. The last is compared."""
    updates_per_batch: int = 1
    """The optimizer steps that a generation batch is cut into."""
    iterations: int = 1
    group_count: int = 4
    """In each generation batch."""
    group_size: int = 4
    batch_size: int = 4
    share_of_text: float = 1
    generate: bool = False
    """The model samples the completions, and only the groups' prompts and rewards count."""

    @property
    def rows(self) -> int:
        return self.group_count * self.group_size

    @property
    def rows_in_a_step(self) -> int:
        return self.rows // self.updates_per_batch

    @property
    def steps_per_batch(self) -> int:
        return self.updates_per_batch * self.iterations

    @property
    def steps(self) -> int:
        """With a learning rate of 0. The first batch runs twice, and first pays for probes and kernels."""
        return (1 + self.batches) * self.steps_per_batch

    def largest_batch_size(self, limit: int) -> int:
        return max(n for n in range(1, limit + 1) if self.rows_in_a_step % n == 0)

    def smaller(self) -> "Job | None":
        """One that needs about half the memory: first with fewer rows at a time, and then with shorter ones."""
        if self.batch_size > 1:
            return replace(self, batch_size=self.largest_batch_size(self.batch_size // 2))
        if self.share_of_text > _LEAST_SHARE_OF_TEXT:
            return replace(self, share_of_text=self.share_of_text / 2)
        return None


class Differences(NamedTuple):
    largest_logprob: float
    mean_logprob: float
    gradient: float
    """The norm of the difference, over the norm of the expected gradient."""


class Draws(NamedTuple):
    """How a trial's sampling compares with stock TRL's, each draw after the same tokens."""

    total: int
    different: int
    largest_logprob: float
    mean_logprob: float


@dataclass(frozen=True)
class Outcome:
    setting: str
    """What ran, in words."""
    precision: str
    """The dtype that the model computed in."""
    seconds: float
    """Of one step, once the run has settled."""
    megabytes: float
    gradient_norm: float
    status: Status
    differences: dict[str, Differences] = field(default_factory=dict)
    """From each trial before this one."""
    generation_seconds: float | None = None
    """Part of `seconds`. None if completions were replayed."""
    draws: Draws | None = None
    compile_seconds: float = 0
    warm_up_seconds: float = 0
    """These two are spent once, and are not part of `seconds`."""
    steps_to_compile: dict[str, float] = field(default_factory=dict)
    """For each purpose that layers were compiled for, the steps of the shortest run that would do so."""
    has_noise: bool = False
    """Dropout in an adapter or NEFTune ran, at a rate that changes nothing."""
    had_other_noise: bool = False
    """The model has noise of its own, which was switched off."""
