"""Observers and waiters hear of everything, in order, and what they hear is true."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from callsheet._model import facts
from callsheet._model.facts import StreamName
from callsheet._model.requests import Launch, Signal
from callsheet._model.serving import ServiceLocation
from callsheet.actors import messages as m
from callsheet.actors.observer import HostChange, Observer
from callsheet.actors.service import ServiceActor
from callsheet.actors.view import TaskDetails, TaskView
from callsheet.statemachine.lifecycle import State
from callsheet.testing._simulator.application.application import Application
from callsheet.testing._simulator.clusters.base import Cluster
from callsheet.testing._simulator.clusters.ranks import label
from callsheet.testing._simulator.parts import PORT_NUMBER, READY_TEXT
from callsheet.testing._simulator.rules.books import Books
from callsheet.testing._simulator.stage import Broken, SimulatedStage, Step

_OBSERVED = "An observer hears of every change, once"


class Observing(Observer):
    def __init__(self, stage: SimulatedStage, app: Application, cluster: Cluster) -> None:
        self._stage, self._app, self._cluster = stage, app, cluster
        self._changes: dict[int, list[tuple[State | None, State]]] = {}
        self._written: dict[tuple[int, int, int, str], list[bytes]] = {}  # by task, attempt, rank and stream
        self._ready: Counter[int] = Counter()
        self._hosts = {host.name for host in stage.hosts}
        self._were_up = set(self._hosts)  # as the submitter was last told
        self._noticed: dict[int, object] = {}  # what a task had when its waiters were last woken
        self._running: set[int] = set()  # by launch id, as the monitor knows them
        self._shortages = 0
        self._surveys: Counter[int] = Counter()  # that may still be answered, by task
        self._sub_tasks: set[int] = set()  # launch ids
        self.unread: set[int] = set()
        app.on_news = self._on_news
        stage.observers.replace([*app.observers, self])

    # As an observer

    def changed(self, task: TaskView) -> None:
        self._changes.setdefault(task.id, []).append((task.previous_state, task.state))

    def wrote(self, task: Any, rank: int, stream: StreamName, data: bytes) -> None:
        self._written.setdefault((task.id, task.job.attempt, rank, stream), []).append(data)

    def _service_ready(self, task: Any, address: tuple[str, int] | None) -> None:
        self._ready[task.id] += 1
        expected = (task.slots[0].host, PORT_NUMBER) if task.is_program else None
        if address != expected or task.location != ServiceLocation(task.id, task.name, address):
            raise Broken("A service is ready at its own address", f"{task.name} is at {task.location}")
        if (
            task.spec.pattern
            and self._stage.keeps_output_as_written
            and READY_TEXT not in task.current_attempt.stdout
        ):
            raise Broken("Output is complete before a service is ready", f"that of {task.name} is not")
        if task.is_program and task.job.plan.service.port != PORT_NUMBER:
            raise Broken("A service is ready at its own address", f"{task.name} would restart at another")

    def _host_changed(self, host: str, change: HostChange, reason: str) -> None:
        is_up = change is HostChange.JOINED
        if (
            is_up == (host in self._hosts)
            or (reason != "" if is_up else not reason)
            or change not in ("joined", "left", "lost")  # as a record has them
        ):
            raise Broken(_OBSERVED, f"it hears that {host} has {change}: {reason!r}")
        self._hosts ^= {host}

    # As a waiter

    def _on_news(self, news: str, task: TaskDetails, stacks: Any) -> None:
        if news == "output":
            self._noticed[task.id] = _readable(task)
        elif news == "unread":
            self.unread.add(task.id)
        elif news == "ended" and not self._app.was_torn_down:
            self._check_changes(task)
        elif news == "stacks":
            for rank, stack in stacks.items():
                if not any(
                    each.slot.rank == rank and f'"{each}"' in stack for each in self._ranks_of(task.id)
                ):
                    raise Broken("stacks() gives those of the task's live ranks", f"{task.name} has {stacks}")

    def _ranks_of(self, task: int) -> list[Any]:
        return [
            rank for rank in self._cluster.ranks.values() if rank.launch.job.id == task and not rank.withdrawn
        ]

    def _check_changes(self, task: Any) -> None:
        attempts = (*task.earlier, task.current_attempt)
        expected: list[State] = [State.NEW]
        for attempt in attempts:
            expected += [State.RUNNING] * (attempt.started is not None)
            is_retried = attempt is not attempts[-1] or (
                task.state is State.CANCELED and task._delay is not None
            )
            expected += expected[-1:] * is_retried
        if task.state is State.DONE and State.RUNNING not in expected:  # its value was stored
            expected.append(State.RUNNING)
        expected.append(task.state)
        if self._changes.get(task.id) != list(zip([None, *expected], expected, strict=False)):
            raise Broken(_OBSERVED, f"of {task.name} it hears {self._changes.get(task.id)}")
        for attempt in attempts:
            for rank in range(len(attempt.hosts)):
                for stream in ("stdout", "stderr"):
                    pieces = self._written.get((task.id, attempt.number, rank, stream), [])
                    text = attempt.output(rank, stream)
                    if b"".join(pieces).decode() != text or (
                        text and pieces.index(b"") + 1 != len(pieces) if b"" in pieces else text
                    ):
                        raise Broken(
                            "An observer gets all output, and then its end",
                            f"of {task.name} it gets {pieces}",
                        )

    # Following the monitor

    def see(self, step: Step, sent: Sequence[Step]) -> None:
        if step.receiver != "monitor":
            return
        message, kinds = step.message, [each.kind for each in sent]
        if type(message) is facts.Shortage:
            self._shortages += 1
            is_told = (
                len(self._stage.log) == 1
                and message.host in self._stage.log[0]
                and message.lacking in self._stage.log[0]
            )
            if is_told != (self._shortages == 1):
                raise Broken("A shortage is told of once", f"the log has {self._stage.log}")
        elif type(message) is facts.HostLeaving and facts.HostLost in kinds:
            if sent[kinds.index(facts.HostLost)].message != facts.HostLost(*message, returning=True):
                raise Broken("A host that leaves is waited for until it is gone", f"{message.host} is not")
        elif type(message) is m.Forward:
            signals = [each.message for each in sent if each.kind is Signal]
            reached = {
                each.attempt for each in signals if each.number == message.number and each.stopping is False
            }
            if reached != self._running or len(signals) != len(reached):
                raise Broken("A signal is passed on to all that runs", f"it reaches {signals}")
        elif type(message) is facts.Inspected and message.stack and m.StacksArrived in kinds:
            answer = sent[kinds.index(m.StacksArrived)].message
            if message.rank not in answer.stacks:
                raise Broken(
                    "stacks() gives those of the task's live ranks", f"it lacks that of rank {message.rank}"
                )
        self._see_surveys(message, sent)
        self._see_releases(sent)
        if type(message) is facts.HostLost and message.returning and message.host not in self._were_up:
            for each in (each for each in sent if each.kind is facts.HostLost and each.message.returning):
                raise Broken("A host's loss is told once", f"that of {each.message.host} is told again")
        for each in sent:
            if each.kind is facts.HostLost:
                self._were_up.discard(each.message.host)
            elif each.kind is facts.HostUp or each.kind is facts.HostJoined:
                self._were_up.add(getattr(each.message.host, "name", each.message.host))
            if each.kind is facts.HostLost and not each.message.reason:
                raise Broken("A failure says why", f"the loss of {each.message.host} has no reason")
            if each.kind is m.Began:
                self._running.add(each.message.launch.attempt)
            elif each.kind is m.Seal or each.kind is m.Ended:
                self._running.discard(
                    each.message.launch_id if each.kind is m.Seal else each.message.launch.attempt
                )

    def _see_surveys(self, message: Any, sent: Sequence[Step]) -> None:
        if type(message) is m.Survey:
            self._surveys[message.task] += 1
        for answer in (each.message for each in sent if each.kind is m.StacksArrived):
            if not self._surveys[answer.task]:
                raise Broken("stacks() gives those of the task's live ranks", "nobody has asked for them")
            self._surveys[answer.task] -= 1

    def _see_releases(self, sent: Sequence[Step]) -> None:
        """A sub-task's cores must not be free before its parent is known to want them back."""
        for each in sent:
            if each.kind is Launch and each.message.job.lineage is not None:
                self._sub_tasks.add(each.message.attempt)
        for each in (each for each in sent if each.kind in (m.Released, m.ReleasedChild)):
            if (each.kind is m.ReleasedChild) != (each.message.launch_id in self._sub_tasks):
                raise Broken("Just a sub-task's cores go back by way of the tasks", f"not {each.message}")

    # Once all messages have been delivered

    def check(self, next_timer: Step | None, books: Books) -> None:
        if self._hosts != books.up.keys():
            raise Broken(_OBSERVED, f"it takes the hosts to be {sorted(self._hosts)}")
        for launch in books.unconfirmed:
            ranks = self._cluster.of(launch)
            if ranks and all(rank.end and self._cluster.health[rank.slot.host] == "up" for rank in ranks):
                raise Broken(
                    "Cores come back once a lost task is known to be gone", f"not those of {ranks[0]}"
                )
        for task in self._app.table.live.values():
            if self._noticed.get(task.id, _NOTHING_YET) != _readable(task) and task.finished is None:
                raise Broken("Every waiter wakes", f"none has heard that {task.name} has {_readable(task)}")
            items = task.items
            if items is not None and items.unread is not None and items.gathered is not None:
                is_wanted = task.options.key or any(task in each[:1] for each in self._app.upstream.values())
                if not is_wanted:
                    raise Broken("A stream's items are not kept", f"those of {task.name} are")
            if isinstance(task, ServiceActor) and task.finished is None and not task.cancel_requested:
                self._check_readiness(task)
        if next_timer is not None and next_timer.kind is m.InspectionExpired:
            ranks = [
                rank
                for (launch_id, _), rank in self._cluster.ranks.items()
                if launch_id == next_timer.message.launch_id
            ]
            if self._cluster.answers_at_once and not (
                self._cluster.troubled or any(rank.signal for rank in ranks)
            ):
                raise Broken(
                    "A stop goes on once the ranks have answered", f"that of {label(ranks[0].launch)} waits"
                )
        if self._app.asking and self._cluster.answers_at_once and not self._cluster.troubled:
            raise Broken("Every waiter wakes", "stacks() waits, though the ranks have answered")

    def _check_readiness(self, service: ServiceActor) -> None:
        ranks = [
            rank for rank in self._ranks_of(service.id) if rank.launch.job.attempt == service.job.attempt
        ]
        is_ready = bool(ranks) and all(
            rank.ready and rank.alive and not (rank.signal or rank.killed) for rank in ranks
        )
        is_in_order = not (
            self._cluster.troubled
            or service.stop_requested
            or ranks[0].launch.attempt in self._cluster.overdue
            if ranks
            else True
        )
        if is_ready and is_in_order and not (service.is_serving and self._ready[service.id]):
            raise Broken("A service that is ready serves", f"{service.name} does not")


_NOTHING_YET = (1, "", "", False, False)


def _readable(task: Any) -> object:
    """Return what a waiter for output might be waiting for."""
    attempt, is_ready = task.current_attempt, getattr(task, "location", None) is not None
    return attempt.number, attempt.stdout, attempt.stderr, is_ready, bool(task.items and task.items.streamed)
