"""The task actor: the only writer of a task's state, and only through the lifecycle machine."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from callsheet._model.attempt import Attempt
from callsheet._model.diagnosis.blame import Verdict
from callsheet._model.diagnosis.wording import deserves_retry
from callsheet._model.facts import Usage
from callsheet._model.failures import Failure, FailureKind
from callsheet._model.requests import Job, Launch
from callsheet._model.resources import Slot
from callsheet._model.transcript import Transcript
from callsheet.actors.actor import Timer
from callsheet.actors.messages import (
    AskStacks,
    Began,
    CacheAnswered,
    Cancel,
    DelayExpired,
    Dropped,
    Ended,
    OutputGrew,
    Survey,
    UpstreamEnded,
)
from callsheet.statemachine.lifecycle import TERMINAL, State, Trigger, step

if TYPE_CHECKING:
    from callsheet.actors.table import TaskTable

Listener: TypeAlias = Callable[["TaskActor"], None]

_KEPT_BYTES = 1024  # dropping less than this is not worth the copy of the job
_NEW, _START, _SUCCEED = State.NEW, Trigger.START, Trigger.SUCCEED


class KeptValue:
    """A copy of a task's value for those that wait for it, which the application cannot change."""

    __slots__ = ("__weakref__", "value")
    value: object


@dataclass(slots=True)
class Dependencies:
    """The tasks that one waits for. The first `inputs` of them give it their values."""

    upstream: list[TaskActor]
    inputs: int = 0
    missing: int = 0
    consult: Callable[[TaskActor], bool] | None = None
    """Asked once they are all DONE. If it returns True, the task waits on for `CacheAnswered`."""
    kept: tuple[KeptValue, ...] = ()

    @property
    def values(self) -> list[object]:
        return [each.value for each in self.kept]


