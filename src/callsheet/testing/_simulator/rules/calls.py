"""Brief calls are sent ahead to their service, no others are, and none stays behind a slow one."""

from collections import defaultdict
from collections.abc import Sequence

from callsheet._model.failures import FailureKind
from callsheet._model.inside import JoinedWorld
from callsheet._model.requests import Launch, Withdraw
from callsheet._model.serving import CallsOf
from callsheet.actors import messages as m
from callsheet.actors.call import CallActor
from callsheet.actors.service import ServiceActor
from callsheet.testing._simulator.application.application import Application
from callsheet.testing._simulator.clusters.base import BRIEF, Cluster
from callsheet.testing._simulator.clusters.ranks import label
from callsheet.testing._simulator.rules.windows import Window
from callsheet.testing._simulator.stage import Broken, SimulatedStage, Step

_ONLY_BRIEF = "Only brief, small calls are sent ahead"


class Calls:
    def __init__(self, stage: SimulatedStage, app: Application, warm: bool) -> None:
        self._stage, self._app = stage, app
        # These go by the task id of the service.
        self._sent: defaultdict[int, dict[int, Launch]] = defaultdict(dict)
        self._windows: defaultdict[int, Window] = defaultdict(lambda: Window(stage, BRIEF if warm else None))
        self._moved: set[int] = set()  # those of which a call has ended since their review was planned
        self._worlds: set[int] = set()
        self._out_of_step: set[int] = set()  # launch ids
        self._stopped_for_an_item: set[int] = set()  # launch ids; each rank may be anywhere by then
        self._withdrawing: dict[int, int] = {}  # the attempt that has been asked

    def see(self, step: Step, sent: Sequence[Step]) -> None:
        if step.receiver != "tasks" or not (self._app.table.services or self._sent):
            return
        message = step.message
        if type(message) is m.Ended and message.launch.service is not None:
            self._check_world(message, [each.message for each in sent if each.kind is m.Halt])
            self._note_end(message)
        elif type(message) is m.Ended and message.launch.job.plan.service is not None:
            self._check_retry(message.task, sent)
        elif type(message) is m.RequestArrived and isinstance(message.request, JoinedWorld):
            self._worlds.add(message.task)
        elif type(message) is m.ItemArrived and any(each.kind is m.Halt for each in sent):
            self._stopped_for_an_item.add(message.launch.attempt)
        elif type(message) is m.CallsReturned:
            for launch_id in message.launch_ids:
                del self._sent[message.task][launch_id]
            if self._withdrawing.get(message.task) == message.service:
                del self._withdrawing[message.task]
        elif type(message) is m.ReviewCalls and (service := self._app.table.services.get(message.task)):
            self._check_review(service, [each.message for each in sent if each.kind is Withdraw])
        for each in sent:
            if each.kind is Launch:
                self._check_launch(each.message)
            elif each.kind is m.ReviewCalls:
                self._moved.discard(each.message.task)
        for service in self._app.table.services.values():
            self._check_none_is_kept_back(service)

    def check_at_leisure(self, cluster: Cluster) -> None:
        """Call it when every deadline has passed."""
        for call in () if cluster.troubled else cluster.ranks.values():
            if call.home and call.waiting and call.home.alive and not (call.home.signal or call.home.killed):
                raise Broken("No task stays behind a slow one", f"{call} does")

    def _service_of(self, launch: Launch) -> ServiceActor:
        call = self._app.tasks[launch.job.id - 1]
        assert isinstance(call, CallActor) and isinstance(call.service, ServiceActor)
        return call.service

    def _places(self, service: ServiceActor) -> int:
        ahead = self._windows[service.id].size - 1 if service.options.size == 1 else 0
        return service.spec.concurrency + ahead

    def _is_small(self, call: CallActor) -> bool:
        return len(call.job.arguments) + len(call.job.inputs) <= self._stage.settings.send_ahead_bytes

    def _check_retry(self, service: int, sent: Sequence[Step]) -> None:
        app = self._app
        calls = (each for each in app.tasks if isinstance(each, CallActor) and each.service.id == service)
        is_retried = any(each.kind is m.DelayExpired and each.message.task == service for each in sent)
        if is_retried and service in app.stopped and not any(calls):
            raise Broken("A task is retried only as it asked", "a service is, though it is to stop")

    def _check_world(self, ended: m.Ended, halts: list[m.Halt]) -> None:
        """A call that does not end alike on all the ranks of a world may leave a message for the next."""
        call, service, launch = self._app.tasks[ended.task - 1], self._service_of(ended.launch), ended.launch
        if launch.attempt not in self._sent[service.id] or (call.family and call.family.ended):
            return
        kinds = [each.kind for each in ended.verdict.failures] if ended.verdict else []
        if {FailureKind.LOST, FailureKind.DEPENDENCY} & set(kinds) or service._ready is None:
            return  # the service is going anyway
        is_world = len(launch.slots) > 1 and (service.options.mpi or service.id in self._worlds)
        is_alike = not kinds or kinds == [FailureKind.RAISED] * len(launch.slots)
        is_alike = is_alike and launch.attempt not in self._stopped_for_an_item
        is_due = (
            is_world and not is_alike and ended.seconds is not None and launch.service == service.launch_id
        )
        is_due = is_due and launch.service not in self._out_of_step
        if any(each.launch_id == launch.service for each in halts) != is_due:
            raise Broken(
                "A world ends just when it may be out of step", f"after {label(launch)}, with {kinds}"
            )
        if is_due and launch.service is not None:
            self._out_of_step.add(launch.service)

    def _note_end(self, ended: m.Ended) -> None:
        call, service = self._app.tasks[ended.task - 1], self._service_of(ended.launch)
        if call.family is not None and call.family.ended is not None:
            return  # it keeps its place until its children have ended, and is then told this again
        if self._sent[service.id].pop(ended.launch.attempt, None):
            self._moved.add(service.id)
            if ended.seconds is not None:
                self._windows[service.id].note(ended.seconds)

    def _check_launch(self, launch: Launch) -> None:
        call, service = self._app.tasks[launch.job.id - 1], self._service_of(launch)
        assert isinstance(call, CallActor)
        sent = self._sent[service.id]
        reasons = {
            "its service has enough": len(sent) >= self._places(service),
            "it is large": len(sent) >= service.spec.concurrency and not self._is_small(call),
            "calls are being taken back": self._withdrawing.get(service.id) == launch.service,
        }
        for reason in filter(reasons.get, reasons):
            raise Broken(_ONLY_BRIEF, f"{label(launch)} is, though {reason}")
        if [(s.rank, s.host, s.cores) for s in launch.slots] != [(s.rank, s.host, 0) for s in service.slots]:
            raise Broken("Placement is honoured", f"{label(launch)} gets {launch.slots}")
        sent[launch.attempt] = launch

    def _check_review(self, service: ServiceActor, requests: list[Withdraw]) -> None:
        count, attempt = len(self._sent[service.id]), service.launch_id
        is_up = service._ready is not None and self._withdrawing.get(service.id) != attempt
        is_stuck = service.id not in self._moved or count > 2 * self._places(service)
        expected = []
        if is_up and is_stuck and count > service.spec.concurrency and attempt is not None:
            expected = [Withdraw(service.slots[0].host, CallsOf(service.id, attempt, 0))]
            self._withdrawing[service.id], self._windows[service.id].typical = attempt, None
        if requests != expected:
            detail = f"the review of {service.name} asks for {requests}"
            raise Broken("Calls are taken back just when they wait behind a slow one", detail)

    def _check_none_is_kept_back(self, service: ServiceActor) -> None:
        sent = self._sent[service.id].values()
        is_settled = self._withdrawing.get(service.id) != service.launch_id and all(
            each.service == service.launch_id for each in sent
        )
        if not (service.is_serving and is_settled and len(sent) < self._places(service)):
            return
        calls = [each for each in self._app.table.live.values() if isinstance(each, CallActor)]
        queued = [each for each in calls if each.service is service and each.is_queued and not each.launch]
        if queued and all(each.dependencies is None and self._is_small(each) for each in queued):
            raise Broken("Brief calls are sent ahead", f"{queued[0].name} is not")
