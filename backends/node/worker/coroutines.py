"""Choosing the library under which an `async` task runs.

The application's own is only the default, since one that runs on trio may spawn a task written for asyncio.
"""

from collections.abc import Coroutine
from types import ModuleType
from typing import Any

from callsheet._pickling.bytecode import uses_of

_LIBRARIES = frozenset({"asyncio", "trio"})


def library_for(coroutine: Coroutine[Any, Any, Any], otherwise: str) -> str:
    """Return the one library that its code imports, or has a name from. An attribute's name says nothing."""
    frame = coroutine.cr_frame  # type: ignore[attr-defined]
    uses, code = uses_of(frame.f_code), frame.f_code
    values = [frame.f_globals.get(chain[0]) for chain in uses.globals]
    if code.co_freevars:
        values += [frame.f_locals.get(name) for name in code.co_freevars]
    homes = [*map(_home, values), *(found.chain[0] for found in uses.imports if not found.level)]
    named = _LIBRARIES.intersection(home.partition(".")[0].lstrip("_") for home in homes)
    return next(iter(named)) if len(named) == 1 else otherwise


def _home(value: object) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    return str(getattr(value, "__module__", "")) if callable(value) else ""
