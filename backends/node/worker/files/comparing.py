"""Whether a task's files are still as a record has them, so that its stored value can be reused.

A file whose stamp is the same is not read. Any other of the same size is compared by its digest, so `touch`
or a copy of the folder runs nothing again.
"""

import os
import stat
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from callsheet._model.files import Comparison, Files, Role, Seen, Stamp
from callsheet.backends.node.worker.files import listing
from callsheet.backends.node.worker.files.digests import Digests, stamp_text
from callsheet.backends.node.worker.files.looking import look_after


class Question(NamedTuple):
    files: Files
    seen: tuple[Seen, ...] | None
    """None if the task's files were not looked at when it ran."""
    ignores_code: bool


def compare_all(questions: Sequence[Question]) -> list[Comparison]:
    comparer = _Comparer()
    return [comparer.compare(question) for question in questions]


class _Comparer:
    def __init__(self) -> None:
        # Many tasks may declare one large folder. The record gives them all the same `versions`.
        self._inputs: dict[object, tuple[list[str], Seen]] = {}

    def compare(self, question: Question) -> Comparison:
        files, seen, ignores_code = question
        if seen is None:  # from now on, a change is noticed
            return Comparison(renewed=look_after(files, ()).seen)
        changed: list[str] = []
        renewed = []
        for each in seen:
            if each.role == Role.CODE and ignores_code:
                renewed.append(each)
                continue
            names, now = self._compare_one(files, each)
            changed += names
            renewed.append(now)
        changed += _appeared(files, seen)
        if changed:
            return Comparison(tuple(dict.fromkeys(map(os.path.normpath, changed))))
        return Comparison(renewed=None if tuple(renewed) == seen else tuple(renewed))

    def _compare_one(self, files: Files, seen: Seen) -> tuple[list[str], Seen]:
        if seen.role == Role.INPUT:
            key = files.base, files.directory, seen.name, id(seen.versions)
            if key not in self._inputs:
                names = listing.matches(files, seen.name)
                found = _compare_versions(files, seen, listing.contents(files, names))
                self._inputs[key] = found if names else ([files.name_of(seen.name)], seen)
            return self._inputs[key]
        if seen.role == Role.OUTPUT and not seen.versions:  # such as an empty folder
            return [] if listing.matches(files, seen.name) else [files.name_of(seen.name)], seen
        if seen.role in (Role.MADE, Role.CHANGED):
            return [] if listing.status_of(files.path_of(seen.name)) else [seen.name], seen
        # What others have added to an output's folder is not this task's concern.
        return _compare_versions(files, seen, listing.contents(files, list(seen.versions)))


def _compare_versions(files: Files, seen: Seen, now: Mapping[str, Stamp]) -> tuple[list[str], Seen]:
    assert files.record is not None
    changed = sorted(seen.versions.keys() ^ now.keys())
    renewed = {}
    for name in sorted(seen.versions.keys() & now.keys()):
        digest, _, stamped = seen.versions[name].partition(" ")
        if stamped == stamp_text(now[name]):
            continue
        may_be_same = digest and (not stamped or stamped.startswith(f"{now[name].size}:"))
        version = Digests(files.record).version(files.path_of(name), now[name]) if may_be_same else ""
        if version.startswith(f"{digest} "):
            renewed[name] = version
        else:
            changed.append(name)
    return changed, seen._replace(versions={**seen.versions, **renewed}) if renewed else seen


def _appeared(files: Files, seen: Sequence[Seen]) -> list[str]:
    """Return the words that name a file now and did not then. The task might have read such a file."""
    if not files.named:
        return []
    known = {os.path.normpath(name) for each in seen for name in (each.name, *each.versions)}
    return [
        name
        for name, _, status in listing.named(files)
        if stat.S_ISREG(status.st_mode) and os.path.normpath(name) not in known
    ]
