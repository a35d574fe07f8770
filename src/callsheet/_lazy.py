"""Package exports that load on first use.

Importing any module runs the `__init__.py` of every package above it. If those imported what they export,
each agent and worker would load the whole runtime, with anyio, although it uses none of it.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def lazy_exports(
    namespace: dict[str, Any], sources: dict[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return a package's `__getattr__` and `__dir__`.

    `namespace` is its `globals()`. `sources` maps each module to the names that it gives, in one string.
    """
    module_of = {name: module for module, names in sources.items() for name in names.split()}

    def get(name: str) -> Any:
        if name not in module_of:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        value = getattr(import_module(module_of[name]), name)
        namespace[name] = value  # so that the next look-up does not come here
        return value

    def names() -> list[str]:
        return sorted(module_of)

    return get, names
