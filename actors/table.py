"""The table of unfinished tasks, which passes each task actor its messages."""

from collections.abc import Callable, Container
from typing import Any

from callsheet._model.diagnosis.blame import Verdict
from callsheet._model.requests import Job
from callsheet.actors.actor import Actor, Stage, handler_name
from callsheet.actors.messages import AskStacks, Cancel
from callsheet.actors.task import TaskActor
from callsheet.statemachine.lifecycle import Trigger


class TaskTable(Actor):
    task_class = TaskActor

    def __init__(
        self,
        complete: Callable[[Job, list[object]], Job | Verdict] | None = None,
        copy: Callable[[object], object] = lambda value: value,
    ) -> None:
        """`complete` adds the values of its dependencies to a job, and `copy` keeps one until then."""
        self.complete = complete
        self.copy = copy
        self.live: dict[int, TaskActor] = {}
        self.observers: tuple[Callable[[TaskActor], None], ...] = ()
        """Called after each change of state."""
        self.retry_observers: tuple[Callable[[TaskActor], None], ...] = ()
        """Called when an attempt ends or starts and the state stays as it is."""
        self.on_settled: tuple[Callable[[], None], ...] = ()
        """Called when `settle_all` has ended every task."""
        self.on_failed: Callable[[TaskActor], None] | None = None

    def _join(self, stage: Stage) -> None:
        super()._join(stage)
        self.stage = stage
        self._task_handlers: dict[type, Callable[[TaskActor, Any], None]] = {}

    def _leftovers(self) -> list[object]:
        return list(self.live)

    def receive(self, message: Any) -> None:
        self._receive_batch([message])

    def _receive_batch(self, messages: list[Any]) -> None:
        live, handlers = self.live, self._task_handlers
        for message in messages:
            kind = type(message)
            if (task := live.get(message.task)) is not None:
                if kind not in handlers:
                    handlers[kind] = getattr(self.task_class, handler_name(kind))
                handlers[kind](task, message)
            elif kind is AskStacks:
                message.reply({})
            # Anything else for a task that has ended is late, and changes nothing.

    def admit(self, task: TaskActor) -> None:
        self.live[task.job.id] = task
        for observer in self.observers:
            observer(task)
        if task.verdict is not None:  # it could not even be pickled
            task.fail(task.verdict)
        elif task.dependencies is None:
            self.stage.submitter.tell(task.job)
        else:
            task.await_upstream(task.dependencies)

    def submit(self, task: TaskActor) -> None:
        """Queue a task whose dependencies are all DONE."""
        dependencies = task.dependencies
        assert dependencies is not None
        consult, dependencies.consult = dependencies.consult, None
        if consult is not None and consult(task):
            return
        task.dependencies = None
        if dependencies.inputs and self.complete:
            if isinstance(completed := self.complete(task.job, dependencies.values), Verdict):
                task.fail(completed)
                return
            task.job = completed
        self.stage.submitter.tell(task.job)

    def cancel_all(self, grace: float | None = None, spared: Container[int] = ()) -> None:
        # Newest first, so that none moves up into a place that an older one has just left.
        for task in reversed(self.live):
            if task not in spared:
                self.stage.tasks.tell(Cancel(task, grace))

    def settle_all(self, verdict: Verdict | None) -> None:
        """End every task without the other actors: FAILED with a verdict, else CANCELED."""
        for task in list(self.live.values()):
            task.dependents = None
            if verdict is None:
                task.finish(Trigger.CANCEL)
            else:
                task.fail(verdict)
        for callback in self.on_settled:
            callback()
