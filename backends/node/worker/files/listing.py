"""Which files a path, a folder or a pattern stands for, and what `stat` says of each."""

import glob
import os
import stat
from collections.abc import Iterator

from callsheet._model.files import Files, Stamp, Use, is_pattern


def status_of(path: str) -> os.stat_result | None:
    """Return None for whatever the task could not open by this name either."""
    try:
        return os.stat(path)
    except (OSError, ValueError):  # the second for text that no file name can hold
        return None


def stamp_of(status: os.stat_result) -> Stamp:
    # Without the device, whose number differs between the hosts of one network file system.
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns)


def matches(files: Files, given: str) -> list[str]:
    """Return the names of what a declared path or pattern finds, be they files or folders."""
    name = files.name_of(given)
    if status_of(files.path_of(name)):  # a file may really be called "run[1].dat"
        return [name]
    if not is_pattern(given):
        return []
    found = glob.glob(given, root_dir=files.path_of(files.directory), recursive=True)
    return sorted(map(files.name_of, found))


def contents(files: Files, names: list[str]) -> dict[str, Stamp]:
    """Return the regular files that have these names, or lie anywhere below a folder that has."""
    found: dict[str, Stamp] = {}
    # Links may lead in a circle. And the record changes with every run, so it is nobody's input.
    record = status_of(files.record) if files.record else None
    visited = {(record.st_dev, record.st_ino)} if record else set()
    waiting = names[::-1]
    while waiting:
        path = files.path_of(name := waiting.pop())
        if (status := status_of(path)) is None:
            continue
        if stat.S_ISREG(status.st_mode):
            found[name] = stamp_of(status)
        elif stat.S_ISDIR(status.st_mode) and (status.st_dev, status.st_ino) not in visited:
            visited.add((status.st_dev, status.st_ino))
            waiting += [os.path.join(name, each) for each in _members(path)]
    return found


def named(files: Files) -> Iterator[tuple[str, Use, os.stat_result]]:
    """Yield each of the task's words that is a file or a folder now."""
    words = files.named or {}
    patterns = [word for word, use in words.items() if use is Use.PATTERN]
    if patterns:
        expanded = {name: Use.ANY for each in patterns for name in glob.glob(each, root_dir=files.base)}
        words = {**expanded, **words}
    for name, use in words.items():
        status = status_of(files.path_of(name))
        if status is not None and (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            yield name, use, status


def _members(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder), reverse=True)
    except (PermissionError, FileNotFoundError):
        return []  # the task cannot list it either
