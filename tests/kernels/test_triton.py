"""The Triton back end: every back end's float64 cases under Triton's interpreter, and compilation for real GPUs."""

import importlib.util
import os
import re
from unittest import mock

import pytest
import torch

from tests.features.test_training import assert_parity
from tests.head import cases as head
from tests.selected import cases as selected
from tests.support import training
from tests.support.stacks import NEW, ROOT, installed, skip_before_torch_2_6
from tests.support.training import Scenario
from tests.support.worker import Worker

every_dtype = pytest.mark.parametrize("dtype", head.DTYPES, ids=str)


def _worker_with_triton(**variables):
    """The Triton that came with torch, if one did."""
    paths = [ROOT] if importlib.util.find_spec("triton") else [ROOT, installed("triton")]
    worker = Worker(NEW, patched=True, PYTHONPATH=os.pathsep.join(map(str, paths)), **variables)
    yield worker
    worker.close()


@pytest.fixture(scope="module")
def interpreter():
    yield from _worker_with_triton(TRITON_INTERPRET="1")


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    yield from _worker_with_triton(TRITON_CACHE_DIR=str(tmp_path_factory.mktemp("triton")))


def _rounding_to_nearest():
    """The interpreter cuts float32 down to bfloat16 by dropping bits, where a GPU rounds."""
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def rounded(values, source, target, mode):
        if (source.name, target.name) != ("fp32", "bf16"):
            return convert(values, source, target, mode)
        return torch.tensor(values).bfloat16().view(torch.uint16).numpy()

    return mock.patch.object(interpreter, "_convert_float", rounded)


def with_tiles_as_on_a_gpu(check, *arguments):
    from replacements._ops.backends.triton_backend import TritonBackend

    with mock.patch.object(TritonBackend, "tile_dtype", lambda self, dtype, device: dtype), _rounding_to_nearest():
        return check(TritonBackend(), "cpu", *arguments)


@every_dtype
@pytest.mark.parametrize("name", head.CASES)
def test_the_head_matches_float64(interpreter, name, dtype):
    interpreter(with_tiles_as_on_a_gpu, head.check_case, head.CASES[name], dtype)


@pytest.mark.parametrize("name", head.EXTREMES)
def test_the_head_on_extreme_logits(interpreter, name):
    interpreter(with_tiles_as_on_a_gpu, head.check_extreme, name, torch.float32)


@every_dtype
@pytest.mark.parametrize("size", [1, 2, 33, 2047, 2048, 2049, 8192])
def test_whole_rows_match_float64(interpreter, size, dtype):
    interpreter(with_tiles_as_on_a_gpu, selected.check_vocabulary, size, dtype)


@every_dtype
@pytest.mark.parametrize(
    "check",
    [
        head.check_nan_stays_visible,
        selected.check_nan_stays_visible,
        selected.check_temperature_and_entropy,
        selected.check_extremes,
    ],
)
def test_special_logits_and_options(interpreter, check, dtype):
    interpreter(with_tiles_as_on_a_gpu, check, dtype)


def test_indices_out_of_range_touch_nothing(interpreter):
    interpreter(with_tiles_as_on_a_gpu, selected.check_indices_out_of_range_touch_nothing)


@every_dtype
def test_a_row_has_the_same_bits_in_any_company(interpreter, dtype):
    interpreter(with_tiles_as_on_a_gpu, selected.check_invariance, 4099, dtype, 5, 3, 1)


def self_check_in_every_dtype(backend, device):
    from replacements._ops.backends.self_check import disagreement

    return disagreement(backend, torch.device(device))


def test_it_passes_its_self_check(interpreter):
    assert interpreter(with_tiles_as_on_a_gpu, self_check_in_every_dtype) is None


def train_on_triton(scenario):
    with _rounding_to_nearest():
        return training.train(scenario)


def test_training_on_it_makes_stocks_update(interpreter, workers):
    scenario = Scenario({"temperature": 0.8, "max_steps": 1}, "gemma2")
    patched = interpreter(train_on_triton, scenario, flags={"PATCHER_BACKEND": "triton"})
    assert patched.status.backend == "triton"
    assert_parity(patched, workers(NEW, False)(training.train, scenario))


def launches(dtype):
    """Each kernel, with the arguments that the back end really passes it."""
    from replacements._ops.backends import triton_backend
    from replacements._ops.backends.self_check import disagreement

    with mock.patch.object(triton_backend, "_launch") as launch:
        backend = triton_backend.TritonBackend()
        backend.tile_dtype = lambda dtype, device: dtype
        with (
            mock.patch("replacements._ops.backends.self_check._first_difference", return_value=None),
            mock.patch("torch.equal", return_value=True),
        ):
            disagreement(backend, torch.device("cpu"))
    return {call.args[0]: call.args[2:] for call in launch.call_args_list if call.args[2].dtype == dtype}


def compiled_for(target, dtype):
    """Each kernel's name, the size of its binary, and its parameters whose alignment Triton would specialise on."""
    import triton
    from triton.backends.compiler import GPUTarget

    from replacements._ops.backends.triton_kernels import WARPS

    kinds = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.int64: "*i64"}
    kinds |= {int: "i32", float: "fp32"}
    results = {}
    for kernel, arguments in launches(dtype).items():
        types = (kinds[getattr(each, "dtype", type(each))] for each in arguments)
        source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)))
        assembly = triton.compile(source, target=GPUTarget(*target), options={"num_warps": WARPS}).asm
        assert not re.search(r"\batom\.|_atomic_", assembly.get("ptx") or assembly["amdgcn"])
        free = [it for it, given in zip(kernel.params, arguments, strict=True) if not isinstance(given, float)]
        specialised = [each.name for each in free if not each.do_not_specialize]
        results[kernel.__name__] = len(assembly.get("cubin") or assembly["hsaco"]), specialised
    return results


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        *((("cuda", 90, 32), dtype) for dtype in head.DTYPES),
        (("cuda", 75, 32), torch.float16),
        (("cuda", 80, 32), torch.bfloat16),
        (("hip", "gfx90a", 64), torch.float16),
        (("hip", "gfx942", 64), torch.bfloat16),
    ],
    ids=str,
)
def test_it_compiles_and_nothing_but_a_tiles_own_shape_picks_the_variant(compiler, target, dtype):
    if target[0] == "hip":
        skip_before_torch_2_6("Linking for ROCm without its toolkit")
    results = compiler(compiled_for, target, dtype)
    assert all(size > 1000 for size, _ in results.values())
    assert {name: specialised for name, (_, specialised) in results.items()} == {
        "fold": ["products", "columns"],
        "differentiate": ["products", "columns"],
        "score_rows": [],
        "differentiate_rows": [],
    }
