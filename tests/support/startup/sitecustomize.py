"""On the PYTHONPATH of each Python that a test starts, most of whose short life would go on importing."""

import atexit
import gc
import sys
from importlib.machinery import PathFinder, SourceFileLoader

# The `__init__.py` of each, and of the packages in it, imports hundreds of modules only to list their names.
_ONLY_LIST_NAMES = (
    *("anthropic.lib", "anthropic.resources", "anthropic.types", "openai.resources", "openai.types"),
    *("langchain.agents.middleware", "langchain_openai", "langgraph_sdk", "langsmith.types", "genai_prices"),
)

gc.set_threshold(200_000)
atexit.register(gc.freeze)


class _Everything:
    def __contains__(self, _):
        return True


class _LazyLoader(SourceFileLoader):
    """Has Python 3.15 load those modules on first use."""

    @classmethod
    def find_spec(cls, name, path, target=None):
        if name.startswith(_ONLY_LIST_NAMES):
            spec = PathFinder.find_spec(name, path)
            if spec and spec.origin and spec.submodule_search_locations:
                spec.loader = cls(name, spec.origin)
            return spec
        return None

    def exec_module(self, module):
        module.__lazy_modules__ = _Everything()
        super().exec_module(module)


sys.meta_path.insert(0, _LazyLoader)
