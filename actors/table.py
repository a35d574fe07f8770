"""The table of unfinished tasks. All task actors share its mailbox, and it passes each one its messages.

A task leaves the table as it ends. A message for a task that is not there is late, and is dropped, so no
handler has to ask whether its task has already ended. The ends of the runtime's own jobs arrive here too.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any

from callsheet._model.diagnosis.blame import Verdict
from callsheet._model.files import After, WithFiles
from callsheet._model.inside import Request
from callsheet._model.requests import Job, Launch
from callsheet._model.resources import Demand
from callsheet.actors import circles, streams, subtasks
from callsheet.actors.actor import Actor, Stage, handler_name
from callsheet.actors.call import CallActor
from callsheet.actors.messages import (
    BeginClosing,
    BreakDeadlock,
    CallsReturned,
    Cancel,
    Dropped,
    Ended,
    FailHeldUp,
    FilesChecked,
    HeldByStreams,
    HeldByWaiters,
    HeldUp,
    Released,
    ReleasedChild,
)
from callsheet.actors.result_cache import ResultCache
from callsheet.actors.service import ServiceActor
from callsheet.actors.task import TaskActor, Waiters
from callsheet.actors.view import TaskDetails
from callsheet.statemachine.lifecycle import Trigger

# The submitter counts its launches from 1, and will never come this far.
FIRST_CALL_LAUNCH = 2**48


class _NoWaiters:
    def task_ended(self, task: TaskDetails) -> None:
        pass

    def output_changed(self, task: TaskDetails) -> None:
        pass

    def stacks_arrived(self, task: TaskDetails, stacks: dict[int, str]) -> None:
        pass

    def requested(self, task: TaskDetails, launch: Launch, rank: int, request: Request) -> None:
        pass

    def stream_is_unread(self, task: TaskDetails) -> None:
        pass

    def warn(self, topic: str, message: str) -> None:
        pass


class TaskTable(Actor):
    task_class = TaskActor

    def __init__(
        self,
        waiters: Waiters | None = None,
        cache: ResultCache | None = None,
        add_inputs: Callable[[Job, list[object]], Job | Verdict] = lambda job, values: job,
        copy: Callable[[object], object] = lambda value: value,
        check_files: Callable[[TaskDetails, WithFiles], None] | None = None,
    ) -> None:
        """`add_inputs` pickles the values of its dependencies into a job, and `copy` keeps one until then.

        `check_files` has a task's files looked at, and tells it `FilesChecked`.
        """
        self.check_files = check_files or self._leave_files_unchecked
        self.own_jobs: dict[int, Callable[[Ended | Dropped], None]] = {}
        """Who waits for each job of the runtime's own, by the job's id."""
        self.waiters = waiters or _NoWaiters()
        self.copy = copy
        self.live: dict[int, TaskActor] = {}
        self.services: dict[int, ServiceActor] = {}
        """Those of the live tasks that are services, oldest first."""
        self.held_up: dict[Demand, str] = {}
        """The demands that only services keep from starting, each with the names of those services."""
        self._holders: frozenset[int] = frozenset()
        self._held_by_streams = HeldByStreams()
        self.closing = False
        self._held_by_waiters: HeldByWaiters | None = None
        self.last_call_launch = FIRST_CALL_LAUNCH
        self.grouped: Callable[[Job], Job | Verdict] | None = None
        """Puts a job in its group, if the submitter has any."""
        self._cache = cache
        self._add_inputs = add_inputs

    def _join(self, stage: Stage) -> None:
        super()._join(stage)
        self.stage = stage
        self._task_handlers: dict[object, Callable[[TaskActor, Any], None]] = {}

    def _leftovers(self) -> list[object]:
        return [*self.live, *filter(None, [self._held_by_waiters])]

    def receive(self, message: Any) -> None:
        self._receive_batch((message,))

    def _receive_batch(self, messages: Sequence[Any]) -> None:
        live, handlers, usual_class = self.live, self._task_handlers, self.task_class
        for message in messages:
            if (task := live.get(message.task)) is not None:
                kind = type(message) if type(task) is usual_class else (type(task), type(message))
                if kind not in handlers:
                    handlers[kind] = _handler_for(task, message)
                handlers[kind](task, message)
            elif not message.task:
                Actor.receive(self, message)
            elif message.task in self.own_jobs and isinstance(message, Ended | Dropped):
                self.own_jobs.pop(message.task)(message)
            elif isinstance(message, CallsReturned):
                self._return_to_ended_service(message)
        if self._held_by_waiters is not None:  # any change may have taken away the last way out
            self._look_for_deadlock(self._held_by_waiters)

    def _return_to_ended_service(self, message: CallsReturned) -> None:
        calls = (task for task in self.live.values() if isinstance(task, CallActor))
        if call := next((call for call in calls if call.service.id == message.task), None):
            assert isinstance(call.service, ServiceActor)
            call.service.on_calls_returned(message)

    def on_held_up(self, message: HeldUp) -> None:
        self.held_up, self._holders = dict(message.demands), message.holders
        for service in list(self.services.values()):
            if service.job.plan.demand in self.held_up and not (service.slots or service.id in self._holders):
                service.note_held_up()
        alike = (each for each in self.live.values() if each.job.plan.demand in self.held_up)
        if self.held_up and not self.closing and (task := next(filter(self.holders_of, alike), None)):
            self.waiters.warn(
                "held up",
                f'Task "{task.name}" cannot start while {self.holders_of(task)}. '
                "It waits, and other tasks go ahead. "
                "Stop a service, have it book less (cores=0, a share of a GPU, less memory), "
                "or give the runtime more.",
            )

    def on_held_by_streams(self, message: HeldByStreams) -> None:
        self._held_by_streams = message
        self.warn_of_streams()

    def warn_of_streams(self) -> None:
        demands, ids, _ = self._held_by_streams
        items = (self.live[each].items for each in ids if each in self.live)
        if any(each and each.is_neglected for each in items):
            _, names = demands[0]
            self.waiters.warn(
                "held by a stream",
                f"A task cannot start while {names}. If the stream's reader waits for that task, "
                "it will wait for ever: read or close the stream first, or give the runtime more.",
            )

    def on_held_by_waiters(self, message: HeldByWaiters) -> None:
        self._held_by_waiters = message if message.demands else None

    def _look_for_deadlock(self, situation: HeldByWaiters) -> None:
        """Only the submitter knows who holds what, and only the tasks know what they wait for."""
        if any(task not in self.live for task in situation.holders):
            return
        if task := circles.find_deadlocked(
            [self.live[task] for task in situation.holders], situation.demands
        ):
            self._held_by_waiters = None  # the submitter says it again if it still holds
            self.stage.submitter.tell(BreakDeadlock(task.id, situation))

    def on_begin_closing(self, message: BeginClosing) -> None:
        self.closing = True
        if self.services:
            self.stage.submitter.tell(FailHeldUp())
        for task in self.live.values():
            if task.items is not None:
                streams.watch_reader_again(task)

    def on_released_child(self, message: ReleasedChild) -> None:
        self.stage.submitter.tell(Released(message.launch_id))

    def holders_of(self, task: TaskDetails) -> str | None:
        """Say which services or paused generators keep a task from starting, if any do."""
        # A service may have its place before it hears of that.
        has_place = task.slots or (task.id in self._holders and task.job.attempt == 1)
        is_queued = not (task.state.terminal or has_place or task.upstream)
        if not is_queued:
            return None
        demand = task.job.plan.demand
        return self.held_up.get(demand) or dict(self._held_by_streams.demands).get(demand)

    def only_services_are_left(self) -> bool:
        """What a service has spawned by itself counts as part of it, since it may run for as long."""
        count, work = 0, list[TaskActor](self.services.values())
        while work:
            count += 1
            if family := work.pop().family:
                work += (self.live[child] for child in family.children)
        return count == len(self.live)

    def child_ended(self, task: TaskActor) -> None:
        assert task.job.lineage is not None
        if (parent := self.live.get(task.job.lineage.parent)) is not None:  # else all are being ended at once
            subtasks.child_ended(parent, task)

    def admit(self, task: TaskActor) -> None:
        """Take in a new task. This is a call and not a message, because `spawn` is synchronous.

        When `spawn` returns, the task already counts towards `Settings.pending_tasks` and can be found by id.
        """
        job = task.job
        self.live[job.id] = task
        if job.plan.service is not None:
            assert isinstance(task, ServiceActor)
            self.services[job.id] = task
        elif job.lineage is not None:
            subtasks.adopt(self.live[job.lineage.parent], task)
        observers = self.stage.observers
        if observers.on_changed:
            observers.call(observers.on_changed, task)
        if self.grouped is not None and job.plan.demand and task.verdict is None:  # a call has no demand
            if isinstance(grouped := self.grouped(job), Verdict):
                task.verdict = grouped
            else:
                task.job = grouped
        if task.verdict is not None:  # it could not even be pickled, or the submitter's hook failed
            task.fail(task.verdict)
        elif task.dependencies is None:
            task.enqueue()
        else:
            task.await_upstream(task.dependencies)

    def submit(self, task: TaskActor) -> None:
        """Queue a task whose dependencies are all DONE, unless the result cache may have its value."""
        dependencies = task.dependencies
        assert dependencies is not None
        if dependencies.consult_cache and self._cache is not None:
            dependencies.consult_cache = False
            task.cache_entry, answer_follows = self._cache.consult(task, dependencies)
            if answer_follows:
                return
        task.dependencies = None
        if dependencies.inputs:
            completed = self._add_inputs(task.job, dependencies.values)
            if isinstance(completed, Verdict):
                task.fail(completed)
                return
            task.job = completed
        task.enqueue()

    def note_files(self, task: TaskActor, after: After | str) -> Any:
        """Return the task's cache entry, with what was seen of its files."""
        return None if self._cache is None else self._cache.with_files(task, after)

    def _leave_files_unchecked(self, task: TaskDetails, ended: WithFiles) -> None:
        self.stage.tasks.tell(FilesChecked(task.id, ended.value, "This runtime cannot look at files."))

    def cancel_all(self, grace: float | None = None, spared: Container[int] = ()) -> None:
        # Newest first, so that none moves up into a place that an older one has just left.
        for task in reversed(self.live):
            if task not in spared:
                self.stage.tasks.tell(Cancel(task, grace))

    def end_all(self, verdict: Verdict | None) -> None:
        """End every task when the other actors are gone: FAILED with a verdict, and CANCELED without one."""
        # Newest first, so that no call fails for its service before it has been ended itself.
        for task in reversed(list(self.live.values())) if self.services else list(self.live.values()):
            if verdict is None:
                task.finish(Trigger.CANCEL)
            else:
                task.fail(verdict)


def _handler_for(task: TaskActor, message: object) -> Callable[[TaskActor, Any], None]:
    name = handler_name(type(message))
    return getattr(streams, name, None) or getattr(subtasks, name, None) or getattr(type(task), name)  # type: ignore[no-any-return]
