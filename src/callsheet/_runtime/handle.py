"""The user's reference to a task."""

from __future__ import annotations

import dataclasses
import logging
import threading
import weakref
from collections.abc import AsyncIterator, Generator
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar, cast

import anyio

from callsheet._engine.loops import Flag
from callsheet._model import checks
from callsheet._model.attempt import Attempt
from callsheet._model.diagnosis.wording import exception_for, story
from callsheet._model.facts import StreamName
from callsheet._model.failures import Failure, FailureKind, TaskCanceled
from callsheet._model.lines import Line
from callsheet._model.reference import TaskReference
from callsheet._model.transcript import Cursor
from callsheet.actors.messages import AskStacks, Cancel
from callsheet.actors.task import Listener, TaskActor
from callsheet.statemachine.lifecycle import TERMINAL, State

if TYPE_CHECKING:
    from callsheet._engine.engine import Engine

T_co = TypeVar("T_co", covariant=True)
logger = logging.getLogger("callsheet")

_DONE = State.DONE
_LINES_PER_CHECKPOINT = 512
_listening = threading.Lock()


def listen(task: TaskActor, listener: Listener, role: str = "waiters") -> bool:
    """Add a listener from any thread. If this returns False the task has ended, and may not call it."""
    with _listening:
        listeners = getattr(task, role) or {}
        listeners[listener] = None
        setattr(task, role, listeners)
    if task.state in TERMINAL:
        return False
    engine = engine_of(task)
    if engine.host is None or engine.host.thread != threading.get_ident() or not engine.pinned:
        engine.ensure_driven()
    return True


def unlisten(task: TaskActor, listener: Listener, role: str = "waiters") -> None:
    if listeners := getattr(task, role):
        listeners.pop(listener, None)


def engine_of(task: TaskActor) -> Engine:
    return cast("Engine", task.table.stage)


def tell_task(task: TaskActor, message: object) -> None:
    engine = engine_of(task)
    host = engine.host
    if host is not None and host.thread == threading.get_ident() and task.job.id in task.table.live:
        engine.tasks.tell(message)
    else:
        engine.call(lambda: engine.tasks.tell(message))


def log_unless_seen(task: TaskActor) -> None:
    """Have a failure logged if its handle goes without anyone having looked at it."""
    assert task.verdict is not None
    failures = task.verdict.failures
    if failures[0].kind is not FailureKind.DEPENDENCY and task.unseen is None:
        task.unseen = weakref.finalize(task.handle, _log_failure, task.job.name, failures, _size(task))


def _log_failure(name: str, failures: tuple[Failure, ...], size: int | None) -> None:
    logger.error("Nobody looked at this failure: %s\n%s", failures[0], story(name, failures, size))


def mark_seen(task: TaskActor) -> None:
    for each in (task, task.origin):
        if each is not None and each.unseen:
            each.unseen.detach()


def _size(task: TaskActor) -> int | None:
    return len(task.slots) or None


def outcome(task: TaskActor) -> Any:
    """Return an ended task's value, or raise what it came to."""
    if task.state is _DONE:
        return task.value
    raise error_of(task)


def error_of(task: TaskActor) -> Exception:
    mark_seen(task)
    if task.state is State.CANCELED or task.verdict is None:
        return TaskCanceled(f'Task "{task.job.name}" was canceled.')
    seconds = None if task.began is None or task.finished is None else task.finished - task.began
    error = exception_for(task.job.name, task.verdict, _size(task), seconds, task.job.attempt)
    if task.origin is not None:
        error.__cause__ = error_of(task.origin)
    return error


