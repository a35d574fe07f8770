"""What a record notes of a task when it is spawned, while its function and arguments are at hand."""

import dataclasses
import json
import os
import reprlib
import shlex
from collections.abc import Sequence
from enum import Enum
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from callsheet._model.options import NO_OPTIONS, FrozenEnv, Options
from callsheet._model.reference import TaskReference
from callsheet._model.tasks import Command
from callsheet._record.fingerprint import format1
from callsheet._record.fingerprint.taking import Fingerprint
from callsheet._record.seen_files import FilesRow

_ARGUMENTS_SHOWN = 20
_DEPTH = 3


class Subject(NamedTuple):
    """A function or a command, with its options."""

    function: str | None
    options: Options
    command_line: str = ""
    fingerprint: Fingerprint | None = None
    """So far without a call's own arguments. None without a key, or if it could not be taken."""
    format_1: format1.Fingerprint | None = None
    """The same, for a record that has values of that format."""


class Entry(NamedTuple):
    """What the record knows of one task. It is the task's `cache_entry`."""

    subject: Subject
    arguments: str
    key: str | None = None
    fingerprint: Fingerprint | None = None
    reason: str | None = None
    reused_from: int | None = None
    format_1: format1.Fingerprint | None = None
    identity: str | None = None
    """For the tasks that come `after` this one: a digest of how its value was made."""
    classes: Sequence[object] = ()
    """The script's classes that a stored value may refer to."""
    files: FilesRow | None = None
    """What was seen of its files, from the end of its run until its value is stored."""


def qualified_name(fn: Any) -> str:
    while isinstance(fn, partial):
        fn = fn.func
    named = fn if hasattr(fn, "__qualname__") else type(fn)
    module = getattr(named, "__module__", None)
    return str(named.__qualname__) if module in (None, "__main__") else f"{module}.{named.__qualname__}"


def command_line(command: Command[Any]) -> str:
    return command.argv if isinstance(command.argv, str) else shlex.join(command.argv)


class _Abridged(reprlib.Repr):
    """Calls no `__repr__` of the user's, which could take any time."""

    def __init__(self) -> None:
        super().__init__()
        self.maxstring, self.maxdict = 120, 8

    def repr1(self, x: Any, level: int) -> str:
        kind = type(x)
        if kind is int:
            return repr(x) if x.bit_length() < 256 else "<int>"
        if kind in (dict, set, frozenset) and len(x) > self.maxstring:  # reprlib would sort them all
            return f"<{kind.__name__} of {len(x):,}>"
        if kind in (str, tuple, list, dict, set, frozenset):
            return super().repr1(x, level)
        return self._other(x, level)

    def _other(self, x: Any, level: int) -> str:
        name = type(x).__name__
        if x is None or type(x) in (float, bool, complex, range):
            return repr(x)
        if isinstance(x, Enum):
            return f"{name}.{x.name}"
        if isinstance(x, os.PathLike):
            return self.repr_str(os.fsdecode(x), level)
        if isinstance(x, TaskReference):
            return f"<value of {self.repr_str(x.name, level)}>"
        if level > 0 and dataclasses.is_dataclass(type(x)):
            names = [field.name for field in dataclasses.fields(x) if field.repr][: self.maxdict]
            fields = (f"{each}={self.repr1(getattr(x, each, ...), level - 1)}" for each in names)
            return f"{name}({', '.join(fields)})"
        if type(x).__module__ in ("numpy", "torch") and hasattr(x, "shape") and not isinstance(x, type):
            if x.shape:
                return f"<{name} {tuple(x.shape)}>"
            # A long double is its own item, and an array of objects may be too.
            item = x.item()
            return self.repr1(item, level - 1) if level > 0 and type(item) is not type(x) else str(x)
        return f"<{name}>"


_abridged = _Abridged().repr1


def abridge(args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> str:
    if len(args) == 1 and not kwargs:  # as in every `map`
        return _abridged(args[0], _DEPTH)
    shown = [_abridged(value, _DEPTH) for value in args[:_ARGUMENTS_SHOWN]]
    if kwargs:
        shown += [
            f"{name}={_abridged(value, _DEPTH)}" for name, value in islice(kwargs.items(), _ARGUMENTS_SHOWN)
        ]
    return ", ".join(shown)


def options_json(options: Options) -> str:
    pairs = zip(Options._fields, options, NO_OPTIONS, strict=True)
    return json.dumps({name: value for name, value, default in pairs if value != default}, default=_plain)


def _plain(value: Any) -> object:
    if isinstance(value, FrozenEnv):
        return sorted(value)  # its values are often secrets
    if isinstance(value, type):
        return value.__name__
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {name: each for name, each in fields.items() if each is not None}
