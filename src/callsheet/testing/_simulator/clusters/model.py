"""A model of a backend and its hosts. It keeps the same contract as a node agent, and no more.

It has few states, so a walk can visit them all. And it can misbehave as no agent does, by repeating itself,
contradicting itself or blocking.
"""

from collections.abc import Iterator
from signal import SIGKILL, SIGSEGV, SIGTERM
from typing import Any

from callsheet._model import facts, inside
from callsheet._model.diagnosis.hints import HintFinder, Redirected
from callsheet._model.failures import FailureKind
from callsheet._model.requests import (
    Abandon,
    Answer,
    Dismiss,
    Inspect,
    Launch,
    Ping,
    Signal,
    Withdraw,
    Workload,
)
from callsheet._model.serving import SERVICE_ENDED, CallsOf
from callsheet.actors.messages import BackendBroke
from callsheet.testing._simulator.clusters import contract
from callsheet.testing._simulator.clusters.base import (
    A_WHILE,
    BRIEF,
    LONG,
    NO_HOST_COMES,
    OUT_OF_MEMORY,
    RAISED,
    Cluster,
    act,
    host_act,
    stop_key,
)
from callsheet.testing._simulator.clusters.ranks import Act, HostAct, Rank
from callsheet.testing._simulator.parts import PORT_NUMBER, READY_TEXT
from callsheet.testing._simulator.scenario import Scenario
from callsheet.testing._simulator.stage import SimulatedStage, Step

_UNKNOWN_ATTEMPT = 10**6
_NONSENSE = TypeError("simulated")
_FRESH_SECONDS, _LAST_SECONDS = 1000.0, 3.0  # how long a host has left: more than any timeout, and less


