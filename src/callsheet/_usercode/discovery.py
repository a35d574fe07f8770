"""The pickler for what leaves the application. It notes all that a value leads to beyond its own bytes.

Pickling visits every object anyway, so it is the cheapest place to learn which of the user's modules a task
needs. The names that it notes are the roots from which `reach` walks.
"""

import enum
import logging
from collections.abc import Collection, Iterator
from functools import _lru_cache_wrapper, partial
from importlib import import_module
from importlib.util import resolve_name
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from cloudpickle.cloudpickle import _is_registered_pickle_by_value

from callsheet._pickling import singletons
from callsheet._pickling.bytecode import Chain, uses_of
from callsheet._pickling.classes import reduce_known
from callsheet._pickling.generators import is_generator_type
from callsheet._pickling.picklers import Call, CodePickler, Reducer, attributes_of, is_wrapper
from callsheet._pickling.places import CELL, member
from callsheet._usercode.origins import home_of, is_users

_WITHOUT_IDENTITY = (
    *(str, bytes, int, float, complex, tuple, frozenset, enum.Enum, logging.Logger),
    *(type, ModuleType, CodeType, CellType, BuiltinFunctionType, MethodType),
)
_MOST_SEARCHED = 10_000
_REBUILDERS = ("cloudpickle.cloudpickle", "callsheet._pickling.picklers")

ANY_MODULE: Chain = ("*",)
"""The root of code that imports a module whose name is computed."""


class Findings:
    """What pickling came across."""

    def __init__(self) -> None:
        self.roots: dict[Chain, None] = {}
        """The full names by which it leads into modules. A module's own name stands for all of it."""
        self.classes: list[type] = []
        """Those that went as code. They must stay alive for results and exceptions to refer to."""
        self.functions: list[FunctionType] = []
        """Those that went as code."""
        self.variables: list[tuple[str, object]] = []
        """What those functions and classes took along, by name."""
        self.generators: list[object] = []
        self.filled_caches: list[str] = []
        """The script's functions under `functools.cache` that hold results. They arrive without them."""
        self.has_sentinels = False
        """Whether there is an `object()` that no name leads to."""
        self.by_name: set[int] = set()
        self.seen: dict[int, tuple[int, object]] = {}
        """The pickler's memo, if it was asked for."""

    def shares_objects_with(self, seen: dict[int, tuple[int, object]]) -> bool:
        """Whether two pickles hold an object that must stay one, since a task could tell the difference."""
        common = (self.seen.keys() & seen.keys()) - self.by_name
        return any(has_identity(seen[key][1]) for key in common)

    def name_for(self, wanted: object, others: Collection[tuple[str, object]] = ()) -> str | None:
        """Return a path to an object from one of the variables, such as `settings.rng`."""
        work = [*others, *self.variables]
        for name, value in work:  # grows as containers and instances are opened
            if value is wanted:
                return name
            if len(work) < _MOST_SEARCHED:
                work += _parts(name, value)
        return None


