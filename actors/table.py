"""The table of unfinished tasks. All task actors share its mailbox, and it passes each one its messages.

A task leaves the table as it ends. A message for a task that is not there is late, and is dropped, so no
handler has to ask whether its task has already ended. The ends of the runtime's own jobs arrive here too.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any

from callsheet._model.diagnosis.blame import Verdict
from callsheet._model.files import After, WithFiles
from callsheet._model.requests import Job
from callsheet.actors.actor import Actor, Stage, handler_name
from callsheet.actors.messages import Cancel, Dropped, Ended, FilesChecked
from callsheet.actors.result_cache import ResultCache
from callsheet.actors.task import TaskActor, Waiters
from callsheet.actors.view import TaskDetails
from callsheet.statemachine.lifecycle import Trigger


class _NoWaiters:
    def task_ended(self, task: TaskDetails) -> None:
        pass

    def output_changed(self, task: TaskDetails) -> None:
        pass

    def stacks_arrived(self, task: TaskDetails, stacks: dict[int, str]) -> None:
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
        self.check_files = check_files or self._take_files_on_trust
        self.own_jobs: dict[int, Callable[[Ended | Dropped], None]] = {}
        """Who waits for each job of the runtime's own, by the job's id."""
        self.waiters = waiters or _NoWaiters()
        self.copy = copy
        self.live: dict[int, TaskActor] = {}
        self._cache = cache
        self._add_inputs = add_inputs

    def _join(self, stage: Stage) -> None:
        super()._join(stage)
        self.stage = stage
        self._task_handlers: dict[type, Callable[[TaskActor, Any], None]] = {}

    def _leftovers(self) -> list[object]:
        return list(self.live)

    def receive(self, message: Any) -> None:
        self._receive_batch((message,))

    def _receive_batch(self, messages: Sequence[Any]) -> None:
        live, handlers = self.live, self._task_handlers
        for message in messages:
            if (task := live.get(message.task)) is not None:
                kind = type(message)
                if kind not in handlers:
                    handlers[kind] = getattr(self.task_class, handler_name(kind))
                handlers[kind](task, message)
            elif message.task in self.own_jobs and isinstance(message, Ended | Dropped):
                self.own_jobs.pop(message.task)(message)

    def admit(self, task: TaskActor) -> None:
        """Take in a new task. This is a call and not a message, because `spawn` is synchronous.

        When `spawn` returns, the task already counts towards `Settings.pending_tasks` and can be found by id.
        """
        self.live[task.job.id] = task
        observers = self.stage.observers
        if observers.on_changed:
            observers.call(observers.on_changed, task)
        if task.verdict is not None:  # it could not even be pickled
            task.fail(task.verdict)
        elif task.dependencies is None:
            self.stage.submitter.tell(task.job)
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
        self.stage.submitter.tell(task.job)

    def note_files(self, task: TaskActor, after: After | str) -> Any:
        """Return the task's cache entry, with what was seen of its files."""
        return None if self._cache is None else self._cache.with_files(task, after)

    def _take_files_on_trust(self, task: TaskDetails, ended: WithFiles) -> None:
        """For a table without hosts, as in the simulator."""
        self.stage.tasks.tell(FilesChecked(task.id, ended.value, After()))

    def cancel_all(self, grace: float | None = None, spared: Container[int] = ()) -> None:
        # Newest first, so that none moves up into a place that an older one has just left.
        for task in reversed(self.live):
            if task not in spared:
                self.stage.tasks.tell(Cancel(task, grace))

    def end_all(self, verdict: Verdict | None) -> None:
        """End every task when the other actors are gone: FAILED with a verdict, and CANCELED without one."""
        for task in list(self.live.values()):
            if verdict is None:
                task.finish(Trigger.CANCEL)
            else:
                task.fail(verdict)
