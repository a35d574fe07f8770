"""Telling that nothing within some values has been replaced, without pickling them again.

A large package has hundreds of tables and objects, and each task would pay for pickling them all. Here the
garbage collector lists what they refer to in one call, and that is compared by identity.
"""

import gc
import logging
import re
from itertools import chain
from operator import is_
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

from callsheet._pickling import singletons
from callsheet._pickling.picklers import find_by_name
from callsheet._usercode.definitions import DESCRIPTORS
from callsheet._usercode.origins import home_of

_HEAP_TYPE = 1 << 9
_IMMUTABLE_TYPE = 1 << 8
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range, object, re.Pattern})
_TRANSPARENT = _SCALARS | {tuple, frozenset, list, set, dict, CellType, MethodType, *DESCRIPTORS}
_TRANSPARENT_BY_NAME = ("defaultdict", "deque")
_MARK = (object(),)


class Contents:
    def __init__(self) -> None:
        self._holders: list[object] = []
        self._tables: list[dict[Any, Any]] = []
        self._seen: set[int] = set()
        self._held: list[object] = []

    def add(self, value: object) -> bool:
        """Watch a value, unless it has a part that can change unseen, as an array's bytes can."""
        found: list[Any] = [value]
        seen: set[int] = set()
        holders: list[Any] = []
        for each in found:  # grows as holders are opened
            kind = type(each)
            if kind in _SCALARS or id(each) in seen or id(each) in self._seen or _goes_by_name(each):
                continue
            seen.add(id(each))
            if kind is FunctionType:
                if home_of(each) is None:
                    return False  # it takes its globals along
                found += [each.__defaults__, each.__kwdefaults__, vars(each), *(each.__closure__ or ())]
            elif issubclass(kind, type):
                found += gc.get_referents(vars(each))  # the dictionary behind the view
                continue
            elif all(map(_shows_its_contents, kind.__mro__)):
                getattr(each, "__dict__", None)  # which is made on demand, and would then look like a change
                found += gc.get_referents(each)
            elif not _is_a_slot(each):
                return False
            if kind not in (tuple, frozenset, MethodType):
                holders.append(each)
        self._seen |= seen
        # Without the mark, an item that moves from the end of one list to the next would go unseen.
        self._holders += [each for holder in holders for each in (holder, _MARK)]
        self._tables += [each for each in holders if issubclass(type(each), dict)]
        return True

    def note(self) -> None:
        self._held = self._now()

    def are_unchanged(self) -> bool:
        now = self._now()
        return len(now) == len(self._held) and all(map(is_, now, self._held))

    def _now(self) -> list[object]:
        now = gc.get_referents(*self._holders)
        now += chain.from_iterable(map(dict.keys, self._tables))  # it leaves out keys that are strings
        return now


def _goes_by_name(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, ModuleType | logging.Logger):
        return True
    if kind is BuiltinFunctionType:
        return value.__self__ is None or isinstance(value.__self__, ModuleType)
    if issubclass(kind, type):
        return bool(value.__flags__ & _IMMUTABLE_TYPE) or find_by_name(value) is not None
    if kind is FunctionType:
        return find_by_name(value) is not None
    return singletons.is_stateful(value)


def _shows_its_contents(kind: type) -> bool:
    if kind in _TRANSPARENT or (kind.__module__ == "collections" and kind.__name__ in _TRANSPARENT_BY_NAME):
        return True
    is_compiled = isinstance(vars(kind).get("__new__"), BuiltinFunctionType)
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and not is_compiled


def _is_a_slot(value: object) -> bool:
    return type(value).__name__ in ("member_descriptor", "getset_descriptor")
