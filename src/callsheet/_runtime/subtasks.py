"""Spawning and answering for a running task. `backends/node/worker/inside/subtasks.py` is the other end.

All of it runs on the engine's loop, within a turn. A sub-task is a task like any other, with a handle that is
kept here for as long as the rank keeps its own.
"""

import os
import pickle
from dataclasses import replace
from functools import partial
from typing import Any, cast

from callsheet._model import inside
from callsheet._model.abridging import Verbatim
from callsheet._model.endings import Ending
from callsheet._model.environment import Surroundings
from callsheet._model.options import Options
from callsheet._model.requests import Answer, Job, Launch, Lineage
from callsheet._model.runs import ItemsDone
from callsheet._model.serving import Method
from callsheet._model.tasks import Command
from callsheet._runtime.handle import Handle
from callsheet._runtime.outcomes import ending_of, mark_seen
from callsheet._runtime.snapshots.files import files_of_call, files_of_command
from callsheet._runtime.snapshots.pickling import CannotTravel
from callsheet._runtime.snapshots.surroundings import program_of
from callsheet._runtime.spawner import Spawner, next_id
from callsheet._runtime.streams import ItemReader
from callsheet._runtime.waiters import Waiters
from callsheet.actors.call import CallActor
from callsheet.actors.messages import Cancel, StopsWaiting, Waits
from callsheet.actors.result_cache import Call
from callsheet.actors.task import TaskActor
from callsheet.actors.view import TaskDetails
from callsheet.backends.wire import parcelling
from callsheet.backends.wire.parcels import Parcel
from callsheet.statemachine.lifecycle import State

_SURROUNDINGS_KEPT = 128


class _Child:
    """One of a rank's sub-tasks, and the way back to that rank."""

    handle: Handle[Any]

    def __init__(self, launch: Launch, rank: int, number: int, classes: list[type]) -> None:
        self.launch, self.rank, self.number = launch, rank, number
        self.classes = classes
        """The rank has these, so they go back by reference."""
        self.reader: ItemReader | None = None


