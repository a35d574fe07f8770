"""What a user's backend gets in place of the operating system, while it is explored.

Each stand-in acts only on a strand. Any other thread gets the real thing, so the rest of the process is not
disturbed. A stand-in first pauses, since that is where another thread or a process could come in between.
"""

import _thread
import asyncio
import builtins
import errno
import io
import logging
import os
import queue
import select
import selectors
import shutil
import subprocess
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from signal import SIGKILL, SIGTERM
from types import FunctionType
from typing import Any, NoReturn, Protocol
from unittest import mock

from callsheet.backends import invocation
from callsheet.testing._simulator.stage import Unsupported
from callsheet.testing._simulator.strands import Strand, current

_real_read, _real_poll, _real_select = os.read, select.poll, select.select
_real_start, _real_join = threading.Thread.start, threading.Thread.join
_real_open, _real_which = open, shutil.which
PROGRAM = "callsheet-simulated-"
"""How the name of each simulated program begins."""
_MISSES_OF_A_BUSY_LOOP = 16


class Child(Protocol):
    pid: int
    exit_code: int | None
    is_reaped: bool
    streams: dict[str, int]
    """The descriptors that it writes to. These close when it dies, and so do those in `until_death`."""
    until_death: list[int]


class System(Protocol):
    refusal: str | None
    """What it has done that cannot be simulated. It may have caught the exception."""
    has_read_proc: bool
    is_blocking: bool
    seconds_waited: float

    def now(self) -> float: ...

    def start_process(self, args: object, env: Any) -> Child: ...

    def child(self, pid: int) -> Child:
        """Raise `ProcessLookupError` unless it exists, if only as a zombie."""

    def send_signal(self, child: Child, number: int) -> None: ...

    def invocation(self, launch: Any, rank: int, *_: object) -> object: ...

    def add_strand(
        self, work: Callable[[], object], name: str, thread: threading.Thread | None
    ) -> Strand: ...


class BackendStrand(Strand):
    system: System
    name: str
    misses = 0
    """How often in a row it has looked for something without waiting, and in vain."""
    is_timed = is_asleep = False
    """Whether its present wait may end without what it waits for; whether it waits for nothing at all."""


def _strand() -> BackendStrand | None:
    return current.strand if isinstance(current.strand, BackendStrand) else None


def _system() -> System:
    assert isinstance(current.strand, BackendStrand)
    return current.strand.system


def wait(until: Callable[[], object] | None = None, timeout: float | None = None) -> bool:
    """Let others go first, and return whether `until` holds. With a timeout, it may not."""
    strand = _strand()
    assert strand is not None
    is_busy_loop = timeout == 0 and strand.misses > _MISSES_OF_A_BUSY_LOOP  # which is as good as sleeping
    strand.is_timed, strand.is_asleep = bool(timeout) or is_busy_loop, is_busy_loop
    strand.pause(until if until is not None and (timeout != 0 or is_busy_loop) else lambda: True)
    holds = until is None or bool(until())
    strand.misses = strand.misses + 1 if timeout == 0 and not holds else 0
    if timeout and not holds:
        strand.system.seconds_waited += timeout
    return holds


def _refuse(what: str, *_: object, **__: object) -> NoReturn:
    refusal = _system().refusal = (
        f"It uses {what}, which is not simulated. Explore a subclass that does without."
    )
    raise Unsupported(refusal)


def _refuse_loop(loop: Any) -> NoReturn:
    loop._closed = True  # for its finalizer
    _refuse("an event loop")


def _running_loop() -> NoReturn:
    """Libraries ask in passing, and go on without one."""
    if not _system().is_blocking:
        _refuse("the application's event loop")
    raise RuntimeError("no running event loop")


def _open(file: Any, *args: Any, **options: Any) -> Any:
    _system().has_read_proc |= str(file).startswith("/proc/")
    return _real_open(file, *args, **options)


def _which(command: Any, *args: Any, **options: Any) -> Any:
    return f"/{command}" if str(command).startswith(PROGRAM) else _real_which(command, *args, **options)


def _is_readable(fd: int) -> bool:
    poller = _real_poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(0))


def _read(fd: int, size: int) -> bytes:
    wait(lambda: _is_readable(fd), None if os.get_blocking(fd) else 0)
    return _real_read(fd, size)


