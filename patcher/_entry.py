"""Tells the command line from a program that imports us."""

import os
import sys


def is_command_line() -> bool:
    """Both `python -m patcher` and the script import the package before any code of the command line runs."""
    if sys.argv[:1] == ["-m"]:  # Python is still looking for the module, whose name comes before its arguments.
        name = sys.orig_argv[-len(sys.argv)]
        return (name.partition("m")[2] if name.startswith("-") else name) == "patcher"
    return any(os.path.basename(name).removesuffix(".exe") == "grpo-patcher" for name in sys.argv[:1])
