"""Addresses of the variables inside a module, which mean the same in the application and in a worker.

A place is a module's name, a global of it, and any further steps: `("model", "Solver", "tolerance")` is a
class attribute and `("model", "step", "__defaults__")` a function's defaults.
"""

import sys
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

Place: TypeAlias = tuple[str, ...]

CELL = "<cell>"
"""Before the name of a variable in a function's closure."""
REGISTRY = "<registry>"
"""The implementations of a `functools.singledispatch` function."""
_UNSPOKEN = ("__wrapped__", "__func__", "__defaults__", "__kwdefaults__", REGISTRY)


class Absent:
    """The value of a place that does not exist. A class, so that it is pickled by name."""


def label(place: Place) -> str:
    """Return what a user would call it."""
    steps = [step.removeprefix(CELL) for step in place if step not in _UNSPOKEN]
    return ".".join(steps)


def member(owner: Any, step: str) -> Any:
    """Take one step, past any descriptor."""
    if step.startswith(CELL):
        try:
            return _cell(owner, step).cell_contents
        except ValueError:
            return Absent  # not assigned yet
    if step == REGISTRY:
        return dict(owner.registry)
    if isinstance(owner, ModuleType | type):
        return vars(owner).get(step, Absent)
    return getattr(owner, step, Absent)


def read(place: Place) -> Any:
    return member(_owner(place), place[-1])


def write(place: Place, value: Any) -> None:
    owner, step = _owner(place), place[-1]
    if step == REGISTRY:
        for kind, implementation in value.items():
            owner.register(kind, implementation)
    elif step.startswith(CELL):
        _cell(owner, step).cell_contents = value
    elif value is not Absent:
        setattr(owner, step, value)
    elif member(owner, step) is not Absent:
        delattr(owner, step)


def _owner(place: Place) -> Any:
    found: Any = sys.modules.get(place[0]) or import_module(place[0])
    for step in place[1:-1]:
        found = member(found, step)
    if found is Absent:
        raise LookupError(f"{label(place[:-1])} does not exist in the worker")
    return found


def _cell(function: FunctionType, step: str) -> Any:
    assert function.__closure__ is not None
    return function.__closure__[function.__code__.co_freevars.index(step.removeprefix(CELL))]