class SubTasks:
    def __init__(self, spawner: Spawner, waiters: Waiters) -> None:
        self._spawner = spawner
        self._engine = spawner.engine
        self._waiters = waiters
        self._surroundings: dict[object, Surroundings] = {}

    def serve(
        self, task: TaskDetails, launch: Launch, rank: int, request: inside.Request | ItemsDone
    ) -> None:
        if isinstance(request, ItemsDone):
            task.owner._on_end.note(task, request, launch.slots[rank].host)  # which is a `SpawnedRun`
            return
        parent, key = cast(TaskActor, task), (launch.attempt, rank, request.number)
        if isinstance(request, inside.SpawnTask):
            self._spawn(parent, launch, rank, request)
            return
        children = parent.family.owned if parent.family else {}
        if (child := children.get(key)) is None:
            return  # it was refused
        tasks, child_id = self._engine.tasks, child.handle.id
        match request:
            case inside.BeginWait():
                tasks.tell(Waits(parent.id, child_id))
            case inside.WaitsLong() if child.handle.state is State.NEW:
                self._waiters.warn(
                    "waits for itself",
                    f'A thread of service "{parent.name}" has long been waiting for the call '
                    f'"{child.handle.name}" on that same service. If one of its running calls waits for that '
                    "thread, neither will ever end: call the object's own method directly.",
                )
            case inside.EndWait():
                tasks.tell(StopsWaiting(parent.id, child_id))
            case inside.CancelTask(_, grace):
                tasks.tell(Cancel(child_id, grace))
            case inside.OpenItems():
                child.reader = child.handle._open_reader()
            case inside.SendItems():
                self._send_items(child)
            case inside.NoteSeen():
                mark_seen(child.handle._task)
            case inside.ForgetTask():
                del children[key]

    def _spawn(self, parent: TaskActor, launch: Launch, rank: int, request: inside.SpawnTask) -> None:
        child = _Child(launch, rank, request.number, [])
        try:
            outline: inside.Outline = pickle.loads(request.description)
            child.classes = outline.classes
            child.handle = self._admit(parent, child, outline, request)
        except Exception as error:
            # Raised in the rank, as `spawn` would have raised it here. The rank may not have other classes.
            is_built_in = type(error).__module__ == "builtins" and len(error.args) == 1
            kind, text = (type(error), str(error)) if is_built_in else (RuntimeError, repr(error))
            self._answer(child, inside.Refused(request.number, kind, text))
            return
        assert parent.family is not None
        parent.family.owned[launch.attempt, rank, request.number] = child
        self._answer(child, inside.Accepted(request.number, child.handle.id))
        for label, reason in outline.warnings:
            self._waiters.warn(
                f"state {label}",
                f'Task "{parent.name}" has changed `{label}`, but {reason}, '
                "so its sub-tasks do not see that. "
                "Have them set it themselves, or pass it to them as an argument if it is only too large.",
            )

    def _admit(
        self, parent: TaskActor, child: _Child, outline: inside.Outline, request: inside.SpawnTask
    ) -> Handle[Any]:
        spawner, options, name = self._spawner, outline.options, outline.name
        lineage = self._lineage(parent, name)
        # A call runs in its service's process, and that is what its sub-tasks start from.
        host = parent.service if isinstance(parent, CallActor) else parent
        if host.state.terminal:
            raise RuntimeError("Its service has ended.")
        files = None
        if request.process is None:
            described: Any = Method(outline.function or name)
            plan = spawner.plan_of_call(options, spawner.snapshots.without_function())
        else:
            surroundings = self._surroundings_for(host.job.plan.surroundings, request.process, options)
            if outline.command is None:
                described, program = Method(outline.function or name), None
                function = spawner.snapshots.without_function(
                    host.job.plan.function, parent.job.plan.function
                )
                files = files_of_call(None, (), options, None, False)
            else:
                argv, shell, stdin = outline.command
                described = Command(argv, shell=shell, stdin=stdin)
                described._options, function = options, None
                program = program_of(described, self._engine.settings)
                files = files_of_command(described, None)
            plan = spawner.checked_plan(name, options, surroundings, function, program)
            files = files and files._replace(base=request.process.cwd)
        call = None
        if (cache := spawner.cache) is not None:
            shown = (Verbatim(outline.arguments),) if outline.arguments else ()
            call = Call(cache.describe(described, plan.options, False), None, shown)
        owned = parent.family.owned if parent.family else {}
        inputs, after = (
            [owned[child.launch.attempt, child.rank, number].handle for number in numbers]
            for numbers in (request.inputs, request.after)
        )
        # What its value may refer to, and the services that it may call, must live as long as it does.
        kept = [
            outline.classes,
            parent.owner._classes,
            host.owner._classes,
            *(each._classes for each in inputs),
        ]
        arguments = request.arguments
        if isinstance(arguments, Parcel):
            arguments = parcelling.adopted(arguments, self._engine.settings)
        job = Job(next_id(), name, plan, arguments, files=files, lineage=lineage)
        return spawner.admit(job, after, call, partial(self._on_end, child), inputs, kept)

    def _lineage(self, parent: TaskActor, name: str) -> Lineage:
        above = parent.job.lineage
        depth, most = 1 + (above.depth if above else 0), self._engine.settings.sub_task_depth
        if depth > most:
            raise RecursionError(
                f'Task "{name}" would be nested {depth} deep, and the limit is {most}. '
                "Each level is a waiting "
                "process: do the small cases in one task, or raise Settings.sub_task_depth."
            )
        holders = {parent.id, parent.service.id} if isinstance(parent, CallActor) else {parent.id}
        ancestors = frozenset(holders).union(above.ancestors if above else ())
        return Lineage(parent.id, ancestors, depth, parent.works_for_a_service)

    def _surroundings_for(
        self, given: Surroundings, process: inside.ProcessChanges, options: Options
    ) -> Surroundings:
        """Return the same object for alike sub-tasks, at any depth, so that their set-up is pickled once."""
        overlay = {**given.overlay, **dict(process.env), **(options.env or {})}
        cwd = os.path.join(process.cwd, options.directory) if options.directory else process.cwd
        # The result keeps `inherited` alive, and so its id stays its own.
        key = (
            id(given.inherited),
            frozenset(overlay.items()),
            cwd,
            given.argv,
            given.async_library,
            process[2:],
        )
        if key not in self._surroundings:
            if len(self._surroundings) >= _SURROUNDINGS_KEPT:
                self._surroundings.clear()
            self._surroundings[key] = replace(
                given,
                overlay=overlay,
                cwd=cwd,
                path=process.path,
                modes=process.modes,
                variant=process.variant,
            )
        return self._surroundings[key]

    def _on_end(self, child: _Child, task: TaskDetails) -> None:
        if self._engine.stopped:
            return
        outcome = task.value if task.state is State.DONE else ending_of(task)
        payload, travels = self._pickled(child, task, outcome)
        self._answer(
            child, inside.TaskEnded(child.number, payload, travels and task.state is State.DONE), len(payload)
        )

    def _send_items(self, child: _Child, _: object = None) -> None:
        reader = child.reader
        assert reader is not None
        unread = reader.unread()
        if unread is None:
            is_done = reader.task.state is State.DONE
            payload, _ = self._pickled(
                child, reader.task, reader.error() if is_done else ending_of(reader.task)
            )
            self._answer(child, inside.MoreItems(child.number, payload, last=True), len(payload))
        elif unread:
            items = [unread.popleft() for _ in range(min(len(unread), self._engine.settings.stream_items))]
            if not unread:
                reader.note_emptied()
            payload, travels = self._pickled(child, reader.task, items)
            self._answer(child, inside.MoreItems(child.number, payload, last=not travels), len(payload))
        else:
            self._waiters.for_output.add_in_turn(reader.task, partial(self._send_items, child))

    def _pickled(self, child: _Child, task: TaskDetails, value: object) -> tuple[Any, bool]:
        """Return the value's payload and True, or else that of an `Ending` which says why not."""
        try:
            return self._spawner.snapshots.for_rank(value, child.classes), True
        except CannotTravel as error:
            return pickle.dumps(Ending(task.name, error.verdict)), False

    def _answer(self, child: _Child, answer: object, size: int = 0) -> None:
        self._engine.monitor.tell(Answer(child.launch, child.rank, answer, size))
