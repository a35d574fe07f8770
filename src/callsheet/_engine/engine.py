"""The actors of one runtime, wired together and driven from the application's event loop."""

import contextvars
import logging
import signal
import threading
import time
from collections.abc import Callable, Container, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from callsheet._engine.loops import Flag, LoopDriver, defer_interrupts, drive_here, in_event_loop
from callsheet._engine.other_loops import Guests
from callsheet._model.diagnosis.blame import Verdict
from callsheet._model.diagnosis.evidence import with_error
from callsheet._model.failures import Failure, FailureKind
from callsheet._model.packing import text_of
from callsheet._model.resources import Host
from callsheet._model.settings import Settings
from callsheet.actors import Actor, Collector, Monitor, Reaper, Submitter
from callsheet.actors.actor import Address, Timer
from callsheet.actors.mailbox import Dispatcher
from callsheet.actors.messages import Cancel, Forward
from callsheet.actors.table import TaskTable
from callsheet.actors.task import TaskActor
from callsheet.backends.base import Backend
from callsheet.backends.guard import BackendGuard
from callsheet.backends.system.reactor import Reactor
from callsheet.backends.system.threads import in_thread
from callsheet.statemachine.lifecycle import Trigger

logger = logging.getLogger("callsheet")

_SPAWNS_IN_A_BURST = 256
# Lengths of time, in units of `Settings.turn_seconds`
_TURNS_IN_A_BURST, _TURNS_AFTER_A_BURST = 40, 8


class Cast(NamedTuple):
    tasks: TaskTable
    submitter: Submitter
    monitor: Monitor
    reaper: Reaper
    collector: Collector
    backend: Backend


