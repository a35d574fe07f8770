"""Calling into a backend so that neither its exceptions nor its blocking can hang a task.

An exception becomes a fact about the task or host that the request was for. A backend that may block gets
its requests on one thread, in order, so that its author needs no locks in the usual case. If a call takes
longer than `Settings.call_timeout`, that thread is left behind and a new one takes the other requests. Only
then can a signal overtake its launch, so such signals are held until the launch has returned.
"""

import logging
import queue
import threading
import time
from collections.abc import Sequence
from typing import Any

from callsheet._model.facts import HostLost, LaunchFailed, Lost
from callsheet._model.requests import Abandon, Inspect, Launch, Signal
from callsheet.actors.actor import Actor
from callsheet.backends.base import Backend

logger = logging.getLogger("callsheet")


class BackendGuard(Actor):
    """Takes the backend's messages, and passes them on directly or by way of a thread."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._check_due = False
        self._lock = threading.Lock()  # for all that follows
        self._thread: threading.Thread | None = None
        self._not_begun = 0  # how many requests wait for the thread
        self._call_began: float | None = None
        self._launching: dict[int, list[Signal | Inspect]] = {}
        """For each `on_launch` that has not returned, the requests that must not overtake it."""

    def receive(self, message: Any) -> None:
        self._receive_batch((message,))

    def _receive_batch(self, messages: Sequence[Any]) -> None:
        if not self._backend.blocking:
            self._call(messages)
            return
        with self._lock:
            self._not_begun += len(messages)
            for message in messages:
                self._requests.put(message)
            if self._thread is None:
                self._start_thread()
        if not self._check_due:
            self._plan_check(self._backend.settings.call_timeout)

    def close(self) -> None:
        with self._lock:
            self._thread = self._call_began = None
        self._requests.put(None)

    def _call(self, messages: Sequence[Any]) -> None:
        receive = self._backend.receive
        for message in messages:
            try:
                receive(message)
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt) and not self._backend.blocking:
                    raise  # the user's own, since this is the application's thread
                self._blame_backend(message, error)

    def _blame_backend(self, message: Any, error: BaseException) -> None:
        report, name = self._backend.report, type(self._backend).__name__
        if isinstance(message, Launch):
            report(LaunchFailed(message.attempt, None, BackendError(name, error)))
            report(Lost(message.attempt, error))  # for ranks that it did start, and may now never report on
        elif isinstance(message, Signal):
            report(Lost(message.attempt, error))
        elif isinstance(message, Abandon):
            report(HostLost(message.host, f"{name} could not bring it back: {error!r}"))
        if not isinstance(message, Launch):  # its task may have ended already, or not depend on the answer
            logger.error("%s failed to handle %s", name, type(message).__name__, exc_info=error)

    def _start_thread(self) -> None:
        self._call_began = None
        self._thread = threading.Thread(target=self._serve, name="callsheet-backend", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        """Handle requests until the guard closes, or has given this thread up for another."""
        me = threading.current_thread()
        while (message := self._requests.get()) is not None and self._thread is me:
            if self._begin(message):
                self._call([message])
                while isinstance(message, Launch) and (held := self._next_held(message.attempt)):
                    self._call([held])
            with self._lock:
                if self._thread is not me:
                    return
                self._call_began = None

    def _begin(self, message: Any) -> bool:
        """Return whether to make the call now. If not, it is held for the thread that is in its launch."""
        with self._lock:
            self._not_begun -= 1
            if isinstance(message, Signal | Inspect) and message.attempt in self._launching:
                self._launching[message.attempt].append(message)
                return False
            if isinstance(message, Launch):
                self._launching[message.attempt] = []
            self._call_began = time.monotonic()
            return True

    def _next_held(self, launch_id: int) -> Signal | Inspect | None:
        with self._lock:
            if self._launching[launch_id]:
                return self._launching[launch_id].pop(0)
            del self._launching[launch_id]
            return None

    def _plan_check(self, seconds: float) -> None:
        self._check_due = True
        self._backend._reactor.after(seconds, self._check)

    def _check(self) -> None:
        """Leave a thread that is stuck in one call behind, so that the other requests get through."""
        self._check_due = False
        limit = self._backend.settings.call_timeout
        with self._lock:
            spent = 0.0 if self._call_began is None else time.monotonic() - self._call_began
            if spent >= limit:
                self._start_thread()
                spent = 0.0
            if self._not_begun or self._call_began is not None:
                self._plan_check(limit - spent)


class BackendError(Exception):
    """A backend's exception, worded so that nobody takes it for the task's."""

    def __init__(self, name: str, error: BaseException) -> None:
        super().__init__(f"the backend {name} failed, not the task: {type(error).__name__}: {error}")
        self.__cause__ = error
