"""A user's backend, as it is written, against simulated processes.

Its handlers have one strand, and each thread that it starts has another. `stand_ins.py` pauses them.
"""

import errno
import os
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from signal import SIGKILL, SIGUSR1
from typing import Any

from callsheet._model import facts
from callsheet._model.requests import Inspect, Launch, Program, Signal
from callsheet._model.resources import Host
from callsheet.backends.base import Backend
from callsheet.testing._simulator.clusters import contract, stand_ins
from callsheet.testing._simulator.clusters.base import BRIEF, RAISED, Cluster, act, stop_key
from callsheet.testing._simulator.clusters.machine import FIRST_PID
from callsheet.testing._simulator.clusters.ranks import Act, Elapsed, Rank, Turn, label
from callsheet.testing._simulator.clusters.stand_ins import BackendStrand
from callsheet.testing._simulator.scenario import Scenario
from callsheet.testing._simulator.stage import Broken, SimulatedStage, Step, Unsupported

_MARK = re.compile(rf"{stand_ins.PROGRAM}(\d+)(?:-(\d+))?")
# While nothing else changes, a thread that polls would poll for ever.
_MOST_IDLE_WAKINGS = 8
_MOST_WAKINGS_BEFORE_AN_END = 200  # of a process that has ended, and has not been reported


@dataclass(slots=True)
class _Child:
    pid: int
    rank: Rank
    exit_code: int | None = None
    is_reaped: bool = False
    streams: dict[str, int] = field(default_factory=dict)
    until_death: list[int] = field(default_factory=list)

    def close(self) -> None:
        for fd in (*self.streams.values(), *self.until_death):
            os.close(fd)
        self.streams, self.until_death = {}, []


class _Invocation:
    def __init__(self, rank: Rank, value: Callable[[], object]) -> None:
        self._rank, self._value = rank, value
        launch, number = rank.launch, rank.slot.rank
        self.argv = [f"{stand_ins.PROGRAM}{launch.attempt}-{number}"]
        self.env, self.cwd, self.stdin = launch.env(number), os.sep, os.devnull

    def exited(self, exit_code: int) -> facts.Exited:
        launch = self._rank.launch
        problem = RAISED if exit_code == 1 and launch.program is None else None
        value = None if exit_code else self._value()
        return facts.Exited(launch.attempt, self._rank.slot.rank, exit_code, value, BRIEF, problem)

    def close(self) -> None:
        pass


