"""Finding a program's likeliest error, its *hint*, while its output streams past.

The end of a failed program's output is often noise from its shutdown, and the middle of a long output is not
kept. So the output is searched as it arrives, and the best hint so far is kept apart from the log, where
neither later noise nor truncation can hide it. What counts as an error is in the table in `rules`.

This runs on the application's loop for all that a command writes. It therefore goes from one match to the
next, and reads line by line only inside a message or a traceback.
"""

from typing import NamedTuple

from callsheet._model.diagnosis.blocks import BlockSplitter
from callsheet._model.diagnosis.messages import Message
from callsheet._model.diagnosis.rules import Rule
from callsheet._model.diagnosis.search import Search
from callsheet._model.diagnosis.tracebacks import HEADER, TracebackReader
from callsheet._model.diagnosis.weights import Hint, Weight

__all__ = ["Hint", "HintFinder", "Weight"]

_ABOVE_CHARACTERS = 8192
"""How far back a rule can look. R may print a backtrace and warnings between an error and its last line."""


class HintFinder:
    """Reads one stream. Among hints of equal weight the first wins: later ones tend to be its effects."""

    def __init__(self, line_bytes: int) -> None:
        self._blocks = BlockSplitter(line_bytes)
        self._tracebacks = TracebackReader()
        self._message: Message | None = None
        """The best that the rules have found."""
        self._earlier = ""
        """The end of the text before the present block."""

    def feed(self, data: bytes) -> None:
        for block in self._blocks.feed(data):
            self._read_block(block)

    def finish(self) -> Hint | None:
        self._read_block(self._blocks.flush())
        hints = [self._tracebacks.best, self._message.hint() if self._message else None]
        return max(filter(None, hints), key=lambda hint: hint.weight, default=None)

    def _read_block(self, block: bytes) -> None:
        if not block or self._tracebacks.is_final:
            return
        search = Search(block, floor=self._message.weight if self._message else 0)
        text = search.text
        start = 0
        header = _next_header(text, start)
        while start < len(text) and not self._tracebacks.is_final:
            if header < start:
                header = _next_header(text, start)
            if not (self._tracebacks.is_open or (self._message and self._message.is_open)):
                match = min(header, search.next_match())
                if match == len(text):
                    break
                start = text.rfind("\n", 0, match) + 1
            end = text.index("\n", start)
            self._read_line(search, start, end)
            start = end + 1
        self._earlier = self._above(text, len(text))

    def _read_line(self, search: Search, start: int, end: int) -> None:
        line = search.text[start:end].rstrip()
        rules = search.rules_for(line, end)
        if line.endswith(HEADER):  # it may follow a progress bar on the same line
            self._tracebacks.begin(self._above(search.text, start))
            rules = []
        elif self._tracebacks.is_open and self._tracebacks.read(line):
            rules = []

        for rule in rules:
            if weight := self._winning_weight(rule):
                self._message = Message(rule, weight, line, self._above(search.text, start))
                search.floor = weight
                return
        if self._message and self._message.is_open:
            self._message.read(line)

    def _winning_weight(self, rule: Rule) -> Weight | None:
        """Return the weight with which a line that fits this rule becomes the best, if it does."""
        best = self._message
        if best is None or rule.weight > best.weight:
            return rule.weight
        return best.weight if rule.last_wins and best.in_trace else None

    def _above(self, text: str, offset: int) -> str:
        if offset >= _ABOVE_CHARACTERS:
            return text[offset - _ABOVE_CHARACTERS : offset]
        return self._earlier[offset - _ABOVE_CHARACTERS :] + text[:offset]


def _next_header(text: str, start: int) -> int:
    """Return the offset of the next traceback's header, or the length of the text."""
    first_letter = text.find(HEADER[0], start)  # found many times faster than a word
    offset = text.find(HEADER, first_letter) if first_letter >= 0 else -1
    return offset if offset >= 0 else len(text)


class Redirected(NamedTuple):
    """What a failed program's worker found in the files that its output went to."""

    of_stdout: Hint | None
    of_stderr: Hint | None
    stderr_tail: str | None
    """None if its stderr went to no file."""


def likelier(of_stderr: Hint | None, of_stdout: Hint | None, wrote_to_stderr: bool) -> Hint | None:
    """Choose between the hints of one rank's two streams."""
    # Results often speak of errors and failures, so anything on stderr is likelier than such a line.
    if of_stdout is None or (of_stdout.weight <= Weight.TROUBLE and wrote_to_stderr):
        return of_stderr
    return of_stdout if of_stderr is None or of_stdout.weight > of_stderr.weight else of_stderr
