"""Finding a program's likeliest error, its *hint*, while its output streams past.

The end of a failed program's output is often noise from its shutdown, and the middle of a long output is not
kept. So each line is weighed as it arrives, and the best so far is kept apart from the log, where neither
later noise nor truncation can hide it.

This runs on the application's loop for all that a command writes. A chunk is therefore first searched for a
few keywords, and only one that could hold a better hint is cut into lines and read.
"""

import re
from collections import deque
from enum import IntEnum
from typing import NamedTuple

from callsheet._model.lines import LineSplitter

_TRACEBACK_LINES = 200
_HEADER = "Traceback (most recent call last):"

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_RANK_LABEL = re.compile(r"\[rank\d+\]: ?")  # torch puts this before each line of a traceback
_EXCEPTION = re.compile(r"(?:[\w<>]+\.)*(?P<type_name>[A-Za-z_]\w*)(?:: (?P<message>.*))?")
_NAMED_LIKE_ERROR = re.compile(r"[A-Z]\w*(?:Error|Exception|Exit|Interrupt)|Exception")
_TOP_FRAME = re.compile(r"in (?:<module>|_run_module_as_main)$")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
# Python prints these above a traceback that does not end the main program.
_SIDE_HEADING = re.compile(r"Exception ignored|Exception in thread|^Process \S+:$|^Error in atexit")
_FATAL = re.compile(
    r"(?<![-\w])(?:fatal|panic(?:ked)?|segmentation fault|assertion .* failed)(?![-=\w])|what\(\):", re.I
)
_ERROR = re.compile(r"(?i:^\W*error\b|(?:error|exception)(?: ?\[?\w*\d\]?)? ?[:!])|\bERROR\b")
_TROUBLE = re.compile(
    r"\b(?:error|fail(?:ed|ure)|abort|not found|no such|denied|cannot|killed|invalid)", re.I
)
# Warnings and log chatter, "0 errors", and measurements such as "L2 error = 1.5e-3".
_HARMLESS = re.compile(
    r"^(?:(?!error|fatal).){0,80}?(?:warn(?:ing)?|(?<![/\w])(?:info|debug))(?![./\w])"
    r"|\b(?:0|no) errors?\b|error\s*[=:]\s*[-+]?\d*\.\d",
    re.I,
)


class Weight(IntEnum):
    """How likely a hint is to be the reason for the program's failure."""

    TROUBLE = 1
    """A line with a word such as "failed" or "denied"."""
    SIDE_TRACEBACK = 2
    """A traceback from a thread, a child process, a finalizer or an exit handler."""
    ERROR = 3
    """A line that is labelled as an error."""
    TRACEBACK = 4
    """A traceback that starts below the top of the program, so one that was probably caught and logged."""
    FATAL = 5
    """A line that says "fatal", "panic" or the like."""
    MAIN_TRACEBACK = 6
    """A traceback that starts at the top of the program, as an uncaught exception's does."""


_PLAIN_PATTERNS = ((_FATAL, Weight.FATAL), (_ERROR, Weight.ERROR), (_TROUBLE, Weight.TROUBLE))

# Every hint has one of these words in its first line. Each is listed under the most that such a hint weighs.
_KEYWORDS = {
    Weight.TROUBLE: (
        b"fail",
        b"abort",
        b"not found",
        b"no such",
        b"denied",
        b"cannot",
        b"killed",
        b"invalid",
    ),
    Weight.ERROR: (b"error", b"exception", b"exit", b"interrupt"),
    Weight.FATAL: (b"fatal", b"panic", b"segmentation", b"assertion", b"what()"),
    Weight.MAIN_TRACEBACK: (b"traceback",),
}
_LONGEST_KEYWORD = max(len(word) for words in _KEYWORDS.values() for word in words)


class Hint(NamedTuple):
    weight: Weight
    type_name: str | None
    message: str
    traceback: str = ""


