"""Running the runtime's coroutines in a thread that may block, which is all that `callsheet.sync` adds.

Those coroutines wait only through `Flag`, `checkpoint` and `move_on_after` in `loops.py`. Inside `run`, these
block the thread instead of suspending. So the coroutine runs to its end in one step, in the caller's own
thread, and Ctrl-C is raised in it as in any other code.
"""

import math
import sys
import threading
import time
from collections.abc import Awaitable, Generator, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


class _Expired(BaseException):
    """Unwinds a wait up to its `move_on_after`."""


class Call:
    """One call of `run`."""

    __slots__ = ("deadline", "is_waiting", "loop")

    def __init__(self) -> None:
        self.deadline = math.inf
        self.is_waiting = False
        """After an interruption: whether that came in a wait, and so cut no work short."""
        self.loop = asyncio_loop() or trio_token()

    def new_event(self) -> "Event":
        return Event()


class _Thread(threading.local):
    call: Call | None = None
    serves_runtime = False
    """Whether it is a runtime's own thread, on which every wait for a task depends."""


this_thread = _Thread()


def asyncio_loop() -> Any:
    asyncio = sys.modules.get("asyncio")
    return asyncio and asyncio._get_running_loop()


def trio_token() -> Any:
    try:
        return sys.modules["trio"].lowlevel.current_trio_token()
    except (KeyError, RuntimeError):
        return None


def is_blocking() -> bool:
    # The user's code in between, such as the source of a map, may have started a loop of its own.
    call = this_thread.call
    return call is not None and call.loop is (asyncio_loop() or trio_token())


def run(awaitable: Awaitable[T], call: Call | None = None) -> T:
    outer = this_thread.call
    try:
        this_thread.call = call or Call()
        next(awaitable.__await__())
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    finally:
        this_thread.call = outer
    raise AssertionError(f"{awaitable!r} waits for something that needs an event loop.")


@contextmanager
def move_on_after(seconds: float | None) -> Iterator[None]:
    """These do not nest."""
    call = this_thread.call
    assert call is not None
    call.deadline = math.inf if seconds is None else time.monotonic() + seconds
    try:
        yield
    except _Expired:
        return
    finally:
        call.deadline = math.inf


class Event:
    """An event for one wait. Awaiting it blocks the thread."""

    __slots__ = ("_unset",)

    def __init__(self) -> None:
        self._unset = threading.Lock()
        self._unset.acquire()

    def set(self) -> None:
        try:
            self._unset.release()
        except RuntimeError:
            return  # it was set already

    def __await__(self) -> Generator[Any, None, None]:
        refuse_runtimes_thread()
        call = this_thread.call
        assert call is not None
        seconds = min(max(call.deadline - time.monotonic(), 0), threading.TIMEOUT_MAX)
        call.is_waiting = True
        was_set = self._unset.acquire(timeout=-1 if call.deadline == math.inf else seconds)
        call.is_waiting = False
        if not was_set:
            raise _Expired
        yield from ()


def refuse_runtimes_thread() -> None:
    if this_thread.serves_runtime:
        raise RuntimeError(
            "This is the runtime's own thread, as in an observer, so waiting here would never end. "
            "Hand the work to another thread."
        )
