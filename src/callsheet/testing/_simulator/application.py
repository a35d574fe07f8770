"""The simulated application: it spawns, cancels and waits, by way of the real task table.

It also checks each task's history after every step, since a wrong state may last for one step only.
"""

from collections.abc import Iterator
from signal import SIGUSR1
from typing import Any, NamedTuple, cast

from callsheet._runtime.handle import Handle
from callsheet._runtime.waiters import Waiters
from callsheet.actors.dependencies import Dependencies
from callsheet.actors.messages import AskStacks, Cancel, Forward
from callsheet.actors.table import TaskTable
from callsheet.actors.task import TaskActor
from callsheet.actors.view import TaskDetails
from callsheet.statemachine.lifecycle import State
from callsheet.testing._simulator.scenario import Scenario
from callsheet.testing._simulator.stage import Broken, SimulatedStage, Step

CALLS = ("spawns", "cancels", "kills", "asks for the stacks of", "shuts down", "forwards a signal")
_HISTORIES = {
    (State.NEW, *middle, *end)
    for middle in ((), (State.RUNNING,))
    for end in ((), (State.FAILED,), (State.CANCELED,), (State.DONE,))
} - {(State.NEW, State.DONE)}


class Call(NamedTuple):
    """Something that the application does. The verb reads in a story."""

    verb: str
    task: int | None = None


class Outcome(NamedTuple):
    """What a waiter saw when it woke."""

    timeline: tuple[Any, ...]
    stdout: str


class Application:
    """It stands where the runtime does, and so is also the table's `Waiters`."""

    def __init__(self, stage: SimulatedStage, scenario: Scenario, table: TaskTable) -> None:
        self._stage = stage
        self._scenario = scenario
        self.table = table
        table.waiters = self
        table._join(stage)
        self.tasks: list[TaskActor] = []
        self.handles: dict[str, Handle[Any]] = {}
        self.woken: dict[int, Outcome] = {}
        self.canceled: dict[int, int] = {}
        """The attempt that each task was in when it heard of its cancellation."""
        self.asking: set[int] = set()
        """The tasks whose stacks it waits for."""
        self.closed = False

    def calm_steps(self) -> list[Step]:
        more = not self.closed and len(self.tasks) < len(self._scenario.tasks)
        return [_call("spawns", len(self.tasks) + 1)] if more else []

    def faults(self) -> Iterator[Step]:
        for task in self.table.live:
            yield _call("cancels", task, "cancel")
            yield _call("kills", task, "cancel_without_grace")
            if "stacks" in self._stage.features:
                yield _call("asks for the stacks of", task, "stacks")
        if self.table.live and not self.closed:
            yield _call("shuts down", None, "shutdown")
            yield _call("forwards a signal", None, "forward")

    def upstream_of(self, task: TaskActor) -> list[TaskActor]:
        return [self.tasks[position] for position in self._scenario._jobs[task.job.id - 1][1]]

    def receive(self, message: Any) -> None:
        if type(message) is Call:
            self._do(message)
        else:
            self._tell(message)
        for task in self.tasks:
            self._check_history(task)

    def _leftovers(self) -> list[object]:
        return self.table._leftovers()

    def _do(self, call: Call) -> None:
        if call.verb == "forwards a signal":
            self._stage.monitor.tell(Forward(SIGUSR1))
        elif call.task is None:
            self.closed = True
            self.table.cancel_all()
        elif call.verb == "spawns":
            self._spawn()
        elif call.verb in ("cancels", "kills"):
            self._tell(Cancel(call.task, None if call.verb == "cancels" else 0.0))
        else:
            self.asking.add(call.task)
            self._tell(AskStacks(call.task))

    def _tell(self, message: Any) -> None:
        if type(message) is Cancel and (task := self.table.live.get(message.task)):
            self.canceled.setdefault(message.task, task.job.attempt)
        self.table.receive(message)

    def _spawn(self) -> None:
        job = self._scenario._jobs[len(self.tasks)][0]
        task = self.table.task_class(self.table, job, self._stage.now())
        if upstream := self.upstream_of(task):
            task.dependencies = Dependencies(list(upstream))
        self.tasks.append(task)
        self.handles[job.name] = Handle(task, cast(Waiters, None))  # which can be read, but not awaited
        self.table.admit(task)

    def task_ended(self, task: TaskDetails) -> None:
        if task.job.id in self.woken or not task.state.terminal:
            raise Broken("A waiter wakes once, at the end", f"{task.job.name} wakes it as {task.state}")
        self.woken[task.job.id] = Outcome(task.timeline, task.current_attempt.stdout)
        self.asking.discard(task.id)

    def output_changed(self, task: TaskDetails) -> None:
        pass  # nobody follows the logs here

    def stacks_arrived(self, task: TaskDetails, stacks: dict[int, str]) -> None:
        self.asking.discard(task.id)

    def _check_history(self, task: TaskActor) -> None:
        states, outcome = task.timeline[::2], self.woken.get(task.job.id)
        if (
            states not in _HISTORIES
            or task.state is not states[-1]
            or (outcome and outcome.timeline != task.timeline)
        ):
            raise Broken(
                "History only moves forward, to one terminal state",
                f"{task.job.name} is {task.state} after {', '.join(states)}",
            )
        if outcome is None and task.state.terminal:
            raise Broken("Every waiter wakes", f"{task.job.name} is {task.state}, and its waiter sleeps on")
        retry = task.job.options.retry
        if task.job.attempt > self.canceled.get(task.job.id, 1 + (retry.times if retry else 0)):
            raise Broken(
                "A task is retried only as it asked", f"{task.job.name} is in attempt {task.job.attempt}"
            )


def _call(verb: str, task: int | None, fault: str | None = None) -> Step:
    return Step("app", "tasks", Call, Call(verb, task), fault)