class HintFinder:
    """Reads one stream. Among hints of equal weight the first wins: later ones tend to be its effects."""

    def __init__(self, line_bytes: int) -> None:
        self._splitter = LineSplitter(line_bytes)
        self._best: Hint | None = None
        self._overlap = b""
        """The end of the last chunk, in case a keyword is split between two."""
        self._keyword_in_open_line = False
        """Whether the line that has not ended yet may hold a keyword."""
        self._previous = ""
        """The last line, which can say where a traceback comes from."""
        self._frames: deque[str] | None = None
        """The lines of the traceback that is being read; None outside one."""
        self._traceback_weight = Weight.TRACEBACK
        self._just_closed: Hint | None = None
        """The traceback that ended on the last line."""
        self._chained_to: Hint | None = None
        """The traceback that the next one is said to follow from."""

    def feed(self, data: bytes) -> None:
        has_keyword = self._has_keyword(data)
        in_traceback = self._frames is not None or self._just_closed or self._chained_to
        if has_keyword or self._keyword_in_open_line or in_traceback:
            for line in self._splitter.feed(data):
                self._read(line)
            if has_keyword:
                self._keyword_in_open_line = True
            elif b"\n" in data:
                self._keyword_in_open_line = False
        else:
            self._skip(data)

    def finish(self) -> Hint | None:
        for line in self._splitter.flush():
            self._read(line)
        return self._best

    def _has_keyword(self, data: bytes) -> bool:
        """Whether a chunk has a word that could start a better hint than the best so far."""
        window = self._overlap + data.lower()
        self._overlap = window[-_LONGEST_KEYWORD:]
        best = self._best.weight if self._best else 0
        wanted = [word for weight, words in _KEYWORDS.items() if weight > best for word in words]
        # Looking for one letter is twenty times faster, and rules most words out of a table of numbers.
        return any(word[0] in window and word[1] in window and word in window for word in wanted)

    def _skip(self, data: bytes) -> None:
        """Pass over a chunk. Only its last whole line and what follows that can matter to the next one."""
        last_newline = max(0, data.rfind(b"\n"))
        newline_before = data.rfind(b"\n", 0, last_newline)
        if newline_before >= 0:
            self._splitter.flush()  # the line that was open ends in the part that is skipped
        if lines := self._splitter.feed(data[newline_before + 1 :]):
            self._previous = lines[-1]

    def _read(self, line: str) -> None:
        line = _RANK_LABEL.sub("", _COLOUR.sub("", line)).rstrip()
        if not line:
            return
        closed = self._just_closed
        self._just_closed = None
        if line.endswith(_HEADER):  # it may follow a progress bar on the same line
            self._frames = deque(maxlen=_TRACEBACK_LINES)
            on_the_side = _SIDE_HEADING.search(self._previous)
            self._traceback_weight = Weight.SIDE_TRACEBACK if on_the_side else Weight.TRACEBACK
        elif line.startswith(_CHAINED):
            self._chained_to = closed
        elif self._frames is None or not self._read_traceback(self._frames, line):
            self._read_plain(line)
        self._previous = line

    def _read_traceback(self, frames: deque[str], line: str) -> bool:
        """Take the next line of a traceback. Return False if it seems to be no part of it."""
        line = line.removeprefix("  | ")  # an exception group's margin
        if line.startswith(" "):
            if not frames and self._traceback_weight is Weight.TRACEBACK and _TOP_FRAME.search(line):
                self._traceback_weight = Weight.MAIN_TRACEBACK
            if "in spawn_main" in line:  # a child that `multiprocessing` started
                self._traceback_weight = Weight.SIDE_TRACEBACK
            frames.append(line)
            return True
        match = _EXCEPTION.fullmatch(line)
        if not match or not _names_a_class(match):
            # Another process wrote into the middle of it. Keep waiting for its last line, but not for ever.
            frames.append(line)
            if len(frames) == _TRACEBACK_LINES:
                self._frames = None
            return False
        text = "\n".join([_HEADER, *frames, line])
        hint = Hint(self._traceback_weight, match["type_name"], match["message"] or "", text)
        if self._chained_to is not None and self._chained_to is self._best:
            self._best = None  # of a chain, the last exception is the one that was raised
        self._frames = None
        self._chained_to = None
        self._just_closed = hint
        self._consider(hint)
        return True

    def _read_plain(self, line: str) -> None:
        match = _EXCEPTION.fullmatch(line)
        if match and _NAMED_LIKE_ERROR.fullmatch(match["type_name"]):
            self._consider(Hint(Weight.ERROR, match["type_name"], match["message"] or ""))
            return
        if _HARMLESS.search(line) or _SIDE_HEADING.search(line):
            return
        for pattern, weight in _PLAIN_PATTERNS:
            if pattern.search(line):
                self._consider(Hint(weight, None, line.strip()))
                return

    def _consider(self, hint: Hint) -> None:
        if self._best is None or hint.weight > self._best.weight:
            self._best = hint


def _names_a_class(match: re.Match[str]) -> bool:
    """Tell "KeyError: ..." and "socket.timeout: ..." from labels such as "WARNING: ..." and "make: ..."."""
    name = match["type_name"]
    if name.isupper():
        return False
    before_the_colon, _, _ = match.string.partition(":")
    return name[0].isupper() or "." in before_the_colon
