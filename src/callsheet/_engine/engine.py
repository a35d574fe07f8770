"""The actors of one runtime, wired together and run on the application's event loop.

The engine has no thread and no task group of its own, which is what lets `Runtime().spawn(task)` work without
`async with`. A `LoopDriver` calls it for a *turn* whenever there is mail or I/O. A turn is brief
(`Settings.turn_seconds`), so the application's own coroutines are never held up for long. While it has no
tasks the engine leaves the loop altogether, and the next `spawn` may bring it to another.
"""

import contextvars
import logging
import signal
import threading
import time
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, Protocol

from callsheet._engine.loops import Flag, LoopDriver, defer_interrupts, drive_here, in_event_loop
from callsheet._engine.other_loops import OtherLoops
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
from callsheet.actors.observer import Observers
from callsheet.actors.table import TaskTable
from callsheet.actors.task import TaskActor
from callsheet.backends.base import Backend
from callsheet.backends.guard import BackendGuard
from callsheet.backends.system.clock import steady_clock
from callsheet.backends.system.reactor import Reactor
from callsheet.backends.system.threads import in_thread
from callsheet.statemachine.lifecycle import Trigger

logger = logging.getLogger("callsheet")

# This many spawns without a turn, within this time, are a burst, which then gets one long turn.
_SPAWNS_IN_A_BURST = 256
_TURNS_IN_A_BURST = 40  # in units of `Settings.turn_seconds`
_TURNS_AFTER_A_BURST = 8


class Actors(NamedTuple):
    """The parts that a user can replace."""

    submitter: Submitter
    monitor: Monitor
    reaper: Reaper
    collector: Collector
    backend: Backend


class HostListener(Protocol):
    def on_host_joined(self) -> None: ...


