"""The ranks that have a core and wait for a worker.

Forking hundreds of workers takes a second or more. So they are made a few at a time, and in between the agent
answers pings and kills what has been cancelled.

When the host is short of descriptors or processes, the ranks stay here until a worker is free. They go in
order of arrival, but sub-tasks first, the deepest first, since their parents hold workers until they end.
A job's ranks on this host start together, or its `timeout` would run while it could do nothing.

Some descriptors and processes are left spare (`Pool.make`). At a standstill (`standstill.py`) they go to a
rank that is nested deeper than every waiting parent. That is one rank for each level, so a recursion goes on
depth first. A standstill that this does not end within `Settings.room_timeout` fails such a rank. The others
are given back to the application, which frees their cores and sends them again.
"""

import itertools
import math
from collections import deque
from dataclasses import dataclass, field
from errno import EMFILE
from heapq import heappop, heappush
from typing import Protocol

from callsheet.backends.node.agent.pool import Pool
from callsheet.backends.node.agent.shared import Shared
from callsheet.backends.node.agent.standstill import Standstill, find_standstill
from callsheet.backends.node.agent.worker_process import Owner, WorkerProcess
from callsheet.backends.system import limits
from callsheet.backends.system.reactor import Timer
from callsheet.backends.wire.messages import StartRank

# The kernel does not say when another program gives up a process, so a standstill is looked at this often.
_LOOKS_PER_TIMEOUT = 40


class Asker(Owner, Protocol):
    """What the list needs of a core queue. After any of the last three, that is no longer on the list."""

    @property
    def first(self) -> StartRank: ...

    @property
    def needs_new_worker(self) -> bool: ...

    def hold(self, worker: WorkerProcess) -> None:
        """Keep this worker, but give it nothing yet."""

    def begin(self) -> None:
        """Every rank of the launch has a worker."""

    def refuse(self, reason: str) -> None:
        """Fail the first rank."""

    def give_back(self) -> None:
        """Return all the ranks to the application, which will place them again."""


@dataclass(slots=True)
class _Request:
    """The core queues whose first ranks belong to one launch."""

    launch_id: int
    depth: float
    is_movable: bool
    """Whether the application can place it again. One that has a port or a launcher it cannot."""
    lacking: deque[Asker] = field(default_factory=deque)
    holding: list[Asker] = field(default_factory=list)


