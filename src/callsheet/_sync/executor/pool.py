"""An executor's runtime, on a loop in a thread of its own. It outlives the executor until its calls end."""

import asyncio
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
from typing import Any

from callsheet._engine.engine import Engine
from callsheet._model.resources import Host
from callsheet._runtime.runtime import Runtime
from callsheet._runtime.snapshots.pooled import Initializer, PoolSnapshots
from callsheet._runtime.snapshots.tasks import Snapshots
from callsheet._runtime.spawner import Spawner
from callsheet._sync.executor.futures import CancelUnstarted, TaskFuture, cancel_together
from callsheet.actors.task import TaskActor
from callsheet.backends.local import LocalBackend
from callsheet.backends.node.worker.initializer import InitializerFailed
from callsheet.statemachine.lifecycle import State

_open: set["Pool"] = set()
_exiting = False


class PoolRuntime(Runtime):
    workers: int | None = None
    """Cores over all hosts, where `Runtime(cores=)` is per host."""

    def _hosts_of(self, engine: Engine, wait: float) -> list[Host]:
        hosts = super()._hosts_of(engine, wait)
        if self.workers is None:
            return hosts
        each, spare = divmod(self.workers, len(hosts))
        shares = [host._replace(cores=each + (index < spare)) for index, host in enumerate(hosts)]
        return [host for host in shares if host.cores]


class Pool:
    """Nothing starts before the first call. Done callbacks get a second thread, so that one that is slow,
    or waits for another future, holds up neither results nor deadlines."""

    def __init__(self, runtime: Runtime, initializer: Initializer | None) -> None:
        self._runtime = runtime
        self._initializer = initializer
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._closed = self._interrupted = False
        self._broken: str | None = None
        self._futures: dict[int, TaskFuture] = {}
        self._newest: list[TaskFuture] = []
        self._questions: set[threading.Event] = set()
        self._callbacks: SimpleQueue[tuple[Callable[[Any], object], Future[Any]] | None] = SimpleQueue()
        self._spawner: Spawner | None = None
        self._started: Future[Spawner] = Future()
        self._closing: Future[None] = Future()
        self._stopped = threading.Event()
        self._host = threading.Thread(target=self._serve, name="callsheet-executor", daemon=True)
        self._caller = threading.Thread(target=self._run_callbacks, name="callsheet-callbacks", daemon=True)
        self._called_back = threading.Event()

    # Any thread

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

    def close(self) -> None:
        if self._pid == os.getpid():
            with self._lock:
                if not self._closed:
                    self._closed = True
                    self._closing.set_result(None)

    def join(self) -> None:
        if self._host.ident is None or self._pid != os.getpid():
            return
        in_callback = threading.current_thread() is self._caller
        ended = self._stopped if in_callback else self._called_back
        try:
            ended.wait()  # not Thread.join, which Ctrl-C leaves believing that the thread has ended
        except KeyboardInterrupt:
            self.interrupt()
            try:
                self._stopped.wait()
            except KeyboardInterrupt:
                self.interrupt()
            raise
        self._host.join()
        if not in_callback:
            self._caller.join()

    def interrupt(self) -> None:
        """Cancel every call, running or not. The second time, skip the grace."""
        self.close()
        if self._spawner is not None and self._pid == os.getpid():
            engine = self._spawner.engine
            engine.call(partial(engine.table.cancel_all, 0 if self._interrupted else None))
            self._interrupted = True

    def cancel_unstarted(self) -> None:
        if self._pid == os.getpid():
            cancel_together(self, list(self._futures.values()))

    def withdraw(self, futures: list[TaskFuture], answered: Callable[[], None]) -> None:
        if self._spawner is None or not futures or self._pid != os.getpid():
            answered()
        else:
            self._spawner.engine.call(partial(self._ask, self._spawner.engine, futures, answered))

    def withdraw_and_wait(self, futures: list[TaskFuture]) -> None:
        question = threading.Event()
        self._questions.add(question)
        try:
            self.withdraw(futures, question.set)
            if not self._stopped.is_set():
                question.wait(self._runtime._settings.call_timeout)
        finally:
            self._questions.discard(question)

    def call_back(self, callback: Callable[[Any], object], future: Future[Any]) -> None:
        if threading.current_thread() is self._host:
            self._callbacks.put((callback, future))
        else:
            callback(future)

    def _start(self) -> Spawner:
        if self._host.ident is None:
            local = isinstance(self._runtime._backend, LocalBackend)
            self._snapshots = PoolSnapshots(self._runtime._settings, self._initializer, local)
            self._initializer = None
            _open.add(self)
            self._caller.start()
            self._host.start()
        self._spawner = self._started.result()
        return self._spawner

    def _make_future(self, task: TaskActor) -> None:
        future = self._futures[task.job.id] = TaskFuture(self, task)
        self._newest.append(future)

    # The runtime's thread

    def _serve(self) -> None:
        try:
            asyncio.run(self._host_runtime())
        except BaseException as error:
            if self._started.done():
                raise
            self._started.set_exception(error)
        finally:
            del self._snapshots
            if self._spawner is not None:
                self._spawner.snapshots = Snapshots(
                    self._runtime._settings
                )  # lets go of the initializer's arguments
            self._stopped.set()
            for question in list(self._questions):
                question.set()
            self._callbacks.put(None)

    async def _host_runtime(self) -> None:
        async with self._runtime:
            spawner = self._runtime._ready()
            spawner.snapshots = self._snapshots
            spawner.on_spawn += (self._make_future,)
            spawner.engine.table.observers += (self._observe,)
            spawner.engine.table.on_failed = None  # a future holds its failure, and logs nothing
            self._started.set_result(spawner)
            await asyncio.wrap_future(self._closing)

    def _observe(self, task: TaskActor) -> None:
        state = task.state
        if state is State.RUNNING:
            self._futures[task.job.id]._start()
        elif state is not State.NEW:
            broken = None
            if state is State.FAILED and (complaint := _initializer_failure(task)):
                if self._broken is None:
                    task.table.cancel_all()
                broken = self._broken = (
                    f"The initializer failed, so the executor cannot be used:\n{complaint}"
                )
            elif state is State.CANCELED:
                broken = self._broken
            self._futures.pop(task.job.id)._end(task, BrokenProcessPool(broken) if broken else None)

    def _ask(self, engine: Engine, futures: list[TaskFuture], answered: Callable[[], None]) -> None:
        # Newest first, so that none moves up into a place that an older one has just left.
        tasks = [engine.table.live.get(future._id) for future in reversed(futures)]
        unstarted = [task.job.id for task in tasks if task is not None and task.state is State.NEW]
        engine.submitter.tell(CancelUnstarted(unstarted, self._note_withdrawn, answered))

    def _note_withdrawn(self, task: int) -> None:
        future = self._futures[task]
        with future._condition:
            future._withdrawn = not future._notified

    # The callbacks' thread

    def _run_callbacks(self) -> None:
        while call := self._callbacks.get():
            try:
                call[0](call[1])
            except BaseException:
                logging.getLogger("concurrent.futures").exception(
                    "exception calling callback for %r", call[1]
                )
            del call  # or its value would be kept while waiting for the next
        _open.discard(self)
        self._called_back.set()


def _initializer_failure(task: TaskActor) -> str | None:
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
        pool.interrupt() if interrupted else pool.close()
    for pool in pools:
        pool.join()


# Before `atexit` handlers, which may remove what the calls need. The standard executors use the same hook.
threading._register_atexit(_finish_calls)  # type: ignore[attr-defined]
