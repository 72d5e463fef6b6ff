"""`diff`: what the import hook changes."""

import argparse
import difflib
import sys

from patcher import _flags
from patcher._cli.exits import Exit, Stop
from patcher._cli.installed import Unavailable, rewritings

ABOUT = """Print what is changed in the installed TRL, as a unified diff.

The change is made in memory, at import: TRL's own files are never written.
Exits with 1, and the reason, if GRPOTrainer would be left untouched."""


def add_options(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def main(options: argparse.Namespace) -> int:
    if _flags.current().leave_trl_untouched:
        raise Stop(Exit.PROBLEM, "PATCHER_DISABLE leaves TRL untouched")
    try:
        files = rewritings()
    except Unavailable as error:
        raise Stop(Exit.PROBLEM, str(error)) from None
    for file in files:
        name = f"trl/trainer/{file.path.name}"
        before, after = (text.splitlines(keepends=True) for text in (file.source, file.rewritten))
        # As bytes, so that the diff applies whatever the terminal's encoding is.
        sys.stdout.buffer.write("".join(difflib.unified_diff(before, after, f"a/{name}", f"b/{name}")).encode())
        if remark := f"{name} is left untouched: {file.refusal}" if file.refusal else file.note:
            print(f"grpo-patcher diff: {remark}", file=sys.stderr)
    return Exit.PROBLEM if files[0].refusal else Exit.OK
