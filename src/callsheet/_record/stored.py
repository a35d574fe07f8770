"""Pickling a value for a later run, whose script has defined its classes anew.

A copy of the old class would come back as another class than the script's, with the old methods. So classes
are stored by name wherever a name leads to them, unlike those that are sent to a worker.
"""

import io
import pickle
import sys
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import cloudpickle

from callsheet._pickling.classes import travels_by_value
from callsheet._pickling.picklers import PROTOCOL
from callsheet._record.moved import module_now
from callsheet.backends.wire.payloads import is_plain


def local_class(module: str, name: str, pickled: bytes) -> Any:
    """Stands in stored values for a class that no name leads to. Its own name is part of the format."""
    return loads(pickled, ())


def _is_named(obj: Any) -> bool:
    found = sys.modules.get(obj.__module__)
    for name in obj.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is obj


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, type | FunctionType) and _is_named(obj):
            return NotImplemented  # by name, also from `__main__`, so that `isinstance` holds later
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and travels_by_value(obj):
            return local_class, (obj.__module__, obj.__qualname__, cloudpickle.dumps(obj))
        return reduced


class _Unpickler(pickle.Unpickler):
    classes: Sequence[type] = ()

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module_now(module), name)
        return self._prefer_own if found is local_class else found

    def _prefer_own(self, module: str, name: str, pickled: bytes) -> Any:
        own = [cls for cls in self.classes if (cls.__module__, cls.__qualname__) == (module, name)]
        return own[0] if own else local_class(module, name, pickled)


def dumps(value: object) -> bytes:
    if is_plain(value):
        return pickle.dumps(value, PROTOCOL)
    file = io.BytesIO()
    _Pickler(file, PROTOCOL).dump(value)
    return file.getvalue()


def loads(data: bytes, classes: Sequence[type]) -> object:
    """`classes` are those that the task uses now; they take the place of their stored namesakes."""
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.classes = classes
    return unpickler.load()
