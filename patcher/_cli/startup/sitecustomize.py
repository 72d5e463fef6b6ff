"""`run` puts this folder on PYTHONPATH, so every Python that its program starts imports this file.

That may be any Python, and most never train: so `patcher` is imported only when TRL is about to be.
"""

import os
import sys


class _PatchBeforeTrl:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name != "trl" or "patcher._hook" in sys.modules:
            return
        import importlib.util
        import warnings

        found = importlib.util.find_spec("patcher")
        if found is None:
            warnings.warn("grpo-patcher is not installed for " + sys.executable + ": TRL runs unpatched", stacklevel=2)
        elif any(os.path.exists(os.path.join(each, "_hook.py")) for each in found.submodule_search_locations or ()):
            importlib.import_module("patcher")
        else:
            stranger = found.origin or "a folder called patcher"
            warnings.warn(stranger + " hides grpo-patcher's own `patcher`: TRL runs unpatched. Rename it", stacklevel=2)


def _import_the_one_that_this_hides() -> None:
    here, this = os.path.dirname(os.path.abspath(__file__)), sys.modules.pop(__name__)
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


sys.meta_path.insert(0, _PatchBeforeTrl())
_import_the_one_that_this_hides()
