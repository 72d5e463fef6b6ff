"""The tokens and model calls of two ranks under each engine, patched beside stock TRL.

Run as `python -m benchmarks.sharded`. Nothing is timed: the model is tiny, and the counts do not depend on its size.
"""

from benchmarks import measure
from tests.distributed.launch import Job, launch
from tests.support.comparing import relative_error
from tests.support.training import Scenario

_STEPS = 2
_CONFIG = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "num_generations": 8}
_SCENARIO = Scenario(
    _CONFIG | {"max_steps": _STEPS},
    lora={},
    prompt_lengths=(100, 100),
    completion_lengths=(6, 12),
    rewards="distinct",
    calls_are_free=False,
)


def main():
    measure.print_header("engine", "tokens, stock", "tokens, ours", "model calls a step on each rank", "update error")
    for engine in ("ddp", "fsdp2", "zero2", "zero3"):
        stock, ours = (launch(engine, {"run": Job(_SCENARIO)}, patched=patched)["run"] for patched in (False, True))
        before, after = (sum(rank.tokens for rank in ranks) for ranks in (stock, ours))
        measure.print_row(
            engine,
            f"{before:,}",
            f"{after:,} ({after / before:.2f}×)",
            ", ".join(f"{len(ranks[0].calls) / _STEPS:g}" for ranks in (stock, ours)),
            f"{relative_error(ours[0].update, stock[0].update):.0e}",
        )


if __name__ == "__main__":
    main()
