"""Telling cheaply that something is as it was.

Pickling a script's function, or following what it reaches, is slow, and remembering the result by identity
gives wrong answers once a global changes. So whatever was read on the way is noted in a guard, and the
result is used again only while each of those reads gives what it gave. The reads are callables written in
C, so a check costs tens of nanoseconds for each.
"""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from operator import call, is_
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from cloudpickle.cloudpickle import _PICKLE_BY_VALUE_MODULES

from callsheet._pickling.bytecode import uses_of
from callsheet._pickling.picklers import is_wrapper
from callsheet._pickling.places import Absent
from callsheet._pickling.singletons import may_be_singleton, name_of

_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, range, object})
_IMMUTABLE_BY_NAME = frozenset(
    {("logging", "Logger"), ("logging", "RootLogger"), ("re", "Pattern"), ("numpy", "ufunc")}
    | {(module, "PosixPath") for module in ("pathlib", "pathlib._local")}
)
_NAMED = FunctionType | BuiltinFunctionType | type
_MOST_CAPTURES = 256


class Guard:
    __slots__ = ("_equal", "_equal_reads", "_same", "_same_reads")

    def __init__(self) -> None:
        self._same_reads: list[Callable[[], object]] = []
        self._same: list[object] = []
        self._equal_reads: list[Callable[[], object]] = []
        self._equal: list[object] = []

    def holds(self) -> bool:
        try:
            return (
                all(map(is_, map(call, self._same_reads), self._same))
                and list(map(call, self._equal_reads)) == self._equal
            )
        except Exception:
            return False  # such as a cell that has been emptied; whoever reads it next will say so

    def same(self, read: Callable[..., Any], *args: object) -> Any:
        """Return `read(*args)`, which must go on giving that very object."""
        self._same.append(value := read(*args))
        self._same_reads.append(partial(read, *args) if args else read)
        return value

    def equal(self, read: Callable[..., Any], *args: object) -> Any:
        """Return `read(*args)`, which must go on giving an equal one."""
        self._equal.append(value := read(*args))
        self._equal_reads.append(partial(read, *args) if args else read)
        return value

    def equal_list(self, owner: object, name: str) -> None:
        """A list must go on holding what it holds now."""
        self._equal.append(list(getattr(owner, name)))
        self._equal_reads.append(partial(getattr, owner, name))

    def item(self, table: Mapping[str, Any], name: str) -> Any:
        return self.same(table.get, name, Absent)

    def include(self, other: "Guard") -> None:
        self._same_reads += other._same_reads
        self._same += other._same
        self._equal_reads += other._equal_reads
        self._equal += other._equal


def guard_of(root: object) -> Guard | None:
    """Return a guard that holds while `root` would pickle as it does now; None if it can change in place."""
    guard = Guard()
    if guard.equal(len, _PICKLE_BY_VALUE_MODULES):
        return None
    found: list[Any] = [root]
    opened: set[object] = set()
    counts_modules = False
    for value in found:  # grows as functions and tuples are opened
        kind = type(value)
        if kind in _IMMUTABLE or value is Absent or (kind.__module__, kind.__name__) in _IMMUTABLE_BY_NAME:
            continue
        if kind is tuple or kind is frozenset:
            found += value if len(value) < _MOST_CAPTURES else [[]]
        elif kind is ModuleType:
            if value.__name__ == "__main__" or value is not sys.modules.get(value.__name__, Absent):
                return None
            if vars(value).get("__package__") and not counts_modules:
                counts_modules = True
                guard.equal(sys.modules.__len__)  # cloudpickle also imports the submodules that are loaded
        elif (isinstance(value, _NAMED) or is_wrapper(value)) and _guard_name(guard, value):
            continue
        elif kind is MethodType or kind is BuiltinFunctionType:
            found += [
                value.__self__,
                *([value.__func__] if type(getattr(value, "__func__", 0)) is FunctionType else []),
            ]
        elif kind is FunctionType:
            if value not in opened:
                opened.add(value)
                found += _captured_by(value, guard)
        elif not (may_be_singleton(kind) and name_of(value)):
            return None
        if len(found) > _MOST_CAPTURES:
            return None
    return guard


def _guard_name(guard: Guard, value: Any) -> bool:
    """Return whether it goes by name, and see that it goes on doing so."""
    home, path = value.__module__, getattr(value, "__qualname__", "").split(".")
    scopes, found = [], None if home == "__main__" else sys.modules.get(home)
    for name in path:
        scopes.append(vars(found) if isinstance(found, ModuleType | type) else {})
        found = scopes[-1].get(name)
    if found is value and not isinstance(value, BuiltinFunctionType):
        for scope, name in zip([sys.modules, *scopes], [home, *path], strict=True):
            guard.item(scope, name)
    return found is value


def _captured_by(fn: FunctionType, guard: Guard) -> list[object]:
    uses = uses_of(guard.same(getattr, fn, "__code__"))
    if uses.looks_up_by_name:
        return [[]]  # which nothing can guard
    found = [guard.item(fn.__globals__, name) for name in {chain[0] for chain in uses.globals}]
    found.append(guard.same(getattr, fn, "__defaults__"))
    for cell in fn.__closure__ or ():
        try:
            found.append(guard.same(getattr, cell, "cell_contents"))
        except ValueError:
            return [[]]  # not assigned yet
    for table in (guard.same(getattr, fn, "__kwdefaults__"), fn.__dict__):
        if table is not None:
            guard.equal(len, table)
            found += [guard.item(table, name) for name in table]
    return found
