"""Descriptors, timers and calls from other threads, behind one descriptor that any event loop can watch.

The runtime must work on asyncio, uvloop and trio, and must clean up when the loop has already ended. An
agent has no such library at all. All of them can wait for one descriptor, so all I/O is written once, as
callbacks of this class.
"""

import heapq
import itertools
import math
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from callsheet.backends.system import linux

Callback: TypeAlias = Callable[[], object]

_LONGEST_WAIT = 1e9  # the kernel's timer cannot take infinity


class Timer:
    __slots__ = ("_reactor", "callback")

    def __init__(self, reactor: "Reactor", callback: Callback) -> None:
        self._reactor = reactor
        self.callback: Callback | None = callback

    @property
    def pending(self) -> bool:
        """Whether it has neither fired nor been cancelled."""
        return self.callback is not None

    def cancel(self) -> None:
        if self.callback is not None:
            self.callback = None
            self._reactor.note_cancelled()


class _Scheduled(NamedTuple):
    due: float
    order: int
    """Timers that are due together fire in the order in which they were made."""
    timer: Timer


class Deferring:
    def __init__(self) -> None:
        self.deferred: dict[Callback, None] = {}

    def defer(self, callback: Callback) -> None:
        """Have `run_deferred` run a callback, once however often it is asked for."""
        self.deferred[callback] = None

    def run_deferred(self) -> None:
        while self.deferred:
            callbacks, self.deferred = self.deferred, {}
            for callback in callbacks:
                callback()


class Reactor(Deferring):
    """Only `call` may be used from another thread. Callbacks may find that there is nothing to do."""

    now = staticmethod(time.monotonic)
    """The clock of its timers."""

    def __init__(self) -> None:
        super().__init__()
        self._readers: dict[int, Callback] = {}
        self._writers: dict[int, Callback] = {}
        self._timers: list[_Scheduled] = []
        self._timer_order = itertools.count()
        self._cancelled = 0
        self._alarm = math.inf  # when the kernel's timer is set for
        self._calls: deque[Callback] = deque()
        self._lock = threading.RLock()  # so that no thread writes to `_wakeup` after it has been closed
        self._own: list[int] = []
        self._epoll = select.epoll()
        self.fd = self._epoll.fileno()
        try:
            self._wakeup = self._keep(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), self._run_calls)
            self._clock = self._keep(linux.open_timer(), self._run_timers)
        except OSError:
            self.close()
            raise

    def _keep(self, fd: int, callback: Callback) -> int:
        self._own.append(fd)
        self.watch(fd, callback)
        return fd

    def watch(self, fd: int, readable: Callback, writable: Callback | None = None) -> None:
        events = select.EPOLLIN | (select.EPOLLOUT if writable else 0)
        (self._epoll.modify if fd in self._readers else self._epoll.register)(fd, events)
        self._readers[fd] = readable
        if writable:
            self._writers[fd] = writable
        else:
            self._writers.pop(fd, None)

    def unwatch(self, fd: int) -> None:
        self._writers.pop(fd, None)
        if self._readers.pop(fd, None) is not None:
            self._epoll.unregister(fd)

    def after(self, seconds: float, callback: Callback) -> Timer:
        timer = Timer(self, callback)
        due = time.monotonic() + min(seconds, _LONGEST_WAIT)
        heapq.heappush(self._timers, _Scheduled(due, next(self._timer_order), timer))
        if due < self._alarm:
            self._set_alarm(due)
        return timer

    def note_cancelled(self) -> None:
        """Cancelled timers stay in the heap until they are half of it, which keeps cancelling cheap."""
        self._cancelled += 1
        if self._cancelled > len(self._timers) // 2:
            self._timers[:] = [entry for entry in self._timers if entry.timer.pending]
            heapq.heapify(self._timers)
            self._cancelled = 0

    def call(self, callback: Callback) -> None:
        """Have `poll` run a callback. After `close` nothing is run."""
        with self._lock:
            if self._own:
                self._calls.append(callback)
                os.eventfd_write(self._wakeup, 1)

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def ring(self) -> None:
        """Make `fd` readable."""
        os.eventfd_write(self._wakeup, 1)

    def poll(self, timeout: float | None) -> None:
        timers_due = False
        for fd, events in self._epoll.poll(timeout):
            if fd == self._clock:
                timers_due = True  # last, so that what happened in time counts as in time
                continue
            if events & select.EPOLLOUT and (writable := self._writers.get(fd)):
                writable()
            if events & ~select.EPOLLOUT and (readable := self._readers.get(fd)):
                readable()
        if timers_due:
            self._run_timers()

    def close(self) -> None:
        with self._lock:
            while self._own:
                os.close(self._own.pop())
        self._epoll.close()
        for table in (self._readers, self._writers, self._timers, self._calls, self.deferred):
            table.clear()

    def _run_calls(self) -> None:
        os.eventfd_read(self._wakeup)
        for _ in range(len(self._calls)):  # those that are added meanwhile wait for the next turn
            self._calls.popleft()()

    def _run_timers(self) -> None:
        now, timers = time.monotonic(), self._timers
        while timers and (timers[0].due <= now or not timers[0].timer.pending):
            timer = heapq.heappop(timers).timer
            callback, timer.callback = timer.callback, None
            if callback is not None:
                callback()
        self._set_alarm(timers[0].due if timers else math.inf)

    def _set_alarm(self, due: float) -> None:
        self._alarm = due
        linux.set_timer(self._clock, 0 if due == math.inf else due)
