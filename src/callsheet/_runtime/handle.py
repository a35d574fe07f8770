"""The user's reference to a task.

A handle reads its task's view, and changes the task only by telling it messages. So it can be used from any
thread and any event loop, and it keeps working after its runtime has closed.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import AsyncIterator, Generator, Sequence
from typing import Any, Generic, NoReturn, TypeVar

from callsheet._engine.loops import Flag, checkpoint, move_on_after
from callsheet._model import checks
from callsheet._model.attempt import Attempt
from callsheet._model.facts import StreamName
from callsheet._model.failures import Failure
from callsheet._model.lines import Line
from callsheet._model.reference import TaskReference
from callsheet._model.transcript import Cursor
from callsheet._runtime.outcomes import error_of, mark_seen
from callsheet._runtime.streams import ItemReader, Stream
from callsheet._runtime.waiters import Listener, Waiters
from callsheet.actors.messages import AskStacks, Cancel
from callsheet.actors.view import TaskDetails
from callsheet.statemachine.lifecycle import TERMINAL, State

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_DONE = State.DONE
_LINES_PER_CHECKPOINT = 512  # so that reading a long log does not hold up the event loop
streamed: weakref.WeakSet[Handle[Any]] = weakref.WeakSet()
"""The handles that have had a stream. Few do, so this is no field of each."""


class Handle(TaskReference, Generic[T_co]):
    """A spawned task. Await it for its value, any number of times; cancelling a waiter leaves it alone."""

    __slots__ = ("__weakref__", "_classes", "_on_end", "_task", "_waiters")
    _shares_its_task = False

    def __init__(
        self,
        task: TaskDetails,
        waiters: Waiters,
        classes: Sequence[object] = (),
        on_end: Listener | None = None,
    ) -> None:
        self._task = task
        self._waiters = waiters
        # The script's classes that the value may refer to. They are known by weak references elsewhere.
        self._classes = classes
        # A listener that all the items of a `map` share. It costs less than one that is added for each.
        self._on_end = on_end

    def __await__(self) -> Generator[Any, None, T_co]:
        task = self._task
        if task.state not in TERMINAL:
            yield from self._ended().__await__()
        if task.state is _DONE:
            return task.value  # type: ignore[no-any-return]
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
        return self._task.history

    @property
    def failures(self) -> tuple[Failure, ...]:
        """Every rank's failure, root cause first. Empty unless the task is FAILED."""
        mark_seen(self._task)
        return self._task.failures

    @property
    def failure(self) -> Failure | None:
        """The root cause."""
        return next(iter(self.failures), None)

    @property
    def attempts(self) -> tuple[Attempt, ...]:
        """Each attempt that has been given a place to run."""
        mark_seen(self._task)
        return self._task.attempts

    @property
    def stdout(self) -> str:
        """Every rank's standard output so far, in rank order."""
        return self._task.current_attempt.stdout

    @property
    def stderr(self) -> str:
        """Every rank's standard error so far, in rank order."""
        return self._task.current_attempt.stderr

    def output(self, rank: int = 0, stream: StreamName = "stdout") -> str:
        """Return what one rank has written to one stream."""
        return self._task.current_attempt.output(rank, stream)

    async def wait(self, timeout: float | None = None) -> State:
        """Wait for the end, or for `timeout` seconds, and return the state."""
        await self._ended_within(timeout)
        mark_seen(self._task)
        return self.state

    async def cancel(self, grace: float | None = None) -> bool:
        """Send SIGTERM, and SIGKILL after `grace` seconds. Return, once it has ended, if it is CANCELED."""
        grace = None if grace is None else checks.seconds("grace", grace, zero=True)
        if self.state not in TERMINAL:
            self._ask_to_cancel(grace)
            await self._ended()
        return self.state is State.CANCELED

    async def stacks(self) -> dict[int, str]:
        """Return where each live Python rank is now."""
        task, waiters = self._task, self._waiters
        if "stacks" not in waiters.engine.features:
            raise ValueError('This backend cannot show stacks: it does not declare the feature "stacks".')
        stacks: dict[int, str] = {}
        answered = Flag()

        def note(answer: dict[int, str]) -> None:
            stacks.update(answer)
            answered.set()

        try:
            if waiters.for_stacks.add(task, note):
                waiters.engine.tell_task(AskStacks(task.id))
                await answered.wait()
        finally:
            waiters.for_stacks.remove(task, note)
        return stacks

    async def logs(self, follow: bool = True) -> AsyncIterator[Line]:
        """Yield the current attempt's lines from its start; with `follow`, go on until the task ends."""
        task = self._task
        line_bytes = self._waiters.engine.settings.line_bytes
        number, cursor = task.job.attempt, None
        while True:
            # Noted before the lines are read, since more may come while they are being yielded.
            ended = task.state in TERMINAL
            retried = number < task.job.attempt
            transcript = task.earlier[number - 1]._transcript if retried else task.transcript
            if transcript is not None:
                cursor = cursor or Cursor(transcript, line_bytes)
                for count, line in enumerate(cursor.lines(final=ended or retried or not follow), 1):
                    yield line
                    if not count % _LINES_PER_CHECKPOINT:
                        await checkpoint()
            if not follow or (ended and not retried):
                return
            if retried:
                number, cursor = number + 1, None
            else:
                await self._more_output(number, cursor)

    def stream(self: Handle[list[T]]) -> Stream[T]:
        """Return a generator's items as they come. They are then not gathered into the task's value."""
        if "services" not in self._waiters.engine.features:
            raise ValueError('This backend cannot stream: it does not declare the feature "services".')
        return Stream(self._open_reader(), self._waiters, self)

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
            "waiting": self._waiting(),
            "failure": failures[0] if failures else None,
            "failures": failures,
        }

    def __repr__(self) -> str:
        failure = self._task.failure  # being printed does not count as being looked at
        cause = "" if failure is None else f": {failure}".splitlines()[0]
        return f'<Handle {self.id} "{self.name}" {self.state}{cause}>'

    def __reduce__(self) -> NoReturn:
        raise TypeError("a handle can go to a task only in its args or kwargs, where it stands for its value")

    def _waiting(self) -> str | None:
        task: Any = self._task
        on = None if self.state in TERMINAL else task.options.on
        holders = self._waiters.engine.table.holders_of(task if on is None else task.service)
        if holders:
            return f"{'It' if on is None else 'Its service'} cannot start while {holders}"
        is_queued = not (self.state in TERMINAL or task.slots or task.upstream)
        return (is_queued and self._waiters.engine.actors.backend._waiting_for()) or None

    def _open_reader(self) -> ItemReader:
        if self in streamed:
            raise RuntimeError(f'Task "{self.name}" has a stream already, and there can be only one.')
        streamed.add(self)
        return ItemReader(self._task, self._waiters)

    def _ask_to_cancel(self, grace: float | None = None) -> None:
        self._waiters.engine.tell_task(Cancel(self._task.id, grace))

    async def _ended(self) -> None:
        task, listeners, flag = self._task, self._waiters.for_end, Flag()
        try:
            if listeners.add(task, flag.set):
                await flag.wait()
        finally:
            listeners.remove(task, flag.set)

    async def _ended_within(self, timeout: float | None) -> None:
        with move_on_after(None if timeout is None else checks.seconds("timeout", timeout, zero=True)):
            await self._ended()

    async def _more_output(self, number: int, cursor: Cursor | None) -> None:
        """Wait until attempt `number` has output beyond the cursor, or is no longer the current one."""
        task, listeners, flag = self._task, self._waiters.for_output, Flag()
        try:
            if listeners.add(task, flag.set) and task.job.attempt == number:
                unread = cursor.behind if cursor else task.transcript is not None
                await (checkpoint() if unread else flag.wait())
        finally:
            listeners.remove(task, flag.set)
