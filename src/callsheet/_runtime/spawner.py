"""Turning a `Task` or a `Command` into a task actor on one engine.

All of this happens in the caller's thread, before `spawn` returns. So the task is a snapshot of that moment,
and a request that can never be met is refused there and then, with an exception that points at the caller.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import replace
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple

from callsheet._engine.engine import Engine
from callsheet._engine.memo import BriefMemo
from callsheet._model.diagnosis.blame import Verdict
from callsheet._model.environment import Surroundings
from callsheet._model.features import FEATURES, needed_features
from callsheet._model.files import Files
from callsheet._model.named_files import with_values
from callsheet._model.options import NO_KEY_FOR_A_CALL, NO_OPTIONS, Options
from callsheet._model.requests import Job, PackedFunction, Plan, Program, make
from callsheet._model.resources import Demand, cores_of, demand_of
from callsheet._model.service import Service, method_name, names_port
from callsheet._model.serving import Method, ServiceSpec, no_calls
from callsheet._model.tasks import Command, Description, Task, command_name, function_name
from callsheet._runtime.handle import Handle, streamed
from callsheet._runtime.producers import Producers
from callsheet._runtime.put import PutHandle
from callsheet._runtime.services import ServiceHandle
from callsheet._runtime.snapshots.files import files_of_call, files_of_command, paths_in
from callsheet._runtime.snapshots.pickling import CannotTravel
from callsheet._runtime.snapshots.put_values import PutValue
from callsheet._runtime.snapshots.surroundings import SurroundingsReader, program_of
from callsheet._runtime.snapshots.tasks import (
    Arguments,
    FunctionSnapshot,
    Inputs,
    PackedTaskFunction,
    Snapshots,
)
from callsheet._runtime.waiters import Listener, Waiters
from callsheet._runtime.waiting import checked_handles
from callsheet.actors.call import CallActor
from callsheet.actors.dependencies import Dependencies
from callsheet.actors.result_cache import Call, ResultCache
from callsheet.actors.service import ServiceActor
from callsheet.actors.submitter.counted import shortage
from callsheet.actors.submitter.placement import obstacle
from callsheet.actors.task import TaskActor
from callsheet.statemachine.lifecycle import TERMINAL

_ids = itertools.count(1)
next_id = _ids.__next__
_DEMANDS_KEPT = 4096
_NO_LOOP = "spawn() needs a running event loop. Call it from async code, or use callsheet.sync.Runtime."


class Prepared(NamedTuple):
    """A function that is ready for any number of calls."""

    plan: Plan
    snapshot: FunctionSnapshot | Verdict
    """A verdict if it cannot be pickled. That fails its tasks, and is not raised by `spawn`."""
    subject: Any
    """The result cache's description of it, if there is a cache."""
    fn: Callable[..., Any]


class HandleClasses(NamedTuple):
    task: type[Handle[Any]] = Handle
    service: type[ServiceHandle[Any]] = ServiceHandle
    put: type[PutHandle[Any]] = PutHandle


def next_ids(count: int) -> int:
    """Return the first of so many in a row. No other thread comes in between, since all of it runs in C."""
    return list(itertools.islice(_ids, count))[0]  # noqa: RUF015 (all must be taken)


