"""Closing observers: the last first, each once, and each only when the one after it has finished.

There are two ways to wait, because a runtime may be closed by `aclose`, which must not block the loop, or by
the end of its loop, the garbage collector or the interpreter's exit, where nothing can be awaited. The second
way goes on from wherever the first was interrupted.
"""

import logging
from concurrent.futures import Future, wait
from typing import NamedTuple

import anyio

from callsheet._engine.loops import finished
from callsheet.actors.observer import EXIT_REQUESTS, Observer, own_method

logger = logging.getLogger("callsheet")


class _Closing(NamedTuple):
    observer: Observer
    future: Future[None]


class OpenObservers:
    def __init__(self, observers: list[Observer], timeout: float) -> None:
        self.observers = observers
        self._timeout = timeout
        self._closing: _Closing | None = None  # shared, so that two callers wait for the same one

    async def aclose(self) -> None:
        while closing := self._next_to_wait_for():
            try:
                with anyio.move_on_after(self._timeout):
                    await finished(closing.future)
            finally:
                self._stop_waiting(closing)

    def close(self) -> None:
        while closing := self._next_to_wait_for():
            try:
                wait([closing.future], self._timeout)
            finally:
                self._stop_waiting(closing)

    def _next_to_wait_for(self) -> _Closing | None:
        while self._closing is None and self.observers:
            observer = self.observers.pop()
            if (future := _call_close(observer)) is not None:
                self._closing = _Closing(observer, future)
        return self._closing

    def _stop_waiting(self, closing: _Closing) -> None:
        if self._closing is not closing:
            return
        self._closing = None
        observer, future = closing
        if not future.done():
            logger.error("%r has not finished closing, and what it writes may stay incomplete.", observer)
        elif not future.cancelled() and (error := future.exception()) is not None:
            _log_error(observer, error)


def _call_close(observer: Observer) -> Future[None] | None:
    try:
        close = own_method(observer, "close")
        future = None if close is None else close()
        if future is not None and not isinstance(future, Future):
            raise TypeError(f"it must return None or a concurrent.futures.Future, not {future!r}")
    except EXIT_REQUESTS:
        raise
    except BaseException as error:
        _log_error(observer, error)
        return None
    return future


def _log_error(observer: Observer, error: BaseException) -> None:
    logger.error("The observer %s.close() failed", type(observer).__qualname__, exc_info=error)