class Engine:
    """The actors' `Stage`. Making one begins to start the backend; `open` lets the actors begin.

    The addresses, `table` and the timers belong to the driver's thread. Any thread may use the rest.
    """

    tasks: Address
    submitter: Address
    monitor: Address
    reaper: Address
    collector: Address
    backend: Address

    def __init__(self, actors: Actors, settings: Settings, grace: float) -> None:
        self.actors = actors
        self.settings = settings
        self.grace = grace
        self.now = steady_clock()
        self.elastic = actors.backend._is_elastic
        self.most_cores: int | None = None
        self.is_open = False
        self.give_up_record: Callable[[], None] | None = None
        """Replaces `stop_if_idle` where somebody else is in charge of closing."""
        self.on_host_joined: weakref.WeakSet[HostListener] = weakref.WeakSet()
        # These four stay empty until `open`.
        self.hosts: Sequence[Host] = ()
        self.resources: Mapping[str, int] = {}
        self.table = TaskTable()
        self.observers = Observers()
        self._on_stop: Callable[[], None] = lambda: None

        self.driver: LoopDriver | None = None
        self.pinned = False
        """Whether it stays on its loop while idle, as inside `async with`."""
        self.cancelling = False
        self.stopped = False
        self.ended: Future[None] = Future()
        """Done when the backend has stopped."""
        self.lock = threading.RLock()
        """Held to change `driver` or `stopped`, and by whoever relies on their staying as they are."""
        self._stopping: threading.Thread | None = None
        self._released = False
        self._in_turn = False
        self._admitted_since_turn = 0
        self._last_burst = 0.0
        self._conditions: dict[Flag, Callable[[], bool]] = {}
        self.arriving: dict[int, TaskActor] = {}  # spawned in other threads, and not yet admitted
        self._other_loops = OtherLoops(self)
        self._reactor = Reactor()
        self._guard = BackendGuard(actors.backend)

        self._dispatcher = Dispatcher(self._wake)
        mailbox = self._dispatcher.mailbox
        self.backend = mailbox(self._guard)
        self.monitor = mailbox(actors.monitor)
        self.submitter = mailbox(actors.submitter)
        self.reaper = mailbox(actors.reaper)
        # Tasks come before the collector, so that observers hear of a start before the output that follows.
        self.tasks = self._task_mailbox = mailbox(self.table)
        self.collector = mailbox(actors.collector)

        defer_interrupts(Engine.admit, Engine.admit_later, Engine.ensure_driven)
        actors.backend._attach(settings, grace, self._reactor, self.monitor, self._report)
        try:
            self._dispatcher.open()  # after `_attach`, so that a local agent starts up meanwhile
            self.starting = in_thread("start", actors.backend.start)
        except BaseException:  # nobody has this engine yet, so nobody else can stop it
            actors.backend._detach()
            self._reactor.close()
            raise

    def open(
        self,
        hosts: Sequence[Host],
        limit_host: Callable[[Host], Host],
        resources: Mapping[str, int],
        table: TaskTable,
        observers: Observers,
        on_stop: Callable[[], None],
    ) -> None:
        """Let the actors begin, once the backend has started. `on_stop` follows the last task's end."""
        submitter, monitor, reaper, collector, backend = self.actors
        self.features = frozenset(backend.features)
        self.lookahead = backend._lookahead
        self.hosts = hosts
        backend._add_host = lambda host: self._add_host(limit_host(host))
        self.resources = resources
        self.table = self._task_mailbox.actor = table
        table.grouped = submitter._grouped if submitter._has_groups else None
        self.observers = observers
        self._on_stop = on_stop
        for actor in (table, submitter, monitor, reaper, collector):
            actor._join(self)
        self.is_open = True

    def present_hosts(self) -> Sequence[Host]:
        return self.actors.backend._present(self.hosts)

    def usable_cores(self) -> int:
        """Return how many there are now. With no host yet, it is 1."""
        cores = sum(host.cores for host in self.present_hosts())
        return max(1, min(cores, self.most_cores or cores))

    def _add_host(self, host: Host) -> Host:
        if all(known.name != host.name for known in self.hosts):
            self.hosts = [*self.hosts, host]
        for listener in list(self.on_host_joined):
            listener.on_host_joined()
        return host

    def add_actor(self, actor: Actor) -> Address:
        """Give a further actor a mailbox. Call it in the driver's thread."""
        actor._join(self)
        return self._dispatcher.mailbox(actor)

    def after(self, seconds: float, address: Address, message: Any) -> Timer:
        return self._reactor.after(seconds, lambda: address.tell(message))

    def call_after(self, seconds: float, callback: Callable[[], object]) -> Timer:
        return self._reactor.after(seconds, callback)

    def call(self, callback: Callable[[], object]) -> None:
        """Run a callback in a turn, after those asked for earlier."""
        self._reactor.call(callback)

    def tell_task(self, message: Any) -> None:
        """Tell a task a message, from any thread."""
        driver = self.driver
        if driver is not None and driver.thread == threading.get_ident() and message.task in self.table.live:
            self.tasks.tell(message)
        else:  # if the task is still arriving, this comes after its admission
            self.call(lambda: self.tasks.tell(message))

    def ensure_driven(self) -> LoopDriver | None:
        """Move to the calling thread's loop, unless one that is running has it already."""
        with self.lock:
            if not self.stopped and not (self.driver and self.driver.running) and in_event_loop():
                self._leave_loop()
                defer_interrupts(Engine.admit, Engine.admit_later)  # it may have begun under asyncio
                # What happened while idle, such as an agent's death, comes before any new task.
                self._advance(0)
                if not self.stopped:
                    self.driver = drive_here(
                        self._reactor.fd, self._turn, self.on_loop_end, self._reactor.ring
                    )
                    self.driver.wake()
            return self.driver

    async def until(self, condition: Callable[[], bool]) -> None:
        """Wait until a condition holds at the end of a turn, or the engine has stopped."""
        flag = Flag()
        with self.lock:
            if self.stopped:
                return
            self._conditions[flag] = condition
            self.ensure_driven()
            self.call(lambda: None)  # brings about a turn, in case the condition holds already
        try:
            await flag.wait()
        finally:
            self._conditions.pop(flag, None)

    def admit(self, task: TaskActor) -> None:
        """Admit a task that was spawned in the driver's thread."""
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
            self.arriving[task.job.id] = task
            if not self.pinned:
                self._other_loops.add(task.job.id)
        finally:
            self.call(self._admit_arrivals)

    def admit_beside(self, task: TaskActor, other: int) -> None:
        """Admit, within a turn, a task that belongs to the same event loop as another."""
        with self.lock:
            self._other_loops.add_beside(task.job.id, other)
        self.table.admit(task)

    def find(self, task_id: Any) -> TaskActor | None:
        return self.arriving.get(task_id) or self.table.live.get(task_id)

    @property
    def has_arrivals(self) -> bool:
        return bool(self.arriving)

    @property
    def unfinished(self) -> int:
        return len(self.arriving) + len(self.table.live)

    def idle(self) -> bool:
        return not (self.arriving or self.table.live)

    def cancel_all_soon(self) -> None:
        self.cancelling = True
        self._in_drivers_thread(self._cancel_all)

    def forward(self, number: int) -> None:
        """Pass a signal on to the running tasks. Safe in a signal handler, which may interrupt a turn."""
        if number == signal.SIGTERM:
            self.note_signal(number)
            self.call(self._cancel_all)
        else:
            self.call(lambda: self.monitor.tell(Forward(number)))

    def note_signal(self, number: int) -> None:
        """The application cancels its tasks for this signal. Safe in a signal handler."""
        now = self.now()
        self.call(lambda: self.observers.call(self.observers.on_signalled, number, now))

    def stop_soon(self) -> None:
        self._in_drivers_thread(self.stop)

    @property
    def patience(self) -> float:
        """Seconds after which cancelling has surely ended every task."""
        settings = self.settings
        return self.grace + settings.kill_timeout + settings.stack_timeout + settings.signal_seconds

    def stop_if_idle(self) -> None:
        """Unless it is inside `async with`. The next `spawn` on its runtime starts another."""
        with self.lock:
            if self.is_open and self.idle() and not self.pinned:
                self.stop_soon()

    def release(self) -> None:
        """Stop as soon as it is idle: nobody can spawn on it any more."""
        self._released = True
        if self.driver is None:
            self.stop()

    def stop(self, verdict: Verdict | None = None, *, wait: bool = False) -> None:
        """Stop the backend, and end the tasks that are left. Without `wait`, `ended` tells when."""
        with self.lock:
            if self.stopped:
                return
            self.stopped = True
            self._leave_loop()
        self._guard.close()
        self._dispatcher.close()
        self.table.live.update(self.arriving)
        self.arriving.clear()
        try:
            # A backend that is still starting is stopped when it has started.
            self.starting.add_done_callback(lambda _: self._begin_to_stop_backend())
            if wait or self.table.live:  # a task is not over while its processes may be running
                self.ended.result(self.settings.close_timeout)
        except TimeoutError:
            logger.error("The backend did not stop within %g s", self.settings.close_timeout)
        finally:
            self.table.end_all(verdict)
            self._on_stop()
            for flag in list(self._conditions):
                flag.set()
            self._other_loops.wake()

    def join_threads(self) -> None:
        """Once the backend has stopped, wait the moment that it takes its two threads to end."""
        if self.ended.done():
            self.starting.thread.join()  # first, since it may be what begins the other
            if self._stopping is not None:
                self._stopping.join()

    def _begin_to_stop_backend(self) -> None:
        try:
            self._stopping = in_thread("stop", self._stop_backend).thread
        except RuntimeError:  # the interpreter is exiting, or out of threads
            self._stop_backend()

    def _stop_backend(self) -> None:
        try:
            self.actors.backend.stop()
        except Exception:
            logger.exception("%s failed to stop", type(self.actors.backend).__name__)
        finally:
            self._reactor.close()
            self.ended.set_result(None)

    def _undo_admission(self, task: TaskActor) -> None:
        """End a task whose admission was cut short at any point. Nobody got its handle."""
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
        self._last_burst = now
        self._admitted_since_turn = 0
        turn = self.settings.turn_seconds
        if now - last < _TURNS_IN_A_BURST * turn and self.driver and self.driver.library == "asyncio":
            # In an empty context, since the turn serves every task and not only this caller's.
            contextvars.Context().run(self._advance, 0, now + _TURNS_AFTER_A_BURST * turn)
            if self._dispatcher.has_mail:
                self._wake()

    def _report(self, fact: object) -> None:
        self.call(lambda: self.monitor.tell(fact))

    def _in_drivers_thread(self, callback: Callable[[], None]) -> None:
        with self.lock:
            if self.driver is None or not self.driver.running or self.driver.thread == threading.get_ident():
                callback()
            else:  # deferred, since stopping must not close the reactor in the middle of its poll
                self.call(partial(self._reactor.defer, callback))

    def _admit_arrivals(self) -> None:
        for task in list(self.arriving.values()):
            self.table.live[task.job.id] = task  # first, so that no other thread finds it in neither
            del self.arriving[task.job.id]
            self.table.admit(task)

    def _cancel_all(self, spared: Container[int] = ()) -> None:
        if not self.stopped:
            self._admit_arrivals()
            self.table.cancel_all(spared=spared)

    def _wake(self) -> None:
        if not self._in_turn and self.driver is not None:
            self.driver.wake()

    def _turn(self, readable: bool) -> None:
        driver = self.driver
        if driver is None:
            return
        self._advance(0 if readable else None)
        if self.stopped:
            return
        if self._dispatcher.has_mail:
            driver.wake()
        elif not (self.pinned or self.table.live):
            self._rest()

    def _advance(self, timeout: float | None, until: float | None = None) -> None:
        """Deliver messages, and wait up to `timeout` for I/O. With None, do not even look for any."""
        dispatcher, reactor = self._dispatcher, self._reactor
        until = until or time.monotonic() + self.settings.turn_seconds
        self._in_turn = True
        self._admitted_since_turn = 0
        try:
            if dispatcher.has_mail:
                dispatcher.deliver(until)
                reactor.run_deferred()
                if timeout is not None:
                    timeout = 0  # the caller may be waiting for what has just been delivered
            # More is read only when the actors have caught up, so a flood of output waits in its pipe.
            if timeout is not None and not dispatcher.has_mail:
                reactor.poll(timeout)
                dispatcher.deliver(until)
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
        """A bug in an actor must not leave tasks RUNNING for ever, so they all fail with it."""
        logger.error("The runtime failed, and its tasks with it", exc_info=error)
        failure = Failure(FailureKind.LOST, "", type_name=type(error).__name__)
        self.stop(Verdict.of(with_error(failure, text_of(error), "The runtime failed, not the task")))

    def _rest(self) -> None:
        """Leave the loop, since there is nothing to do."""
        with self.lock:
            if self._reactor.has_calls:
                return  # such as a task from another thread
            self._leave_loop()
            self._other_loops.wake()
        if self._released:
            self.stop()

    def _leave_loop(self) -> None:
        driver, self.driver = self.driver, None
        if driver is not None:
            driver.stop()

    def on_loop_end(self) -> None:
        """Cancel what is left, synchronously, since nothing can be awaited any more.

        The tasks of other loops that still run are spared, and one of those loops takes over.
        """
        if self.stopped:
            return
        with self.lock:
            self._leave_loop()
            spared = set() if self.cancelling or self.pinned else self._other_loops.tasks()
            live = self.table.live.keys()
            try:
                if not self.cancelling:  # else this is a second interruption, which skips the grace
                    self._cancel_and_wait(spared)
            finally:
                some_did_not_end = not live <= spared
                if some_did_not_end or self.pinned or (self._released and not live):
                    self.stop(wait=True)
                self._other_loops.wake()

    def _cancel_and_wait(self, spared: set[int]) -> None:
        self._advance(0)  # a task that has just ended keeps its outcome
        self._cancel_all(spared)
        until = time.monotonic() + self.patience
        while not (self.table.live.keys() <= spared or self.stopped):
            if (left := until - time.monotonic()) <= 0:
                return
            self._advance(left)
