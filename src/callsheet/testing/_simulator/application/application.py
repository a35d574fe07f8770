"""The simulated application: it spawns, cancels and waits, by way of the real task table.

It also checks each task's history after every step, since a wrong state may last for one step only.
"""

import pickle
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace
from signal import SIGUSR1
from typing import Any, NamedTuple, cast

from callsheet._engine.engine import Engine
from callsheet._engine.file_checks import FileChecks
from callsheet._model import inside
from callsheet._model.diagnosis.blame import Verdict
from callsheet._model.failures import Failure, FailureKind
from callsheet._model.requests import Answer, Job, Launch, Lineage
from callsheet._model.runs import ItemsDone, Run
from callsheet._runtime.handle import Handle
from callsheet._runtime.services import finish_tasks_then_services
from callsheet._runtime.waiters import Listener, Waiters
from callsheet.actors import messages as m
from callsheet.actors.actor import Actor
from callsheet.actors.call import CallActor
from callsheet.actors.dependencies import Dependencies
from callsheet.actors.observer import Observer
from callsheet.actors.sending_ahead import window
from callsheet.actors.service import ServiceActor
from callsheet.actors.table import TaskTable
from callsheet.actors.task import TaskActor
from callsheet.actors.view import TaskDetails
from callsheet.statemachine.lifecycle import State
from callsheet.testing._simulator.application.calls import Call, call
from callsheet.testing._simulator.application.engine import Routine, SimulatedEngine
from callsheet.testing._simulator.application.executing import Executing
from callsheet.testing._simulator.application.mapping import MapReading
from callsheet.testing._simulator.application.readers import Reader
from callsheet.testing._simulator.application.record import Record
from callsheet.testing._simulator.application.runs import RunReading
from callsheet.testing._simulator.application.submitting import Spawning
from callsheet.testing._simulator.clusters.base import BRIEF
from callsheet.testing._simulator.failing_hooks import FailingObserver
from callsheet.testing._simulator.parts import Part, Target
from callsheet.testing._simulator.scenario import Scenario
from callsheet.testing._simulator.stage import Broken, SimulatedStage, Step

BREAKDOWN = Verdict.of(Failure(FailureKind.LOST, "The simulated runtime broke down"))
_HISTORIES = {
    (State.NEW, *middle, *end)
    for middle in ((), (State.RUNNING,))
    for end in ((), (State.FAILED,), (State.CANCELED,), (State.DONE,))
} - {(State.NEW, State.DONE)}


class Outcome(NamedTuple):
    """What a waiter saw when it woke."""

    timeline: tuple[Any, ...]
    stdout: str


class Origin(NamedTuple):
    """The rank that spawned a task, and its own number for it."""

    launch: Launch
    rank: int
    number: int


