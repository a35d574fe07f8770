"""Giving each check a deadline, and a failure that names the rule which the backend broke."""

import functools
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import anyio
import pytest

# Test runners use SIGALRM, and checks pass SIGUSR1 and SIGUSR2 on. Nothing else takes this one.
_WAKING_SIGNAL = signal.SIGRTMAX - 1


def with_deadline(check: Callable[..., Awaitable[None]]) -> Callable[..., Awaitable[None]]:
    """A check's name is its rule."""
    rule = check.__name__.removeprefix("test_").replace("_", " ")

    @functools.wraps(check)
    async def checked(self: Any, *args: Any, **fixtures: Any) -> None:
        __tracebackhide__ = True
        broken = f"The backend breaks the rule: {rule}"
        try:
            with anyio.move_on_after(self.check_seconds) as scope:
                await check(self, *args, **fixtures)
        except (Exception, pytest.fail.Exception) as error:
            raise AssertionError(f"{broken}. {type(error).__name__}: {error}") from error
        if scope.cancel_called:
            raise AssertionError(f"{broken}. The check was still waiting after {self.check_seconds:g} s.")

    return checked


@contextmanager
def interrupting_after(seconds: float) -> Iterator[None]:
    """A backend that blocks the event loop keeps the deadline above from acting. A signal gets through."""
    if threading.current_thread() is not threading.main_thread():  # only that one can take a signal
        yield
        return

    def interrupt(*_: object) -> None:
        raise TimeoutError(f"The check was interrupted after {seconds:g} s.")

    def watch() -> None:
        while not is_over.wait(seconds):
            signal.pthread_kill(main, _WAKING_SIGNAL)

    is_over, main = threading.Event(), threading.get_ident()
    watcher = threading.Thread(target=watch, name="conformance-deadline", daemon=True)
    earlier = signal.signal(_WAKING_SIGNAL, interrupt)
    watcher.start()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()
        signal.signal(_WAKING_SIGNAL, earlier)
