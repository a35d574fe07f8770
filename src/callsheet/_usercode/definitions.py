"""Finding a module's own function inside whatever its decorators have made of it.

A function that the source defines need not travel, since a worker's import makes it too, wrappers and all.
One that the application has put in its place must. Both may be wrapped, so the wrappers have to be opened.
"""

from collections.abc import Iterator
from functools import cached_property, partial, partialmethod, singledispatchmethod
from types import FunctionType, ModuleType
from typing import Any

from callsheet._pickling.picklers import attributes_of
from callsheet._pickling.places import CELL, Place, member
from callsheet._usercode import changers
from callsheet._usercode.catalog import Source, catalog
from callsheet._usercode.origins import home_of
from callsheet._usercode.trees import Function, walk

DESCRIPTORS: dict[type, tuple[str, ...]] = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    **dict.fromkeys((cached_property, partial, partialmethod, singledispatchmethod), ("func",)),
}
MOST_LAYERS = 12


def steps_into(value: Any) -> list[str]:
    """Return the ways from a function or a wrapper to what it holds."""
    if type(value) in DESCRIPTORS:
        return list(DESCRIPTORS[type(value)])
    names = [name for name in attributes_of(value) if name == "__wrapped__" or not name.startswith("__")]
    if isinstance(value, FunctionType):
        names += [CELL + name for name in value.__code__.co_freevars if name != "__class__"]
    return names


def layers_of(source: Source, place: Place, value: Any) -> set[int]:
    """Return the ids of the function that the source defines at a place, and of the wrappers around it.

    There are none if the value is anything else, or something that the application has put in its stead.
    """
    *owners, name = place[1:]
    if owners and name.startswith(mangled := f"_{owners[-1].lstrip('_')}__"):
        name = name[len(mangled) - 2 :]
    layers = set(_layers(source, ".".join([*owners, name]), value, MOST_LAYERS, set()))
    if not layers or not source.is_plain or source.contents is not None:
        return layers
    statements = source.syntax.defining([*owners, name])
    if len(statements) == 1 and isinstance(only := statements[0], Function) and not only.decorator_list:
        return layers if len(layers) == 1 or name in _IMPLICITLY_WRAPPED else set()
    is_defined = any(isinstance(each, Function) for each in statements) or any(
        isinstance(node, Function) for statement in statements for node in walk(statement)
    )
    return layers if is_defined and not changers.is_replaced_elsewhere(source, place[1:]) else set()


_IMPLICITLY_WRAPPED = ("__new__", "__init_subclass__", "__class_getitem__")


def _layers(source: Source, qualname: str, value: Any, depth: int, seen: set[int]) -> Iterator[int]:
    if isinstance(value, type | ModuleType) or not depth or id(value) in seen:
        return
    if isinstance(value, FunctionType):
        home = home_of(value)
        its_source = home and catalog.source(home)
        if home is None or (its_source and not its_source.defines(value)):
            return
        if home == source.name and value.__code__.co_qualname == qualname:
            yield id(value)
            return
    elif type(value).__module__ == "__main__" or not (callable(value) or hasattr(type(value), "__get__")):
        return
    within = [member(value, step) for step in steps_into(value)]
    inner = [key for each in within for key in _layers(source, qualname, each, depth - 1, seen | {id(value)})]
    if inner:
        yield id(value)
        yield from inner
