"""Which unfinished tasks have declared which outputs, so that a task with such an input waits for them.

Only names are compared, since the files may not exist yet and are on another host. An input and an output
overlap if they are the same path, if one is a folder above the other, or if a pattern could match. When in
doubt they overlap: a needless wait is cheap, and an input that is half written is not.

A sweep may have very many outputs pending. So they are indexed by the text before their first wildcard, and
an input is compared only with those whose text starts as its own does.
"""

import os
import re
import threading
from bisect import bisect_left, insort
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from callsheet._model.files import Files, is_pattern
from callsheet._pickling.notices import Notices
from callsheet.actors.view import TaskDetails
from callsheet.statemachine.lifecycle import TERMINAL, State

_WILDCARD = re.compile(r"[*?[]")


class _Path(NamedTuple):
    start: str
    """The text that every match starts with. For a plain path it is all of it, with a slash at the end."""
    parts: tuple[str, ...]


class Producers:
    """Any thread may use it."""

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._lock = threading.Lock()
        self._starts: list[str] = []  # the keys of `_by_start`, in order
        self._by_start: dict[str, dict[_Path, dict[TaskDetails, None]]] = {}
        # Outputs stay in the index when their task fails, under its name, so that a later reader is warned.
        self._failed: dict[_Path, str] = {}

    def of_inputs(self, files: Files, reader: str) -> list[TaskDetails]:
        found: dict[TaskDetails, None] = {}
        doubtful = []
        with self._lock:
            for given in files.inputs:
                path = _path(files, given)
                for output, tasks in self._candidates(path):
                    if _overlap(path.parts, output.parts):
                        found |= {task: None for task in tasks if task.state not in TERMINAL}
                        doubtful += [(given, self._failed[output])] if output in self._failed else []
        for given, writer in doubtful[:1]:
            self._notices.warn(
                "input from a failed task",
                f'Task "{reader}" reads {given!r}, but "{writer}", which was to write it, has failed or was '
                "canceled. Any copy that is there may be old or incomplete. Run that task again first.",
            )
        return list(found)

    def add(self, task: TaskDetails, files: Files) -> None:
        with self._lock:
            for given in files.outputs:
                path = _path(files, given)
                if path.start not in self._by_start:
                    insort(self._starts, path.start)
                self._by_start.setdefault(path.start, {}).setdefault(path, {})[task] = None
                self._failed.pop(path, None)

    def remove(self, files: Files, task: TaskDetails) -> None:
        """Forget a task that has ended."""
        with self._lock:
            for path in {_path(files, given) for given in files.outputs}:
                outputs = self._by_start.get(path.start, {})
                if task not in outputs.get(path, ()):
                    continue  # it has been removed already
                del outputs[path][task]
                if task.state is State.DONE:
                    self._failed.pop(path, None)
                elif not outputs[path]:
                    self._failed[path] = task.name
                if not outputs[path] and path not in self._failed:
                    del outputs[path]
                if not outputs:
                    del self._by_start[path.start], self._starts[bisect_left(self._starts, path.start)]

    def _candidates(self, path: _Path) -> Iterator[tuple[_Path, dict[TaskDetails, None]]]:
        for end in range(1, len(path.start)):
            if shorter := self._by_start.get(path.start[:end]):
                yield from shorter.items()
        at = bisect_left(self._starts, path.start)
        while at < len(self._starts) and self._starts[at].startswith(path.start):
            yield from self._by_start[self._starts[at]].items()
            at += 1


def _path(files: Files, given: str) -> _Path:
    whole = os.path.normpath(files.path_of(files.name_of(given))).rstrip(os.sep)
    # Only what was given may have wildcards. A folder above it may really be called "run[1]".
    wildcard = _WILDCARD.search(whole, max(0, len(whole) - len(given)))
    return _Path(whole[: wildcard.start()] if wildcard else whole + os.sep, tuple(whole.split(os.sep)))


def _overlap(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    """Whatever is left of the longer path lies inside the shorter, if that is a folder."""
    for at, (one, other) in enumerate(zip(first, second, strict=False)):
        if "**" in (one, other):
            return _overlap_at_any_depth(first[at:], second[at:])
        if not _could_be_same(one, other):
            return False
    return True


def _overlap_at_any_depth(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    """One of them starts with `**`. A last part without a suffix may be a folder, and hold anything."""
    one, other = first[-1], second[-1]
    return "." not in one or "." not in other or _could_be_same(one, other)


def _could_be_same(one: str, other: str) -> bool:
    if not (is_pattern(one) and is_pattern(other)):
        return one == other or fnmatchcase(one, other) or fnmatchcase(other, one)
    # Two patterns can match one name only if the plain text at their ends agrees.
    (start, *_, end), (other_start, *_, other_end) = re.split(r"[][*?]", one), re.split(r"[][*?]", other)
    starts_agree = start.startswith(other_start) or other_start.startswith(start)
    return starts_agree and (end.endswith(other_end) or other_end.endswith(end))
