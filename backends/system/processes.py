"""Finding, signalling and reaping descendants.

They are found by their parents and not by process group, since a task can leave its group. The kernel lists
each thread's children, so a search costs as much as the tree that it finds, however many processes the host
has. Where a kernel was built without those lists, all of /proc is read instead.
"""

import errno
import os
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from resource import struct_rusage
from typing import NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")
_Children: TypeAlias = Callable[[int], Sequence[int]]

SHELL_SIGNAL_BASE = 128
"""A shell exits with this plus the number of the signal that ended its command."""
TERMINATED = (-signal.SIGTERM, SHELL_SIGNAL_BASE + signal.SIGTERM)
"""The exit codes of what SIGTERM has ended."""

_JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_READ_BYTES = 4096  # /proc gives a page at a time
_PARENT, _START_TIME = 1, 19  # among the fields of /proc/PID/stat that follow the name
_GONE_OR_HIDDEN = (FileNotFoundError, ProcessLookupError, PermissionError)

_spare_descriptors: list[int] = []
_shared_scans: list[dict[int, list[int]]] = []


class Process(NamedTuple):
    """An id alone may come to mean another process."""

    pid: int
    start_time: int


class Death(NamedTuple):
    exit_code: int
    """Negative for a signal."""
    usage: struct_rusage


class Reaped(NamedTuple):
    deaths: dict[int, Death]
    """By process id."""
    others_live: bool


def ignore_job_signals() -> None:
    """Outlive the signals that batch systems send to a whole job. The application says what they mean."""
    for number in _JOB_SIGNALS:
        signal.signal(number, lambda *_: None)  # SIG_IGN would be inherited by the tasks' programs


def keep_spare_descriptor() -> None:
    """Let a process with one thread find and kill its descendants even when it is out of descriptors."""
    _spare_descriptors.append(os.open(os.devnull, os.O_RDONLY))


def forget_parents_state() -> None:
    """For a fork that has closed its parent's descriptors."""
    _spare_descriptors.clear()
    _shared_scans.clear()


@contextmanager
def one_scan() -> Iterator[None]:
    """On a kernel without lists of children, let all searches within share one reading of /proc."""
    _shared_scans.append({})
    try:
        yield
    finally:
        _shared_scans.pop()


def shares_scan() -> bool:
    return bool(_shared_scans)


def child_ids(pid: int) -> Sequence[int]:
    return _children_finder()(pid)


def descendant_ids(pid: int) -> list[int]:
    """Return them with each parent before its children. One whose parent ends meanwhile may be missed."""
    return _walk(pid, _children_finder())


def descendants(pid: int) -> list[Process]:
    """Like `descendant_ids`, for signalling them later."""
    children = _children_finder()
    found = _walk(pid, children)
    if found and children is _listed_children:
        # A process that ends during a walk hides its children, and can make the kernel skip a sibling.
        found += _walk(pid, children)
    return identify(dict.fromkeys(found))


def identify(pids: Iterable[int]) -> list[Process]:
    """Leave out those that are gone."""
    return [Process(pid, int(fields[_START_TIME])) for pid in pids if (fields := _stat(pid))]


def send_signal(processes: Iterable[Process], number: int) -> None:
    for process in processes:
        try:
            if identify([process.pid]) == [process]:
                os.kill(process.pid, number)
        except (ProcessLookupError, PermissionError):
            continue  # gone, or now another user's: then its death is never confirmed, and the task says so


def signal_child(pid: int, number: int) -> None:
    """Its id is its own until it has been reaped."""
    os.kill(pid, number)


def kill_tree(root: Process) -> None:
    send_signal([root, *descendants(root.pid)], signal.SIGKILL)


def reap(on_stop: Callable[[int, int | None], None] | None = None) -> Reaped:
    """Reap the children that have died, without waiting for any.

    `on_stop` is told of each child that a signal has stopped, and with None of each that has been continued.
    """
    deaths: dict[int, Death] = {}
    options = os.WNOHANG if on_stop is None else os.WNOHANG | os.WUNTRACED | os.WCONTINUED
    while True:
        try:
            pid, status, usage = os.wait4(-1, options)
        except ChildProcessError:
            return Reaped(deaths, others_live=False)
        if not pid:
            return Reaped(deaths, others_live=True)
        if on_stop is not None and (os.WIFSTOPPED(status) or os.WIFCONTINUED(status)):
            on_stop(pid, os.WSTOPSIG(status) if os.WIFSTOPPED(status) else None)
        else:
            deaths[pid] = Death(os.waitstatus_to_exitcode(status), usage)


def kill_descendants() -> None:
    """In a subreaper, return only when all of them are dead, even those that fork meanwhile."""
    killed: set[int] = set()  # children that are not yet reaped, so that each tree is searched only once
    while (reaped := reap()).others_live:
        killed.difference_update(reaped.deaths)
        with one_scan():
            for child in identify(set(child_ids(os.getpid())) - killed):
                kill_tree(child)
                killed.add(child.pid)
        pid, _ = os.wait()
        killed.discard(pid)


def _walk(pid: int, children: _Children) -> list[int]:
    found, seen = [pid], {pid}
    for parent in found:  # which grows
        for child in children(parent):
            if child not in seen:  # one that changes parents meanwhile is listed under both
                seen.add(child)
                found.append(child)
    return found[1:]


@cache
def _kernel_lists_children() -> bool:
    return os.path.exists("/proc/thread-self/children")


def _children_finder() -> _Children:
    if _kernel_lists_children():
        return _listed_children
    by_parent = _shared_scans[-1] if _shared_scans else {}
    if not by_parent:
        for pid in map(int, filter(str.isdecimal, _look(os.listdir, "/proc") or ())):
            if fields := _stat(pid):
                by_parent.setdefault(int(fields[_PARENT]), []).append(pid)
    return lambda pid: by_parent.get(pid, ())


def _listed_children(pid: int) -> list[int]:
    threads = _look(os.listdir, f"/proc/{pid}/task") or ()
    lists = (_look(_read, f"/proc/{pid}/task/{thread}/children") for thread in threads)
    return [int(child) for listed in lists if listed for child in listed.split()]


def _stat(pid: int) -> list[bytes]:
    _, _, after_name = (_look(_read, f"/proc/{pid}/stat") or b"").rpartition(b")")
    return after_name.split()


def _read(path: str) -> bytes:
    fd, data = os.open(path, os.O_RDONLY), b""
    try:
        while more := os.read(fd, _READ_BYTES):
            data += more
    finally:
        os.close(fd)
    return data


def _look(read: Callable[[str], T], path: str) -> T | None:
    """Return None if the process is gone, or is hidden because it is another user's."""
    try:
        return read(path)
    except _GONE_OR_HIDDEN:
        return None
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ENFILE) or not _spare_descriptors:
            raise
    os.close(_spare_descriptors.pop())
    try:
        return _look(read, path)
    finally:
        keep_spare_descriptor()
