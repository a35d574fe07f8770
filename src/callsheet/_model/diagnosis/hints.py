"""Finding a program's likeliest error while its output streams past.

The best hint so far is kept apart from the log, so neither later noise nor truncation can hide it.
"""

import re
from collections import deque
from enum import IntEnum
from typing import NamedTuple

from callsheet._model.lines import LineSplitter

_TRACEBACK_LINES = 200
_HEADER = "Traceback (most recent call last):"

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_RANK_LABEL = re.compile(r"\[rank\d+\]: ?")
_EXCEPTION = re.compile(r"(?:[\w<>]+\.)*([A-Za-z_]\w*)(?:: (.*))?")
_NAMED_LIKE_ERROR = re.compile(r"[A-Z]\w*(?:Error|Exception|Exit|Interrupt)|Exception")
_TOP_FRAME = re.compile(r"in (?:<module>|_run_module_as_main)$")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_SIDELINE = re.compile(r"Exception ignored|Exception in thread|^Process \S+:$|^Error in atexit")
_FATAL = re.compile(
    r"(?<![-\w])(?:fatal|panic(?:ked)?|segmentation fault|assertion .* failed)(?![-=\w])|what\(\):", re.I
)
_ERROR = re.compile(r"(?i:^\W*error\b|(?:error|exception)(?: ?\[?\w*\d\]?)? ?[:!])|\bERROR\b")
_TROUBLE = re.compile(
    r"\b(?:error|fail(?:ed|ure)|abort|not found|no such|denied|cannot|killed|invalid)", re.I
)
_HARMLESS = re.compile(
    r"^(?:(?!error|fatal).){0,80}?(?:warn(?:ing)?|(?<![/\w])(?:info|debug))(?![./\w])"
    r"|\b(?:0|no) errors?\b|error\s*[=:]\s*[-+]?\d*\.\d",
    re.I,
)


class Weight(IntEnum):
    TROUBLE = 1
    SIDE_TRACEBACK = 2
    ERROR = 3
    TRACEBACK = 4
    FATAL = 5
    MAIN_TRACEBACK = 6


# A line cannot be a hint of a weight, nor begin one, unless it has one of these words.
_HINTS = {
    Weight.TROUBLE: b"fail,abort,not found,no such,denied,cannot,killed,invalid".split(b","),
    Weight.ERROR: b"error,exception,exit,interrupt".split(b","),
    Weight.FATAL: b"fatal,panic,segmentation,assertion,what()".split(b","),
    Weight.MAIN_TRACEBACK: [b"traceback"],
}
_LONGEST_HINT = max(len(hint) for hints in _HINTS.values() for hint in hints)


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
        self._line_is_hinted = False  # perhaps, of the unfinished one
        self._previous = ""
        self._frames: deque[str] | None = None
        self._weight = Weight.TRACEBACK
        self._just_closed: Hint | None = None
        self._chained_to: Hint | None = None

    def feed(self, data: bytes) -> None:
        window = self._overlap + data.lower()
        self._overlap = window[-_LONGEST_HINT:]
        best = self._best.weight if self._best else 0
        wanted = [hint for weight, hints in _HINTS.items() if weight > best for hint in hints]
        # Looking for one letter is twenty times faster, and rules most hints out of a table of numbers.
        hinted = any(hint[0] in window and hint[1] in window and hint in window for hint in wanted)
        if (
            hinted
            or self._line_is_hinted
            or self._frames is not None
            or self._just_closed
            or self._chained_to
        ):
            for line in self._splitter.feed(data):
                self._read(line)
            self._line_is_hinted = hinted or (self._line_is_hinted and b"\n" not in data)
            return
        # Nothing here can beat the best hint, so only its end matters, as context for what follows.
        last_whole_line = data.rfind(b"\n", 0, max(0, data.rfind(b"\n")))
        if last_whole_line >= 0:
            self._splitter.flush()
        self._previous = [self._previous, *self._splitter.feed(data[last_whole_line + 1 :])][-1]

    def finish(self) -> Hint | None:
        for line in self._splitter.flush():
            self._read(line)
        return self._best

    def _read(self, line: str) -> None:
        line = _RANK_LABEL.sub("", _COLOUR.sub("", line)).rstrip()
        if not line:
            return
        closed, self._just_closed = self._just_closed, None
        if line.endswith(_HEADER):
            self._frames = deque(maxlen=_TRACEBACK_LINES)
            self._weight = Weight.SIDE_TRACEBACK if _SIDELINE.search(self._previous) else Weight.TRACEBACK
        elif line.startswith(_CHAINED):
            self._chained_to = closed
        elif self._frames is None or not self._read_traceback(self._frames, line):
            self._read_plain(line)
        self._previous = line

    def _read_traceback(self, frames: deque[str], line: str) -> bool:
        line = line.removeprefix("  | ")  # an exception group's margin
        if line.startswith(" "):
            if not frames and self._weight is Weight.TRACEBACK and _TOP_FRAME.search(line):
                self._weight = Weight.MAIN_TRACEBACK
            if "in spawn_main" in line:
                self._weight = Weight.SIDE_TRACEBACK
            frames.append(line)
            return True
        match = _EXCEPTION.fullmatch(line)
        if not match or match[1].isupper() or not (match[1][0].isupper() or "." in line.split(":")[0]):
            frames.append(line)
            if len(frames) == _TRACEBACK_LINES:
                self._frames = None
            return False  # another process wrote into the middle of it
        hint = Hint(self._weight, match[1], match[2] or "", "\n".join([_HEADER, *frames, line]))
        if self._chained_to is not None and self._chained_to is self._best:
            self._best = None
        self._frames, self._chained_to, self._just_closed = None, None, hint
        self._consider(hint)
        return True

    def _read_plain(self, line: str) -> None:
        if (match := _EXCEPTION.fullmatch(line)) and _NAMED_LIKE_ERROR.fullmatch(match[1]):
            self._consider(Hint(Weight.ERROR, match[1], match[2] or ""))
        elif not _HARMLESS.search(line) and not _SIDELINE.search(line):
            for pattern, weight in (_FATAL, Weight.FATAL), (_ERROR, Weight.ERROR), (_TROUBLE, Weight.TROUBLE):
                if pattern.search(line):
                    self._consider(Hint(weight, None, line.strip()))
                    return

    def _consider(self, hint: Hint) -> None:
        if self._best is None or hint.weight > self._best.weight:
            self._best = hint
