"""Run functions and programs from async Python. A task always ends, ends once, and says why."""

from typing import TYPE_CHECKING

from callsheet.statemachine.lazy import lazy_exports

if TYPE_CHECKING:
    from callsheet._events import Event
    from callsheet._executor import Executor
    from callsheet._handle import Handle
    from callsheet._pickling.notices import CallsheetWarning
    from callsheet._runtime import Runtime
    from callsheet._settlement import Settlement
    from callsheet.actors.task import Attempt
    from callsheet.backends.node.context import Context, context
    from callsheet.statemachine.failures import (
        Failure,
        FailureKind,
        RemoteError,
        TaskCanceled,
        TaskFailed,
        TaskTimeout,
    )
    from callsheet.statemachine.lifecycle import State
    from callsheet.statemachine.lines import Line
    from callsheet.statemachine.options import Ranks, Retry
    from callsheet.statemachine.settings import Settings
    from callsheet.statemachine.tasks import Command, CommandResult, Task

__all__ = [
    "Attempt",
    "CallsheetWarning",
    "Command",
    "CommandResult",
    "Context",
    "Event",
    "Executor",
    "Failure",
    "FailureKind",
    "Handle",
    "Line",
    "Ranks",
    "RemoteError",
    "Retry",
    "Runtime",
    "Settings",
    "Settlement",
    "State",
    "Task",
    "TaskCanceled",
    "TaskFailed",
    "TaskTimeout",
    "context",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        globals(),
        {
            "callsheet._events": "Event",
            "callsheet._executor": "Executor",
            "callsheet._handle": "Handle",
            "callsheet._pickling.notices": "CallsheetWarning",
            "callsheet._runtime": "Runtime",
            "callsheet._settlement": "Settlement",
            "callsheet.actors.task": "Attempt",
            "callsheet.backends.node.context": "Context context",
            "callsheet.statemachine.failures": "Failure FailureKind RemoteError TaskCanceled TaskFailed "
            "TaskTimeout",
            "callsheet.statemachine.lifecycle": "State",
            "callsheet.statemachine.lines": "Line",
            "callsheet.statemachine.options": "Ranks Retry",
            "callsheet.statemachine.settings": "Settings",
            "callsheet.statemachine.tasks": "Command CommandResult Task",
        },
    )
