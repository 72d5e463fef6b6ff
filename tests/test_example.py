import re
import subprocess
import sys

import torch
from safetensors.torch import load_file

from tests.support.comparing import relative_error
from tests.support.worker import ROOT, environment


def train(example, folder, **flags):
    command = [sys.executable, ROOT / "examples" / example, "--steps", "1", "--save", folder]
    variables = environment(HF_HUB_OFFLINE="0", OMP_NUM_THREADS=str(torch.get_num_threads()), **flags)
    printed = subprocess.run(command, env=variables | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert printed.returncode == 0, printed.stderr
    adapter = load_file(folder / "adapter_model.safetensors")
    return printed.stdout, {name: value for name, value in adapter.items() if "lora_B" in name}


def test_the_example_trains_a_real_model_as_stock_trl_does(tmp_path):
    printed, ours = train("arithmetic.py", tmp_path / "patched", PATCHER_STRICT="1")
    stock_printed, theirs = train("arithmetic.py", tmp_path / "stock", PATCHER_DISABLE="1")
    assert "back end cpu" in printed
    assert "back end none" in stock_printed
    assert re.search(r"model calls [12]\.0\n.*merging +on", printed, re.DOTALL)
    progress = r"correct +(\d+%) .* gradient norm (\S+)"
    assert re.search(progress, printed).groups() == re.search(progress, stock_printed).groups()
    assert all(value.any() for value in theirs.values())
    # Adam's first step is the gradient's sign, which magnifies rounding wherever the gradient is near 0.
    assert relative_error(ours, theirs) < 5e-3


def test_the_example_with_pictures_trains_smolvlm(tmp_path):
    """Stock TRL takes minutes for this. `setups/test_pictures.py` compares the two on a tiny model of its kind."""
    printed, adapter = train("colours.py", tmp_path, PATCHER_STRICT="1")
    assert re.search(
        r"tokens saved [5-9]\d%\n.*sharing +on +saved \d+ tokens .*; route: distinct tokens", printed, re.DOTALL
    )
    assert all(value.any() and value.isfinite().all() for value in adapter.values())
