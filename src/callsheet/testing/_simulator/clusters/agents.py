"""The real backend, node agents and workers' loops, on simulated hosts.

Each step is one thing that the kernel could schedule next: a callback of an agent, a stretch of a worker's
loop, or the death of a process. What the agents report is held against what really happened.
"""

import pickle
import socket
from collections.abc import Callable, Iterator
from functools import partial
from signal import SIGKILL, SIGSEGV, SIGTERM, SIGUSR1
from typing import Any, NamedTuple, cast

from callsheet._model import facts
from callsheet._model.failures import FailureKind
from callsheet._model.requests import Abandon, Launch, Signal
from callsheet._model.resources import Host
from callsheet.actors.actor import Address
from callsheet.backends.agents.connected import ConnectedBackend
from callsheet.backends.local import LocalTransport
from callsheet.backends.node.agent.agent import Agent
from callsheet.backends.node.probe._callsheet_probe import DUMP_SIGNAL, LAST_SIGNAL
from callsheet.backends.node.start import AgentProcess
from callsheet.backends.node.worker.descriptors import Inheritance, WorkerDescriptors
from callsheet.backends.node.worker.setup import ResolvedSetup
from callsheet.backends.system.reactor import Reactor
from callsheet.backends.wire.messages import AgentConfig
from callsheet.backends.wire.payloads import Blob
from callsheet.testing._simulator.clusters import contract
from callsheet.testing._simulator.clusters.base import OUT_OF_MEMORY, RAISED, Cluster, act, host_act, stop_key
from callsheet.testing._simulator.clusters.machine import (
    FIRST_PID,
    AgentTimer,
    ProcessTable,
    SimulatedMachine,
    SimulatedProcess,
    SimulatedReactor,
)
from callsheet.testing._simulator.clusters.ranks import Act, Elapsed, HostAct, Rank, Turn
from callsheet.testing._simulator.clusters.worker import SimulatedWorker
from callsheet.testing._simulator.scenario import Scenario
from callsheet.testing._simulator.stage import SimulatedStage, Step

_HEARS_THE_APPLICATION = "hears the application"
_CANNOT_START = facts.Problem(FailureKind.LAUNCH, "simulated")


class _Move(NamedTuple):
    do: Callable[[], object]
    fault: str | None = None


class _Backend(ConnectedBackend):
    @property
    def _may_be_signalled(self) -> bool:
        return False


class _Transport(LocalTransport):
    start: Callable[[], "_Node"]

    def _start_agent(self) -> AgentProcess:
        return cast(AgentProcess, self.start())

    def _is_in_batch_job(self) -> bool:
        return False


class _Node:
    """One agent and all below it. To its transport it is the `AgentProcess`."""

    def __init__(self, stage: SimulatedStage, host: Host, cluster: "AgentCluster") -> None:
        self.host, self._cluster = host.name, cluster
        self.table = ProcessTable(cluster.note_signal)
        self.workers: dict[int, SimulatedWorker] = {}  # the living, by process id
        self.machine = SimulatedMachine(stage, host, self.table, self._start_worker)
        self.socket, theirs = socket.socketpair()
        config = AgentConfig(theirs.detach(), 0, host.name, stage.settings, False, stage.grace)
        self.machine.sources[config.link] = _HEARS_THE_APPLICATION
        self._agent = Agent(config, self.machine)
        self.read_in_turn: set[int] = set()
        self.is_alive = True

    def _start_worker(
        self, descriptors: WorkerDescriptors, resolved: ResolvedSetup, inheritance: Inheritance
    ) -> SimulatedProcess:
        cluster = self._cluster
        cluster.workers_made += 1
        process = self.table.add(FIRST_PID, f"worker {cluster.workers_made}")
        self.workers[process.pid] = SimulatedWorker(
            descriptors,
            resolved,
            inheritance,
            process,
            self.table,
            cluster.rank,
            self.machine.turns.now,
            cluster.items_started,
        )
        return process

    def kill(self) -> None:
        if self.is_alive:
            self.machine.turns.cancel()
            self.close()
            self._cluster.note_death_of_agent(self.host)

    def wait(self, timeout: float) -> str:
        return "simulated"

    def close(self) -> None:
        if self.is_alive:
            self.is_alive = False
            for worker in self.workers.values():
                worker.close()
            self.workers.clear()
            lending = self._agent._lending
            if lending.worker is not None and lending.worker not in self.machine.workers():
                lending.worker.close_descriptors()
            lending._workers_end = Blob(None, 0, ())
            self.machine.close()
            self._agent._link.close()


