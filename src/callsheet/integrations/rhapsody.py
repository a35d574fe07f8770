"""A backend for RHAPSODY's `Session` and radical.asyncflow's `WorkflowEngine`. It imports neither.

Both clients describe a task in one mutable dictionary, which the backend fills in with the outcome before it
reports a terminal state. `_translation` turns that dictionary into a `Task` or a `Command`.
"""

import asyncio
import os
import signal
import sys
from collections.abc import Callable, Generator, Iterable, MutableMapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self, TypeAlias

from callsheet._model import checks
from callsheet._model.facts import StreamName
from callsheet._model.failures import FailureKind, TaskFailed
from callsheet._model.tasks import Command
from callsheet._runtime.handle import Handle
from callsheet._runtime.outcomes import error_of
from callsheet._runtime.runtime import Runtime
from callsheet.actors.observer import Observer
from callsheet.actors.view import TaskView
from callsheet.backends.base import Backend
from callsheet.integrations._translation import describe
from callsheet.statemachine.lifecycle import TERMINAL, State

__all__ = ["CallsheetBackend"]

_Record: TypeAlias = MutableMapping[str, Any]

_SPAWNS_PER_CHECKPOINT = 256
_STATES = SimpleNamespace(
    **{state.value: state.value for state in State}, terminal_states=tuple(sorted(map(str, TERMINAL)))
)


@dataclass(slots=True)
class _Entry:
    record: _Record
    handle: Handle[Any]
    is_command: bool
    files: dict[str, str] | None
    """Where each stream goes, for a task with `capture_stdio`."""
    write_error: OSError | None = None


class _Unfinished(Observer):
    """The client's tasks that have not ended. It passes their changes on, and writes their output files."""

    def __init__(self, on_change: Callable[[_Entry], None]) -> None:
        self.entries: dict[int, _Entry] = {}
        self._on_change = on_change

    def changed(self, task: TaskView) -> None:
        entry = self.entries.get(task.id)
        if entry is not None and task.state is not task.previous_state:
            if task.state in TERMINAL:
                del self.entries[task.id]
            self._on_change(entry)

    def wrote(self, task: TaskView, rank: int, stream: StreamName, data: bytes) -> None:
        entry = self.entries.get(task.id)
        if data and entry and entry.files and not entry.write_error:
            try:
                with open(entry.files[stream], "ab") as file:  # not kept open: there can be thousands
                    file.write(data)
            except OSError as error:
                error.add_note(f"The task's {stream} could not be written to {entry.files[stream]}.")
                entry.write_error = error


