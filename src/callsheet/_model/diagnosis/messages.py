"""Putting together the message of an error that a rule has found, from its line and those around it."""

from callsheet._model.diagnosis.rules import ANY, STACK_FRAME, Rule
from callsheet._model.diagnosis.search import compiled
from callsheet._model.diagnosis.tracebacks import named_exception
from callsheet._model.diagnosis.weights import Hint, Weight

_PLACE_LINES = 12
"""How far above an error its place may be. A compiler quotes the source in between."""
_LINES_BEFORE_FRAMES = 10
"""How far below an error its stack trace may begin."""


class Message:
    """An error whose line has been read. It takes the lines below for as long as it is open."""

    def __init__(self, rule: Rule, weight: Weight, line: str, above: str) -> None:
        self.weight = weight
        self._rule = rule
        self._place = _place(rule.place_above, above) if rule.place_above else ""
        self._before_frames = _LINES_BEFORE_FRAMES
        self.in_trace = True
        """Whether the next line may be part of its stack trace."""

        lines = [line]
        if rule.opens_above:
            lines = _from_nearest(rule.opens_above, above.split("\n")[:-1]) + lines
        first = lines[0].strip()
        self._lines = [first]
        self._wanted = rule.following or int(first.endswith(":"))
        for each in lines[1:]:
            self._extend(each)

    @property
    def is_open(self) -> bool:
        return self._wanted > 0 or self.in_trace

    def read(self, line: str) -> None:
        self._extend(line)
        if line.startswith("\t") and compiled(STACK_FRAME).match(line):
            self._before_frames = 0
        elif self._before_frames:
            self._before_frames -= 1
        else:
            self.in_trace = False

    def hint(self) -> Hint:
        text = " ".join(self._lines)
        if self._rule.program == ANY and (named := named_exception(text)):
            return Hint(self.weight, *named)
        return Hint(self.weight, None, f"{text} ({self._place})" if self._place else text)

    def _extend(self, line: str) -> None:
        if self._wanted and compiled(self._rule.while_like).match(line):
            self._lines.append(line.strip())
            self._wanted -= 1
        else:
            self._wanted = 0


def _place(pattern: str, above: str) -> str:
    for line in reversed(above.split("\n")[-_PLACE_LINES:]):
        if match := compiled(pattern).search(line):
            return match[0].strip()
    return ""


def _from_nearest(pattern: str, lines: list[str]) -> list[str]:
    """Return the last line that contains a pattern and the lines after it, or none."""
    for number in reversed(range(len(lines))):
        if compiled(pattern).search(lines[number]):
            return lines[number:]
    return []