class AgentCluster(Cluster):
    def __init__(self, stage: SimulatedStage, scenario: Scenario) -> None:
        super().__init__(stage, scenario)
        self.workers_made = 0
        self.items_started: set[str] = set()
        self._transports: dict[str, _Transport] = {}
        self._signalled: set[int] = set()  # launch ids
        self._nodes: dict[str, _Node] = {}
        self._workers: dict[Rank, SimulatedWorker] = {}  # in which each rank or call has started
        self._reactor = SimulatedReactor(stage, "")
        reactor = cast(Reactor, self._reactor)
        self._backend = _Backend()
        self._backend._attach(stage.settings, stage.grace, reactor, cast(Address, self), self.tell)
        for host in stage.hosts:
            transport = self._transports[host.name] = _Transport(
                host.name, reactor, stage.settings, stage.grace
            )
            transport.start = partial(self._start_node, host)
            self._backend._connect(host.name, transport, start_attempts=1, offer_early=len(stage.hosts) == 1)

    def _start_node(self, host: Host) -> _Node:
        node = self._nodes[host.name] = _Node(cast(SimulatedStage, self._stage), host, self)
        self.health[host.name] = "up"
        return node

    def rank(self, launch_id: int, number: int) -> Rank:
        return self.ranks[launch_id, number]

    def close(self) -> None:
        for node in self._nodes.values():
            node.close()
            node.socket.close()
            if (sock := self._transports[node.host]._direct._socket) is not None:
                sock.close()

    def _leftovers(self) -> list[object]:
        """What a process that cannot be killed holds up stays, and so does what was lost with a host."""
        agents = [] if self.troubled else [node._agent for node in self._nodes.values()]
        return [*(key for agent in agents for key in agent._core_queues), *self._backend._rendezvous] * bool(
            agents
        )

    # What can happen next

    def calm_steps(self) -> list[Step]:
        steps = [_step(turn) for turn, move in self._moves().items() if move.fault is None]
        for worker in self._living_workers():
            if worker.claimed is not None and not worker.process.signal:
                steps.append(act("starts", worker.claimed))
        for rank in self._running():
            if rank.home is not None and rank.signal and not rank.traits & {"deaf"}:
                steps.append(act("dies of the signal", rank))
            elif not rank.traits:
                steps += [act(verb, rank) for verb in rank.next_verbs()]
        return steps

    def slow_steps(self) -> list[Step]:
        return [act(verb, rank) for rank in self._running() for verb in rank.next_verbs()]

    def faults(self) -> Iterator[Step]:
        yield from (
            _step(turn, move.fault) for turn, move in self._moves(with_faults=True).items() if move.fault
        )
        for worker in self._living_workers():
            if (rank := worker.claimed) and rank.launch.program and not worker.process.signal:
                yield act("cannot start", rank, "launch_failure")
        for rank in self._running():
            for verb, fault in self._mishaps_of_code(rank):
                if verb != "yields nonsense":  # a real backend would have to unpickle that
                    yield act(verb, rank, fault)
            if rank.home is None and not (rank.remains or rank.is_service):
                yield act("forks", rank, "crash")
                yield act("changes its worker", rank, "raise")
            if rank.launch.job.options.memory and not (rank.is_out_of_memory or rank.troubled):
                yield act("outgrows its memory", rank, "crash")
        for node in self._nodes.values():
            if self.health[node.host] == "up":
                yield host_act("restarts", node.host, "host_loss")
                yield host_act("falls silent", node.host, "silence")
                if node.machine.most_workers is None:
                    yield host_act("runs short of processes", node.host, "launch_failure")

    def _living_workers(self) -> Iterator[SimulatedWorker]:
        return (
            w
            for node in self._nodes.values()
            if self.health[node.host] == "up"
            for w in node.workers.values()
        )

    def _running(self) -> Iterator[Rank]:
        """Yield the ranks whose code can do something."""
        for rank in self._workers:
            if rank.alive and self.health[rank.slot.host] == "up":
                process = rank.home or rank
                if not (process.doomed or process.signal == SIGKILL):
                    yield rank

    def _moves(self, with_faults: bool = False) -> dict[Turn, _Move]:
        moves = {}
        readable = self._reactor.readable()
        for host, node in self._nodes.items():
            if node.socket.fileno() in readable:
                read = self._reactor.readers[node.socket.fileno()]
                moves[Turn("the application", f"hears {host}", "link")] = _Move(read)
            if (sock := self._transports[host]._direct._socket) and sock.fileno() in readable:
                read = self._reactor.readers[sock.fileno()]
                moves[Turn("the application", f"hears a worker on {host}", "direct")] = _Move(read)
            if self.health[host] == "up":
                moves.update(self._moves_of_agent(node))
                moves.update(self._moves_of_processes(node, with_faults))
        return moves

    def _moves_of_agent(self, node: _Node) -> Iterator[tuple[Turn, _Move]]:
        who, machine = f"the agent on {node.host}", node.machine
        for fd in machine.turns.readable():
            if fd not in node.read_in_turn:  # as in one `poll`
                what = machine.sources.get(fd, "hears a line")
                kind = "agent hears" if what == _HEARS_THE_APPLICATION else f"agent {what.split()[0]} worker"
                yield Turn(who, what, kind), _Move(partial(self._read, node, fd))
        if node.table.has_news:
            yield Turn(who, "reaps", "agent reaps"), _Move(machine.on_news_of_children)
        if machine.turns.deferred or node.read_in_turn:
            yield Turn(who, "ends its turn", "agent ends turn"), _Move(partial(self._end_turn, node))

    def _moves_of_processes(self, node: _Node, with_faults: bool) -> Iterator[tuple[Turn, _Move]]:
        for process in node.table.by_id.values():
            worker, who = node.workers.get(process.pid), f"the process of {process.name}"
            if process.is_doomed:
                yield (
                    Turn(who, "dies", "dies of the signal"),
                    _Move(partial(self._die, node, process, -process.signal)),
                )
            elif worker is not None and worker.can_go_on:
                yield Turn(who, "goes on", "worker"), _Move(partial(self._go_on, node, worker))
            if with_faults and worker is not None and worker.rank is None and not process.signal:
                crash = partial(self._die, node, process, -SIGSEGV)
                yield Turn(who, "crashes", ""), _Move(crash, "launch_failure" if worker.is_new else "crash")
                if not (worker.is_new or worker.is_outdated):
                    outdate = partial(setattr, worker, "is_outdated", True)
                    yield Turn(who, "has old modules", ""), _Move(outdate, "launch_failure")

    # Taking a step

    def receive(self, message: Any) -> None:
        if isinstance(message, Act | HostAct | Turn | AgentTimer | Elapsed):
            super().receive(message)
        else:
            self._note_request(message)
            self._backend.receive(message)
        self._reactor.run_deferred()

    def _note_request(self, request: object) -> None:
        if isinstance(request, Launch):
            self._note_launch(request)
        elif isinstance(request, Signal) and request.stopping:
            self.stopped.add(stop_key(request.launch))
            self._signalled.add(request.attempt)
        elif isinstance(request, Abandon) and self.health[request.host] == "up":
            self._wipe(request.host, "silent")

    def on_turn(self, turn: Turn) -> None:
        self._moves(with_faults=not turn.kind)[turn].do()

    def on_agent_timer(self, timer: AgentTimer) -> None:
        if not timer.host:  # it is the application's
            self._reactor.fire(timer)
        elif self.health[timer.host] == "up":
            self._nodes[timer.host].machine.turns.fire(timer)

    def on_host_act(self, done: HostAct) -> None:
        node = self._nodes[done.host]
        if done.verb == "restarts":
            node.kill()
        elif done.verb == "falls silent":
            self._wipe(done.host, "silent")
        else:
            self.is_short = True
            node.machine.most_workers = max(len(node.workers), 1)

    def on_act(self, done: Act) -> None:
        rank = self.rank(done.attempt, done.rank)
        node = self._nodes[rank.slot.host]
        worker = self._workers.get(rank) or next(w for w in node.workers.values() if w.claimed is rank)
        match done.verb:
            case "starts":
                contract.check_still_wanted(rank)
                self._note_start(rank)
                self._workers[rank] = worker
                worker.start(rank)
            case "cannot start":
                worker.finish(rank, None, pickle.dumps(_CANNOT_START), failed=True)
            case "gets ready":
                rank.ready = True
                worker.get_ready(rank)
            case "dies of the signal":  # a call is interrupted by an exception
                self._exit(rank, 1, RAISED)
            case "forks":
                rank.remains += 1
                node.table.add(worker.process.pid, f"the child of {rank}").left_by = rank
            case "changes its worker":
                worker.is_changed = True
            case "outgrows its memory":
                rank.is_out_of_memory = True
                (watched,) = (each for each in node.machine.workers() if each.pid == worker.process.pid)
                if watched.running_launch() == done.attempt:
                    watched.stop_for_memory(done.attempt, OUT_OF_MEMORY)
            case _:
                self._run_code(rank, done.verb)

    def _read(self, node: _Node, fd: int) -> None:
        node.read_in_turn.add(fd)
        node.machine.turns.readers[fd]()
        if node.machine.sources.get(fd) == _HEARS_THE_APPLICATION:
            self._note_too_late(node)

    def _note_too_late(self, node: _Node) -> None:
        """The agent has read every signal so far, so a rank whose ticket is not drawn must never start."""
        if not any(worker.has_drawn_ahead for worker in node.workers.values()):
            claimed = {worker.claimed for worker in node.workers.values()}
            for rank in self.ranks.values():
                if (
                    rank.slot.host == node.host
                    and rank.launch.attempt in self._signalled
                    and rank not in claimed
                ):
                    rank.is_called_off = not rank.started

    def _end_turn(self, node: _Node) -> None:
        node.read_in_turn.clear()
        node.machine.turns.run_deferred()

    def _go_on(self, node: _Node, worker: SimulatedWorker) -> None:
        if not worker.go_on():
            self._die(node, worker.process, int(bool(node.table.child_ids(worker.process.pid))))

    def _die(self, node: _Node, process: SimulatedProcess, exit_code: int) -> None:
        node.table.end(process, exit_code)
        if (worker := node.workers.pop(process.pid, None)) is not None:
            worker.close()
            if worker.unsafe is not None:
                worker.unsafe.lost_worker = True
        if process.left_by is not None:
            process.left_by.remains -= 1
        if (ran := process.rank) is not None:
            ran.alive, ran.exit_code = False, exit_code
            while ran.calls:
                ran.calls.pop().alive = False

    def _put_out(self, rank: Rank, stream: facts.StreamName, data: bytes) -> None:
        self._workers[rank].write(rank, stream, data)

    def _speak(self, rank: Rank, fact: Any) -> None:
        self._workers[rank].speak(
            fact._replace(item=pickle.dumps(fact.item)) if type(fact) is facts.Yielded else fact
        )

    def _exit(self, rank: Rank, code: int, problem: facts.Problem | None = None) -> None:
        worker, node = self._workers[rank], self._nodes[rank.slot.host]
        value = problem if code else self._value_of(rank)
        if worker.program is not None:
            worker.programs_payload = None if value is None else pickle.dumps(value)
            self._die(node, worker.program, code)
        elif code < 0:
            self._die(node, worker.process, code)
        else:
            rank.alive, rank.exit_code = False, code
            worker.finish(rank, code, pickle.dumps(value), failed=bool(code))

    # What the nodes tell it

    def note_signal(self, process: SimulatedProcess, number: int) -> None:
        rank = process.rank
        if number == DUMP_SIGNAL:
            return
        if number == SIGUSR1:  # which the user's code handles, wherever it has got to
            if rank is not None:
                rank.forwarded = True
            return
        number = SIGKILL if number == LAST_SIGNAL else number
        if number in (SIGTERM, SIGKILL) and process.signal != SIGKILL:
            process.signal = number
            if rank is not None:
                rank.signal = number

    def note_death_of_agent(self, host: str) -> None:
        self._wipe(host, "down")
        for rank in self.ranks.values():
            if rank.slot.host == host:
                rank.remains = 0

    def tell(self, fact: Any) -> None:
        """Overhear what the backend tells the monitor."""
        if isinstance(fact, facts.Exited | facts.LaunchFailed):
            for rank in self.of(next(r.launch for key, r in self.ranks.items() if key[0] == fact.attempt)):
                if fact.rank in (None, rank.slot.rank):
                    contract.check_reported_end(rank, fact)
                    rank.waiting, rank.end = False, fact
        elif isinstance(fact, facts.Withdrawn | facts.CallsWithdrawn):
            for (launch_id, _), rank in self.ranks.items():
                if launch_id in fact.attempts:
                    contract.check_relaunch(rank)
                    rank.waiting, rank.withdrawn = False, True
        self._stage.monitor.tell(fact)


def _step(turn: Turn, fault: str | None = None) -> Step:
    return Step("os", "backend", Turn, turn, fault)
