"""What `verify` asks of a trial, and what it gets back."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from patcher._replay.rollouts import Group
from patcher._status import Status

STOCK, PATCHED, REFEREE = "stock", "patched", "referee"
SYNTHETIC_GROUP_SIZE = 4
_LEAST_SHARE_OF_TEXT = 1 / 16


@dataclass(frozen=True)
class Job:
    model: str
    adapter: str | None
    trust_remote_code: bool
    device: str
    dtype: str
    autocast: bool
    lora: dict[str, Any] | None
    """Arguments of LoraConfig."""
    settings: dict[str, Any]
    """Arguments of GRPOConfig."""
    recorded: list[Group]
    """Empty: the trial makes `group_count` up, from the model's vocabulary."""
    group_count: int
    batch_size: int
    share_of_text: float = 1
    generate: bool = False
    """The model samples the completions, and only the groups' prompts and rewards count."""

    @property
    def rows(self) -> int:
        return self.group_count * (len(self.recorded[0].completions) if self.recorded else SYNTHETIC_GROUP_SIZE)

    def smaller(self) -> "Job | None":
        """One that needs about half the memory: first with fewer rows at a time, and then with shorter ones."""
        if self.batch_size > 1:
            return replace(self, batch_size=max(n for n in range(1, self.batch_size // 2 + 1) if self.rows % n == 0))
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
    megabytes: float
    gradient_norm: float
    status: Status
    differences: dict[str, Differences] = field(default_factory=dict)
    """From each trial before this one."""
    generation_seconds: float | None = None
    """Part of `seconds`. None if completions were replayed."""
    draws: Draws | None = None