class WaitingList:
    def __init__(self, shared: Shared, pool: Pool) -> None:
        self._shared = shared
        self._pool = pool
        self._requests: dict[int, _Request] = {}  # by launch id
        self._order: list[tuple[float, int, _Request]] = []  # a heap, which may still have some that left
        self._arrivals = itertools.count()
        self._timer: Timer | None = None
        self._standing_since: float | None = None
        self._last_look = 0.0
        self._gave_back = False  # since a launch last began
        shared.on_room = self._serve_soon

    def join(self, asker: Asker) -> None:
        start = asker.first
        if (request := self._requests.get(start.launch_id)) is None:
            setup = self._shared.resolve(start.setup).setup
            # A job of the runtime's own is brief, and a task of any depth may be waiting for it.
            depth = math.inf if start.task_id < 0 else setup.depth
            is_movable = not setup.rendezvous and min(start.task_id, start.launch_id) > 0
            request = self._requests[start.launch_id] = _Request(start.launch_id, depth, is_movable)
            heappush(self._order, (-depth, next(self._arrivals), request))
        request.lacking.append(asker)
        self._serve_soon()

    def leave(self, asker: Asker) -> None:
        """Call it while the rank for which it joined is still its first."""
        request = self._requests[asker.first.launch_id]
        (request.holding if asker in request.holding else request.lacking).remove(asker)
        if not (request.holding or request.lacking):
            del self._requests[request.launch_id]
        self._serve_soon()

    def lose_worker(self, asker: Asker) -> None:
        """The worker that it held has died. It keeps its place."""
        request = self._requests[asker.first.launch_id]
        request.holding.remove(asker)
        request.lacking.append(asker)
        self._serve_soon()

    def _serve_soon(self) -> None:
        self._shared.reactor.defer(self._serve)

    def _serve_after(self, seconds: float) -> None:
        self._timer = self._shared.reactor.after(seconds, self._serve_soon)

    def _serve(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        until = self._shared.reactor.now() + self._shared.settings.turn_seconds
        while self._order:
            _, _, request = self._order[0]
            if self._requests.get(request.launch_id) is not request:
                heappop(self._order)
            elif not request.lacking:
                self._standing_since, self._gave_back = None, False
                for asker in self._remove(request):
                    asker.begin()
            elif self._shared.reactor.now() > until:
                self._serve_after(0)
                return
            elif not self._find_worker(request):
                return
        self._shared.is_short = False

    def _find_worker(self, request: _Request) -> bool:
        """Return whether to go on with the list."""
        asker = request.lacking[0]
        if not asker.needs_new_worker and (worker := self._pool.take_idle(asker.first, asker)):
            self._give(request, worker)
            return True
        if (error := self._make(request, from_spare=False)) is None:
            return True
        if not limits.is_shortage(error):
            self._refuse(request, f"no process could be made for it: {error}")
            return True
        self._shared.is_short = True
        if self._pool.make_room():
            return False
        if standstill := find_standstill(self._pool.workers, self._requests):
            return self._end_standstill(request, standstill, error)
        self._standing_since = None
        self._shared.report_shortage(error.errno)
        return False

    def _end_standstill(self, request: _Request, standstill: Standstill, error: OSError) -> bool:
        now, timeout = self._shared.reactor.now(), self._shared.settings.room_timeout
        if self._standing_since is None or now - self._last_look > timeout:  # or the agent was suspended
            self._standing_since = now
        self._last_look = now
        is_overdue = now - self._standing_since >= timeout
        is_awaited = request.depth > standstill.deepest_parent
        # If giving ranks back has not helped, one is let through, in case it is awaited in some other way.
        is_let_through = is_overdue and self._gave_back and not (request.is_movable and self._pool.uses_spare)
        if is_awaited or is_let_through:
            if (last_error := self._make(request, from_spare=True)) is None:
                return True
            error = last_error
        if is_overdue and not is_awaited and (request.is_movable or not is_let_through):
            self._give_back_all()
            return True
        if is_overdue or (standstill.is_empty and error.errno == EMFILE):
            self._refuse(request, _explain(standstill, error, timeout if is_overdue else None))
            if standstill.deepest_parent >= 0:
                self._standing_since = None  # its parent may now end, and leave room for the rest
            return True
        self._shared.report_shortage(error.errno)
        self._serve_after(timeout / _LOOKS_PER_TIMEOUT)
        return False

    def _give_back_all(self) -> None:
        """What the parents wait for is on another host, or needs the cores that these ranks have booked."""
        self._standing_since, self._gave_back = None, True
        for request in [each for each in self._requests.values() if each.is_movable]:
            for asker in self._remove(request):
                asker.give_back()

    def _make(self, request: _Request, from_spare: bool) -> OSError | None:
        asker = request.lacking[0]
        try:
            worker = self._pool.make(asker.first, asker, len(request.holding), from_spare)
        except OSError as error:
            return error.with_traceback(None)
        self._give(request, worker)
        return None

    def _give(self, request: _Request, worker: WorkerProcess) -> None:
        asker = request.lacking.popleft()
        request.holding.append(asker)
        asker.hold(worker)

    def _refuse(self, request: _Request, reason: str) -> None:
        for asker in self._remove(request):
            asker.refuse(reason)

    def _remove(self, request: _Request) -> list[Asker]:
        del self._requests[request.launch_id]
        return [*request.holding, *request.lacking]


def _explain(standstill: Standstill, error: OSError, waited: float | None) -> str:
    told = f"no process could be made for it: {error}."
    if waited is not None:
        told += f" It waited {waited:g} s (Settings.room_timeout)"
        told += "." if standstill.is_empty else ", and all else on its host was waiting too, or is a service."
    return f"{told} The host is short of {limits.describe_shortage(error.errno)}"