class CustomCluster(Cluster):
    def __init__(self, stage: SimulatedStage, scenario: Scenario, make: Callable[[], Backend]) -> None:
        super().__init__(stage, scenario)
        self._strands: list[BackendStrand] = []
        self._children: dict[int, _Child] = {}
        self._requests: deque[object] = deque()
        self._cannot_start: set[Rank] = set()
        self._wakings: dict[BackendStrand, int] = {}  # since anything last changed
        self._asked: dict[int, int] = {}  # the last signal that each launch was to get
        self._reports: list[Any] = []
        self.refusal: str | None = None
        self.has_read_proc, self.seconds_waited = False, 0.0
        starting = self.add_strand(lambda: self._start(make), "start")
        try:
            self._run_to_end(starting)
        except BaseException:
            self.close()
            raise
        self.add_strand(self._serve, "handlers").can_go_on = lambda: self._requests

    def _start(self, make: Callable[[], Backend]) -> None:
        backend = self.backend = make()
        self.is_blocking = backend.blocking
        no_loop: Any = None
        backend._attach(self._stage.settings, self._stage.grace, no_loop, no_loop, self._report)
        backend.follow = self._follow  # type: ignore[method-assign]
        self.own_hosts: list[Host] = list(backend.start())

    def _serve(self) -> None:
        while True:
            self.backend.receive(self._requests.popleft())
            stand_ins.wait(lambda: self._requests)

    def stop(self) -> None:
        self._run_to_end(self.add_strand(self.backend.stop, "stop"))

    def close(self) -> None:
        for strand in self._strands:
            strand.give_up()
        for child in self._children.values():
            child.close()
        for strand in (each for each in self._strands if each.is_stuck):
            raise Unsupported(
                f"Its {strand.name} cannot be ended, since it catches every exception and goes on. "
                "Write `except Exception:` for a bare `except:`."
            )

    def now(self) -> float:
        return self._stage.now() + self.seconds_waited

    def _run_to_end(self, strand: BackendStrand) -> None:
        while not strand.is_over:
            if not (steps := self.calm_steps() or self.brief_waits() or self.slow_steps()):
                raise Broken("A backend starts and stops", f"its {strand.name}() never returns")
            super().receive(steps[0].message)

    # What can happen next

    def calm_steps(self) -> list[Step]:
        steps = [
            _turn(strand, "goes on")
            for strand in self._strands
            if not strand.is_over
            and (strand.can_go_on() or (strand.is_asleep and strand not in self._wakings))
        ]
        for rank in (child.rank for child in self._children.values() if child.exit_code is None):
            if rank.doomed:
                steps.append(act("dies of the signal", rank))
            elif not rank.traits:
                steps += [act(verb, rank) for verb in rank.next_verbs()]
        return steps

    def brief_waits(self) -> list[Step]:
        if steps := list(self._timeouts(None)):
            return steps
        for rank in self.ranks.values():
            wanted = self._asked.get(rank.launch.attempt, rank.signal)
            if rank.alive and rank.signal not in (SIGKILL, wanted):
                if self.has_read_proc:
                    raise Unsupported("It looks for its processes in /proc, where no simulated one is.")
                raise Broken("A signal reaches its process", f"{rank} never gets signal {wanted}")
        return []

    def faults(self) -> Iterator[Step]:
        yield from self._timeouts("slow")
        for rank in self.ranks.values():
            if rank.alive:
                yield from (act(verb, rank, fault) for verb, fault in self._mishaps_of_code(rank))
            elif rank.waiting and rank not in self._cannot_start:
                yield act("cannot start", rank, "launch_failure")

    def _timeouts(self, fault: str | None) -> Iterator[Step]:
        owes_an_end = fault is None and any(
            child.exit_code is not None and child.rank.end is None for child in self._children.values()
        )
        most = _MOST_WAKINGS_BEFORE_AN_END if owes_an_end else _MOST_IDLE_WAKINGS
        for strand in self._strands:
            is_waiting = strand.is_timed and not (strand.is_over or strand.can_go_on())
            if is_waiting and self._wakings.get(strand, 0) < most:
                yield _turn(strand, "stops waiting", fault)

    # Taking a step

    def receive(self, message: Any) -> None:
        if isinstance(message, Act | Turn | Elapsed):
            super().receive(message)
        else:
            self._take_request(message)
        while self._reports:  # which `start` may have made, before there was anyone to tell
            self._stage.monitor.tell(self._reports.pop(0))

    def _take_request(self, request: Any) -> None:
        if isinstance(request, Launch):
            self._note_launch(request)
            request = _marked(request)
        elif isinstance(request, Signal | Inspect):
            if isinstance(request, Signal) and request.stopping:
                self.stopped.add(stop_key(request.launch))
                self._asked[request.attempt] = request.number
            request = request._replace(launch=_marked(request.launch))
        self._requests.append(request)
        self._wakings.clear()

    def on_turn(self, turn: Turn) -> None:
        strand = next(each for each in self._strands if _who(each) == turn.who)
        if not strand.can_go_on():
            self._wakings[strand] = self._wakings.get(strand, 0) + 1
        elif strand not in self._wakings:  # it may do what a thread that polls is looking for
            self._wakings.clear()
        strand.resume(patience=self.settings.call_timeout)
        if self.refusal is not None:
            raise Unsupported(self.refusal)

    def on_act(self, done: Act) -> None:
        rank = self.ranks[done.attempt, done.rank]
        self._wakings.clear()
        if done.verb == "cannot start":
            self._cannot_start.add(rank)
        elif done.verb == "dies of the signal":
            self._exit(rank, -rank.signal)
        else:
            self._run_code(rank, done.verb)

    def _child_of(self, rank: Rank) -> _Child:
        return next(child for child in self._children.values() if child.rank is rank)

    def _put_out(self, rank: Rank, stream: facts.StreamName, data: bytes) -> None:
        if (fd := self._child_of(rank).streams.get(stream)) is not None:
            os.write(fd, data)

    def _exit(self, rank: Rank, code: int, problem: facts.Problem | None = None) -> None:
        child = self._child_of(rank)
        rank.alive = False
        rank.exit_code = child.exit_code = code
        child.close()

    # What the backend's strands call

    def add_strand(
        self, work: Callable[[], object], name: str, thread: threading.Thread | None = None
    ) -> BackendStrand:
        strand = BackendStrand(work, thread)
        alike = sum(each.name.partition(" number ")[0] == name for each in self._strands)
        strand.system, strand.name = self, f"{name} number {alike + 1}" if alike else name
        self._strands.append(strand)
        return strand

    def _follow(self, launch: Launch, call: Callable[..., object], *args: object) -> None:
        self.add_strand(lambda: call(*args), f"{getattr(call, '__name__', 'thread')} of {label(launch)}")

    def _report(self, fact: Any) -> None:
        stand_ins.wait()
        if isinstance(error := getattr(fact, "error", None), TypeError) and " reported " in str(error):
            raise Broken("A backend reports well-formed facts", str(error))
        ranks = [
            rank for (launch_id, _), rank in self.ranks.items() if launch_id == getattr(fact, "attempt", 0)
        ]
        if isinstance(fact, facts.LaunchFailed) and self._cannot_start.isdisjoint(ranks):
            self._refuse_unless_stopped(fact)
        if isinstance(fact, facts.Exited | facts.LaunchFailed):
            for rank in ranks:
                if fact.rank == rank.slot.rank or (fact.rank is None and not rank.started):
                    contract.check_reported_end(rank, fact)
                    rank.waiting, rank.end = False, rank.end or fact
        elif isinstance(fact, facts.Lost | facts.HostLost):
            self.troubled = self.hurried = True
        self._reports.append(fact)

    def _refuse_unless_stopped(self, fact: facts.LaunchFailed) -> None:
        """Otherwise a search in which nothing ever starts would find nothing wrong."""
        if fact.attempt not in self._asked:
            self.refusal = (
                f"It fails a launch that no simulated fault was in the way of, with: {fact.error}. "
                "A simulated program is no file, and can be started only by subprocess.Popen."
            )

    def invocation(self, launch: Launch, rank: int, *_: object) -> object:
        own = self.ranks[launch.attempt, rank]
        return _Invocation(own, lambda: self._value_of(own))

    def start_process(self, args: object, env: Any) -> _Child:
        if (mark := _MARK.search(repr(args))) is None:
            raise Unsupported(
                f"It starts {args!r}, which is no task's process. Explore a subclass that does without that."
            )
        rank = self.ranks[int(mark[1]), int(mark[2] or (env or {}).get("RANK", 0))]
        if rank in self._cannot_start:
            raise FileNotFoundError(errno.ENOENT, "simulated", str(rank))
        if not rank.started:
            contract.check_still_wanted(rank)
        self._note_start(rank)
        child = _Child(FIRST_PID + len(self._children), rank)
        self._children[child.pid] = child
        return child

    def child(self, pid: int) -> _Child:
        if pid not in self._children or self._children[pid].is_reaped:
            raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH))
        return self._children[pid]

    def send_signal(self, child: stand_ins.Child, number: int) -> None:
        rank = self._children[child.pid].rank
        if number == SIGUSR1:
            rank.forwarded = True
        elif number and rank.alive and rank.signal != SIGKILL:
            rank.signal = number


def _marked(launch: Launch) -> Launch:
    """A backend may start a command's own `argv`, which must say whose it is, and must be no real program."""
    if launch.program is None:
        return launch
    plan = replace(launch.job.plan, program=Program((f"{stand_ins.PROGRAM}{launch.attempt}",)))
    return launch._replace(job=launch.job._replace(plan=plan))


def _who(strand: BackendStrand) -> str:
    return f"the backend's {strand.name}"


def _turn(strand: BackendStrand, what: str, fault: str | None = None) -> Step:
    return Step("os", "backend", Turn, Turn(_who(strand), what, f"backend {strand.name.split()[0]}"), fault)
