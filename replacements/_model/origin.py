"""Tells the libraries' code, which we know, from the user's."""

import functools
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

HUB_KERNELS = "kernels"
LIBRARIES = frozenset(
    {
        *("patcher", "replacements", "torch", "transformers", "trl", "peft", "accelerate", "deepspeed"),
        # Kernels and layers that transformers and peft put into a model.
        *(HUB_KERNELS, "liger_kernel", "fla", "flash_attn", "mamba_ssm", "causal_conv1d", "apex", "transformer_engine"),
        *("bitsandbytes", "torchao", "awq", "gptqmodel", "auto_gptq", "hqq", "compressed_tensors", "optimum", "triton"),
        *("huggingface_hub", "timm", "torchvision", "einops", "numpy", "scipy", "typing_extensions", "packaging"),
    }
)
# A kernel from the Hub is imported under a name made for the occasion, from a folder such as build/torch213-cu130.
_HUB_KERNEL_FILE = re.compile(r"[/\\]build[/\\](torch|tvm-ffi)[^/\\]*[/\\]")
_FUNCTIONS = (FunctionType, MethodType, functools.partial)


def package_in(namespace: Mapping[str, Any]) -> str:
    """That of the file with these globals."""
    return _package(str(namespace.get("__name__")), str(namespace.get("__file__")))


@functools.cache
def _package(module: str, file: str) -> str:
    return HUB_KERNELS if _HUB_KERNEL_FILE.search(file) else module.partition(".")[0]


def package_of(code: Any) -> str:
    """Of a function, a class or a callable object. A function's `__module__` would not tell: a wrapper copies it."""
    code = _bare(code)
    if isinstance(code, FunctionType):
        return package_in(code.__globals__)
    module = str((code if isinstance(code, type | BuiltinFunctionType) else type(code)).__module__)
    return _package(module, str(getattr(sys.modules.get(module), "__file__", None)))


def is_known(package: str) -> bool:
    return package in LIBRARIES or package in sys.stdlib_module_names


def users_part(code: Any) -> Any:
    """`code`, or something that it wraps, if that comes from no library. Otherwise None."""
    parts = [code]
    for part in parts:  # It grows as it is read.
        bare, package = _bare(part), package_of(part)
        # Python's own decorators only pass a call on. Its objects, such as a mock or a list's `append`, do more.
        if not (is_known(package) if isinstance(bare, FunctionType | type) else package in LIBRARIES):
            return bare
        parts += [each for each in _wrapped_by(part) if not any(each is seen for seen in parts)]
    return None


def user_hooks(hooks: Mapping[int, Callable[..., Any]]) -> list[Any]:
    return [part for part in map(users_part, hooks.values()) if part is not None]


def name_of(code: Any) -> str:
    return str(getattr(_bare(code), "__name__", type(_bare(code)).__name__))


def _bare(code: Any) -> Any:
    while isinstance(code, MethodType | functools.partial | staticmethod | classmethod):
        code = code.func if isinstance(code, functools.partial) else code.__func__
    return code


def _wrapped_by(code: Any) -> list[Any]:
    """A wrapper names its function in `__wrapped__`, or just holds it."""
    held = [*code.args, *code.keywords.values()] if isinstance(code, functools.partial) else []
    bare = _bare(code)
    for cell in bare.__closure__ or () if isinstance(bare, FunctionType) else ():
        with suppress(ValueError):  # The cell is empty.
            held.append(cell.cell_contents)
    named = (getattr(each, "__wrapped__", None) for each in (code, bare))
    return [each for each in named if each is not None] + [each for each in held if isinstance(each, _FUNCTIONS)]