class Application(Actor):
    """It stands where the runtime does, and hears all that the table tells its `Waiters`."""

    def __init__(self, stage: SimulatedStage, scenario: Scenario, table: TaskTable) -> None:
        self._stage: SimulatedStage = stage
        self._scenario = scenario
        self.table = table
        self.engine = SimulatedEngine(stage, table)
        self._waiters = Waiters(cast(Engine, self.engine), logs_unseen_failures=False)
        file_checks = FileChecks(cast(Engine, self.engine))
        self.record: Record | None = None
        if scenario.stored is not None:
            keys = [scenario._parts[name].job.options.key for name in scenario.stored]
            self.record = Record(self.engine, file_checks, keys)
        cache = None if self.record is None else self.record.cache
        TaskTable.__init__(table, self, cache, self._add_inputs, deepcopy, file_checks.after_task)
        table._join(stage)
        self.tasks: list[TaskActor] = []
        self.handles: dict[str, Handle[Any]] = {}
        self.woken: dict[int, Outcome] = {}
        self.canceled: dict[int, int] = {}
        """The attempt that each task was in when it heard of its cancellation."""
        self.asking: set[int] = set()
        """The tasks whose stacks it waits for."""
        self.closed = False
        """Whether it has shut down, which cancels everything."""
        self.upstream: dict[int, list[TaskActor]] = {}
        self.origins: dict[int, Origin] = {}
        self.readers: dict[int, Reader] = {}
        self.stopped: dict[int, int] = {}
        """For each service that it has asked to stop, how many tasks there were by then."""
        self.last_sent: dict[int, int] = {}
        """For each cancelled call, the last launch id that any call had been given by then."""
        self.warnings: dict[str, str] = {}
        self.on_news: Callable[[str, TaskDetails, Any], None] = lambda news, task, details: None
        self.was_torn_down = False
        """Whether its engine has stopped, with the tasks that are left ended at once."""
        self._waits_for_record = False
        self._closing: Routine | None = None
        self.submitting = self._way_to_submit()
        pool = self.submitting.pool if isinstance(self.submitting, Executing) else None
        self.observers: list[Observer] = [each for each in (self.record, pool) if each is not None]
        if "hooks" in scenario.features:
            self.observers.insert(0, FailingObserver(stage))
        stage.observers.replace(self.observers)
        stage.find = table.live.get

    def _way_to_submit(self) -> Spawning:
        parts, way = self._scenario._parts, self._scenario.through
        names = [name for name, part in parts.items() if part.parent is None]

        def spawn(name: str, on_end: Listener | None) -> Handle[Any]:
            return self._spawn(parts[name], None, on_end)

        common = names, spawn, lambda: len(self.tasks) + 1
        if way == "executor":
            return Executing(*common, self.engine)
        if way.endswith("in runs"):
            return RunReading(self._spawn_run, *common, self.engine, way)
        return Spawning(*common) if way == "spawn" else MapReading(*common, self.engine, way)

    def close(self) -> None:
        self.submitting.close()
        if self._closing is not None:
            self._closing.close()

    # What it can do next

    def calm_steps(self) -> list[Step]:
        steps = [call("has room in its record")] * self._waits_for_record
        if not self.closed:
            steps += self.submitting.calm_steps()
            steps += [
                call(v, r.task) for r in self.readers.values() if not r.is_slow and (v := r.next_verb())
            ]
            steps += [call("goes on closing")] * bool(self._closing and self._closing.can_go_on)
        return steps + (self.record.calm_steps() if self.record else [])

    def slow_steps(self) -> list[Step]:
        """Return what it does only when all else has settled."""
        reads = [call(verb, each.task) for each in self.readers.values() if (verb := each.next_verb())]
        return [] if self.closed else reads + self.submitting.slow_steps() or self._leaving()

    def faults(self) -> Iterator[Step]:
        if not self.closed:
            yield from self.submitting.faults()
        for task in self.table.live.values():
            yield call("cancels", task, "cancel")
            yield call("kills", task, "cancel_without_grace")
            if "stacks" in self._stage.features:
                yield call("asks for the stacks of", task, "stacks")
            if task.id in self.table.services and task.id not in self.stopped:
                yield call("stops", task, "shutdown")
            if (reader := self.readers.get(task.id)) is not None and reader.is_open:
                yield call("drops the stream of", task, "cancel")
                if not reader.is_slow:
                    yield call("turns slow to read from", task, "slow")
        if self.table.live and not self.closed:
            yield from (call("shuts down", fault="shutdown"), call("forwards a signal", fault="forward"))
            if self._scenario._needs_agents or self._scenario.through != "spawn":
                yield from (call("loses its loop", fault="shutdown"), call("breaks down", fault="shutdown"))
            if not self._waits_for_record:
                yield call("waits for its record", fault="slow")
            yield from self._leaving()  # which is no fault, and like a timer may come at any moment

    def _leaving(self) -> list[Step]:
        """Leaving the block changes something only for services and streams."""
        matters = self.table.services or any(task in self.table.live for task in self.readers)
        return [call("closes")] if matters and self.submitting.is_done and self._closing is None else []

    def receive(self, message: Any) -> None:
        if type(message) is Call:
            self._do(message)
        elif hasattr(message, "task"):
            self._tell(message)
        else:
            assert self.engine.added_actor is not None
            self.engine.added_actor.receive(message)
        while self.engine.calls and not isinstance(self.submitting, Executing):  # no other thread made them
            self.engine.calls.popleft()()
        for task in self.tasks:
            self._check_history(task)
        for child in self.origins:
            self._check_parent(self.tasks[child - 1])
        self.submitting.check(at_rest=False)

    def _leftovers(self) -> list[object]:
        return self.table._leftovers()

    def _do(self, done: Call) -> None:
        verb, task = done.verb, done.task or 0
        match verb:
            case "cancels" | "kills":
                self._tell(m.Cancel(task, None if verb == "cancels" else 0.0))
            case "asks for the stacks of":
                self.asking.add(task)
                self._tell(m.AskStacks(task))
            case "forwards a signal":
                self._stage.monitor.tell(m.Forward(SIGUSR1))
            case "shuts down":
                self.closed = True
                self.table.cancel_all()
            case "loses its loop" | "breaks down":
                self._tear_down(BREAKDOWN if verb == "breaks down" else None)
            case "waits for its record" | "has room in its record":
                self._waits_for_record = verb == "waits for its record"
                self._stage.submitter.tell(m.Hold(self._waits_for_record))
            case "hears from its record" | "hears all from its record":
                assert self.record is not None
                self.record.answer(every="all" in verb)
            case "closes" | "goes on closing":
                self._closing = self._closing or Routine(
                    finish_tasks_then_services(cast(Engine, self.engine))
                )
                self._closing.go_on()
                if self._closing.is_over and self.table.live:
                    raise Broken("Closing waits for every task", f"{len(self.table.live)} have not ended")
            case "stops":
                self._tell(m.StopService(task))
            case "streams" | "reads from" | "turns slow to read from" | "drops the stream of":
                self.readers[task].do(verb)
            case _:
                self.submitting.do(done)

    def _tear_down(self, verdict: Verdict | None) -> None:
        self.closed = self.was_torn_down = True
        left = list(self.table.live.values())
        self.table.end_all(verdict)
        for task in left:
            if (task.state, task.failure) != (
                (State.FAILED, verdict.failures[0]) if verdict else (State.CANCELED, None)
            ):
                raise Broken(
                    "A runtime that stops ends its tasks", f"{task.name} is {task.state}: {task.failure}"
                )

    def _tell(self, message: Any) -> None:
        task = self.table.live.get(message.task)
        if task is not None and type(message) is m.Cancel:
            self._note_cancel(task)
        elif type(message) is m.StopService:
            self.stopped.setdefault(message.task, len(self.tasks))
        self.table.receive(message)
        if task is not None and type(message) is m.OpenStream and task.items is not None:
            self.readers[task.id].gathered = len(task.items.unread or ())
        # A closing runtime gives up on a stream that is not read.
        if task is not None and type(message) is m.ReaderIdle and task.cancel_requested and self._closing:
            self._note_cancel(task)

    def _note_cancel(self, task: TaskActor) -> None:
        self.canceled.setdefault(task.id, task.job.attempt)
        if isinstance(task, CallActor):
            self.last_sent.setdefault(task.id, self.table.last_call_launch)

    # Spawning, for itself and for tasks

    def _spawn_run(self, name: str, run: Run, on_end: Listener) -> Handle[Any]:
        part = self._scenario._parts[name]
        return self._spawn(part._replace(job=part.job._replace(arguments=run)), None, on_end)

    def _spawn(self, part: Part, origin: Origin | None, on_end: Listener | None = None) -> Handle[Any]:
        job = part.job._replace(id=len(self.tasks) + 1)
        if origin is not None:
            self.origins[job.id] = origin
            times = sum(self._scenario._part(name) is part for name in self.handles)
            name = f"{job.name}~{times + 1}" if times else job.name
            job = job._replace(name=name, lineage=_lineage(self.table.live[origin.launch.job.id]))
        task: TaskActor
        if part.service is not None:
            service = self._latest(part.service, None)
            assert isinstance(service, ServiceActor)
            options = job.options._replace(on=Target(service.id, service.name))
            job = job._replace(plan=replace(job.plan, options=options))
            task = CallActor(self.table, job, self._stage.now(), service)
        elif job.plan.service is not None:
            task = ServiceActor(self.table, job, self._stage.now())
            if self._scenario.warm and job.options.size == 1:
                task._typical_seconds = BRIEF
                task._window += window(BRIEF, self._stage) - 1
        else:
            task = self.table.task_class(self.table, job, self._stage.now())
        if part.after:
            self.upstream[job.id] = [self._latest(name, origin) for name in part.after]
            task.dependencies = Dependencies(list(self.upstream[job.id]), self._takes_value(task))
        if part.items and origin is None and self._scenario.through == "spawn":
            self.readers[job.id] = Reader(task, self._waiters)
        self.tasks.append(task)
        handle = self.handles[job.name] = task.owner = Handle(task, self._waiters, (), on_end)
        if self.record is not None:
            task.cache_entry, consults = self.record.enter(task)
            if consults:
                task.dependencies = task.dependencies or Dependencies([])
                task.dependencies.consult_cache = True
        if origin is None:
            self._stage.observers.call(self._stage.observers.on_spawned, task)
        self.table.admit(task)
        return handle

    def _takes_value(self, task: TaskActor) -> bool:
        """A function is given the value of its first dependency, unless that goes to a stream."""
        first, *_ = self.upstream[task.id]
        is_streamed = first.id in self.readers and self.readers[first.id].was_opened
        return task.job.plan.program is None and not is_streamed

    def _add_inputs(self, job: Job, values: list[object]) -> Job:
        first, *_ = self.upstream[job.id]
        own = first.location if isinstance(first, ServiceActor) else first.value
        if values != [own] or own is None or (type(own) is list and own is values[0]):
            raise Broken("A task gets a copy of its dependency's value", f"{job.name} gets {values}")
        return job._replace(inputs=pickle.dumps(first.name))

    def _latest(self, name: str, origin: Origin | None) -> TaskActor:
        """Return the task that plays a part, among those of the same spawner."""
        part, launch = self._scenario._parts[name], origin and origin.launch
        return next(
            task
            for task in reversed(self.tasks)
            if self._scenario._part(task.name) is part
            and (launch is None or self.origins[task.id].launch.attempt == launch.attempt)
        )

    def requested(
        self, task: TaskDetails, launch: Launch, rank: int, request: inside.Request | ItemsDone
    ) -> None:
        if isinstance(request, ItemsDone):
            if task.owner._on_end.done is not None:
                raise Broken("A run says which item ended it", f"{task.name} says so twice")
            task.owner._on_end.note(task, request, launch.slots[rank].host)
            return
        origin = Origin(launch, rank, request.number)
        if isinstance(request, inside.SpawnTask):
            if isinstance(task, CallActor) and task.service.state.terminal:
                self._answer(origin, inside.Refused(request.number, RuntimeError, "Its service has ended."))
            else:
                name = self._scenario._part(task.name).children[request.number]
                self._spawn(self._scenario._parts[name], origin)
            return
        child = next((child for child, each in self.origins.items() if each == origin), None)
        if child is None:
            return  # it was refused
        if isinstance(request, inside.CancelTask):
            self._stage.tasks.tell(m.Cancel(child, request.grace))
        else:
            kind = m.Waits if isinstance(request, inside.BeginWait) else m.StopsWaiting
            self._stage.tasks.tell(kind(task.id, child))

    def _answer(self, origin: Origin, answer: object) -> None:
        self._stage.monitor.tell(Answer(origin.launch, origin.rank, answer))

    # What it hears

    def task_ended(self, task: TaskDetails) -> None:
        if task.job.id in self.woken or not task.state.terminal:
            raise Broken("A waiter wakes once, at the end", f"{task.job.name} wakes it as {task.state}")
        self.woken[task.job.id] = Outcome(task.timeline, task.current_attempt.stdout)
        self.asking.discard(task.id)
        self.on_news("ended", task, None)
        self._waiters.task_ended(task)
        if (origin := self.origins.get(task.id)) is not None:
            self._answer(origin, inside.TaskEnded(origin.number, None, task.state is State.DONE))

    def output_changed(self, task: TaskDetails) -> None:
        self.on_news("output", task, None)

    def stacks_arrived(self, task: TaskDetails, stacks: dict[int, str]) -> None:
        self.asking.discard(task.id)
        self.on_news("stacks", task, stacks)

    def stream_is_unread(self, task: TaskDetails) -> None:
        self.on_news("unread", task, None)

    def warn(self, topic: str, message: str) -> None:
        self.warnings.setdefault(topic, message)

    def _check_parent(self, child: TaskActor) -> None:
        spawner = self.origins[child.id].launch.job
        parent = self.tasks[spawner.id - 1]
        is_over = parent.state.terminal or parent.finished is not None or parent.job.attempt > spawner.attempt
        if is_over and not child.state.terminal:
            raise Broken("Children end before their parent", f"{child.name} outlives {parent.name}")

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


def _lineage(parent: TaskActor) -> Lineage:
    above = parent.job.lineage
    holders = {parent.id, parent.service.id} if isinstance(parent, CallActor) else {parent.id}
    ancestors = frozenset(holders).union(above.ancestors if above else ())
    return Lineage(parent.id, ancestors, 1 + (above.depth if above else 0), parent.works_for_a_service)
