"""Refuses a config's unknown keys. A hint names a key only where that is what the user must have meant."""

import difflib
from collections.abc import Iterable
from typing import Any

_SYNONYMS = (
    {"torch_dtype", "dtype"},
    {"use_liger_loss", "use_liger_kernel"},
    {"gradient_checkpointing", "activation_checkpointing"},
    {"evaluation_strategy", "eval_strategy"},
    {"model", "model_name", "model_name_or_path"},
    {"lora_rank", "lora_r"},
    {"kl_coef", "beta"},
    {"max_new_tokens", "max_completion_length"},
)


def refuse_unknown(names: Iterable[Any], known: set[str]) -> None:
    import trl

    unknown = [str(name) for name in names if name not in known]
    if "distributed_type" in unknown:
        raise ValueError("it is accelerate's config. Name it under accelerate_config in the YAML that `trl grpo` takes")
    known = known | _launcher_options() if unknown else known
    complaints = [
        f"TRL {trl.__version__} has no setting {it!r:.200}.{_hint(it, known)}" for it in unknown if it not in known
    ]
    if complaints:
        raise ValueError(" ".join(complaints))


def _hint(name: str, known: set[str]) -> str:
    name = name.lower().replace("-", "_")
    synonyms = (each for names in _SYNONYMS if name in names for each in sorted(names))
    meant = [each for each in (name, *synonyms, f"lora_{name}", f"adam_{name}") if each in known]
    meant += [each for each in difflib.get_close_matches(name, known, cutoff=0.7) if _is_a_slip(name, each)]
    return f" Did you mean {meant[0]}?" if meant else ""


def _is_a_slip(typed: str, name: str) -> bool:
    """One letter added, lost or changed, or two swapped. Beyond that it is another setting, however alike it looks."""
    return sum(line[0] in "+-" for line in difflib.ndiff(typed, name)) <= 2


def _launcher_options() -> set[str]:
    """`trl grpo` hands the keys that it does not know to one of these two."""
    from accelerate.commands.launch import launch_command_parser
    from torch.distributed.run import get_args_parser

    actions = [*launch_command_parser()._actions, *get_args_parser()._actions]
    options = {option[2:] for action in actions for option in action.option_strings if option.startswith("--")}
    return options | {"accelerate_config"}
