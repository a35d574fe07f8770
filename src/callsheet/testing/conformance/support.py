"""Fixtures and helpers that the checks share.

A check waits for an event and not for a time, so that it holds on a slow machine. A task prints a line to say
that it is running (`lines`), and waits at a `Gate`, or sleeps `FOREVER`, until the check lets it go.

The checks define their tasks' functions inside themselves. Such a function travels by value, so a worker does
not have to import these modules, and pytest with them.
"""

import os
import sys
import textwrap
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import psutil
import pytest

from callsheet import Handle, Runtime, State, TaskFailed
from callsheet.backends import Backend
from callsheet.testing.conformance.deadlines import interrupting_after, with_deadline

F = TypeVar("F", bound=Callable[..., Any])
FOREVER = 3600


def needs(*features: str) -> Callable[[F], F]:
    """Skip a check on a backend that does not declare all of these features."""

    def mark(check: F) -> F:
        check.features = frozenset(features)  # type: ignore[attr-defined]
        return check

    return mark


class Gate:
    """Something for a task to wait at until the test opens it. It stays open."""

    def __init__(self, path: Path) -> None:
        os.mkfifo(path)
        self.path = str(path)
        # With this end open, a task's `open` does not block, and bytes wait in the pipe for a late task.
        self._fd = os.open(path, os.O_RDWR)

    @property
    def wait(self) -> Callable[[], object]:
        """A function for tasks, which does not make them import this module."""
        path = self.path
        return lambda: os.read(os.open(path, os.O_RDONLY), 1)

    def open(self, waiters: int = 64) -> None:
        os.write(self._fd, b"\n" * waiters)  # each reads one byte, or in a shell one line

    def close(self) -> None:
        os.close(self._fd)


@pytest.mark.anyio
class Checks:
    """The base of every group of checks."""

    check_seconds = 300.0
    """How long one check may take. A subclass may change it."""

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith(f"{__package__}."):  # a user's own tests are left as they are
            for name, check in list(vars(cls).items()):
                if name.startswith("test_"):
                    setattr(cls, name, with_deadline(check))

    def make_backend(self) -> Backend:
        """Return a new instance of the backend to check."""
        raise NotImplementedError

    @pytest.fixture
    def anyio_backend(self) -> Any:
        """Override this fixture to run the checks on other event loops."""
        return "asyncio"

    @pytest.fixture(autouse=True)
    def _skip_what_is_not_declared(self, request: pytest.FixtureRequest) -> None:
        needed: set[str] = set(getattr(request.function, "features", ()))
        if missing := needed - self.make_backend().features:
            pytest.skip(f"the backend does not declare {', '.join(sorted(missing))}")

    @pytest.fixture(autouse=True)
    def _never_hang(self) -> Iterator[None]:
        with interrupting_after(2 * self.check_seconds):  # which leaves the runtime its time to close
            yield

    @pytest.fixture
    async def rt(self) -> AsyncIterator[Runtime]:
        async with self.runtime() as runtime:
            yield runtime
            await runtime.aclose(cancel=True)  # a check that failed may have left a task asleep

    @pytest.fixture
    async def gate(self, tmp_path: Path) -> AsyncIterator[Gate]:
        gate = Gate(tmp_path / "gate")
        yield gate
        gate.close()

    @property
    def _has_warm_workers(self) -> bool:
        return self.make_backend()._has_agents

    def _many(self, count: int) -> int:
        """Return how many tasks to run where a check wants `count`.

        It takes many to fill warm workers' core queues. With a process for each they would take minutes, and
        show no more than a few do.
        """
        return count if self._has_warm_workers else min(count, 6)

    def _limit(self, seconds: float) -> float:
        """Return a timeout that lets a function run this long. Without warm workers, Python starts first."""
        return seconds if self._has_warm_workers else seconds + 6

    def runtime(self, cores: int | None = 4, **options: Any) -> Runtime:
        return Runtime(self.make_backend(), cores=cores, **options)


def python(source: str) -> list[str]:
    """Return the command line that runs some indented Python source."""
    return [sys.executable, "-c", textwrap.dedent(source)]


def states(handle: Handle[Any]) -> list[State]:
    return [state for state, _ in handle.history]


def printed(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


async def lines(handle: Handle[Any], count: int = 1) -> list[str]:
    """Wait until a task has printed `count` lines."""
    found = []
    logs: Any = handle.logs()
    try:
        async for line in logs:
            found.append(line.text)
            if len(found) == count:
                return found
    finally:
        await logs.aclose()
    raise AssertionError(f"{handle} ended after printing only {found}")


async def failed(handle: Handle[Any]) -> TaskFailed:
    """Wait for a task that must raise `TaskFailed`, and return that."""
    with pytest.raises(TaskFailed) as caught:
        await handle
    assert handle.state is State.FAILED
    assert handle.failure == caught.value.failure
    return caught.value


def alive(pid: int | str) -> bool:
    """Whether a process still runs. One that has died and has not been reaped does not."""
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