class TaskActor:
    """A passive object that the task table feeds, since a coroutine each would cost 50 times the memory."""

    __slots__ = (
        "_delay",
        "began",
        "cancel_requested",
        "dependencies",
        "dependents",
        "earlier",
        "entry",
        "finished",
        "followers",
        "group",
        "handle",
        "history",
        "job",
        "kept",
        "launch_id",
        "origin",
        "slots",
        "state",
        "table",
        "transcript",
        "unseen",
        "usage",
        "value",
        "verdict",
        "waiters",
    )

    def __init__(self, table: TaskTable, job: Job, now: float) -> None:
        self.table = table
        self.job = job
        self.state = _NEW
        self.history: tuple[Any, ...] = (_NEW, now)  # flat, to be one object
        self.cancel_requested = False
        self.value: object = None
        self.earlier: tuple[Attempt, ...] = ()
        self._delay: Timer | None = None

        # The current attempt
        self.launch_id: int | None = None
        self.slots: tuple[Slot, ...] = ()
        self.began: float | None = None
        self.finished: float | None = None
        self.verdict: Verdict | None = None
        self.transcript: Transcript | None = None
        self.usage: Usage | None = None

        self.dependencies: Dependencies | None = None
        self.dependents: list[UpstreamEnded] | None = None
        self.kept: weakref.ref[KeptValue] | None = None  # it goes with the last task that waits for it
        self.origin: TaskActor | None = None  # where a chain of failed dependencies starts

        # For the public face. Waiters are called at the end, followers also when there is output.
        self.handle: Any = None
        self.unseen: Any = None
        self.entry: Any = None  # what a record knows of it
        self.group: Listener | None = None  # a waiter that many tasks share, without a table each
        self.waiters: dict[Listener, None] | None = None
        self.followers: dict[Listener, None] | None = None

    @property
    def attempt(self) -> Attempt:
        failures = self.verdict.failures if self.verdict else ()
        hosts = tuple(slot.host for slot in self.slots)
        return Attempt(self.job.attempt, hosts, self.began, self.finished, failures, self.transcript)

    def await_upstream(self, dependencies: Dependencies) -> None:
        dependencies.missing = len(dependencies.upstream)
        dependencies.kept = tuple(each._keep() for each in dependencies.upstream[: dependencies.inputs])
        if not dependencies.missing:
            self.table.submit(self)
        for position, upstream in enumerate(dependencies.upstream):
            message = UpstreamEnded(self.job.id, position)
            if upstream.state in TERMINAL:
                self.table.stage.tasks.tell(message)
            elif upstream.dependents is None:
                upstream.dependents = [message]
            else:
                upstream.dependents.append(message)

    def on_upstream_ended(self, message: UpstreamEnded) -> None:
        assert self.dependencies is not None
        upstream = self.dependencies.upstream[message.upstream]
        if upstream.state is not State.DONE:
            self.origin = upstream.origin or upstream
            self.fail(Verdict.of(_dependency_failure(upstream, self.origin)))
            return
        self.dependencies.missing -= 1
        if not self.dependencies.missing:
            self.table.submit(self)

    def on_cache_answered(self, message: CacheAnswered) -> None:
        if message.found:
            now = self.table.stage.now()
            self._set_value(message.value)
            self._move(_START, now)  # the only way to DONE
            self.finish(_SUCCEED, now)
        else:
            self.table.submit(self)

    def on_cancel(self, message: Cancel) -> None:
        self.cancel_requested = True
        if self.dependencies is None and self._delay is None:
            self.table.stage.submitter.tell(message)
        else:
            self.finish(Trigger.CANCEL)

    def on_ask_stacks(self, message: AskStacks) -> None:
        if self.launch_id is None or self._delay is not None:
            message.reply({})
        else:
            self.table.stage.monitor.tell(Survey(self.launch_id, message.reply))

    def on_began(self, message: Began) -> None:
        if self._is_current(message.launch):
            self._begin(message.launch, self.table.stage.now())

    def on_output_grew(self, message: OutputGrew) -> None:
        # It comes from the collector, so it can arrive after the monitor's word that the attempt ended.
        if self._is_current(message.launch):
            self.slots, self.transcript = message.launch.slots, message.transcript
            self._wake(self.followers)

    def on_ended(self, message: Ended) -> None:
        _, launch, seconds, value, verdict, self.transcript, self.usage = message
        now = self.table.stage.now()
        if seconds is not None and self.began is None:
            self._begin(launch, now - seconds)  # an exit implies its start
        self.slots, self.verdict, self.finished = launch.slots, verdict, now
        if verdict is None and not self.cancel_requested:
            self._set_value(value)
            self.finish(_SUCCEED, now)
        elif self.cancel_requested and not _may_still_run(verdict):
            self.finish(Trigger.CANCEL)
        elif verdict is not None and not self.cancel_requested and self._may_retry(verdict):
            retry, stage = self.job.options.retry, self.table.stage
            self._delay = stage.after(retry.delay if retry else 0, stage.tasks, DelayExpired(self.job.id))
            self._note_retry()
        else:
            self.finish(Trigger.FAIL)

    def on_delay_expired(self, message: DelayExpired) -> None:
        self.earlier += (self.attempt,)
        self.job = self.job._replace(attempt=self.job.attempt + 1)
        self._delay = self.launch_id = self.began = self.finished = self.verdict = self.transcript = None
        self.slots, self.usage = (), None
        self.table.stage.submitter.tell(self.job)
        self._wake(self.followers)

    def on_dropped(self, message: Dropped) -> None:
        if message.verdict is None or self.cancel_requested:
            self.finish(Trigger.CANCEL)
        else:
            self.fail(message.verdict)

    def fail(self, verdict: Verdict) -> None:
        self.verdict = verdict
        self.finish(Trigger.FAIL)

    def finish(self, trigger: Trigger, time: float | None = None) -> None:
        if not self._move(trigger, time or self.table.stage.now()):
            return
        table, job = self.table, self.job
        del table.live[job.id]
        if self.verdict is not None and self.state is State.FAILED and table.on_failed:
            table.on_failed(self)
        if self._delay is not None:
            self._delay.cancel()
        if self.dependents:
            for message in self.dependents:
                table.stage.tasks.tell(message)
        # A finished task keeps neither its arguments nor the tasks before it alive.
        function = job.plan.function
        if function is None or len(function) + len(job.arguments) + len(job.inputs) > _KEPT_BYTES:
            plan = job.plan._replace(function=None, program=None)
            self.job = job._replace(plan=plan, arguments=b"", inputs=b"")
        self.handle = self.dependencies = self.dependents = None
        if self.group is not None:
            self.group(self)
            self.group = None
        if self.waiters or self.followers:
            self._wake(self.waiters)
            self._wake(self.followers)
            self.waiters = self.followers = None

    def _keep(self) -> KeptValue:
        if (kept := None if self.kept is None else self.kept()) is None:
            kept = KeptValue()
            self.kept = weakref.ref(kept)
            if self.state is State.DONE:
                kept.value = self.table.copy(self.value)
        return kept

    def _set_value(self, value: object) -> None:
        self.value = value
        if self.kept is not None and (kept := self.kept()) is not None:
            kept.value = self.table.copy(value)

    def _is_current(self, launch: Launch) -> bool:
        return launch.job.attempt == self.job.attempt and self.finished is None

    def _may_retry(self, verdict: Verdict) -> bool:
        retry = self.job.options.retry
        return retry is not None and self.job.attempt <= retry.times and deserves_retry(retry, verdict)

    def _begin(self, launch: Launch, time: float) -> None:
        self.launch_id, self.slots, self.began = launch.attempt, launch.slots, time
        if not self._move(_START, time):
            self._note_retry()

    def _note_retry(self) -> None:
        for observer in self.table.retry_observers:
            observer(self)

    def _move(self, trigger: Trigger, time: float) -> bool:
        state = step(self.state, trigger)
        if state is None:
            return False
        history = self.history
        self.history = history + (state, time if time > history[-1] else history[-1])  # noqa: RUF005
        self.state = state
        for observer in self.table.observers:
            observer(self)
        return True

    def _wake(self, listeners: dict[Listener, None] | None) -> None:
        for wake in list(listeners or ()):
            wake(self)


def _may_still_run(verdict: Verdict | None) -> bool:
    return verdict is not None and any(failure.kind is FailureKind.LOST for failure in verdict.failures)


def _dependency_failure(upstream: TaskActor, origin: TaskActor) -> Failure:
    cause = origin.verdict.failures[0] if origin.verdict and origin.state is State.FAILED else None
    fate = f"failed: {cause}" if cause else "was canceled"
    through = "" if origin is upstream else f' could not run, because "{origin.job.name}"'
    message = f'Its dependency "{upstream.job.name}"{through} {fate}'
    return Failure(FailureKind.DEPENDENCY, message, traceback=cause.traceback if cause else "")
