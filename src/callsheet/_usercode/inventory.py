"""Sorting the members of a large package's modules into code and data, without parsing its files.

Such a package's code counts by its text, so only its state is left to find. Most members are the functions
and classes that the files define, or constants that one line spells out. Only the rest need to be examined.
"""

import ast
import enum
import sys
from collections.abc import Collection, Iterator
from functools import _lru_cache_wrapper, partial
from types import (
    BuiltinFunctionType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

from callsheet._pickling.guards import Guard
from callsheet._pickling.picklers import find_by_name, is_wrapper
from callsheet._pickling.places import Absent, Place
from callsheet._usercode.catalog import Source
from callsheet._usercode.definitions import DESCRIPTORS, MOST_LAYERS
from callsheet._usercode.literals import NotLiteral, evaluate, is_literally
from callsheet._usercode.origins import is_users
from callsheet._usercode.packages import Package
from callsheet._usercode.trees import parse
from callsheet._usercode.variables import Standing, Variable

_CODE = (FunctionType, BuiltinFunctionType, MethodType, ModuleType, type)
_SHORTEST_REGISTRY = 100  # a shorter one is compared like any other variable


class Member(NamedTuple):
    source: Source
    place: Place
    owner: Any
    value: Any


class Inventory:
    """The members of one package's loaded modules. `guard` is made to fail when they must be sorted again."""

    def __init__(self, package: Package, sources: list[Source], others: list[Source], guard: Guard) -> None:
        """`others` are the files that are walked: the script and the user's smaller packages."""
        self.settled: list[Variable] = []
        """Data that needs no closer look."""
        self.doubtful: list[Member] = []
        """Other data, and definitions that may have been changed."""
        self.with_doubtful_defaults: list[Member] = []
        self.imported: dict[Place, Place] = {}
        """Globals that only import some data, each with the place where that is made."""
        self.caches: list[Place] = []
        self.named_caches: list[Member] = []
        """Those whose results the other files can get at."""
        self._package, self._guard = package, guard
        users = [each for each in others if each.mentions([package.name])]
        self._named = {word for each in users for word in each.words}
        chains = [chain for each in users for chain in each.changes.changed if chain[0] == package.name]
        self._changed = {step for chain in chains for step in chain}
        self._data: list[Member] = []
        self._code: set[tuple[str, int]] = set()
        for source in sources:
            if source.contents is None:
                self._sort_module(source)
        self._sort_data()

    def _sort_module(self, source: Source) -> None:
        # An edit to a function's defaults shows in no code object, so the file has passed for unedited.
        may_be_edited = source.is_newer_than_the_process
        for member in _members_of(source):
            name = member.place[-1]
            if name in self._named:
                self._guard.item(vars(member.owner), name)
            if may_be_edited and type(member.value) is FunctionType and not _may_be_imported(member):
                self.with_doubtful_defaults.append(member)
            if _is_machinery(member):
                continue
            if _is_code(member, self._package.assigned):
                self._sort_definition(member)
            else:
                self._data.append(member)
        module = sys.modules[source.name]
        for name in sorted(self._changed - vars(module).keys()):
            if source.assignments(name) and name in source.syntax.statements:  # it was deleted
                self.doubtful.append(Member(source, (source.name, name), module, Absent))

    def _sort_definition(self, member: Member) -> None:
        source, place, owner, value = member
        name = place[-1]
        self._code.add(_key(member))
        if name in self._package.assigned or source.may_rebind(name, len(place) == 2):
            self._guard.item(vars(owner), name)
        if isinstance(value, type) and value.__qualname__ == ".".join(place[1:]):
            if name in self._named:
                self._guard.length(vars(value))
        elif name in self._changed or (source.has_nonlocals and getattr(value, "__closure__", None)):
            self.doubtful.append(member)
        elif type(value) is _lru_cache_wrapper and value.__module__ == source.name:
            self.caches.append(place)
            if name in self._named and len(place) == 2:
                self.named_caches.append(member)

    def _sort_data(self) -> None:
        """Each object is looked at where it is made, so the modules that import it need not be parsed."""
        made_at: dict[tuple[str, int], Place] = {}
        for member in sorted(self._data, key=lambda each: not each.source.assignments(each.place[-1])):
            _, place, owner, value = member
            key, is_import = _key(member), _may_be_imported(member) and place[-1] not in self._changed
            if is_import and key in self._code:
                continue
            self._guard.item(vars(owner), place[-1])
            if is_import and key in made_at:
                self.imported[place] = made_at[key]
                continue
            if _is_as_written(member):
                self.settled.append(Variable(place, value, Standing.AS_WRITTEN))
            elif place[-1] not in self._named and _is_registry(member):
                self.settled.append(Variable(place, None, Standing.OWN))
                self._guard.length(value)
            else:
                self.doubtful.append(member)
            if len(place) == 2:
                made_at.setdefault(key, place)


def _members_of(source: Source) -> Iterator[Member]:
    """Yield a loaded module's globals, and the attributes of the classes that it defines."""
    owners: list[tuple[Place, Any]] = [((source.name,), sys.modules[source.name])]
    for above, owner in owners:  # grows as classes are found
        for name, value in list(vars(owner).items()):
            place = (*above, name)
            is_class = issubclass(type(value), type)
            if is_class and (value.__module__, value.__qualname__) == (source.name, ".".join(place[1:])):
                owners.append((place, value))
            yield Member(source, place, owner, value)


def _is_code(member: Member, assigned: Collection[str]) -> bool:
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
    if is_in_place:
        return True
    # Any other may be one of several between which the package switches, or be left from a reload or a patch.
    return not (name in assigned or source.may_rebind(name, is_global) or _is_outdated(member.value))


def _is_outdated(value: Any) -> bool:
    """Whether it is a function or class that its own module no longer has."""
    if not isinstance(value, FunctionType | type) or "<" in value.__qualname__:
        return False
    return is_users(str(value.__module__)) and find_by_name(value) is None


def _is_the_scripts(fn: object) -> bool:
    return getattr(fn, "__globals__", {}).get("__name__") == "__main__"


def _is_as_written(member: Member) -> bool:
    """Whether every line of the file that may assign the name spells out the value that it has."""
    lines = set(member.source.assignments(member.place[-1]))
    try:
        return bool(lines) and all(is_literally(_literal(line), member.value) for line in lines)
    except NotLiteral:
        return False


def _is_registry(member: Member) -> bool:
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


def _key(member: Member) -> tuple[str, int]:
    return member.place[-1], id(member.value)


def _may_be_imported(member: Member) -> bool:
    name = member.place[-1]
    return len(member.place) == 2 and not (
        member.source.assignments(name) or member.source.has_definition(name)
    )


def _is_machinery(member: Member) -> bool:
    """Whether Python has put it there, as far as that shows without the source."""
    name, value = member.place[-1], member.value
    if name.startswith("__") and name.endswith("__"):
        return not (type(value) is FunctionType and value.__globals__.get("__name__") == "__main__")
    if isinstance(member.owner, enum.EnumType) and name.startswith("_"):
        return name.endswith("_")
    if name in ("_fields", "_field_defaults") and tuple in getattr(member.owner, "__mro__", ()):
        return True
    return name.startswith("_abc_") or type(value) in (MemberDescriptorType, GetSetDescriptorType)