class Spawner:
    def __init__(
        self,
        engine: Engine,
        snapshots: Snapshots,
        waiters: Waiters,
        cache: ResultCache | None,
        handle_classes: HandleClasses,
    ) -> None:
        self.engine = engine
        self._task_handle, self._service_handle, self._put_handle = handle_classes
        self.snapshots = snapshots
        self._waiters = waiters
        self.cache = cache
        self._record = None if cache is None else cache.folder
        self._producers = Producers(snapshots.notices)
        self._surroundings = SurroundingsReader()
        self._inputs: BriefMemo[Inputs] = BriefMemo(engine)
        self._possible: set[Demand] = set()
        self._services: weakref.WeakValueDictionary[int, ServiceHandle[Any]] = weakref.WeakValueDictionary()
        self._last_plan: Plan | None = None
        self._last_widened: tuple[Plan, Plan] | None = None

    def spawn(self, description: Description[Any], on_end: Listener | None = None) -> Handle[Any]:
        if not isinstance(description, Task):
            if isinstance(description, Service):
                return self._spawn_service(description, on_end)
            assert isinstance(description, Command)
            return self._spawn_command(description, None, on_end)
        options, after = description._options, description._after
        fn, args, kwargs = description._parts
        name = options.name or options.key or function_name(fn)
        return self.call(self.prepare(fn, options, name), name, args, kwargs, after, on_end, options.key)

    def _spawn_command(
        self, command: Command[Any], spec: ServiceSpec | None, on_end: Listener | None
    ) -> Handle[Any]:
        options = command._options
        name = options.name or options.key or command_name(command)
        if spec is None and names_port(command):
            raise ValueError(
                f'Task "{name}" is given PORT, which only a service gets. Spawn Service(command).'
            )
        plan = self._plan(name, options, None, program_of(command, self.engine.settings))
        if spec is not None:
            plan = self._as_service(name, plan, spec)
        call = None
        if self.cache is not None:
            call = Call(self.cache.describe(command, options, bool(options.key)), options.key)
        files = files_of_command(command, self._record if options.key else None)
        return self.admit(Job(next(_ids), name, plan, files=files), command._after, call, on_end)

    def _spawn_service(self, service: Service[Any], on_end: Listener | None) -> Handle[Any]:
        runs, cls = service._runs, None
        if isinstance(runs, Command):
            handle = self._spawn_command(runs, service._spec, on_end)
        else:
            fn, args, kwargs = runs._parts
            name, cls = runs._options.name or function_name(fn), fn if isinstance(fn, type) else None
            prepared = self.prepare(fn, runs._options, name)
            prepared = prepared._replace(plan=self._as_service(name, prepared.plan, service._spec))
            handle = self.call(prepared, name, args, kwargs, runs._after, on_end)
        assert isinstance(handle, ServiceHandle)
        handle._connect(self, cls)
        return handle

    def _as_service(self, name: str, plan: Plan, spec: ServiceSpec) -> Plan:
        plan = replace(plan, service=spec)
        if reason := self._obstacle(plan):
            raise ValueError(f'Service "{name}" {reason}')
        return plan

    def _prepare_call(self, fn: Callable[..., Any], options: Options) -> Prepared:
        if self.engine.driver is None or not self.engine.pinned:
            self.engine.ensure_driven()
        cls = self._service_of(options)._class
        subject_fn = fn
        if cls is not None and not isinstance(fn, Method) and (name := method_name(fn, cls)):
            fn = Method(name)
        snapshot: FunctionSnapshot | Verdict
        try:
            snapshot = (
                self.snapshots.method(fn.__name__) if isinstance(fn, Method) else self.snapshots.function(fn)
            )
        except CannotTravel as error:
            snapshot = error.verdict
        plan = self.plan_of_call(options, b"" if isinstance(snapshot, Verdict) else snapshot.packed)
        subject = None if self.cache is None else self.cache.describe(subject_fn, plan.options, False)
        return Prepared(plan, snapshot, subject, fn)

    def plan_of_call(self, options: Options, function: Sized) -> Plan:
        """A call runs on each rank of its service, and needs no place of its own."""
        handle = self._service_of(options)
        theirs = handle._task.job.plan
        if options.on is not handle or theirs.options.ranks is not None:
            options = options._replace(on=handle, ranks=theirs.options.ranks)
        return Plan(options, (), theirs.surroundings, function, None)

    def _service_of(self, options: Options) -> ServiceHandle[Any]:
        assert options.on is not None
        if (handle := self._services.get(options.on.id)) is None:
            raise ValueError(f'Service "{options.on.name}" has ended, or belongs to another runtime.')
        if handle._task.is_program:
            raise no_calls(handle.name)
        handle._is_used = True
        return handle

    def prepare(self, fn: Callable[..., Any], options: Options, name: str, keyed: bool = False) -> Prepared:
        """Snapshot a function and the application, for any number of calls."""
        if options is not NO_OPTIONS and options.on is not None:
            if keyed:
                raise ValueError(NO_KEY_FOR_A_CALL)
            return self._prepare_call(fn, options)
        snapshot: FunctionSnapshot | Verdict
        try:
            snapshot = self.snapshots.function(fn)
        except CannotTravel as error:
            snapshot = error.verdict
        cache = self.cache
        subject = None if cache is None else cache.describe(fn, options, keyed or bool(options.key))
        function = b"" if isinstance(snapshot, Verdict) else snapshot.packed
        return make(Prepared, (self._plan(name, options, function, None), snapshot, subject, fn))

    def call(
        self,
        prepared: Prepared,
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None,
        after: Iterable[object],
        on_end: Listener | None = None,
        key: str | None = None,
    ) -> Handle[Any]:
        plan, function, subject, fn = prepared
        call = None if subject is None else make(Call, (subject, key, args, kwargs))
        if isinstance(function, Verdict):
            return self.admit(Job(next(_ids), name, plan), (), call, on_end, verdict=function)
        try:
            arguments = self.snapshots.arguments(function, args, kwargs)
        except CannotTravel as error:
            return self.admit(Job(next(_ids), name, plan), (), call, on_end, verdict=error.verdict)
        classes: Sequence[object] = function.classes
        inputs, dragon_type = None, function.pickled.findings.dragon_type
        if isinstance(arguments, Arguments):
            inputs = list(arguments.findings.handles)
            classes = [*classes, *arguments.classes, *(each._classes for each in inputs if each._classes)]
            # A service's handle is kept too, so that the task's calls get its cause if it ends.
            classes += [each for each in inputs if isinstance(each, ServiceHandle)]
            dragon_type = dragon_type or arguments.findings.dragon_type
            plan = self._with_packed(plan, arguments.packed)
        if dragon_type and not _own_options(plan).dragon:
            raise ValueError(f'Task "{name}" is given a Dragon {dragon_type}. Add dragon=True.')
        payload = arguments if inputs is None else arguments.payload  # type: ignore[union-attr]
        files = None
        if key is not None or (plan.options is not NO_OPTIONS and plan.options.on is None):
            values = (*args, *kwargs.values()) if kwargs else args
            if key is not None and (isinstance(arguments, Arguments) or function.pickled.findings.puts):
                puts = arguments.findings.puts if isinstance(arguments, Arguments) else ()
                values += (*paths_in([*function.pickled.findings.puts, *puts]),)
            files = files_of_call(fn, values, plan.options, self._record if key else None, bool(inputs))
        job = make(Job, (next(_ids), name, plan, payload, 1, b"", files, None))
        return self.admit(job, after, call, on_end, inputs, classes or ())

    def put(self, value: object) -> Handle[Any]:
        return self._put_handle(next(_ids), PutValue(value, self.engine.settings), self._waiters)

    def add_inputs(self, job: Job, values: list[object]) -> Job | Verdict:
        """Pickle its dependencies' values into a job, on the loop. Tasks that take the same ones share it."""
        if job.files is not None:
            job = job._replace(files=with_values(job.files, values))
        try:
            inputs = self._inputs.get(values, lambda: self.snapshots.inputs(values))
            return self.snapshots.with_inputs(job, inputs)
        except CannotTravel as error:
            return error.verdict

    def _with_packed(self, plan: Plan, packed: PackedFunction) -> Plan:
        """Like tasks must keep sharing one plan, by which they are known and sent ahead together."""
        if packed is plan.function:
            return plan
        last = self._last_widened
        if last is not None and last[0] is plan and last[1].function is packed:
            return last[1]
        widened = replace(plan, function=packed)
        if len(plan.function or b"") + len(packed) <= self.engine.settings.send_ahead_bytes:
            self._last_widened = plan, widened
        return widened

    def _plan(self, name: str, options: Options, function: Any, program: Program | None) -> Plan:
        """Return a plan that has been checked. A run of like tasks shares one, and so is checked once."""
        driver = self.engine.driver
        if driver is None or not self.engine.pinned:
            driver = self.engine.ensure_driven()
        surroundings = self._surroundings.surroundings(options, driver.library if driver else "asyncio")
        last = self._last_plan
        if (
            last
            and last.function is function
            and last.options is options
            and last.surroundings is surroundings
        ):
            return last
        plan = self.checked_plan(name, options, surroundings, function, program)
        # A large function is not remembered, since it would stay in memory after its tasks.
        if (
            function is not None
            and options is NO_OPTIONS
            and len(function) <= self.engine.settings.send_ahead_bytes
        ):
            self._last_plan = plan
        return plan

    def checked_plan(
        self, name: str, options: Options, surroundings: Surroundings, function: Any, program: Program | None
    ) -> Plan:
        plan = Plan(options, demand_of(options), surroundings, function, program, self.cache is not None)
        if reason := self._obstacle(plan):
            raise ValueError(f'Task "{name}" {reason}')
        return plan

    def _obstacle(self, plan: Plan) -> str | None:
        """Say why a task of this plan could never run here."""
        features, backend = self.engine.features, self.engine.actors.backend
        for feature in needed_features(plan):
            if feature not in features:
                can = "; ".join(FEATURES[each] for each in FEATURES if each in features)
                name = type(backend).__name__
                return f"needs a backend that can {FEATURES[feature]}. {name} can: {can}."
        if plan.demand not in self._possible:
            if reason := self._lack_of_room(plan) or shortage(plan.demand, self.engine.resources):
                return reason
            if len(self._possible) >= _DEMANDS_KEPT:
                self._possible.clear()
            self._possible.add(plan.demand)
        return backend._obstacle(plan)

    def _lack_of_room(self, plan: Plan) -> str | None:
        engine, demand, memory = self.engine, plan.demand, str(plan.options.memory or "")
        if engine.most_cores is not None and (cores := cores_of(demand)) > engine.most_cores:
            return f"needs {cores} cores, but max_workers is {engine.most_cores}. Raise that."
        if not engine.elastic:
            return obstacle(demand, engine.hosts, memory)
        if pinned := tuple(need for need in demand if need.host is not None):
            return obstacle(pinned, engine.hosts, memory)
        if engine.hosts and obstacle(demand, engine.hosts) is None:
            return None
        most = engine.actors.backend._most_hosts(engine.hosts)
        more = engine.actors.backend._asking_for_more()
        reason = None if most is None else obstacle(demand, most, memory, are_planned=bool(more))
        return reason and f"{reason} {more}".rstrip()

    def admit(
        self,
        job: Job,
        after: Iterable[object],
        call: Call | None,
        on_end: Listener | None = None,
        inputs: list[Handle[Any]] | None = None,
        classes: Sequence[object] = (),
        verdict: Verdict | None = None,
    ) -> Handle[Any]:
        engine = self.engine
        table = engine.table
        if len(table.live) + len(engine.arriving) >= engine.settings.pending_tasks:
            raise RuntimeError(
                f"There are {engine.unfinished:,} unfinished tasks, which is the limit. "
                "Wait for rt.room() before spawn(), or use rt.map(), or raise Settings.pending_tasks."
            )
        # A sub-task is spawned within a turn, even in the last ones, for which there is no loop.
        if engine.driver is None and job.lineage is None:
            self._require_loop()  # before the cache and the observers hear of a task that never comes
        plan = job.plan
        if plan.service is not None:
            if isinstance(plan.function, PackedTaskFunction):
                reached = frozenset(place for each in plan.function.states for place in each.reach.variables)
                job = job._replace(plan=replace(plan, service=plan.service._replace(variables=reached)))
            task: TaskActor = ServiceActor(table, job, engine.now())
            handle: Handle[Any] = self._service_handle(task, self._waiters, classes, on_end)
            self._services[job.id] = handle  # type: ignore[assignment]
        else:
            service: Any = plan.options.on
            if service is None:
                task = TaskActor(table, job, engine.now())
            else:
                task = CallActor(table, job, engine.now(), service._task)
            handle = self._task_handle(task, self._waiters, classes, on_end)
        task.verdict = verdict
        if after or inputs:
            task.dependencies = self._dependencies(inputs or [], after)
        files = job.files
        if files is not None and files.inputs:
            self._await_producers(task, files)
        task.owner = handle  # which keeps the handle alive, so that `rt[id]` can find it
        if call is not None and self.cache is not None:
            task.cache_entry, consult = self.cache.enter(task, call, inputs or [], classes)
            if consult:
                task.dependencies = task.dependencies or Dependencies([])
                task.dependencies.consult_cache = True
        observers = engine.observers
        if observers.on_spawned:
            observers.call(observers.on_spawned, task)
        driver = engine.driver
        if (driver is not None and driver.thread == get_ident()) or job.lineage is not None:
            engine.admit(task)
        else:
            with engine.lock:  # so that the engine does not leave its loop in between
                self._require_loop()
                engine.admit_later(task)
        if files is not None and files.outputs:  # last, so that nothing waits for a task that was refused
            self._producers.add(task, files)
            forget = partial(self._producers.remove, files)
            if not self._waiters.for_end.add(task, forget):
                forget(task)
        return handle

    def admit_rest(self, job: Job, run: int, on_end: Listener, classes: Sequence[object]) -> Handle[Any]:
        """Admit, within a turn, items that a run has left. They were accepted with it, so none is refused."""
        engine = self.engine
        task = TaskActor(engine.table, job, engine.now())
        task.owner = handle = self._task_handle(task, self._waiters, classes, on_end)
        engine.observers.call(engine.observers.on_spawned, task)
        engine.admit_beside(task, run)
        return handle

    def _await_producers(self, task: TaskActor, files: Files) -> None:
        if producers := self._producers.of_inputs(files, task.name):
            dependencies = task.dependencies = task.dependencies or Dependencies([])
            dependencies.upstream += producers
            dependencies.by_files = len(producers)

    def _require_loop(self) -> None:
        if self.engine.ensure_driven() is None:
            raise RuntimeError("This runtime is closed." if self.engine.stopped else _NO_LOOP)

    def _dependencies(self, inputs: list[Handle[Any]], after: Iterable[object]) -> Dependencies:
        upstream = [
            *inputs,
            *(each for each in checked_handles("after", after) if not isinstance(each, PutHandle)),
        ]
        for handle in upstream:
            if handle._waiters is not self._waiters and handle.state not in TERMINAL:
                raise ValueError(f'"{handle.name}" is running in another runtime. Wait for its end first.')
            if handle._shares_its_task:
                raise ValueError(f'To depend on an item of "{handle.name}", give its map() handles=True.')
        for handle in inputs:
            if handle in streamed and handle._task.options.key is None:
                raise ValueError(
                    f'The items of "{handle.name}" go to its stream, so it has no value to pass on.'
                )
        return Dependencies([handle._task for handle in upstream], len(inputs))


def _own_options(plan: Plan) -> Options:
    """Return those that shape the process: for a call, its service's."""
    service: Any = plan.options.on
    return plan.options if service is None else service._task.options
