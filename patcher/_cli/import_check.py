"""The part of `doctor` that imports torch and TRL. A broken library can crash, so it has a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import patcher
from patcher import _flags, _hook
from patcher._cli.crashes import cause_of

_TIME_LIMIT = 300
_ADVICE = {
    "torch": "torch does not import ({}). Install or reinstall it",
    "backend": "no back end can be chosen ({}). Check PATCHER_BACKEND, or reinstall grpo-patcher",
    "patched": "TRL's GRPOTrainer does not import ({}). `pip check` shows releases that do not go together",
}


def run(*, with_trl: bool, with_flags: bool) -> dict[str, Any]:
    """What each step found, and `problems`."""
    kept = {*_flags._PARSERS} - {"PATCHER_STRICT"} if with_flags else set()
    environment = {name: value for name, value in os.environ.items() if name in kept or not name.startswith("PATCHER_")}
    steps = [step for step in _ADVICE if with_trl or step != "patched"]
    found: dict[str, Any] = {"problems": []}
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results")
        results.touch()
        code = f"from {__name__} import take_steps; take_steps({str(results)!r}, {steps})"
        ending = _ending_of([sys.executable, "-c", code], environment)
        for step, value, problems in map(json.loads, results.read_text().splitlines()):
            found[step] = value
            found["problems"] += problems
    if failed := next((step for step in steps if step not in found), None):
        found["problems"].append(_ADVICE[failed].format(ending))
    return found


def _ending_of(command: list[str], environment: dict[str, str]) -> str:
    try:
        return cause_of(subprocess.run(command, env=environment, capture_output=True, timeout=_TIME_LIMIT))
    except subprocess.TimeoutExpired:
        return f"it hangs for over {_TIME_LIMIT} s"


def _findings() -> Iterator[Any]:
    """One for each step, in their order."""
    import torch

    yield torch.__version__
    if hidden := _hook.replacements_hidden():
        sys.exit(hidden)
    from replacements._ops.backends.choice import backend_for

    kind = "cuda" if torch.cuda.is_available() else "xpu" if torch.xpu.is_available() else "cpu"
    device = torch.device("cpu") if kind == "cpu" else torch.device(kind, 0)
    name = backend_for(device).name
    reason = patcher.status().features["native"].reason
    if name == "triton":
        reason = reason or "PATCHER_BACKEND is triton"
    elif name != "torch":
        import _grpo_kernels as kernels

        where = torch.cuda.get_device_name(device) if device.type == "cuda" else "torch sees no CUDA device"
        reason = f"{where}. CPU kernels: {kernels.cpu_kernels()[0].name}. CUDA kernels: {kernels.cuda_build}"
    yield {"name": name, "reason": reason}
    __import__(_hook.TRAINER_MODULE)
    yield hasattr(sys.modules[_hook.TRAINER_MODULE].GRPOTrainer, "_patcher_stock_methods")


def take_steps(results: str, steps: list[str]) -> None:
    findings = _findings()
    for step in steps:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            value = next(findings)
        ours = [str(each.message) for each in caught if str(each.message).startswith(("grpo-patcher: ", "PATCHER_"))]
        with open(results, "a") as file:
            print(json.dumps([step, value, [text.removeprefix("grpo-patcher: ") for text in ours]]), file=file)
