"""Objects that mean "this process's own", and so travel by name.

A copy of the generator behind `random.random` would give every task the same numbers, and a copy of a
sentinel such as `dataclasses.MISSING` is not the sentinel.
"""

import sys
import weakref
from importlib import import_module
from operator import attrgetter
from types import ModuleType
from typing import Any, TypeAlias

Name: TypeAlias = tuple[str, str]
"""A module, and a dotted path within it."""

_STATEFUL: dict[tuple[str, str], Name] = {
    ("random", "Random"): ("random", "_inst"),
    ("numpy.random.mtrand", "RandomState"): ("numpy.random.mtrand", "_rand"),
    ("numpy.random", "RandomState"): ("numpy.random.mtrand", "_rand"),
    ("numpy.random._mt19937", "MT19937"): ("numpy.random.mtrand", "_rand._bit_generator"),
    ("torch._C", "Generator"): ("torch", "default_generator"),
    ("os", "_Environ"): ("os", "environ"),
    ("mpmath.ctx_mp", "MPContext"): ("mpmath", "mp"),
    ("matplotlib", "RcParams"): ("matplotlib", "rcParams"),
}
_OWN_PICKLING = ("__reduce__", "__reduce_ex__", "__getstate__", "__getnewargs__", "__getnewargs_ex__")

_stateless: weakref.WeakKeyDictionary[type, tuple[Name, ...]] = weakref.WeakKeyDictionary()
_sentinels: dict[int, Name] = {}
_modules_searched = 0
_from_script: dict[tuple[str, int], object] = {}
"""In a worker, what stands for each of the script's sentinels."""


def look_up(module: str, path: str) -> Any:
    return attrgetter(path)(import_module(module))


def script_sentinel(name: str, identity: int) -> object:
    """Return the script's own sentinel in the application, and the one that stands for it in a worker."""
    own = vars(sys.modules["__main__"]).get(name)
    return own if type(own) is object else _from_script.setdefault((name, identity), object())


def may_be_singleton(kind: type) -> bool:
    return kind is object or bool(_candidates(kind))


def is_stateful(obj: object) -> bool:
    """Whether it is one of the known objects of which each process keeps its own, state and all."""
    return (type(obj).__module__, type(obj).__name__) in _STATEFUL and name_of(obj) is not None


def name_of(obj: object) -> Name | None:
    """Return the name that leads to the object in any process, if it is of the kind that goes by name."""
    kind = type(obj)
    for name in _sentinel_names(obj) if kind is object else _candidates(kind):
        module = sys.modules.get(name[0])
        if module is not None and _follow(module, name[1]) is obj:
            has_state = (kind.__module__, kind.__name__) not in _STATEFUL and getattr(obj, "__dict__", None)
            return None if has_state else name
    return None


def reduce_script_sentinel(obj: object) -> Any:
    for name, value in list(vars(sys.modules["__main__"]).items()):
        if value is obj:
            return script_sentinel, (name, id(obj))
    return next(((script_sentinel, key) for key, value in _from_script.items() if value is obj), None)


def _follow(found: object, path: str) -> object:
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def _candidates(kind: type) -> tuple[Name, ...]:
    if known := _STATEFUL.get((kind.__module__, kind.__name__)):
        return (known,)
    if (found := _stateless.get(kind)) is None:
        module = None if kind.__module__ == "__main__" else sys.modules.get(kind.__module__)
        members = list(vars(module).items()) if module is not None and _holds_nothing(kind) else []
        found = _stateless[kind] = tuple((kind.__module__, name) for name, v in members if type(v) is kind)
    return found


def _holds_nothing(kind: Any) -> bool:
    """Whether an instance has no state but what is in its `__dict__`."""
    return kind.__new__ is object.__new__ and not any(
        vars(base).get("__slots__") or vars(base).keys() & _OWN_PICKLING for base in kind.__mro__[:-1]
    )


def _sentinel_names(obj: object) -> tuple[Name, ...]:
    global _sentinels, _modules_searched
    if _modules_searched != len(sys.modules):
        modules, found = list(sys.modules.items()), dict[int, Name]()
        # A module is listed when its import ends, and so before those that took the name from it.
        for module_name, module in modules:
            if type(module) is ModuleType and module_name not in ("__main__", "__mp_main__"):
                for name, value in list(vars(module).items()):
                    if type(value) is object:
                        found.setdefault(id(value), (module_name, name))
        _sentinels, _modules_searched = found, len(modules)
    return (_sentinels[id(obj)],) if id(obj) in _sentinels else ()
