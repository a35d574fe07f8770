"""Messages as they travel: a list of `(kind, rows)`, with one entry for each stretch of one kind.

Pickling a `NamedTuple` takes five times as long as pickling a plain tuple, which matters for the few
messages that every task needs. So these travel as plain tuples, called rows, and get their names back on
arrival. No other module sees a row.
"""

from collections.abc import Iterable
from itertools import repeat
from typing import Any, TypeAlias

from callsheet._model.facts import Output, Started
from callsheet._model.requests import make
from callsheet.backends.wire.messages import Finished, Report, Returned, StartRank

Rows: TypeAlias = list[tuple[int, list[Any]]]

FAST_KINDS: tuple[type[tuple[Any, ...]], ...] = (StartRank, Returned, Report, Finished, Started, Output)
"""Any `NamedTuple` may be added, for either direction. Both ends always run the same release."""

_AS_THEY_ARE = 0
_KINDS = dict(enumerate(FAST_KINDS, _AS_THEY_ARE + 1))
_CODES = {kind: code for code, kind in _KINDS.items()}


def to_rows(messages: Iterable[Any]) -> Rows:
    stretches: Rows = []
    kind = None
    for message in messages:
        if type(message) is not kind:
            kind = type(message)
            code = _CODES.get(kind, _AS_THEY_ARE)
            rows: list[Any] = []
            stretches.append((code, rows))
        rows.append(message[:] if code else message)  # a slice is the quickest way to a plain tuple
    return stretches


def from_rows(stretches: Rows) -> list[Any]:
    messages: list[Any] = []
    for code, rows in stretches:
        messages += map(make, repeat(_KINDS[code]), rows) if code else rows
    return messages


def report_row(first: int, messages: list[Any], phase: int) -> tuple[int, Rows, int]:
    """Return the row of a `Report`. A worker writes one to its journal for each task, and never reads it."""
    return first, to_rows(messages), phase


def report_of(row: tuple[int, Rows, int]) -> Report:
    return make(Report, row)
