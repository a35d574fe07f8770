"""A hook that fails has the consequence that the manual gives it, and is logged once."""

from collections.abc import Sequence
from signal import SIGTERM

from callsheet._model.failures import Failure, FailureKind
from callsheet._model.requests import Signal
from callsheet.actors import messages as m
from callsheet.testing._simulator.application.application import Application
from callsheet.testing._simulator.stage import Broken, HookFault, SimulatedStage, Step

_CONSEQUENCES = {
    "blame": "the runtime's own choice stands",
    "keep": "that output is left out",
    "stop_signal": "SIGTERM is sent",
    "group_priority": "it counts as 0",
}
_FAIL_THE_TASK = ("priority", "group_of", "group_limit")
_COMPLAINTS = {
    ("priority", ValueError): "it must return a number, not NaN",
    ("group_priority", ValueError): "it must return a number, not NaN",
    ("group_limit", ValueError): "The limit must",
    ("blame", TypeError): "it must return Failure, not str",
    ("keep", TypeError): "it must return bytes, not str",
    ("stop_signal", ValueError): "there is no signal",
}


class Hooks:
    def __init__(self, stage: SimulatedStage, app: Application) -> None:
        self._stage, self._app = stage, app
        self._logged: set[tuple[str, type]] = set()

    def see(self, step: Step, sent: Sequence[Step]) -> None:
        if not self._stage.hook_faults:
            return
        news = []
        for fault in self._stage.hook_faults:
            if not self._has_its_consequence(fault, step.message, [each.message for each in sent]):
                raise Broken("A hook that fails has just its own consequence", f"{fault.hook}() has not")
            if fault.hook not in _FAIL_THE_TASK and (fault.owner, fault.error) not in self._logged:
                self._logged.add((fault.owner, fault.error))
                news.append(fault)
        logged = self._stage.logged_errors
        if len(logged) != len(news) or not all(map(_is_logged_rightly, news, logged)):
            raise Broken("A hook's error is logged once", f"for {news}, the log has {logged}")

    def _has_its_consequence(self, fault: HookFault, heard: object, said: list[object]) -> bool:
        match fault.hook:
            case "priority":
                dropped = (each.verdict for each in said if type(each) is m.Dropped and each.verdict)
                return any(_blames(verdict.failures[0], fault) for verdict in dropped)
            case "group_of" | "group_limit":
                failure = next(task.failure for task in self._app.tasks if task.name == fault.task)
                return failure is not None and _blames(failure, fault)
            case "stop_signal":
                return [each.number for each in said if type(each) is Signal] == [SIGTERM]
            case "keep":
                assert type(heard) is m.Collect
                note = f"[callsheet: {len(heard.data):,} bytes left out, since keep() failed]\n"
                kept = (each.transcript for each in said if type(each) is m.OutputGrew)
                return any(each.text(heard.rank, heard.stream).endswith(note) for each in kept)
        return True  # the other rules go on to hold as if there were no hook


def _blames(failure: Failure, fault: HookFault) -> bool:
    lead = f"{fault.owner}.{fault.hook}() failed, not the task: {fault.error.__name__}: {_complaint(fault)}"
    return failure.kind is FailureKind.LAUNCH and failure.message.startswith(lead)


def _is_logged_rightly(fault: HookFault, logged: tuple[str, Exception]) -> bool:
    line, error = logged
    name = f"{fault.owner}.{fault.hook}()"
    if fault.hook in _CONSEQUENCES:
        expected = f"{name} failed: {_CONSEQUENCES[fault.hook]}"
    else:
        expected = f"The observer {name} failed. Tasks go on, and further errors of this kind are not logged"
    return line == expected and type(error) is fault.error and str(error).startswith(_complaint(fault))


def _complaint(fault: HookFault) -> str:
    return _COMPLAINTS.get((fault.hook, fault.error), "")