class Engine:
    """The actors' `Stage`. It runs in turns on whichever loop hosts it, and needs no loop while idle.

    The addresses, `table` and `after` belong to the host's thread. Any thread may use the rest.
    """

    tasks: Address
    submitter: Address
    monitor: Address
    reaper: Address
    collector: Address
    backend: Address

    def __init__(self, cast: Cast, settings: Settings, grace: float) -> None:
        self.settings = settings
        self.grace = grace
        self.table = cast.tasks
        self.hosts: Sequence[Host] = ()
        self.host: LoopDriver | None = None
        self.pinned = False
        """Whether it stays on its loop while idle, as inside `async with`."""
        self.cancelling = False
        self.stopped = False
        self.ended: Future[None] = Future()
        """Done when the backend has stopped."""
        self.lock = threading.RLock()
        self.now: Callable[[], float] = time.time
        self.cast = cast
        self._released = self._in_turn = False
        self._admitted_since_turn, self._last_burst = 0, 0.0
        self._conditions: dict[Flag, Callable[[], bool]] = {}
        self._arriving: dict[int, TaskActor] = {}
        self._guests = Guests(self)
        self._reactor = Reactor()
        self._post = Dispatcher(self._wake)
        self._guard = BackendGuard(cast.backend)
        actors: list[Actor] = [*cast[:5], self._guard]
        self.tasks, self.submitter, self.monitor, self.reaper, self.collector, self.backend = map(
            self._post.mailbox, actors
        )
        defer_interrupts(Engine.admit, Engine.admit_later, Engine.ensure_driven)
        cast.backend._attach(settings, self._reactor, self.monitor, self._report)
        try:
            self._post.open()
            self.starting = in_thread("start", cast.backend.start)
        except BaseException:  # nobody has this engine yet, so nobody else can stop it
            cast.backend._detach()
            self._reactor.close()
            raise

    def open(self, hosts: Sequence[Host]) -> None:
        """Let the actors begin, once the backend has started."""
        backend = self.cast.backend
        self.features, self.lookahead, self.hosts = frozenset(backend.features), backend._lookahead, hosts
        for actor in self.cast[:5]:
            actor._join(self)

    def after(self, seconds: float, address: Address, message: Any) -> Timer:
        return self._reactor.after(seconds, lambda: address.tell(message))

    def call(self, callback: Callable[[], object]) -> None:
        """Run a callback in a turn, after those asked for earlier."""
        self._reactor.call(callback)

    def ensure_driven(self) -> LoopDriver | None:
        """Move to the calling thread's loop, unless one that is running has it already."""
        with self.lock:
            if not self.stopped and not (self.host and self.host.running) and in_event_loop():
                self._leave_loop()
                defer_interrupts(Engine.admit, Engine.admit_later)  # it may have begun under asyncio
                # What happened while idle, such as an agent's death, comes before any new task.
                self._advance(0)
                if not self.stopped:
                    self.host = drive_here(self._reactor.fd, self._turn, self.on_loop_end, self._reactor.ring)
                    self.host.wake()
            return self.host

    async def until(self, condition: Callable[[], bool]) -> None:
        """Wait until a condition holds at the end of a turn, or the engine has stopped."""
        flag = Flag()
        with self.lock:
            if self.stopped:
                return
            self._conditions[flag] = condition
            self.ensure_driven()
            self.call(lambda: None)
        try:
            await flag.wait()
        finally:
            self._conditions.pop(flag, None)

    def admit(self, task: TaskActor) -> None:
        """Admit a task that was spawned in the host's thread."""
        try:
            self.table.admit(task)
        except BaseException:  # a Ctrl-C that the loop did not hold back
            self._undo_admission(task)
            raise
        self._admitted_since_turn += 1
        if self._admitted_since_turn >= _SPAWNS_IN_A_BURST and not self._in_turn:
            self._serve_burst()

    def admit_later(self, task: TaskActor) -> None:
        """Admit a task that was spawned in another thread."""
        try:
            self._arriving[task.job.id] = task
            if not self.pinned:
                self._guests.add(task.job.id)
        finally:
            self.call(self._admit_arrivals)

    def find(self, task_id: Any) -> TaskActor | None:
        return self._arriving.get(task_id) or self.table.live.get(task_id)

    def idle(self) -> bool:
        return not (self._arriving or self.table.live)

    def cancel_all_soon(self) -> None:
        self.cancelling = True
        self._on_host(self._cancel_all)

    def forward(self, number: int) -> None:
        """Pass a signal on to the running tasks. Safe in a signal handler, which may interrupt a turn."""
        self.call(
            self._cancel_all if number == signal.SIGTERM else lambda: self.monitor.tell(Forward(number))
        )

    def stop_soon(self) -> None:
        self._on_host(self.stop)

    @property
    def patience(self) -> float:
        """Seconds after which cancelling has surely ended every task."""
        return self.grace + self.settings.kill_timeout + self.settings.stack_timeout

    def release(self) -> None:
        """Stop as soon as it is idle: nobody can spawn on it any more."""
        self._released = True
        if self.host is None:
            self.stop()

    def stop(self, verdict: Verdict | None = None, *, wait: bool = False) -> None:
        """Stop the backend, and end the tasks that are left. Without `wait`, `ended` tells when."""
        with self.lock:
            if self.stopped:
                return
            self.stopped = True
            self._leave_loop()
        self._guard.close()
        self._post.close()
        self.table.live.update(self._arriving)
        self._arriving.clear()

        def stop_backend() -> None:
            try:
                self.cast.backend.stop()
            except Exception:
                logger.exception("%s failed to stop", type(self.cast.backend).__name__)
            finally:
                self._reactor.close()
                self.ended.set_result(None)

        try:
            self.starting.add_done_callback(lambda _: _in_thread_if_possible(stop_backend))
            if wait or self.table.live:  # a task is not over while its processes may be running
                self.ended.result(self.settings.close_timeout)
        except TimeoutError:
            logger.error("The backend did not stop within %g s", self.settings.close_timeout)
        finally:
            self.table.settle_all(verdict)
            for flag in list(self._conditions):
                flag.set()
            self._guests.wake()

    def _undo_admission(self, task: TaskActor) -> None:
        """End a task whose admission was cut short at any point. Nobody got its handle."""
        self._post.recount()
        if task.job.id in self.table.live:
            task.finish(Trigger.CANCEL)
            self.submitter.tell(Cancel(task.job.id))  # which may or may not have been given the job
        self._reactor.ring()

    def _serve_burst(self) -> None:
        """Take a turn inside a tight loop of spawns, which would leave the workers idle until its end.

        Not if the application does other work in between, since tasks' output would wait for that. And not
        under trio, where Ctrl-C could interrupt the turn.
        """
        now, last = time.monotonic(), self._last_burst
        self._last_burst, self._admitted_since_turn = now, 0
        turn = self.settings.turn_seconds
        if now - last < _TURNS_IN_A_BURST * turn and self.host and self.host.library == "asyncio":
            contextvars.Context().run(self._advance, 0, now + _TURNS_AFTER_A_BURST * turn)
            if self._post.backlog:
                self._wake()

    def _report(self, fact: object) -> None:
        self.call(lambda: self.monitor.tell(fact))

    def _on_host(self, callback: Callable[[], None]) -> None:
        with self.lock:
            if self.host is None or not self.host.running or self.host.thread == threading.get_ident():
                callback()
            else:
                self.call(partial(self._reactor.defer, callback))

    def _admit_arrivals(self) -> None:
        for task in list(self._arriving.values()):
            self.table.admit(task)
            del self._arriving[task.job.id]

    def _cancel_all(self, spared: Container[int] = ()) -> None:
        if not self.stopped:
            self._admit_arrivals()
            self.table.cancel_all(spared=spared)

    def _wake(self) -> None:
        if not self._in_turn and self.host is not None:
            self.host.wake()

    def _turn(self, readable: bool) -> None:
        host = self.host
        if host is None:
            return
        self._advance(0 if readable else None)
        if self.stopped:
            return
        if self._post.backlog:
            host.wake()
        elif not (self.pinned or self.table.live):
            self._rest()

    def _advance(self, timeout: float | None, until: float | None = None) -> None:
        """Deliver messages, and wait up to `timeout` for I/O. With None, do not even look for any."""
        post, reactor = self._post, self._reactor
        until = until or time.monotonic() + self.settings.turn_seconds
        self._in_turn, self._admitted_since_turn = True, 0
        try:
            if post.backlog:
                post.deliver(until)
                reactor.run_deferred()
                timeout = timeout and 0
            if timeout is not None and not post.backlog:  # more is read only when the actors have caught up
                reactor.poll(timeout)
                post.deliver(until)
                reactor.run_deferred()
        except Exception as error:
            self._break_down(error)
        except BaseException:
            self.stop()  # interrupted half way through a message, so the tables cannot be trusted
            raise
        finally:
            self._in_turn = False
        if self._conditions:
            for flag, condition in list(self._conditions.items()):
                if condition():
                    flag.set()

    def _break_down(self, error: Exception) -> None:
        logger.error("The runtime failed, and its tasks with it", exc_info=error)
        failure = Failure(FailureKind.LOST, "", type_name=type(error).__name__)
        self.stop(Verdict.of(with_error(failure, text_of(error), "The runtime failed, not the task")))

    def _rest(self) -> None:
        with self.lock:
            if self._reactor.has_calls:
                return  # such as a task from another thread
            self._leave_loop()
            self._guests.wake()
        if self._released:
            self.stop()

    def _leave_loop(self) -> None:
        host, self.host = self.host, None
        if host is not None:
            host.stop()

    def on_loop_end(self) -> None:
        """Cancel what is left, synchronously, since nothing can be awaited any more.

        The tasks of other loops that still run are spared, and one of those loops takes over.
        """
        if self.stopped:
            return
        with self.lock:
            self._leave_loop()
            spared = set() if self.cancelling or self.pinned else self._guests.tasks()
            live = self.table.live.keys()
            try:
                if not self.cancelling:  # else this is a second interruption, which skips the grace
                    self._advance(0)
                    self._cancel_all(spared)
                    until = time.monotonic() + self.patience
                    while not (live <= spared or self.stopped) and (left := until - time.monotonic()) > 0:
                        self._advance(left)
            finally:
                if not live <= spared or self.pinned or (self._released and not live):
                    self.stop(wait=True)
                self._guests.wake()


def _in_thread_if_possible(call: Callable[[], None]) -> None:
    try:
        in_thread("stop", call)
    except RuntimeError:  # the interpreter is exiting, or out of threads
        call()
