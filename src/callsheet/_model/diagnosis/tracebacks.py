"""Reading Python's tracebacks out of a program's output, where other output may be mixed into them."""

import re
from collections import deque

from callsheet._model.diagnosis.weights import Hint, Weight

HEADER = "Traceback (most recent call last):"
_TRACEBACK_LINES = 200

# `re` compiles these when they are first used.
_EXCEPTION = r"(?:[\w<>]+\.)*(?P<type_name>[A-Za-z_]\w*)(?:: (?P<message>.*))?"
_NAMED_LIKE_ERROR = r"[A-Z]\w*(?:Error|Exception|Exit|Interrupt)|Exception"
# Python prints these above a traceback that does not end the main program.
_SIDE_HEADING = r"Exception ignored|Exception in thread|^Process \S+:$|^Error in atexit"

_TOP_FRAMES = ("in <module>", "in _run_module_as_main")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")


class TracebackReader:
    """Keeps the heaviest traceback. It needs every line while it is open, and otherwise only the headers."""

    def __init__(self) -> None:
        self.best: Hint | None = None
        self._frames: deque[str] | None = None
        """The lines of the traceback that is being read; None outside one."""
        self._weight = Weight.TRACEBACK
        self._just_closed: Hint | None = None
        """The traceback that ended on the last line."""
        self._chained_to: Hint | None = None
        """The traceback that the next one is said to follow from."""

    @property
    def is_open(self) -> bool:
        return self._frames is not None or self._just_closed is not None

    @property
    def is_final(self) -> bool:
        """Whether no later output can give a better hint."""
        if self.best is None or self.best.weight is not Weight.MAIN_TRACEBACK:
            return False
        return not self.is_open and self._chained_to is not self.best

    def begin(self, above: str) -> None:
        """Take a header. The line above it can say where the traceback comes from."""
        _, _, previous = above.rstrip().rpartition("\n")
        self._weight = Weight.SIDE_TRACEBACK if re.search(_SIDE_HEADING, previous) else Weight.TRACEBACK
        self._frames = deque(maxlen=_TRACEBACK_LINES)
        self._just_closed = None

    def read(self, line: str) -> bool:
        """Take the next line. Return False if it seems to be no part of a traceback."""
        if not line:
            return True
        closed = self._just_closed
        self._just_closed = None
        if line.startswith(_CHAINED):
            self._chained_to = closed
            return True
        return self._frames is not None and self._read_inside(self._frames, line)

    def _read_inside(self, frames: deque[str], line: str) -> bool:
        line = line.removeprefix("  | ")  # an exception group's margin
        if line.startswith(" "):
            if not frames and self._weight is Weight.TRACEBACK and line.endswith(_TOP_FRAMES):
                self._weight = Weight.MAIN_TRACEBACK
            if "in spawn_main" in line:  # a child that `multiprocessing` started
                self._weight = Weight.SIDE_TRACEBACK
            frames.append(line)
            return True
        match = re.fullmatch(_EXCEPTION, line)
        if not match or not _names_a_class(match):
            # Another process wrote into the middle of it. Keep waiting for its last line, but not for ever.
            frames.append(line)
            if len(frames) == _TRACEBACK_LINES:
                self._frames = None
            return False
        text = "\n".join([HEADER, *frames, line])
        hint = Hint(self._weight, match["type_name"], match["message"] or "", text)
        # Of a chain, the last exception is the one that was raised.
        if self.best is None or self.best is self._chained_to or hint.weight > self.best.weight:
            self.best = hint
        self._frames = None
        self._chained_to = None
        self._just_closed = hint
        return True


def named_exception(line: str) -> tuple[str, str] | None:
    """Return the class and the message in a line such as "KeyError: 'x'" that has no traceback."""
    match = re.fullmatch(_EXCEPTION, line)
    if match and re.fullmatch(_NAMED_LIKE_ERROR, match["type_name"]):
        return match["type_name"], match["message"] or ""
    return None


def _names_a_class(match: re.Match[str]) -> bool:
    """Tell "KeyError: ..." and "socket.timeout: ..." from labels such as "WARNING: ..." and "make: ..."."""
    name = match["type_name"]
    if name.isupper():
        return False
    before_the_colon, _, _ = match.string.partition(":")
    return name[0].isupper() or "." in before_the_colon
