"""Which tests `make test` leaves to `make test-slow`.

`make test` covers every feature on the newest TRL, in warm workers. A test is slow if it starts ranks, other
libraries or new interpreters, compiles, or repeats a feature over many models or set-ups.
"""

import re
from fnmatch import fnmatch

from tests.support.stacks import ALL_RELEASES, EARLIER_PATCHES, NEW, OLDER_TRANSFORMERS

# The longest come first, so that neither process is left with one at the end.
FILES = (
    *("test_gpu_check.py", "distributed/*", "test_example.py", "test_install.py", "fusion/*", "kernels/*"),
    *("generation/test_compiled.py", "cli/test_verify.py", "generation/test_setups.py", "matrix/*", "sweep/*"),
    *("setups/test_training.py", "setups/test_users_kernels.py", "setups/test_pictures.py", "features/test_routes.py"),
    *("trust/test_composed.py", "trust/test_edited_releases.py", "patcher/test_hook.py", "cli/test_set_ups.py"),
    *("cli/test_run.py", "cli/test_doctor.py", "cli/test_diff.py", "features/test_generation_steps.py"),
    *("features/test_verdicts.py", "generation/test_dropout.py", "parity/test_half_precision.py"),
    *("parity/test_other_trainers.py", "features/test_invariance.py", "scoring/test_old_masks.py"),
)
_OTHER_LIBRARIES = {*ALL_RELEASES, *EARLIER_PATCHES, *OLDER_TRANSFORMERS} - {NEW}
_OTHER_RELEASE = re.compile(rf"[\[-]({'|'.join(map(re.escape, _OTHER_LIBRARIES))})[\]-]")


def place_of(item):
    """That of its file among the slow ones. All other files come after those."""
    path = item.nodeid.partition("::")[0].removeprefix("tests/")
    return next((place for place, pattern in enumerate(FILES) if fnmatch(path, pattern)), len(FILES))


def is_slow(item):
    return place_of(item) < len(FILES) or bool(_OTHER_RELEASE.search(item.name))