class OutboundPickler(CodePickler):
    def __init__(self, findings: Findings, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.findings = findings
        self.unnamed: Collection[tuple[str, str | None]] = ()
        """Modules and names that would not lead a worker to the same thing. None is for all of a module."""
        self.binds_to_modules = False
        """Whether a module's function that goes as code gets the worker's module for its globals."""
        self.known_classes: Collection[type] = ()
        self._named_modules: set[int] = set()

    def reducer_for(self, kind: type) -> Reducer | None:
        if issubclass(kind, ModuleType):
            return type(self).reduce_module
        return type(self).reduce_generator if is_generator_type(kind) else super().reducer_for(kind)

    def goes_by_name(self, obj: Any) -> bool:
        if not super().goes_by_name(obj) or self._is_unnamed(obj.__module__, obj.__qualname__):
            return False
        self.findings.by_name.add(id(obj))
        if is_users(obj.__module__ or ""):
            self.findings.roots[*obj.__module__.split("."), *obj.__qualname__.split(".")] = None
        return True

    def reduce_class(self, cls: type) -> Any:
        if cls in self.known_classes:
            return reduce_known(cls)
        reduced = super().reduce_class(cls)
        if reduced is not NotImplemented and len(reduced) > 2:
            self.findings.classes.append(cls)
            self.findings.variables += [(f"{cls.__name__}.{name}", each) for name, each in vars(cls).items()]
        return reduced

    def reduce_function(self, fn: FunctionType) -> Any:
        if fn.__globals__.get("__name__") in _REBUILDERS:
            # Each function's pickle names six of these, so skip looking them up.
            self.findings.by_name.add(id(fn))
            return NotImplemented
        reduced = super().reduce_function(fn)
        if reduced is NotImplemented or not isinstance(reduced[2], tuple):
            return reduced
        make, (code, basics, *rest), (attributes, slots), *last = reduced
        findings, home = self.findings, home_of(fn)
        findings.functions.append(fn)
        if home and is_users(home) and (self.binds_to_modules or needs_its_module(fn)):
            basics, slots["__globals__"] = Call(vars, Call(import_module, home)), {}
            findings.roots[*home.split("."), "__name__"] = None
            findings.roots.update(dict.fromkeys(roots_of(fn, in_module=home)))
        else:
            findings.roots.update(dict.fromkeys(roots_of(fn)))
        variables = [*slots["__globals__"].items(), *closure_of(fn)]
        modules = [*(value for _, value in variables), *slots["_cloudpickle_submodules"]]
        self._named_modules.update(id(each) for each in modules if isinstance(each, ModuleType))
        findings.variables += variables + defaults_of(fn)
        return make, (code, basics, *rest), (attributes, slots), *last

    def reduce_module(self, module: ModuleType) -> Any:
        if is_users(name := module.__name__) and not _is_registered_pickle_by_value(module):
            # Where code names the module, `roots_of` has told which of its variables are used.
            self.findings.roots[*name.split("."), *["__name__"] * (id(module) in self._named_modules)] = None
        return NotImplemented

    def reduce_singleton(self, obj: object) -> Any:
        reduced = super().reduce_singleton(obj)
        if reduced is NotImplemented:
            self.findings.has_sentinels |= type(obj) is object
            return reduced
        if reduced[0] is singletons.look_up:
            module, name = reduced[1]
            if self._is_unnamed(module, name):
                return NotImplemented
            if is_users(module):
                self.findings.roots[*module.split("."), name] = None
        self.findings.by_name.add(id(obj))
        return reduced

    def reduce_generator(self, generator: object) -> Any:
        reduced = self.reduce_singleton(generator)
        if reduced is NotImplemented:
            self.findings.generators.append(generator)
        return reduced

    def reduce_callable(self, obj: Any) -> Any:
        reduced = super().reduce_callable(obj)
        if type(obj) is _lru_cache_wrapper and obj.__module__ == "__main__" and is_filled(obj):
            self.findings.filled_caches.append(getattr(obj, "__qualname__", ""))
        if reduced is NotImplemented and is_wrapper(obj):
            # Some, as numba's, pickle their function by themselves and out of sight.
            if isinstance(wrapped := obj.__wrapped__, FunctionType):
                self.findings.roots.update(dict.fromkeys(roots_of(wrapped, home_of(wrapped))))
        elif reduced is NotImplemented and not is_users(type(obj).__module__) and hasattr(obj, "__name__"):
            self.findings.by_name.add(id(obj))  # a compiled function
        return reduced

    def _is_unnamed(self, module: str, name: str) -> bool:
        return (module, name) in self.unnamed or (module, None) in self.unnamed


def roots_of(fn: FunctionType, in_module: str | None = None) -> Iterator[Chain]:
    """Yield the full names that a function's code uses in modules: by way of variables that hold a module,
    of its own imports and, given its module's name, of its globals."""
    uses, scope = uses_of(fn.__code__), fn.__globals__
    for name, *rest in uses.globals:
        if in_module is not None:
            yield (*in_module.split("."), name, *rest)
        elif isinstance(value := scope.get(name), ModuleType):
            yield (*value.__name__.split("."), *rest)
    if in_module is not None and uses.looks_up_by_name:
        yield tuple(in_module.split("."))
    for name, value in closure_of(fn):
        if isinstance(value, ModuleType):
            yield from ((*value.__name__.split("."), *rest) for rest in sorted(uses.locals.get(name, ())))
    for level, chain in uses.imports:
        if not level:
            yield chain
        elif (package := scope.get("__package__")) and level <= package.count(".") + 1:
            yield (*resolve_name("." * level, package).split("."), *chain)
    if uses.imports_by_name:
        yield ANY_MODULE


def needs_its_module(fn: FunctionType) -> bool:
    """Whether it assigns a global, and calls its module's functions, which must see that."""
    uses, scope = uses_of(fn.__code__), fn.__globals__
    named = (scope.get(chain[0]) for chain in uses.globals)
    return uses.assigns_globals and any(
        isinstance(each, FunctionType | type) and each.__module__ == scope["__name__"] for each in named
    )


def is_filled(cached: Any) -> bool:
    return bool(cached.cache_info().currsize)


def closure_of(fn: FunctionType) -> list[tuple[str, Any]]:
    return [(name, member(fn, CELL + name)) for name in fn.__code__.co_freevars]


def defaults_of(fn: FunctionType) -> list[tuple[str, Any]]:
    names = fn.__code__.co_varnames[: fn.__code__.co_argcount]
    positional = zip(reversed(names), reversed(fn.__defaults__ or ()), strict=False)
    return [*positional, *(fn.__kwdefaults__ or {}).items()]


def has_identity(obj: object) -> bool:
    """Values that are compared by their contents, such as dates and paths, have none worth keeping."""
    return not isinstance(obj, _WITHOUT_IDENTITY) and type(obj).__hash__ in (None, object.__hash__)


def _parts(name: str, value: object) -> list[tuple[str, object]]:
    if isinstance(value, MethodType | BuiltinFunctionType):
        return [(name, value.__self__)]
    if isinstance(value, partial):
        return [(name, value.func), *((name, each) for each in value.args), *value.keywords.items()]
    if isinstance(value, ModuleType | type | FunctionType):
        return []
    if isinstance(value, dict) and len(value) < _MOST_SEARCHED:
        return [(f"{name}[{key!r}]", each) for key, each in value.items() if isinstance(key, str | int)]
    if isinstance(value, list | tuple) and len(value) < _MOST_SEARCHED:
        return [(f"{name}[{index}]", each) for index, each in enumerate(value)]
    return [(f"{name}.{key}", each) for key, each in attributes_of(value).items()]
