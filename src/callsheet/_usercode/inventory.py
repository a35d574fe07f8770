"""Sorting the members of a large package's modules into code and data, without parsing its files.

Such a package's code counts by its text, so only its state is left to find. Most members are the functions
and classes that the files define, or constants that one line spells out. Only the rest need to be examined.
"""

import ast
import enum
import sys
from collections.abc import Collection, Iterator
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from callsheet._pickling.picklers import attributes_of, is_wrapper
from callsheet._pickling.places import Place
from callsheet._usercode.catalog import Source
from callsheet._usercode.definitions import DESCRIPTORS, MOST_LAYERS
from callsheet._usercode.literals import NotLiteral, evaluate, is_literally
from callsheet._usercode.trees import parse

_CODE = (FunctionType, BuiltinFunctionType, MethodType, ModuleType, type)
_SHORTEST_REGISTRY = 100  # a shorter one is compared like any other variable


class Member(NamedTuple):
    source: Source
    place: Place
    owner: Any
    value: Any


def members_of(source: Source) -> Iterator[Member]:
    """Yield a loaded module's globals, and the attributes of the classes that it defines."""
    owners: list[tuple[Place, Any]] = [((source.name,), sys.modules[source.name])]
    for above, owner in owners:  # grows as classes are found
        for name, value in list(vars(owner).items()):
            place = (*above, name)
            if issubclass(type(value), type):
                if (value.__module__, value.__qualname__) == (source.name, ".".join(place[1:])):
                    owners.append((place, value))
            yield Member(source, place, owner, value)


def is_code(member: Member, assigned: Collection[str]) -> bool:
    """Whether it is a module, function or class that importing the package has put there.

    `assigned` has the attributes that the package's own code assigns.
    """
    source, place, owner, value = member
    if isinstance(owner, enum.EnumType) and type(value) is owner:
        return True
    name, is_global = place[-1], len(place) == 2
    for _ in range(MOST_LAYERS):
        if type(value) is FunctionType and _is_the_scripts(value):
            return False
        if type(value) in DESCRIPTORS and type(value) is not partial:
            value = getattr(value, DESCRIPTORS[type(value)][0])
        elif is_wrapper(value) or (type(value) is FunctionType and "__wrapped__" in vars(value)):
            value = value.__wrapped__
        else:
            break
    if not issubclass(type(value), _CODE) or getattr(value, "__module__", None) == "__main__":
        return False
    if type(value) is MethodType and _is_the_scripts(value.__func__):
        return False
    is_in_place = (getattr(value, "__module__", None), getattr(value, "__qualname__", None)) == (
        source.name,
        ".".join(place[1:]),
    )
    # Any other may be one of several between which the package switches.
    return is_in_place or not (name in assigned or source.may_rebind(name, is_global))


def _is_the_scripts(fn: object) -> bool:
    return getattr(fn, "__globals__", {}).get("__name__") == "__main__"


def is_as_written(member: Member) -> bool:
    """Whether every line of the file that may assign the name spells out the value that it has."""
    lines = set(member.source.assignments(member.place[-1]))
    try:
        return bool(lines) and all(is_literally(_literal(line), member.value) for line in lines)
    except NotLiteral:
        return False


def is_registry(member: Member) -> bool:
    """Whether it is a long table of the package's own functions and classes, such as its decorators fill."""
    source, _, _, value = member
    if not issubclass(type(value), dict | list | set) or len(value) < _SHORTEST_REGISTRY:
        return False
    return all(
        (isinstance(each, FunctionType | type) or is_wrapper(each))
        and str(each.__module__).partition(".")[0] == source.chain[0]
        for each in (value.values() if isinstance(value, dict) else value)
    )


def _literal(line: str) -> object:
    try:
        statements = parse(line).body
    except (SyntaxError, ValueError):
        raise NotLiteral from None  # it goes on in the next line
    match statements:
        case [ast.Expr(value)]:
            return evaluate(value)
    raise NotLiteral
