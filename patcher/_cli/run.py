"""`run`: becomes the program, in an environment in which every Python process is patched."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from os.path import isfile  # Unlike Path's, it answers for a name that is too long, or out of reach.
from pathlib import Path

from patcher._cli.exits import Exit, Stop

ABOUT = """Run a program patched, without editing it.

  grpo-patcher run train.py --lr 1e-5
  grpo-patcher run -m package.train
  grpo-patcher run trl grpo --config grpo.yaml
  torchrun --nproc-per-node 2 -m patcher run train.py
  accelerate launch -m patcher run train.py

The Python processes that the program starts are patched too. The exit code is the program's."""

_STARTUP = str(Path(__file__).with_name("startup"))
_TRLS_COMMAND = "import sys; from trl.cli import main; sys.argv[0] = 'trl'; sys.exit(main())"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] (SCRIPT | COMMAND | -m MODULE) [ARGS ...]"
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS ...]", help="passed on as they are")


def main(options: argparse.Namespace) -> int:
    program = options.program[options.program[:1] == ["--"] :]
    if not program:
        raise Stop(Exit.BAD_INPUT, "name a script, a command, or a module with -m")
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise Stop(Exit.BAD_INPUT, "Python's -E, -I and -S keep the patch from the program. Leave them out")
    command = [*_command(program[0], module=options.module), *program[1:]]
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(dict.fromkeys([_STARTUP, *paths]))}
    try:
        if os.name == "nt":  # Its exec returns at once, and loses the exit code.
            return subprocess.call(command, env=environment)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the program would inherit that.
            signal.signal(number, signal.SIG_DFL)
        # No process stands between a launcher and the program, so signals and exit codes are the program's own.
        os.execve(command[0], command, environment)
    except OSError as error:
        raise Stop(Exit.BAD_INPUT, f"{command[0]} cannot be run: {error.strerror}") from None


def _command(name: str, *, module: bool) -> list[str]:
    python = [sys.executable, *_interpreter_options()]
    if module:
        # In most releases neither has a `__main__`.
        return [*python, "-c", _TRLS_COMMAND] if name in ("trl", "trl.cli") else [*python, "-m", name]
    if name == "-" or isfile(os.path.join(name, "__main__.py")) or (isfile(name) and not _names_its_runner(name)):
        return [*python, name]
    # This environment's commands come first, activated or not.
    search = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if found := shutil.which(os.path.abspath(name) if isfile(name) else name, path=search):
        return [found]
    if isfile(name):
        raise Stop(Exit.BAD_INPUT, f"{name} is not Python, and is not executable")
    raise Stop(Exit.BAD_INPUT, f"there is no script or command called {name}")


def _names_its_runner(path: str) -> bool:
    """Whether this is a binary, or a script for another interpreter, such as a shell."""
    if path.endswith((".py", ".pyc", ".pyz")) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        start = file.readline(256)
    return b"\0" in start or (start.startswith(b"#!") and b"python" not in start)


def _interpreter_options() -> list[str]:
    """Those that Python itself was given, such as torchrun's -u."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    if options and options[-1][:1] == "-" and options[-1][-1] in "mc" and options[-1][1] not in "WX":
        last = options.pop()[:-1]  # `-um` holds an option too.
        options += [last] if last != "-" else []
    return options