class _Pipe(io.FileIO):
    def readinto(self, buffer: Any) -> int | None:
        wait(lambda: _is_readable(self.fileno()), None if os.get_blocking(self.fileno()) else 0)
        return super().readinto(buffer)

    # Those of `FileIO` would not go by way of `readinto`.
    read = io.RawIOBase.read  # type: ignore[assignment]
    readall = io.RawIOBase.readall


class _Popen(subprocess.Popen[Any]):
    def begin(self, args: Any, bufsize: int = -1, **options: Any) -> None:
        self.args, self.returncode, self._child_created = args, None, False
        wait()
        self._child = child = _system().start_process(args, options.get("env"))
        self.pid = child.pid
        is_text = any(options.get(name) for name in ("text", "universal_newlines", "encoding", "errors"))
        self.stdin = self.stdout = self.stderr = None
        if options.get("stdin") == subprocess.PIPE:
            self.stdin = open(os.devnull, "w" if is_text else "wb")  # noqa: SIM115
        for name in ("stdout", "stderr"):
            target = options.get(name)
            if target == subprocess.PIPE:
                reading, child.streams[name] = os.pipe()
                raw = _Pipe(reading)
                file = io.BufferedReader(raw) if bufsize or is_text else raw
                setattr(self, name, io.TextIOWrapper(file, "utf-8") if is_text else file)
            elif target == subprocess.STDOUT and "stdout" in child.streams:
                child.streams[name] = os.dup(child.streams["stdout"])
            elif target not in (None, subprocess.DEVNULL, subprocess.STDOUT):
                child.streams[name] = os.dup(target if isinstance(target, int) else target.fileno())

    def poll(self) -> int | None:
        return self._reap(0)

    def wait(self, timeout: float | None = None) -> int:
        if (code := self._reap(timeout)) is None:
            raise subprocess.TimeoutExpired(self.args, timeout or 0)
        return code

    def communicate(self, input: Any = None, timeout: float | None = None) -> tuple[Any, Any]:
        self.wait(timeout)  # no simulated process writes enough to fill a pipe
        with self:
            return self.stdout and self.stdout.read(), self.stderr and self.stderr.read()

    def send_signal(self, sig: int) -> None:
        if self.poll() is None:
            _system().send_signal(self._child, sig)

    def terminate(self) -> None:
        self.send_signal(SIGTERM)

    def kill(self) -> None:
        self.send_signal(SIGKILL)

    def _reap(self, timeout: float | None) -> int | None:
        if wait(lambda: self._child.exit_code is not None, timeout):
            self._child.is_reaped, self.returncode = True, self._child.exit_code
        return self.returncode


def _make_popen(popen: Any, *args: Any, **options: Any) -> None:
    popen.__class__ = _simulated(popen.__class__)
    popen.begin(*args, **options)


@cache
def _simulated(cls: type) -> type:
    """A subclass keeps its own methods."""
    return _Popen if cls is subprocess.Popen else type(cls.__name__, (cls, _Popen), {})


def _kill(pid: int, number: int) -> None:
    wait()
    _system().send_signal(_system().child(abs(pid)), number)


def _getpgid(pid: int) -> int:
    return _system().child(pid).pid


def _waitpid(pid: int, options: int) -> tuple[int, int]:
    try:
        child = _system().child(pid)
    except ProcessLookupError:
        raise ChildProcessError(errno.ECHILD, os.strerror(errno.ECHILD)) from None
    if not wait(lambda: child.exit_code is not None, 0 if options & os.WNOHANG else None):
        return 0, 0
    child.is_reaped, code = True, child.exit_code or 0
    return pid, -code if code < 0 else code << 8


def _pidfd_open(pid: int, flags: int = 0) -> int:
    child = _system().child(pid)
    reading, writing = os.pipe()
    child.until_death.append(writing) if child.exit_code is None else os.close(writing)
    return reading


def _select(reading: Any, writing: Any, failing: Any, timeout: float | None = None) -> Any:
    wait(lambda: any(_real_select(reading, writing, failing, 0)), timeout)
    return _real_select(reading, writing, failing, 0)


class _Poller:
    def __init__(self) -> None:
        self._real = _real_poll()
        self.register, self.modify, self.unregister = (
            self._real.register,
            self._real.modify,
            self._real.unregister,
        )

    def poll(self, timeout: float | None = None) -> list[tuple[int, int]]:
        wait(lambda: self._real.poll(0), None if timeout is None or timeout < 0 else timeout / 1000)
        return self._real.poll(0)


class _Selector(selectors.PollSelector):
    _selector_cls = _Poller


