"""A warning comes just when there is cause, and says what to do."""

import re
from collections.abc import Sequence

from callsheet.actors import messages as m
from callsheet.actors.call import CallActor
from callsheet.statemachine.lifecycle import State
from callsheet.testing._simulator.application.application import Application
from callsheet.testing._simulator.rules.reasons import HOLDERS, NAME
from callsheet.testing._simulator.stage import Broken, Step

_RULE = "A warning says what is wrong"
_FORMS = {
    "held up": rf"Task {NAME} cannot start while {HOLDERS}\. It waits, and other tasks go ahead\. "
    r"Stop a service, have it book less \(cores=0, a share of a GPU, less memory\), "
    r"or give the runtime more\.",
    "held by a stream": rf"A task cannot start while {HOLDERS}\. If the stream's reader waits for that task, "
    r"it will wait for ever: read or close the stream first, or give the runtime more\.",
    "idle reader": rf"Calls on {NAME} wait behind its call {NAME}, whose stream is not being read\. "
    r"If the reader waits for one of them, it will wait for ever: give the service more `concurrency`\.",
    "unfinished call": rf"Task {NAME} returned before its call {NAME} had ended, "
    r"so that call was canceled\. Wait for a call with result\(\), or cancel\(\) it if it is not needed\.",
    "stop of ": rf"Service {NAME} (exited with code|was ended by signal) \d+ after it was asked to stop, "
    r"so it may have left work undone\.",
}


class Warnings:
    def __init__(self, app: Application) -> None:
        self._app = app
        self._checked: set[str] = set()
        self._returned: set[tuple[int, int]] = set()  # each task and attempt that is known to have ended well
        self._left_behind: dict[int, bool] = {}  # for each cancelled call, whether its caller had returned

    def see(self, step: Step, sent: Sequence[Step]) -> None:
        if step.receiver != "tasks":
            return
        app, message = self._app, step.message
        new = app.warnings.keys() - self._checked
        self._checked |= new
        for topic in new:
            form = _FORMS.get("stop of " if topic.startswith("stop of ") else topic)
            if form is None or not re.fullmatch(form, app.warnings[topic]):
                raise Broken(_RULE, f"one about {topic!r} says {app.warnings[topic]!r}")
        if type(message) is m.Ended and message.verdict is None:
            self._returned.add((message.task, message.launch.job.attempt))
        self._check_unfinished_calls()
        has_cause = type(message) is m.ReaderIdle and self._keeps_calls_waiting(message)
        if has_cause if "idle reader" not in app.warnings else "idle reader" in new and not has_cause:
            raise Broken(_RULE, f"that of an idle reader is {'missing' if has_cause else 'groundless'}")

    def _check_unfinished_calls(self) -> None:
        app = self._app
        for task in app.canceled.keys() & app.origins.keys() - self._left_behind.keys():
            caller = app.origins[task].launch.job
            is_call = isinstance(app.tasks[task - 1], CallActor)
            self._left_behind[task] = is_call and (caller.id, caller.attempt) in self._returned
        has_cause = any(
            was_left and app.tasks[task - 1].state is State.CANCELED
            for task, was_left in self._left_behind.items()
        )
        if has_cause != ("unfinished call" in app.warnings):
            raise Broken(_RULE, f"that of an unfinished call is {'missing' if has_cause else 'groundless'}")

    def _keeps_calls_waiting(self, idle: m.ReaderIdle) -> bool:
        app = self._app
        call = app.table.live.get(idle.task)
        if not (isinstance(call, CallActor) and call.items and call.items.is_neglected):
            return False
        calls = [each for each in app.table.live.values() if isinstance(each, CallActor)]
        ours = [each for each in calls if each.service is call.service]
        spec = call.service.job.plan.service
        assert spec is not None
        is_full = sum(bool(each.launch and each.began) for each in ours) >= spec.concurrency
        return is_full and any(each.is_queued for each in ours) and call.items.idle_watch <= idle.watch + 1
