"""An executor's runtime and its futures. They outlive the executor until its calls end."""

import itertools
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, cast

from callsheet._engine.engine import Engine
from callsheet._model.resources import Host
from callsheet._runtime.runtime import Runtime
from callsheet._runtime.snapshots.pooled import Initializer, PoolSnapshots
from callsheet._runtime.snapshots.tasks import Snapshots
from callsheet._runtime.spawner import Spawner
from callsheet._sync.executor.futures import TaskFuture, cancel_together
from callsheet._sync.executor.withdrawing import CancelUnstarted, UnstartedCanceled
from callsheet._sync.loop_thread import Ending, LoopThread, wait_interruptibly
from callsheet.actors.actor import Actor
from callsheet.actors.messages import Cancel
from callsheet.actors.observer import Observer
from callsheet.actors.view import TaskDetails, TaskView
from callsheet.backends.node.worker.initializer import InitializerFailed
from callsheet.statemachine.lifecycle import State

_UNAWAITED = 0  # the number of every question for whose answer nobody waits
_open: set["Pool"] = set()
_exiting = False


class PoolRuntime(Runtime):
    workers: int | None = None
    """Cores over all hosts, where `Runtime(cores=)` is per host."""
    snapshots: Snapshots | None = None
    """Made beforehand in the caller's thread, which then gets any error in pickling the initializer."""
    _logs_unseen_failures = False  # a future holds its failure, and logs nothing

    def _make_snapshots(self) -> Snapshots:
        assert self.snapshots is not None
        return self.snapshots

    def _hosts_of(self, engine: Engine, wait: float) -> list[Host]:
        hosts = super()._hosts_of(engine, wait)
        if engine.elastic:  # nobody can tell over how many hosts they would have to be shared
            engine.most_cores = self.workers
        if self.workers is None or engine.elastic:
            return hosts
        each, spare = divmod(self.workers, len(hosts))
        shares = [host._replace(cores=each + (index < spare)) for index, host in enumerate(hosts)]
        return [host for host in shares if host.cores]


class _Canceler(Actor):
    """Takes the submitter's answers to `CancelUnstarted`, and wakes the threads that wait for them."""

    def __init__(self, futures: dict[int, TaskFuture]) -> None:
        self._futures = futures
        self.waiting: dict[int, threading.Event] = {}
        """By question."""

    def on_unstarted_canceled(self, message: UnstartedCanceled) -> None:
        for task in message.tasks:
            if (future := self._futures.get(task)) is not None:  # else it has heard from the task itself
                future._note_withdrawn()
        if (answered := self.waiting.get(message.question)) is not None:
            answered.set()


