"""Finding and signalling descendants. psutil checks that a pid has not been reused before it signals."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterable
from resource import struct_rusage
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil


def descendants(pid: int, recursive: bool = True) -> list[psutil.Process]:
    """Return them with each parent before its children."""
    import psutil  # slow to import, and most runs never need it

    try:
        return psutil.Process(pid).children(recursive)
    except psutil.NoSuchProcess:
        return []


def send_signal(processes: Iterable[psutil.Process], number: int) -> None:
    import psutil

    for process in processes:
        try:
            process.send_signal(number)
        except (psutil.NoSuchProcess, psutil.AccessDenied):
            continue  # gone, or now another user's: then its death is never confirmed, and the task says so


def reap() -> tuple[dict[int, tuple[int, struct_rusage]], bool]:
    """Return the exit codes and usage of the children that have died, and whether any others live."""
    codes: dict[int, tuple[int, struct_rusage]] = {}
    while True:
        try:
            pid, status, usage = os.wait4(-1, os.WNOHANG)
        except ChildProcessError:
            return codes, False
        if not pid:
            return codes, True
        codes[pid] = os.waitstatus_to_exitcode(status), usage


def kill_descendants() -> None:
    """In a subreaper, return only when all of them are dead."""
    while reap()[1]:
        send_signal(descendants(os.getpid()), signal.SIGKILL)
        os.wait()
