"""Making a call that may block, without holding up the event loop or the interpreter's exit.

A pool of threads will not do: a call that never returns would keep its place, and be waited for at exit.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_thread(name: str, call: Callable[[], T]) -> Future[T]:
    """Run a call on a daemon thread, so that the interpreter can exit even if it never returns."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=f"callsheet-{name}", daemon=True).start()
    return future
