"""How a config's run is launched: its ranks, its engine, and whether we serve that. Nothing is started."""

import json
import os
from importlib import resources
from pathlib import Path
from typing import Any

import torch
import yaml
from packaging.version import Version

from patcher._cli.verifying.job import Launch
from replacements._distributed import engine
from replacements._step_aside import why_not

_AXES = ("tp", "cp", "sp", "ep")


def launch_of(values: dict[str, Any], parsed: dict[str, Any]) -> Launch:
    """`values` are the file's, with its launcher's keys, and `parsed` TRL's."""
    unread: list[str] = []
    launcher = _accelerates_file(values, unread) | values
    kind, fsdp = launcher.get("distributed_type"), _table(parsed.get("fsdp") and parsed.get("fsdp_config"), unread)
    ranks = 1 if kind in ("NO", False) and "num_processes" not in values else _ranks(launcher, parsed)
    name, reason = "DDP" if ranks > 1 else None, None
    if parsed.get("fsdp") or launcher.get("use_fsdp") or kind == "FSDP":
        version = _fsdp_version(launcher, parsed, fsdp, is_unread=bool(unread))
        name, reason = f"FSDP{version or ''}", engine.FSDP1 if version == 1 else None
    elif parsed.get("deepspeed") or launcher.get("use_deepspeed") or kind == "DEEPSPEED":
        config = _table(parsed.get("deepspeed") or launcher.get("deepspeed_config_file"), unread)
        stage = config.get("zero_optimization", {}).get("stage", "auto")
        stage = launcher.get("zero_stage") if stage == "auto" else stage
        name = "DeepSpeed" if stage is None else f"ZeRO-{stage}"
        reason = why_not(lambda: engine.require_plain_zero({key: it for key, it in config.items() if it != "auto"}))
    elif launcher.get("use_megatron_lm") or kind in ("MEGATRON_LM", "XLA"):
        reason = f"the engine is {kind or 'MEGATRON_LM'}"
    sizes = launcher | _table(parsed.get("parallelism_config"), unread)
    if any(int(sizes.get(f"{start}{axis}_size") or 1) > 1 for axis in _AXES for start in ("", "parallelism_config_")):
        reason = engine.OTHER_PARALLELISM
    if str(launcher.get("dynamo_backend") or "no").lower() != "no":
        reason = reason or "the model is compiled with torch.compile"
    checkpoints = bool(fsdp.get("activation_checkpointing") or (launcher | fsdp).get("fsdp_activation_checkpointing"))
    return Launch(ranks, name, reason, tuple(unread), launcher.get("mixed_precision") == "fp16", checkpoints)


def _accelerates_file(values: dict[str, Any], unread: list[str]) -> dict[str, Any]:
    """With its sections flattened, as `accelerate launch` does."""
    from accelerate.commands.config import default_config_file

    path = values.get("accelerate_config") or values.get("config_file")
    if path is None:
        is_used = os.path.isfile(default_config_file) and "nproc_per_node" not in values
        path = default_config_file if is_used else None
    elif not os.path.isfile(path := str(path)):
        bundled = resources.files("trl") / "accelerate_configs" / f"{path}.yaml"
        path = str(bundled) if os.path.isfile(str(bundled)) else path
    table = _table(path, unread)
    return table | {
        name: value for section in table.values() if isinstance(section, dict) for name, value in section.items()
    }


def _table(source: Any, unread: list[str]) -> dict[str, Any]:
    """A section of the config itself, or a file that it names."""
    if not isinstance(source, str):
        return source if isinstance(source, dict) else {}
    try:
        content = Path(source).read_bytes()
        table = json.loads(content) if source.endswith(".json") else yaml.safe_load(content)
    except (OSError, ValueError, yaml.YAMLError):
        table = None
    if not isinstance(table, dict):
        unread.append(source)
        return {}
    return table


def _ranks(launcher: dict[str, Any], parsed: dict[str, Any]) -> int:
    """`trl grpo` takes every GPU, unless it is told otherwise."""
    on_a_machine, machines = (str(launcher.get(name, "")) for name in ("nproc_per_node", "nnodes"))
    if not on_a_machine.isdigit() and str(launcher.get("num_processes", "")).isdigit():
        return max(int(launcher["num_processes"]), 1)
    devices = 1 if parsed["use_cpu"] else torch.cuda.device_count()
    return max(int(on_a_machine) if on_a_machine.isdigit() else devices, 1) * (
        int(machines) if machines.isdigit() else 1
    )


def _fsdp_version(
    launcher: dict[str, Any], parsed: dict[str, Any], own: dict[str, Any], *, is_unread: bool
) -> int | None:
    """None if it stands in a file that cannot be read."""
    import transformers

    if version := own.get("version") or own.get("fsdp_version") or launcher.get("fsdp_version"):
        return int(version)
    if is_unread:
        return None
    # accelerate's launcher has FSDP1 as its default. transformers changed its own between 5.0 and 5.12.
    release = Version(transformers.__version__)
    return 1 if not parsed.get("fsdp") or release < Version("5.1") else 2 if release >= Version("5.12") else None
