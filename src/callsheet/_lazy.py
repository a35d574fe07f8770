"""Package exports that load on first use, so that a worker does not import the application's half."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def lazy_exports(
    namespace: dict[str, Any], sources: dict[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return a package's `__getattr__` and `__dir__`. `sources` maps modules to the names they give."""
    module_of = {name: module for module, names in sources.items() for name in names.split()}

    def get(name: str) -> Any:
        if name not in module_of:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        namespace[name] = getattr(import_module(module_of[name]), name)
        return namespace[name]

    return get, lambda: sorted(module_of)
