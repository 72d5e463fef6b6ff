"""Says why one of the command line's own processes failed."""

import subprocess

_LONGEST_CAUSE = 800


def cause_of(done: "subprocess.CompletedProcess[bytes]") -> str:
    """In one line: the signal, or the exception without its traceback."""
    if done.returncode < 0:
        return f"Python was ended by signal {-done.returncode}"
    lines = done.stderr.decode(errors="replace").rpartition("Traceback (most recent call last):\n")[2].splitlines()
    start = next((number for number, line in enumerate(lines) if line[:1].strip()), 0)
    return " ".join(" ".join(lines[start:]).split())[:_LONGEST_CAUSE] or f"exit code {done.returncode}"