def _sleep(seconds: float) -> None:
    strand = _strand()
    assert strand is not None
    strand.is_timed = strand.is_asleep = True
    strand.pause(lambda: False)
    strand.misses = 0
    strand.system.seconds_waited += seconds


class _Lock:
    """Conditions, events, queues and futures all wait by a lock. It may outlive the run, in some module."""

    def __init__(self) -> None:
        self._real = _thread.allocate_lock()
        self._system = weakref.ref(_system())
        self.release, self.locked = self._real.release, self._real.locked

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        # The garbage collector may run an earlier run's finalizer on any strand, at any moment.
        if (strand := _strand()) is None or strand.system is not self._system() or not blocking:
            return self._real.acquire(blocking, timeout)
        wait(lambda: not self.locked(), None if timeout < 0 else timeout)
        return self._real.acquire(blocking=False)

    __enter__ = acquire

    def __exit__(self, *_: object) -> None:
        self.release()


def _start_thread(thread: threading.Thread) -> None:
    starter = _strand()
    strand = _system().add_strand(thread.run, "thread", thread)
    thread.run, thread.strand = strand.serve, strand  # type: ignore[method-assign, attr-defined]
    thread.daemon = True  # in case it cannot be ended
    current.strand = None  # `start` waits for the real thread
    try:
        thread._started = threading.Event()  # type: ignore[attr-defined]
        _real_start(thread)
    finally:
        current.strand = starter


def _join_thread(thread: Any, timeout: float | None = None) -> None:
    wait(lambda: thread.strand.is_over, timeout) if hasattr(thread, "strand") else _real_join(thread, timeout)


_STAND_INS: list[tuple[Any, str, Callable[..., Any]]] = [
    (subprocess.Popen, "__init__", _make_popen),
    (threading.Thread, "start", _start_thread),
    (threading.Thread, "join", _join_thread),
    (threading, "Lock", _Lock),
    (threading, "_allocate_lock", _Lock),
    (threading, "RLock", threading._PyRLock),  # type: ignore[attr-defined]
    (queue, "SimpleQueue", queue._PySimpleQueue),  # type: ignore[attr-defined]
    (os, "kill", _kill),
    (os, "killpg", _kill),
    (os, "getpgid", _getpgid),
    (os, "waitpid", _waitpid),
    (os, "pidfd_open", _pidfd_open),
    (os, "read", _read),
    (select, "select", _select),
    (select, "poll", _Poller),
    (selectors, "DefaultSelector", _Selector),
    (time, "sleep", _sleep),
    *((time, name, lambda: _system().now()) for name in ("monotonic", "perf_counter", "time")),
    (builtins, "open", _open),
    (shutil, "which", _which),
    *(
        (os, name, partial(_refuse, f"os.{name}"))
        for name in (
            "fork",
            "forkpty",
            "posix_spawn",
            "posix_spawnp",
            "system",
            "wait",
            "wait3",
            "wait4",
            "waitid",
        )
    ),
    (asyncio.BaseEventLoop, "__init__", _refuse_loop),
    *((owner, "get_running_loop", _running_loop) for owner in (asyncio, asyncio.events)),
    (invocation, "Invocation", lambda *args: _system().invocation(*args)),
]


@contextmanager
def standing_in(backend: type) -> Iterator[None]:
    """The modules of the backend's classes may have imported the real things by name."""
    methods = [
        each for cls in backend.__mro__ for each in vars(cls).values() if isinstance(each, FunctionType)
    ]
    users = (each.__globals__ for each in methods if not each.__module__.startswith("callsheet."))
    namespaces = {id(each): each for each in users}.values()
    with ExitStack() as stack:
        pools_log = logging.getLogger("concurrent.futures")
        pools_log.addFilter(_is_no_end_of_a_run)
        stack.callback(pools_log.removeFilter, _is_no_end_of_a_run)
        for owner, name, stand_in in _STAND_INS:
            real = getattr(owner, name, None)
            either = _either(real, stand_in)
            stack.enter_context(mock.patch.object(owner, name, either, create=True))
            for namespace in namespaces if real else ():
                for alias in [alias for alias, value in namespace.items() if value is real]:
                    stack.callback(namespace.__setitem__, alias, real)
                    namespace[alias] = either
        yield


def _is_no_end_of_a_run(record: logging.LogRecord) -> bool:
    return current.strand is None or not current.strand.is_given_up


def _either(real: Any, stand_in: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        return (stand_in if _strand() else real)(*args, **options)

    return call