class Handle(TaskReference, Generic[T_co]):
    """A spawned task. Await it for its value, any number of times; cancelling a waiter leaves it alone."""

    __slots__ = ("__weakref__", "_classes", "_task")

    def __init__(self, task: TaskActor, classes: object = None) -> None:
        self._task = task
        self._classes = classes
        task.handle = self

    def __await__(self) -> Generator[Any, None, T_co]:
        task = self._task
        if task.state not in TERMINAL:
            yield from self._ended().__await__()
        if task.state is _DONE:
            return task.value  # type: ignore[return-value]
        raise error_of(task)

    @property
    def id(self) -> int:
        """Unique in this process."""
        return self._task.job.id

    @property
    def name(self) -> str:
        """The `name` option, or else the function's or program's."""
        return self._task.job.name

    @property
    def state(self) -> State:
        return self._task.state

    @property
    def history(self) -> tuple[tuple[State, float], ...]:
        """Each state so far, with its time as in `time.time()`."""
        flat = self._task.history
        return tuple(zip(flat[::2], flat[1::2], strict=True))

    @property
    def failures(self) -> tuple[Failure, ...]:
        """Every rank's failure, root cause first. Empty unless the task is FAILED."""
        task = self._task
        mark_seen(task)
        return task.verdict.failures if task.verdict and task.state is State.FAILED else ()

    @property
    def failure(self) -> Failure | None:
        """The root cause."""
        return next(iter(self.failures), None)

    @property
    def attempts(self) -> tuple[Attempt, ...]:
        """Each attempt that has been given a place to run."""
        task = self._task
        mark_seen(task)
        return (*task.earlier, task.attempt) if task.slots else task.earlier

    @property
    def stdout(self) -> str:
        """Every rank's standard output so far, in rank order."""
        return self._task.attempt.stdout

    @property
    def stderr(self) -> str:
        """Every rank's standard error so far, in rank order."""
        return self._task.attempt.stderr

    def output(self, rank: int = 0, stream: StreamName = "stdout") -> str:
        """Return what one rank has written to one stream."""
        return self._task.attempt.output(rank, stream)

    async def wait(self, timeout: float | None = None) -> State:
        """Wait for the end, or for `timeout` seconds, and return the state."""
        with anyio.move_on_after(None if timeout is None else checks.seconds("timeout", timeout, zero=True)):
            await self._ended()
        mark_seen(self._task)
        return self.state

    async def cancel(self, grace: float | None = None) -> bool:
        """Send SIGTERM, and SIGKILL after `grace` seconds. Return, once it has ended, if it is CANCELED."""
        grace = None if grace is None else checks.seconds("grace", grace, zero=True)
        if self.state not in TERMINAL:
            tell_task(self._task, Cancel(self.id, grace))
            await self._ended()
        return self.state is State.CANCELED

    async def stacks(self) -> dict[int, str]:
        """Return where each live Python rank is now."""
        task, flag, stacks = self._task, Flag(), {}
        if "stacks" not in engine_of(task).features:
            raise ValueError('This backend cannot show stacks: it does not declare the feature "stacks".')

        def reply(answer: dict[int, str]) -> None:
            stacks.update(answer)
            flag.set()

        try:
            if listen(task, flag.set):
                tell_task(task, AskStacks(self.id, reply))
                await flag.wait()
        finally:
            unlisten(task, flag.set)
        return stacks

    async def logs(self, follow: bool = True) -> AsyncIterator[Line]:
        """Yield the current attempt's lines from its start; with `follow`, go on until the task ends."""
        task = self._task
        line_bytes = engine_of(task).settings.line_bytes
        number, cursor = task.job.attempt, None
        while True:
            ended, retried = task.state in TERMINAL, number < task.job.attempt
            transcript = task.earlier[number - 1]._transcript if retried else task.transcript
            if transcript is not None:
                cursor = cursor or Cursor(transcript, line_bytes)
                for count, line in enumerate(cursor.lines(final=ended or retried or not follow), 1):
                    yield line
                    if not count % _LINES_PER_CHECKPOINT:
                        await anyio.lowlevel.checkpoint()
            if not follow or (ended and not retried):
                return
            if retried:
                number, cursor = number + 1, None
            else:
                await self._news(number, cursor)

    def status(self) -> dict[str, Any]:
        """Describe the task in a dictionary that `json.dumps` accepts."""
        failures = [{**dataclasses.asdict(each), "kind": each.kind.value} for each in self.failures]
        return {
            "id": self.id,
            "name": self.name,
            "state": self.state.value,
            "history": [[state.value, time] for state, time in self.history],
            "hosts": [slot.host for slot in self._task.slots],
            "attempt": self._task.job.attempt,
            "cancel_requested": self._task.cancel_requested,
            "failure": failures[0] if failures else None,
            "failures": failures,
        }

    def __repr__(self) -> str:
        task = self._task
        failed = task.verdict is not None and task.state is State.FAILED
        cause = f": {task.verdict.failures[0]}".splitlines()[0] if failed and task.verdict else ""
        return f'<Handle {self.id} "{self.name}" {self.state}{cause}>'

    def __reduce__(self) -> NoReturn:
        raise TypeError("a handle can go to a task only in its args or kwargs, where it stands for its value")

    async def _ended(self) -> None:
        flag = Flag()
        try:
            if listen(self._task, flag.set):
                await flag.wait()
        finally:
            unlisten(self._task, flag.set)

    async def _news(self, attempt: int, cursor: Cursor | None) -> None:
        task, flag = self._task, Flag()
        try:
            if listen(task, flag.set, "followers") and task.job.attempt == attempt:
                unread = cursor.behind if cursor else task.transcript is not None
                await (anyio.lowlevel.checkpoint() if unread else flag.wait())
        finally:
            unlisten(task, flag.set, "followers")