class Pool(Observer):
    """Observes its runtime, to give each task a future and move that on.

    Nothing starts before the first call. Done callbacks get a second thread, so that one that is slow, or
    waits for another future, holds up neither results nor deadlines.
    """

    def __init__(self, runtime: PoolRuntime, initializer: Initializer | None) -> None:
        self._runtime = runtime
        self._initializer = initializer
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._closed = self._interrupted = False
        self._broken: str | None = None
        self._ended_for: str | None = None
        self._futures: dict[int, TaskFuture] = {}
        self._newest: list[TaskFuture] = []
        self._canceler = _Canceler(self._futures)
        self._questions = itertools.count(_UNAWAITED + 1)
        self._callbacks: SimpleQueue[tuple[Callable[[Any], object], Future[Any]] | None] = SimpleQueue()
        self._spawner: Spawner | None = None
        self._loop = LoopThread(runtime, "callsheet-executor", self._on_open, self._on_end)
        self._stopped = threading.Event()
        self._callback_thread = threading.Thread(
            target=self._run_callbacks, name="callsheet-callbacks", daemon=True
        )
        self._called_back = threading.Event()

    # Any thread

    @property
    def is_usable(self) -> bool:
        return not (
            self._closed
            or self._broken
            or self._stopped.is_set()
            or (self._spawner and self._spawner.engine.stopped)
        )

    @contextmanager
    def accepting(self) -> Iterator[Spawner]:
        """Give the spawner, and keep the pool from closing meanwhile."""
        if self._pid != os.getpid():
            raise RuntimeError("This executor belongs to the process that this one was forked from.")
        with self._lock:
            if self._broken:
                raise BrokenProcessPool(self._broken)
            if _exiting:
                raise RuntimeError("cannot schedule new futures after interpreter shutdown")
            if self._closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            spawner = self._spawner or self._start()
            if spawner.engine.stopped:
                raise BrokenProcessPool("The executor's runtime failed. Make a new Executor().")
            yield spawner

    def take_newest(self) -> TaskFuture:
        """Return the future of the task just spawned, within the same `accepting`."""
        return self._newest.pop()

    def stop_accepting(self) -> None:
        """Have the runtime close once the calls that it has taken have ended."""
        if self._pid == os.getpid():
            with self._lock:
                self._closed = True
                self._loop.end(Ending.FINISH)

    def join(self) -> None:
        if self._loop.thread.ident is None or self._pid != os.getpid():
            return
        in_callback = threading.current_thread() is self._callback_thread
        ended = self._stopped if in_callback else self._called_back
        try:
            wait_interruptibly(ended)  # not Thread.join, which Ctrl-C leaves believing that it has ended
        except KeyboardInterrupt:
            try:
                self.interrupt()
                wait_interruptibly(self._stopped)
            except KeyboardInterrupt:
                self.interrupt()
            raise
        self._loop.thread.join()
        if not in_callback:
            self._callback_thread.join()

    def interrupt(self) -> None:
        """Cancel every call, running or not. The second time, skip the grace."""
        self.stop_accepting()
        if self._spawner is not None and self._pid == os.getpid():
            engine = self._spawner.engine
            grace = 0 if self._interrupted else None
            self._interrupted = True  # first, since the second Ctrl-C may come before `call` returns
            engine.call(partial(engine.table.cancel_all, grace))

    def end_calls(self, grace: float | None, reason: str) -> None:
        """End every call, without waiting. Those that had started raise `BrokenProcessPool`."""
        with self._lock:
            if self._closed and not self._loop.is_running:
                return
            self._ended_for = self._ended_for or reason
            self.stop_accepting()
        if self._spawner is not None and self._pid == os.getpid():
            engine = self._spawner.engine
            engine.call(partial(engine.table.cancel_all, grace))

    def stop_call(self, task_id: int) -> None:
        if self._spawner is not None:
            self._spawner.engine.tell_task(Cancel(task_id))

    def cancel_unstarted(self) -> None:
        if self._pid == os.getpid():
            cancel_together(self, list(self._futures.values()))

    def withdraw(self, futures: list[TaskFuture], question: int = _UNAWAITED) -> bool:
        """Ask for those of the calls back that have not started. Return whether an answer will come."""
        if self._spawner is None or not futures or self._pid != os.getpid():
            return False
        self._spawner.engine.call(partial(self._ask, self._spawner.engine, futures, question))
        return True

    def withdraw_and_wait(self, futures: list[TaskFuture]) -> None:
        question = next(self._questions)
        answered = self._canceler.waiting[question] = threading.Event()
        try:
            if self.withdraw(futures, question) and not self._stopped.is_set():
                self._wait_for(answered)
        finally:
            del self._canceler.waiting[question]

    def _wait_for(self, answered: threading.Event) -> None:
        answered.wait(self._runtime._settings.call_timeout)

    def call_back(self, callback: Callable[[Any], object], future: Future[Any]) -> None:
        if threading.current_thread() is self._loop.thread:
            self._callbacks.put((callback, future))
        else:
            callback(future)

    def _start(self) -> Spawner:
        if self._loop.thread.ident is None:
            local = self._runtime._is_local
            self._runtime.snapshots = PoolSnapshots(self._runtime._settings, self._initializer, local)
            self._initializer = None
            _open.add(self)
            self._runtime._observing.add(self)
            self._callback_thread.start()
            self._loop.start()
        self._spawner = self._loop.opened.result()
        return self._spawner

    def spawned(self, task: TaskView) -> None:
        """Make the future now, since the runtime's thread may end the task before `spawn` returns."""
        future = self._futures[task.id] = TaskFuture(self, task.id)
        self._newest.append(future)

    # The runtime's thread

    def _on_open(self, spawner: Spawner) -> None:
        self._canceler_address = spawner.engine.add_actor(self._canceler)

    def _on_end(self) -> None:
        # Both let go of the initializer's arguments, which may be large.
        self._runtime.snapshots = None
        if self._spawner is not None:
            self._spawner.snapshots = Snapshots(self._runtime._settings)
        self._stopped.set()
        for answered in list(self._canceler.waiting.values()):
            answered.set()
        self._callbacks.put(None)

    def changed(self, view: TaskView) -> None:
        state = view.state
        if state is State.RUNNING:
            self._futures[view.id]._start()
        elif state is not State.NEW:
            task = cast(TaskDetails, view)
            self._futures.pop(task.id)._end(task, None if state is State.DONE else self._breakage(task))

    def _breakage(self, task: TaskDetails) -> BrokenProcessPool | None:
        """Return what to raise in place of a call's own outcome, if the initializer is to blame for it."""
        if task.state is State.CANCELED:
            reason = self._broken or (task.began is not None and self._ended_for)
            return BrokenProcessPool(reason) if reason else None
        if (complaint := _initializer_failure(task)) is None:
            return None
        if self._broken is None:  # as in the standard pool, every other call ends too
            self._loop.opened.result().engine.table.cancel_all()
        self._broken = f"The initializer failed, so the executor cannot be used:\n{complaint}"
        return BrokenProcessPool(self._broken)

    def _ask(self, engine: Engine, futures: list[TaskFuture], question: int) -> None:
        # Newest first, so that none moves up into a place that an older one has just left.
        tasks = [engine.table.live.get(future._id) for future in reversed(futures)]
        unstarted = [task.id for task in tasks if task is not None and task.state is State.NEW]
        engine.submitter.tell(CancelUnstarted(unstarted, self._canceler_address, question))

    # The callbacks' thread

    def _run_callbacks(self) -> None:
        while call := self._callbacks.get():
            callback, future = call
            try:
                callback(future)
            except BaseException:  # in the standard futures' words
                logging.getLogger("concurrent.futures").exception("exception calling callback for %r", future)
            del call, callback, future  # or its value would be kept while waiting for the next
        _open.discard(self)
        self._called_back.set()


def _initializer_failure(task: TaskDetails) -> str | None:
    for packed in task.verdict.errors.values() if task.verdict else ():
        if packed.links[0].type_name == InitializerFailed.__name__:
            return packed.links[0].message
    return None


def _finish_calls() -> None:
    """Wait for what is pending, as the standard executors do, unless the script ended in Ctrl-C."""
    global _exiting
    _exiting = True
    interactive = hasattr(sys, "ps1")  # where the last error may be long past
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not interactive
    pools = list(_open)
    for pool in pools:
        if interrupted:
            pool.interrupt()
        else:
            pool.stop_accepting()
    for pool in pools:
        pool.join()


# Before `atexit` handlers, which may remove what the calls need. The standard executors use the same hook.
threading._register_atexit(_finish_calls)  # type: ignore[attr-defined]
