"""Telling cheaply that something is as it was.

Pickling a script's function, or following what it reaches, is slow, and remembering the result by identity
gives wrong answers once a global changes. So whatever was read on the way is noted in a guard, and the
result is used again only while each of those reads gives what it gave.

Every task pays for four such checks. So a guard's reads are compiled into one expression, as `dataclasses`
compiles an `__eq__`, which takes a third of the time of a loop over them. Only the fixed templates in this
file and the plain names of attributes go into its source; keys and values are passed to it.
"""

import sys
from collections.abc import Callable, Mapping, Sized
from functools import lru_cache, partial
from keyword import iskeyword
from operator import itemgetter
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

from cloudpickle.cloudpickle import _PICKLE_BY_VALUE_MODULES

from callsheet._pickling.bytecode import uses_of
from callsheet._pickling.picklers import attributes_of, is_wrapper
from callsheet._pickling.places import Absent
from callsheet._pickling.singletons import may_be_singleton, name_of

_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, range, object})
_IMMUTABLE_BY_NAME = frozenset(
    {("logging", "Logger"), ("logging", "RootLogger"), ("re", "Pattern"), ("numpy", "ufunc")}
    | {(module, "PosixPath") for module in ("pathlib", "pathlib._local")}
)
_NAMED = FunctionType | BuiltinFunctionType | type
_MOST_CAPTURES = 256
_UNGUARDABLE: list[object] = []
"""Like any list it can change in place, so `guard_of` gives up when it comes to this."""
_SHAPES_KEPT = 128
_CHECKS_IN_AN_EXPRESSION = 32  # the compiler's time grows with the square of this

_Check: TypeAlias = tuple[str, tuple[object, ...]]
"""A template for an expression, and the operands that go into it."""


class Guard:
    __slots__ = ("_checks", "_test")

    def __init__(self) -> None:
        # Keyed by the identity of all that it holds, so that a read which is noted twice is checked once.
        self._checks: dict[tuple[object, ...], _Check] = {}
        self._test: Callable[[], bool] | None = None

    def holds(self) -> bool:
        if (test := self._test) is None:
            # Sorted, so that most parts of a long guard have the same shape and are compiled once.
            test = self._test = _test_of(sorted(self._checks.values(), key=itemgetter(0)))
        try:
            return test()
        except Exception:
            return False  # such as a cell that has been emptied; whoever reads it next will say so

    def item(self, table: Mapping[Any, Any], key: object) -> Any:
        """Return an item or `Absent`, which must stay that very object."""
        value = table.get(key, Absent)
        is_plain = value is not Absent and type(table) is dict  # a subclass might make a missing item
        self._add("{}[{}] is {}" if is_plain else "{}.get({}, Absent) is {}", table, key, value)
        return value

    def attribute(self, owner: object, name: str) -> Any:
        """Return an attribute or `Absent`, which must stay that very object."""
        self._add_attribute(owner, name, "is", value := getattr(owner, name, Absent))
        return value

    def length(self, container: Sized) -> int:
        """Return a length, which must stay as it is."""
        self._add("len({}) == {}", container, length := len(container))
        return length

    def same(self, read: Callable[..., Any], *args: object) -> Any:
        """Return `read(*args)`, which must go on giving that very object."""
        self._add("{}() is {}", partial(read, *args) if args else read, value := read(*args))
        return value

    def equal(self, read: Callable[..., Any], *args: object) -> Any:
        """Return `read(*args)`, which must go on giving an equal one."""
        self._add("{}() == {}", partial(read, *args) if args else read, value := read(*args))
        return value

    def equal_attribute(self, owner: object, name: str) -> None:
        """An attribute must stay equal to what it is now."""
        self._add_attribute(owner, name, "==", getattr(owner, name))

    def equal_list(self, owner: object, name: str) -> None:
        """A list must go on holding what it holds now."""
        self._add_attribute(owner, name, "==", list(getattr(owner, name)))

    def include(self, other: "Guard") -> None:
        self._checks |= other._checks
        self._test = None

    def _add_attribute(self, owner: object, name: str, operator: str, value: object) -> None:
        if value is not Absent and name.isascii() and name.isidentifier() and not iskeyword(name):
            self._add(f"{{}}.{name} {operator} {{}}", owner, value)  # several times as quick as `getattr`
        else:
            self._add(f"getattr({{}}, {{}}, Absent) {operator} {{}}", owner, name, value)

    def _add(self, template: str, *operands: object) -> None:
        self._checks[template, *map(id, operands)] = template, operands
        self._test = None