class CallsheetBackend:
    """Runs a client's tasks on a `Runtime` of its own, made with `backend` and `options`.

    With `mpi`, the ranks of `process_templates` form an MPI world unless their task says otherwise.
    """

    def __init__(
        self,
        backend: str | Backend | type[Backend] | None = None,
        *,
        name: str = "callsheet",
        mpi: bool = False,
        **options: Any,
    ) -> None:
        self.name = checks.text("name", name)
        self.runtime = Runtime(backend, **options)
        self._unfinished = _Unfinished(self._pass_on)
        self.runtime._observing.add(self._unfinished)
        self.is_attached = False
        self.attached_to: list[str] = []
        self._work_dir = os.getcwd()
        self._mpi = checks.flag("mpi", mpi)
        self._callback_func: Callable[[Any, str], object] = lambda task, state: None
        self._handles: dict[str, Handle[Any]] = {}
        self._starting: asyncio.Future[Runtime] | None = None
        self._state = "INITIALIZED"

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if self._starting is None:
            self._starting = asyncio.ensure_future(self.runtime.__aenter__())
        await asyncio.shield(self._starting)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.shutdown()

    def register_callback(self, func: Callable[[Any, str], object]) -> None:
        """Have `func(task, state)` called on the loop, for RUNNING and then for one terminal state."""
        self._callback_func = func

    def get_task_states_map(self) -> Any:
        """Return the states' names, as attributes, and `terminal_states`."""
        return _STATES

    async def state(self) -> str:
        """Return "INITIALIZED", "RUNNING" or "SHUTDOWN"."""
        return self._state

    async def submit_tasks(self, tasks: Iterable[_Record]) -> None:
        """Queue the tasks. One that is refused fails by itself, since raising would stop a whole engine."""
        self._loop = asyncio.get_running_loop()
        if self._state == "INITIALIZED":
            self._state = "RUNNING"
        for count, record in enumerate(tasks, 1):
            try:
                if self._starting is None or not self._starting.done():
                    await self
                else:
                    self._starting.result()
                self._submit(record)
            except Exception as error:
                record.update(return_value=None, stdout="", stderr=str(error), exit_code=1, exception=error)
                self._report(record, State.FAILED)
            if not count % _SPAWNS_PER_CHECKPOINT:
                await asyncio.sleep(0)

    async def cancel_task(self, uid: str) -> bool:
        """Stop a task and all its processes. Return, once it has ended, whether it is CANCELED."""
        handle = self._handles.get(uid)
        return handle is not None and await handle.cancel()

    async def shutdown(self) -> None:
        """Cancel what is unfinished, and release everything."""
        self._state = "SHUTDOWN"
        if self._starting is not None and not self._starting.done():
            await asyncio.wait([self._starting])
        await self.runtime.aclose(cancel=True)
        await asyncio.sleep(0)  # for the last reports

    def _submit(self, record: _Record) -> None:
        description = describe(record, self.runtime._ready().engine.hosts, self._mpi)
        files = self._create_files(record["uid"]) if record.get("capture_stdio") else None
        handle = self._handles[record["uid"]] = self.runtime.spawn(description)
        entry = _Entry(record, handle, isinstance(description, Command), files)
        if handle.state in TERMINAL:  # it could not be pickled
            self._pass_on(entry)
        else:
            self._unfinished.entries[handle.id] = entry

    def _create_files(self, uid: str) -> dict[str, str]:
        if os.sep in uid:
            raise ValueError(f"capture_stdio names files after the uid, so {uid!r} cannot hold a slash.")
        files = {stream: os.path.join(self._work_dir, f"{uid}.{stream}") for stream in ("stdout", "stderr")}
        for path in files.values():
            open(path, "wb").close()
        return {stream: os.path.abspath(path) for stream, path in files.items()}

    def _pass_on(self, entry: _Entry) -> None:
        if entry.handle.state not in TERMINAL:
            self._report(entry.record, entry.handle.state)
            return
        if self._handles.get(entry.record["uid"]) is entry.handle:  # unless the uid has been used again
            del self._handles[entry.record["uid"]]
        self._loop.call_soon(self._conclude, entry)

    def _report(self, record: _Record, state: State) -> None:
        # Later, so that the client's code never runs inside the runtime's, where an error would stop it.
        self._loop.call_soon(lambda: self._callback_func(record, state.value))

    def _conclude(self, entry: _Entry) -> None:
        record, handle, state = entry.record, entry.handle, entry.handle.state
        record.update(entry.files or {"stdout": handle.stdout, "stderr": handle.stderr})
        record.update(return_value=None, exit_code=None, exception=None)
        if (failure := handle.failure) is not None:
            error = error_of(handle._task)
            record["exit_code"] = _exit_code(failure.exit_code, failure.signal)
            record["exception"] = _as_the_client_would(error, record) if entry.is_command else error
            record["stderr"] = record["stderr"] or str(failure)
        elif state is State.DONE and entry.write_error:
            state = State.FAILED
            record.update(exit_code=1, exception=entry.write_error)
        elif state is State.DONE:
            value = handle._task.value
            if entry.is_command:
                value = [0] * len(value) if isinstance(value, list) else 0
            record.update(return_value=value, exit_code=0)
        self._callback_func(record, state.value)


def _exit_code(code: int | None, signal_name: str | None) -> int:
    return code or -signal.Signals.__members__.get(signal_name or "", -1)


def _as_the_client_would(error: Exception, record: _Record) -> Exception:
    """Give a command that ended badly the class that its client's users catch, caused by the full story."""
    if not isinstance(error, TaskFailed) or error.failure.kind not in (
        FailureKind.EXITED,
        FailureKind.CRASHED,
    ):
        return error
    errors = sys.modules.get("rhapsody.api.errors")
    if errors is not None and "task_type" in record:  # which a Session sets
        own: Exception = errors.TaskExecutionError(record["uid"], str(error.failure), record["exit_code"])
    else:
        own = RuntimeError(str(error.failure))
    own.__cause__ = error
    return own
