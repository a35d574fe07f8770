"""A hint, and the scale on which hints are compared."""

from enum import IntEnum
from typing import NamedTuple


class Weight(IntEnum):
    """How likely a hint is to be the reason for the program's failure."""

    SUMMARY = 1
    """A line that only says that something before it failed, such as make's "Error 1"."""
    TROUBLE = 2
    """A line with a word such as "failed" or "denied"."""
    SIDE_TRACEBACK = 3
    """A traceback from a thread, a child process, a finalizer or an exit handler."""
    ERROR = 4
    """A line that is labelled as an error, after which the program may have gone on."""
    TRACEBACK = 5
    """A traceback that starts below the top of the program, so one that was probably caught and logged."""
    FATAL = 6
    """An error that is known to make its program fail, or a line that says "fatal" or the like."""
    MAIN_TRACEBACK = 7
    """A traceback that starts at the top of the program, as an uncaught exception's does."""


class Hint(NamedTuple):
    weight: Weight
    type_name: str | None
    message: str
    traceback: str = ""