def _test_of(checks: list[_Check]) -> Callable[[], bool]:
    most = _CHECKS_IN_AN_EXPRESSION
    if len(checks) > most:
        parts = [_test_of(checks[start : start + most]) for start in range(0, len(checks), most)]
        return lambda: all(part() for part in parts)
    make_test = _compile(tuple(template for template, _ in checks))
    return make_test(*(operand for _, operands in checks for operand in operands))


@lru_cache(_SHAPES_KEPT)
def _compile(templates: tuple[str, ...]) -> Callable[..., Callable[[], bool]]:
    """Return a function that takes the operands of all the templates, and makes a test of them."""
    expression = " and ".join([*templates, "True"])
    names = [f"v{number}" for number in range(expression.count("{}"))]
    source = f"lambda {', '.join(names)}: lambda: {expression.format(*names)}"
    return eval(source, {"Absent": Absent})  # type: ignore[no-any-return]


def guard_of(root: object) -> Guard | None:
    """Return a guard that holds while `root` would pickle as it does now; None if it can change in place."""
    guard = Guard()
    if guard.length(_PICKLE_BY_VALUE_MODULES):
        return None
    found: list[Any] = [root]
    opened: set[object] = set()
    counts_modules = False
    for value in found:  # grows as functions and tuples are opened
        kind = type(value)
        if kind in _IMMUTABLE or value is Absent or (kind.__module__, kind.__name__) in _IMMUTABLE_BY_NAME:
            continue
        if kind is tuple or kind is frozenset:
            found += value if len(value) < _MOST_CAPTURES else [_UNGUARDABLE]
        elif kind is ModuleType:
            if value.__name__ == "__main__" or value is not sys.modules.get(value.__name__, Absent):
                return None
            if vars(value).get("__package__") and not counts_modules:
                counts_modules = True
                guard.length(sys.modules)  # cloudpickle also imports the submodules that are loaded
        elif (isinstance(value, _NAMED) or is_wrapper(value)) and _guard_name(guard, value):
            continue
        elif kind is MethodType or kind is BuiltinFunctionType:
            found.append(value.__self__)
            if type(getattr(value, "__func__", None)) is FunctionType:
                found.append(value.__func__)
        elif kind is FunctionType:
            if value not in opened:
                opened.add(value)
                found += _captured_by(value, guard)
        elif may_be_singleton(kind) and name_of(value):
            # It goes by name only while it is empty, and `config.settings.dt = 0.5` fills it.
            if kind is not object:
                guard.length(attributes_of(value))
        else:
            return None
        if len(found) > _MOST_CAPTURES:
            return None
    return guard


def _guard_name(guard: Guard, value: Any) -> bool:
    """Return whether it goes by name, and see that it goes on doing so."""
    home, path = value.__module__, getattr(value, "__qualname__", "").split(".")
    found = None if home == "__main__" else sys.modules.get(home)
    scopes: list[Mapping[str, Any]] = []
    for name in path:
        scopes.append(vars(found) if isinstance(found, ModuleType | type) else {})
        found = scopes[-1].get(name)
    if found is value and not isinstance(value, BuiltinFunctionType):
        for scope, name in zip([sys.modules, *scopes], [home, *path], strict=True):
            guard.item(scope, name)
    return found is value


def _captured_by(fn: FunctionType, guard: Guard) -> list[object]:
    """Return what a function that goes as code takes along, and see that it goes on holding just those."""
    uses = uses_of(guard.attribute(fn, "__code__"))
    if uses.looks_up_by_name or "__subclasses__" in uses.names:
        return [_UNGUARDABLE]
    found = [guard.item(fn.__globals__, name) for name in {chain[0] for chain in uses.globals}]
    found.append(guard.attribute(fn, "__defaults__"))
    for cell in fn.__closure__ or ():
        try:
            found.append(guard.attribute(cell, "cell_contents"))
        except ValueError:
            return [_UNGUARDABLE]  # not assigned yet
    for table in (guard.attribute(fn, "__kwdefaults__"), fn.__dict__):
        if table is not None:
            guard.length(table)
            found += [guard.item(table, name) for name in table]
    return found
