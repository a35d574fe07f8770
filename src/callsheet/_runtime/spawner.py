"""Turning descriptions into task actors on one engine."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from threading import get_ident
from typing import Any, NamedTuple, Protocol

from callsheet._engine.engine import Engine
from callsheet._model.diagnosis.blame import Verdict
from callsheet._model.features import FEATURES, needed_features
from callsheet._model.options import NO_OPTIONS, Options
from callsheet._model.requests import Job, PackedFunction, Plan, Program, make
from callsheet._model.resources import Demand, demand_of
from callsheet._model.tasks import Command, Description, command_name, function_name
from callsheet._runtime.handle import Handle
from callsheet._runtime.snapshots.pickling import CannotTravel
from callsheet._runtime.snapshots.surroundings import SurroundingsReader, program_of
from callsheet._runtime.snapshots.tasks import Arguments, FunctionSnapshot, Snapshots
from callsheet._runtime.waiting import checked_handles
from callsheet.actors import Collector
from callsheet.actors.submitter.placement import obstacle
from callsheet.actors.task import Dependencies, Listener, TaskActor
from callsheet.backends.base import Backend
from callsheet.statemachine.lifecycle import TERMINAL

_ids = itertools.count(1)
_DEMANDS_KEPT = 4096
_NO_LOOP = "spawn() needs a running event loop. Call it from async code, such as asyncio.run(main())."


class Intake(Protocol):
    """A record's part in spawning: it looks at what a task is made of, while that is still at hand."""

    def subject(self, what: object, options: Options, keyed: bool) -> Any:
        """Describe a function or a `Command`, for any number of tasks."""

    def enter(self, task: TaskActor, call: "Call", inputs: list[Handle[Any]]) -> None: ...


class Call(NamedTuple):
    subject: Any
    key: str | None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None


Prepared = tuple[Plan, FunctionSnapshot | Verdict, Any]


