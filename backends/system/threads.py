"""Making a call that may block, without holding up the event loop or the interpreter's exit.

A pool of threads will not do: a call that never returns would keep its place, and be waited for at exit.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


class ThreadCall(Future[T]):
    thread: threading.Thread
    """It ends a moment after the call has."""


def in_thread(name: str, call: Callable[[], T]) -> ThreadCall[T]:
    """Run a call on a daemon thread, so that the interpreter can exit even if it never returns."""
    future: ThreadCall[T] = ThreadCall()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    future.thread = threading.Thread(target=run, name=f"callsheet-{name}", daemon=True)
    future.thread.start()
    return future
