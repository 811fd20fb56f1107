"""On PYTHONPATH under `spendbrake run`, so that even a Python without spendbrake starts the watch."""

import os
import sys

if sys.version_info >= (3, 8):  # noqa: UP036 - the command may start any Python, and older ones cannot run LangChain
    __import__("_spendbrake_run").watch()


def _run_the_shadowed_sitecustomize() -> None:
    # A nested run, from another installation, has a folder like this one.
    sys.path[:] = [folder for folder in sys.path if not folder.endswith(os.path.join("spendbrake", "_run", "startup"))]  # noqa: PTH118
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


_run_the_shadowed_sitecustomize()
