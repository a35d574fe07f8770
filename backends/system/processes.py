"""Finding, signalling and reaping descendants.

They are found by their parents and not by process group, since a task can leave its group. psutil checks
that a process id has not been used again before it signals. It is slow to import and most runs never need
it, so it is imported late.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Iterable
from resource import struct_rusage
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from psutil import Process as Process

SHELL_SIGNAL_BASE = 128
"""A shell exits with this plus the number of the signal that ended its command."""

_JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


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


def descendants(pid: int, recursive: bool = True) -> list[Process]:
    """Return them with each parent before its children."""
    import psutil

    try:
        return psutil.Process(pid).children(recursive)
    except psutil.NoSuchProcess:
        return []


def send_signal(processes: Iterable[Process], number: int) -> None:
    import psutil

    for process in processes:
        try:
            process.send_signal(number)
        except (psutil.NoSuchProcess, psutil.AccessDenied):
            continue  # gone, or now another user's: then its death is never confirmed, and the task says so


def reap() -> Reaped:
    """Reap the children that have died, without waiting for any."""
    deaths: dict[int, Death] = {}
    while True:
        try:
            pid, status, usage = os.wait4(-1, os.WNOHANG)
        except ChildProcessError:
            return Reaped(deaths, others_live=False)
        if not pid:
            return Reaped(deaths, others_live=True)
        deaths[pid] = Death(os.waitstatus_to_exitcode(status), usage)


def kill_descendants() -> None:
    """In a subreaper, return only when all of them are dead, even those that fork meanwhile."""
    while reap().others_live:
        send_signal(descendants(os.getpid()), signal.SIGKILL)
        os.wait()