class Spawner:
    def __init__(self, engine: Engine, backend: Backend, snapshots: Snapshots, collector: Collector) -> None:
        self.engine = engine
        self.collector = collector
        self._backend = backend
        self.snapshots = snapshots
        self._surroundings = SurroundingsReader()
        self._possible: set[Demand] = set()
        self._last_plan: Plan | None = None
        self._last_widened: tuple[Plan, Plan] | None = None
        self.on_spawn: tuple[Callable[[TaskActor], None], ...] = ()
        """Called in the spawning thread and context, before the task is admitted."""
        self.on_closing: tuple[Callable[[], Future[None]], ...] = ()
        """Called when the last task has ended; closing waits for what they return."""
        self.intake: Intake | None = None
        self.initializer: object = None

    def spawn(self, description: Description[Any]) -> Handle[Any]:
        options, after = description._options, description._after
        if isinstance(description, Command):
            name = options.name or options.key or command_name(description)
            plan = self._plan(name, options, None, program_of(description, self.engine.settings))
            subject = self.intake.subject(description, options, bool(options.key)) if self.intake else None
            call = subject and Call(subject, options.key)
            return self._admit(Job(next(_ids), name, plan), after, call)
        fn, args, kwargs = description._parts
        name = options.name or options.key or function_name(fn)
        return self.call(self.prepare(fn, options, name), name, args, kwargs, after, None, options.key)

    def prepare(self, fn: Callable[..., Any], options: Options, name: str, keyed: bool = False) -> Prepared:
        """Snapshot a function and the application, for any number of calls."""
        snapshot: FunctionSnapshot | Verdict
        try:
            snapshot = self.snapshots.function(fn)
        except CannotTravel as error:
            snapshot = error.verdict
        subject = self.intake and self.intake.subject(fn, options, keyed or bool(options.key))
        function = b"" if isinstance(snapshot, Verdict) else snapshot.packed
        return self._plan(name, options, function, None), snapshot, subject

    def call(
        self,
        prepared: Prepared,
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None,
        after: Iterable[object],
        group: Listener | None = None,
        key: str | None = None,
    ) -> Handle[Any]:
        plan, function, subject = prepared
        call = subject and Call(subject, key, args, kwargs)
        if isinstance(function, Verdict):
            return self._admit(Job(next(_ids), name, plan), (), call, group, verdict=function)
        try:
            arguments = self.snapshots.arguments(function, args, kwargs)
        except CannotTravel as error:
            return self._admit(Job(next(_ids), name, plan), (), call, group, verdict=error.verdict)
        classes: Sequence[object] = function.classes
        inputs, dragon_type = None, function.pickled.findings.dragon_type
        if isinstance(arguments, Arguments):
            inputs = list(arguments.findings.handles)
            classes = [*classes, *arguments.classes, *(each._classes for each in inputs if each._classes)]
            dragon_type = dragon_type or arguments.findings.dragon_type
            plan = self._with_packed(plan, arguments.packed)
        if dragon_type and not plan.options.dragon:
            raise ValueError(f'Task "{name}" is given a Dragon {dragon_type}. Add dragon=True.')
        payload = arguments if inputs is None else arguments.payload  # type: ignore[union-attr]
        job = make(Job, (next(_ids), name, plan, payload, 1, b""))
        return self._admit(job, after, call, group, inputs, classes or None)

    def _with_packed(self, plan: Plan, packed: PackedFunction) -> Plan:
        """Like tasks must keep sharing one plan, by which they are known and sent ahead together."""
        if packed is plan.function:
            return plan
        last = self._last_widened
        if last is not None and last[0] is plan and last[1].function is packed:
            return last[1]
        widened = plan._replace(function=packed)
        if len(plan.function or b"") + len(packed) <= self.engine.settings.send_ahead_bytes:
            self._last_widened = plan, widened
        return widened

    def _plan(self, name: str, options: Options, function: Any, program: Program | None) -> Plan:
        host = self.engine.host
        if host is None or not self.engine.pinned:
            host = self.engine.ensure_driven()
        surroundings = self._surroundings.surroundings(options, host.library if host else "asyncio")
        last = self._last_plan
        if (
            last
            and last.function is function
            and last.options is options
            and last.surroundings is surroundings
        ):
            return last
        plan = Plan(options, demand_of(options), surroundings, function, program, self.intake is not None)
        if reason := self._obstacle(plan):
            raise ValueError(f'Task "{name}" {reason}')
        if (
            function is not None
            and options is NO_OPTIONS
            and len(function) <= self.engine.settings.send_ahead_bytes
        ):
            self._last_plan = plan
        return plan

    def _obstacle(self, plan: Plan) -> str | None:
        features = self.engine.features
        for feature in needed_features(plan):
            if feature not in features:
                can = "; ".join(FEATURES[each] for each in FEATURES if each in features)
                name = type(self._backend).__name__
                return f"needs a backend that can {FEATURES[feature]}. {name} can: {can}."
        if plan.demand not in self._possible:
            if reason := obstacle(plan.demand, self.engine.hosts):
                return reason
            if len(self._possible) >= _DEMANDS_KEPT:
                self._possible.clear()
            self._possible.add(plan.demand)
        return self._backend._obstacle(plan)

    def _admit(
        self,
        job: Job,
        after: Iterable[object],
        call: Call | None,
        group: Listener | None = None,
        inputs: list[Handle[Any]] | None = None,
        classes: object = None,
        verdict: Verdict | None = None,
    ) -> Handle[Any]:
        engine = self.engine
        table = engine.table
        if len(table.live) >= engine.settings.pending_tasks:
            raise RuntimeError(
                f"There are {len(table.live):,} unfinished tasks, which is the limit. "
                "Use `await rt.room()` before spawn(), or rt.map(), or raise Settings.pending_tasks."
            )
        task = table.task_class(table, job, engine.now())
        task.group, task.verdict = group, verdict
        if after or inputs:
            task.dependencies = self._dependencies(inputs or [], after)
        handle: Handle[Any] = Handle(task, classes)
        if call is not None and self.intake is not None:
            self.intake.enter(task, call, inputs or [])
        for hook in self.on_spawn:
            hook(task)
        host = engine.host
        if host is not None and host.thread == get_ident():
            engine.admit(task)
            return handle
        with engine.lock:  # so that the engine does not leave its loop in between
            if engine.ensure_driven() is None:
                raise RuntimeError("This runtime is closed." if engine.stopped else _NO_LOOP)
            engine.admit_later(task)
        return handle

    def _dependencies(self, inputs: list[Handle[Any]], after: Iterable[object]) -> Dependencies:
        upstream = [handle._task for handle in (*inputs, *checked_handles("after", after))]
        for task in upstream:
            if task.table is not self.engine.table and task.state not in TERMINAL:
                raise ValueError(f'"{task.job.name}" is running in another runtime. Await it first.')
        return Dependencies(upstream, len(inputs))
