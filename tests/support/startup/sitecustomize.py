"""On the PYTHONPATH of each Python that a test starts, most of whose short life would go on importing."""

import atexit
import gc
import sys
from importlib.machinery import PathFinder, SourceFileLoader

gc.set_threshold(200_000)
atexit.register(gc.freeze)


class _Everything:
    def __contains__(self, _):
        return True


class _LazyTypes(SourceFileLoader):
    """These packages only list an SDK's thousands of generated types. Python 3.15 can load each on first use."""

    @classmethod
    def find_spec(cls, name, path, target=None):
        if name.startswith(("anthropic.types", "langsmith.types", "openai.types")):
            spec = PathFinder.find_spec(name, path)
            if spec and spec.origin and spec.submodule_search_locations:
                spec.loader = cls(name, spec.origin)
            return spec
        return None

    def exec_module(self, module):
        module.__lazy_modules__ = _Everything()
        super().exec_module(module)


sys.meta_path.insert(0, _LazyTypes)
