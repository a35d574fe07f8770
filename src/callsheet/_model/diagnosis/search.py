"""Finding the lines of a block that fit the rules, without running any Python for the other lines.

Each rule is searched for in the whole block. Most are ruled out first because the block lacks a letter of the
plain text that their pattern begins with, and then because it lacks that text. A pattern is compiled only
when its text has been seen, so most programs pay for few of them, or none.
"""

import heapq
import re
from functools import cache
from typing import NamedTuple

from callsheet._model.diagnosis.rules import ANY, CHATTER, HARMLESS, RULES, Rule
from callsheet._model.diagnosis.weights import Weight

_PLAIN_TEXT = r"(?:(?:\\\W|[^\\.^$*+?{\[(|])(?![*?{]))*"
_CHATTER_LINES = rf"(?:{CHATTER}.*\n)+"


@cache
def compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.MULTILINE | re.ASCII)


def plain_text(pattern: str) -> str:
    """Return the text with which every match of a pattern begins."""
    match = compiled(_PLAIN_TEXT).match(pattern)
    assert match is not None
    return match[0].replace("\\", "")


class _Entry(NamedTuple):
    rule: Rule
    text: str
    letters: frozenset[str]


@cache
def _entries() -> list[_Entry]:
    """Return the rules in the order in which they are preferred on one line."""
    rules = sorted(RULES, key=lambda rule: (not rule.last_wins, -rule.weight))
    return [_Entry(rule, text := plain_text(rule.pattern), frozenset(text)) for rule in rules]


@cache
def _letters() -> frozenset[str]:
    return frozenset("".join(entry.text + entry.text.upper() for entry in _entries()))


@cache
def _summaries() -> list[Rule]:
    return [rule for rule in RULES if rule.weight is Weight.SUMMARY]


class Search:
    """Goes through one block, forwards only. Rules that weigh no more than `floor` are given up."""

    def __init__(self, block: bytes, floor: int) -> None:
        self.text = block.decode("utf-8", "replace")
        # `bytes.lower` leaves all but ASCII alone, so an offset means the same in both texts.
        self._lower = block.lower().decode("utf-8", "replace")
        self.floor = floor
        self._matches: list[tuple[int, int, Rule]] = []
        """A heap of each rule's next match: its offset, the rule's place among the entries, and the rule."""

        present = {letter for letter in _letters() if letter in self.text}
        present_in_lower = {letter.lower() for letter in present}
        for place, (rule, text, letters) in enumerate(_entries()):
            if letters <= (present_in_lower if rule.any_case else present) and self._is_wanted(rule):
                offset = (self._lower if rule.any_case else self.text).find(text)
                if offset >= 0:
                    self._look_for(rule, place, offset)

    def next_match(self) -> int:
        """Return an offset in the next line that may fit a rule, or the length of the text."""
        return self._matches[0][0] if self._matches else len(self.text)

    def rules_for(self, line: str, end: int) -> list[Rule]:
        """Move past a line, whose ending is at `end`, and return the rules that fit it, the best first."""
        found = []
        while self._matches and self._matches[0][0] < end:
            _, place, rule = heapq.heappop(self._matches)
            if self._is_wanted(rule):
                self._look_for(rule, place, self._past_chatter(end + 1) if rule.program == ANY else end)
                if _fits(rule, line):
                    found.append((place, rule))
        return [rule for _, rule in sorted(found)]

    def _past_chatter(self, start: int) -> int:
        match = compiled(_CHATTER_LINES).match(self.text, start)
        return match.end() if match else start

    def _is_wanted(self, rule: Rule) -> bool:
        return rule.weight > self.floor or rule.last_wins

    def _look_for(self, rule: Rule, place: int, offset: int) -> None:
        if match := compiled(rule.pattern).search(self._lower if rule.any_case else self.text, offset):
            heapq.heappush(self._matches, (match.start(), place, rule))


def _fits(rule: Rule, line: str) -> bool:
    """Whether a rule holds for a line in which its pattern was found."""
    if rule.start and not compiled(rule.start).match(line):
        return False
    if rule.program != ANY:
        return True
    if compiled(HARMLESS).match(line):
        return False
    return not any(compiled(summary.pattern).search(line) for summary in _summaries())