class ModelCluster(Cluster):
    answers_at_once = has_files = True

    def __init__(self, stage: SimulatedStage, scenario: Scenario) -> None:
        super().__init__(stage, scenario)
        self._core_queues = "lanes" in stage.features
        self._wants_hosts = self._expects_hosts = False
        self._ending: set[str] = set()
        self.blocked: dict[int, Launch] = {}
        self._next_call_blocks = self._has_strayed = False

    # What can happen next

    def calm_steps(self) -> list[Step]:
        steps, taken = [], set()
        for rank in self.ranks.values():
            if not (rank.waiting or rank.alive) or self.health[rank.slot.host] != "up":
                continue
            core_queue = rank.launch.core_queue
            if (
                rank.waiting
                and (rank.home is None or rank.is_next_call)
                and (core_queue is None or core_queue not in taken)
                and rank.launch.attempt not in self.blocked
            ):
                steps.append(act("starts", rank))
            taken.add(core_queue)
            if rank.alive:
                if not rank.announced:
                    steps.append(act("is seen to run", rank))
                if rank.doomed:
                    steps.append(act("dies of the signal", rank))
                elif not rank.traits:
                    steps += [act(verb, rank) for verb in rank.next_verbs()]
        for host, state in self.health.items():
            if state == "abandoned":
                steps.append(host_act("comes back", host))
            elif state == "written off" and self._wants_hosts:
                steps.append(host_act("joins again", host))
        return steps

    def slow_steps(self) -> list[Step]:
        leaving = (host for host in sorted(self.leaving) if self.health[host] == "up")
        steps = super().slow_steps() or [host_act("is lost for good", host) for host in leaving]
        return steps or [host_act("gets no neighbours", self._stage.hosts[0].name)] * self._expects_hosts

    def faults(self) -> Iterator[Step]:
        starting = {step.message[1:] for step in self.calm_steps() if step.message.verb == "starts"}
        for key, rank in self.ranks.items():
            if self.health[rank.slot.host] != "silent":
                yield from (act(verb, rank, fault) for verb, fault in self._mishaps(rank, key in starting))
        for host, state in self.health.items():
            if state == "up":
                yield host_act("restarts", host, "host_loss")
                if self._stage.elastic and host not in self.leaving:
                    yield host_act("is taken away", host, "host_loss")
                    if host not in self._ending:
                        yield host_act("nears its end", host, "host_loss")
                if "ping" in self._stage.features:
                    yield host_act("falls silent", host, "silence")
            if state in ("up", "abandoned"):
                yield host_act("is lost for good", host, "host_loss")
            if state == "abandoned":
                yield host_act("falls silent", host, "silence")
            if state == "written off":
                yield host_act("comes back", host, "host_loss")
        first = self._stage.hosts[0].name
        if self._stage.elastic and len(self.hosts) == len(self._scenario.hosts):
            yield host_act("gets a neighbour", first, "host_loss")
            if not self._expects_hosts:
                yield host_act("may get neighbours", first, "host_loss")
        if self._scenario._needs_agents and not self.is_short:
            yield host_act("is short of descriptors", first, "launch_failure")
        if not self._has_strayed:
            yield host_act("reports on an unknown task", first, "duplicate")
        if not self._core_queues:
            yield host_act("reports nonsense", first, "backend_error")
        if not (self._core_queues or self._next_call_blocks):
            yield host_act("blocks in its next call", first, "blocked_call")

    def _mishaps(self, rank: Rank, starting: bool) -> Iterator[tuple[str, str]]:
        is_call = rank.home is not None  # which has no process of its own
        if starting and not is_call:
            yield "cannot start", "launch_failure"
        if rank.alive:
            options = rank.launch.job.options
            yield from self._mishaps_of_code(rank)
            if (is_call or rank.launch.core_queue) and not (rank.traits or rank.took_a_while):
                yield "takes a while", "slow"
            if options.stall_timeout:
                yield "beats", "output"
            if rank.traits and (rank.signal == SIGKILL or rank.killed) and not (rank.doomed or is_call):
                yield "dies of the signal", "late"
            if rank.is_service and rank.launch.program is not None:
                yield "returns", "crash"
            if options.timeout and rank.launch.attempt in self.overdue and rank.next_verbs() == ("returns",):
                yield "returns late", "timeout"
            if options.memory:
                yield "outgrows its memory", "crash"
            if rank.next_verbs() == ("gets ready",) and not (rank.launch.program or rank.in_a_world):
                yield "joins a world", "output"
            if not self._core_queues:
                yield from (("is lost track of", "backend_error"), ("is misnumbered", "backend_error"))
        elif rank.end is not None:
            yield from (("is reported again", "duplicate"), ("is reported as crashed", "duplicate"))
            if rank.started:
                yield from (("is seen to run", "late"), ("writes", "late"))
        elif rank.withdrawn and not is_call:
            yield "is withdrawn again", "duplicate"
        elif rank.waiting and rank.slot.rank == 0 and rank.launch.attempt in self.blocked:
            yield "gets its blocked launch", "late"

    # Requests

    def on_launch(self, launch: Launch) -> None:
        self._note_launch(launch)
        for rank in self.of(launch):
            if rank.home is not None:
                self._add_call(rank, rank.home)
            elif rank.slot.host in self.leaving:
                self._preempt(rank)
        if self._blocks(launch):
            self.blocked[launch.attempt] = launch

    def on_signal(self, signal: Signal) -> None:
        if signal.attempt in self.blocked:
            return  # the backend guard holds it until the launch has returned
        if self._blocks(signal.launch):
            return
        if not signal.stopping:
            for rank in self._reachable(signal.launch):
                rank.forwarded = True
            return
        if not any(slot.host in self.were_taken for slot in signal.launch.slots):  # else it may go elsewhere
            self.stopped.add(stop_key(signal.launch))
        for rank in self._reachable(signal.launch):
            if rank.waiting:
                self._call_off(rank)
            elif rank.signal != SIGKILL:
                rank.signal = signal.number
                if rank.home is not None and signal.number == SIGKILL:
                    rank.home.killed = True

    def on_inspect(self, inspect: Inspect) -> None:
        for rank in self._reachable(inspect.launch):
            if "unkillable" not in rank.traits:
                self._say(facts.Inspected(inspect.attempt, rank.slot.rank, rank.stack if rank.alive else ""))

    def on_withdraw(self, withdraw: Withdraw) -> None:
        if self.health[withdraw.host] != "up":
            return
        if isinstance(key := withdraw.core_queue, CallsOf):
            home = self.ranks[key.service, key.rank]
            returned = [call for call in home.calls if call.waiting]
            for call in returned:
                call.waiting, call.withdrawn = False, True
                home.calls.remove(call)
            self._say(facts.CallsWithdrawn(key.task, key.service, tuple(r.launch.attempt for r in returned)))
        else:
            line = [r for r in self.ranks.values() if r.launch.core_queue == key and (r.waiting or r.alive)]
            for rank in line[1:]:
                rank.waiting, rank.withdrawn = False, True
            self._say(facts.Withdrawn(tuple(rank.launch.attempt for rank in line[:0:-1]), key))

    def on_dismiss(self, dismiss: Dismiss) -> None:
        for rank in self._reachable(dismiss.launch):
            contract.check_dismissal(rank)
            rank.dismissed = True

    def on_answer(self, answer: Answer) -> None:
        rank = self.ranks[answer.launch.attempt, answer.rank]
        if rank.script is not None and rank in self._reachable(answer.launch):
            rank.script.take(answer.answer)

    def on_ping(self, ping: Ping) -> None:
        if self.health[ping.host] == "up":
            self._say(facts.Alive(ping.host))

    def on_abandon(self, abandon: Abandon) -> None:
        host = abandon.host
        if host in self.leaving:
            self.leaving.remove(host)
            self._wipe(host, "written off")
            self._say(facts.HostLost(host, "simulated"))
        else:
            self._wipe(host, "written off" if self.health[host] == "gone" else "abandoned")

    def on_workload(self, workload: Workload) -> None:
        self._wants_hosts = bool(workload.stranded)
        has_all = all(host in workload.hosts or state == "silent" for host, state in self.health.items())
        for demand in workload.stranded if has_all else ():
            self._say(facts.Unplaceable(demand, NO_HOST_COMES))

    # What processes and hosts do

    def on_act(self, act: Act) -> None:
        rank, (verb, attempt, number) = self.ranks[act[1:]], act
        match verb:
            case "starts":
                self._note_start(rank)
            case "is seen to run":
                self._announce(rank)
            case "gets ready":
                self._get_ready(rank)
            case "joins a world":
                rank.in_a_world = rank.announced = True
                self._say(facts.Requested(attempt, number, inside.JoinedWorld()))
            case "beats":
                self._say(facts.Progressed(attempt))
            case "takes a while":
                rank.took_a_while = True
            case "returns late":
                rank.is_overdue = True
                self._exit(rank, 0)
            case "outgrows its memory":
                rank.is_out_of_memory = True
                self._exit(rank, -SIGKILL, facts.Problem(FailureKind.MEMORY, OUT_OF_MEMORY))
            case "dies of the signal":
                if rank.home is not None:  # a call is interrupted by an exception
                    self._exit(rank, 1, RAISED)
                else:
                    self._exit(rank, -(SIGKILL if rank.killed else rank.signal))
            case "cannot start":
                self._end(rank, facts.LaunchFailed(attempt, number, "simulated"))
            case "is lost track of":
                self._trouble(rank.launch)
                self._say(facts.Lost(attempt, "simulated"))
            case "is misnumbered":
                self._trouble(rank.launch)
                self._say(facts.Started(attempt, len(rank.launch.slots)))
            case "is reported again":
                self._say(rank.end)
            case "is reported as crashed":
                self._say(facts.Exited(attempt, number, -SIGSEGV, started=rank.started))
            case "is withdrawn again":
                self._say(facts.Withdrawn((attempt,), rank.launch.core_queue))
            case "gets its blocked launch":
                del self.blocked[attempt]
            case _:
                self._run_code(rank, verb)

    def on_host_act(self, act: HostAct) -> None:
        match act.verb:
            case "restarts" | "is lost for good":
                returning, seen = act.verb == "restarts", self.health[act.host] == "abandoned"
                self._wipe(act.host, "down" if returning else "written off" if seen else "gone")
                self._say(facts.HostLost(act.host, "simulated", returning))
            case "is taken away":
                self.troubled = True
                self.leaving.add(act.host)
                self.were_taken.add(act.host)
                self._say(facts.HostLeaving(act.host, "simulated"))
                for rank in list(self.ranks.values()):
                    if rank.slot.host == act.host and rank.home is None:
                        self._preempt(rank)
            case "joins again":
                self._wipe(act.host, "up")
                self._ending.discard(act.host)
                self._say(facts.HostJoined(self.hosts[act.host]))
            case "gets a neighbour":
                new = self.hosts[f"{act.host}b"] = self.hosts[act.host]._replace(name=f"{act.host}b")
                self.health[new.name] = "up"
                self._say(facts.HostEnds(new.name, _FRESH_SECONDS, is_fresh=True))
                self._say(facts.HostJoined(new))
            case "nears its end":
                self._ending.add(act.host)
                self.has_brief_hosts = True
                self._say(facts.HostEnds(act.host, _FRESH_SECONDS, is_fresh=True))
                self._say(facts.HostEnds(act.host, _LAST_SECONDS, is_fresh=False))
            case "may get neighbours" | "gets no neighbours":
                self._expects_hosts = act.verb == "may get neighbours"
                self._say(facts.HostsExpected(self._expects_hosts))
            case "is short of descriptors":
                self.is_short = True
                self._say(facts.Shortage(act.host, "simulated descriptors"))
            case "falls silent":
                self._wipe(act.host, "silent")
            case "comes back":
                self._wipe(act.host, "up")
                self._say(facts.HostUp(act.host))
            case "reports on an unknown task":
                self._has_strayed = True
                self._say(facts.Started(_UNKNOWN_ATTEMPT))
                self._say(facts.Exited(_UNKNOWN_ATTEMPT))
            case "reports nonsense":
                self.troubled = self.hurried = True
                self._say(BackendBroke(_NONSENSE))
            case "blocks in its next call":
                self._next_call_blocks = True

    def _say(self, fact: Any) -> None:
        self._stage.monitor.tell(fact)

    def _preempt(self, rank: Rank) -> None:
        if rank.waiting:
            self._call_off(rank)
        elif rank.alive:
            rank.signal = rank.signal or SIGTERM

    def _call_off(self, rank: Rank) -> None:
        self._end(rank, facts.Exited(rank.launch.attempt, rank.slot.rank, None, started=False, stopped=True))

    def _announce(self, rank: Rank) -> None:
        rank.announced = True
        self._say(facts.Started(rank.launch.attempt, rank.slot.rank))

    def _put_out(self, rank: Rank, stream: facts.StreamName, data: bytes) -> None:
        self._say(facts.Output(rank.launch.attempt, rank.slot.rank, stream, data))

    def _speak(self, rank: Rank, fact: Any) -> None:
        self._say(fact)

    def _get_ready(self, rank: Rank) -> None:
        plan, slot = rank.launch.job.plan, rank.slot
        rank.ready = rank.announced = True  # the fact implies its start
        self._say(
            facts.Ready(rank.launch.attempt, slot.rank, PORT_NUMBER if plan.program else None, slot.host)
        )
        if plan.service is not None and plan.service.pattern is not None:
            # The line comes in pieces, and need not be the first.
            self._write(rank, f"{rank} is starting\n" * (rank.launch.attempt % 2) + READY_TEXT[:3])
            self._write(rank, f"{READY_TEXT[3:]}\r\n")

    def _add_call(self, call: Rank, home: Rank) -> None:
        if call.waiting and home.alive:
            home.calls.append(call)
            contract.check_call(home)
        elif call.waiting:
            self._end_with_service(call)

    def _end_with_service(self, call: Rank) -> None:
        attempt, number, stopped = call.launch.attempt, call.slot.rank, bool(call.signal)
        problem = None if stopped else SERVICE_ENDED
        self._end(call, facts.Exited(attempt, number, None, None, 0.0, problem, call.started, stopped))

    def _exit(self, rank: Rank, code: int, problem: facts.Problem | None = None) -> None:
        rank.exit_code, value = code, None if code else self._value_of(rank)
        if (
            code
            and rank.launch.program
            and (rank.launch.job.options.stdout or rank.launch.job.options.stderr)
        ):
            value = _found_in_files(rank)
        seconds = LONG if rank.traits else A_WHILE if rank.took_a_while else BRIEF
        if rank.is_overdue:
            seconds += rank.launch.job.options.timeout or 0
        stopped = bool(rank.signal) if self._core_queues else None  # only an agent can tell
        fact = facts.Exited(rank.launch.attempt, rank.slot.rank, code, value, seconds, problem, True, stopped)
        self._end(rank, fact._replace(usage=rank.usage))

    def _end(self, rank: Rank, fact: facts.Exited | facts.LaunchFailed) -> None:
        rank.waiting, rank.alive, rank.announced, rank.end = False, False, True, fact
        self._say(fact)
        if rank.home is not None and rank in rank.home.calls:
            rank.home.calls.remove(rank)
        for call in list(rank.calls):
            self._end_with_service(call)

    def _reachable(self, launch: Launch) -> list[Rank]:
        return [r for r in self.of(launch) if (r.waiting or r.alive) and self.health[r.slot.host] == "up"]

    def _trouble(self, launch: Launch) -> None:
        self.troubled = True
        for rank in self.of(launch):
            rank.troubled |= rank.waiting or rank.alive

    def _blocks(self, launch: Launch) -> bool:
        blocks, self._next_call_blocks = self._next_call_blocks, False
        if blocks:
            self._trouble(launch)
        return blocks


def _found_in_files(rank: Rank) -> Redirected:
    """Return what the worker of a failed program would."""
    hints = {}
    for stream, text in rank.in_files.items():
        finder = HintFinder(line_bytes=len(text))
        finder.feed(text.encode())
        hints[stream] = finder.finish()
    tail = rank.in_files.get("stderr", "") if rank.launch.job.options.stderr else None
    return Redirected(hints.get("stdout"), hints.get("stderr"), tail)
