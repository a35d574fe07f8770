"""Warnings that a task's answer may not be that of a plain call. Each is given once in a runtime.

Some are known only in the worker. They come home inside the task's result, as a call of `deliver` that
unpickling makes, so that they need no message of their own and are given before the value is seen.
"""

import itertools
import os
import sys
import warnings
import weakref
from typing import NamedTuple

_UNPICKLABLE = "it cannot be pickled"
"""How the reason begins for a value that could not travel as an argument either."""
_INITIALIZER = "Runtime(initializer=...) or Executor(initializer=...)"
_DRAWS_REMEMBERED = 4096
_NOT_THE_USERS = ("callsheet.", "asyncio.", "trio.")
_modes_warned_of: set[str] = set()
_numbers = itertools.count(1)
_by_number: "weakref.WeakValueDictionary[tuple[int, int], Notices]" = weakref.WeakValueDictionary()


class CallsheetWarning(UserWarning):
    """A task may not give what a plain call, or running it again, would. The text names cause and cure."""

    __module__ = "callsheet"


class Drew(NamedTuple):
    """A task drew from a generator of the user's own."""

    label: str
    start: tuple[object, bytes]
    """Which generator, and its state before."""
    task: int


class NotRestored(NamedTuple):
    """A worker could not give a variable the application's value."""

    label: str
    reason: str


class Notices:
    """The warnings of one runtime. A task carries `number`, by which its notes find their way back here."""

    def __init__(self) -> None:
        self.number = os.getpid(), next(_numbers)
        self._given: set[object] = set()
        self._draws: dict[object, int] = {}
        _by_number[self.number] = self

    def warn(self, topic: object, message: str) -> None:
        if topic not in self._given:
            self._given.add(topic)
            warnings.warn(message, CallsheetWarning, stacklevel=first_frame_of_the_user())

    def receive(self, note: Drew | NotRestored) -> None:
        if isinstance(note, NotRestored):
            self.not_carried(note.label, note.reason)
        elif self._draws.setdefault(note.start, note.task) != note.task:  # the ranks of one task may agree
            self.warn(
                ("generator", note.label),
                f"Tasks drew the same numbers from the random generator `{note.label}`, since each got a "
                "copy of it in the same state. Give each task a seed or a generator of its own as an "
                "argument, such as one of numpy.random.default_rng(0).spawn(n).",
            )
        elif len(self._draws) > _DRAWS_REMEMBERED:
            del self._draws[next(iter(self._draws))]

    def not_carried(self, label: str, reason: str) -> None:
        cure = "Set" if reason.startswith(_UNPICKLABLE) else "Pass it as an argument, or set"
        self.warn(
            ("state", label),
            f"The application has changed `{label}`, but {reason}, so tasks see the value that importing its "
            f"module gives. {cure} it in each worker with {_INITIALIZER}.",
        )


def warn_of_mode(name: str, error: Exception) -> None:
    """Modes belong to the process and not to a runtime, so this is said once in the process."""
    if name not in _modes_warned_of:
        _modes_warned_of.add(name)
        message = (
            f"The application has set {name} to something that cannot be pickled ({error}), so tasks have "
            f"the defaults. Set it only in the workers, with {_INITIALIZER}."
        )
        warnings.warn(message, CallsheetWarning, stacklevel=first_frame_of_the_user())


def deliver(value: object, number: tuple[int, int], notes: list[Drew | NotRestored]) -> object:
    if (notices := _by_number.get(number)) is not None:
        for note in notes:
            notices.receive(note)
    return value


def first_frame_of_the_user() -> int:
    """Return the `stacklevel` at which a warning points to the user's own line."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_NOT_THE_USERS):
        frame, level = frame.f_back, level + 1
    return level
