"""Where callsheet's own classes and functions were when a record's values were stored.

A pickle names a class by its module, and so does a fingerprint of format 1. Without this table, moving a
class would silently run again every stored task that returned it or was given it. So whoever moves or renames
something that a task can return adds a line here, and `tests/records/own_classes.py` shows if one is missing.
"""

_MODULES = {
    "callsheet._events": "callsheet._observers.events",
    "callsheet._handle": "callsheet._runtime.handle",
    "callsheet._settlement": "callsheet._runtime.waiting",
    "callsheet.backends.node.context": "callsheet.backends.node.worker.context",
    "callsheet.backends.protocol": "callsheet.backends.wire.messages",
    "callsheet.statemachine.checks": "callsheet._model.checks",
    "callsheet.statemachine.environment": "callsheet._model.environment",
    "callsheet.statemachine.facts": "callsheet._model.facts",
    "callsheet.statemachine.failures": "callsheet._model.failures",
    "callsheet.statemachine.lines": "callsheet._model.lines",
    "callsheet.statemachine.options": "callsheet._model.options",
    "callsheet.statemachine.resources": "callsheet._model.resources",
    "callsheet.statemachine.settings": "callsheet._model.settings",
    "callsheet.statemachine.tasks": "callsheet._model.tasks",
    "callsheet.statemachine.transcript": "callsheet._model.transcript",
    "callsheet.statemachine.work": "callsheet._model.requests",
    "callsheet.actors.task": "callsheet._model.attempt",
    "callsheet.actors.monitor": "callsheet.actors.monitor.monitor",
    "callsheet.actors.submitter": "callsheet.actors.submitter.submitter",
    "callsheet._runtime": "callsheet._runtime.runtime",
    "callsheet._executor": "callsheet._sync.executor",
}
_FORMER_MODULES = {now: then for then, now in _MODULES.items()}


def module_now(module: str) -> str:
    """Return where to find what a stored value names in `module`."""
    return _MODULES.get(module, module)


def module_in_format_1(module: str) -> str:
    """Return the name under which format 1 knew what is now in `module`."""
    return _FORMER_MODULES.get(module, module)
