"""The backend as the runtime sees it. Nothing here blocks, except `start` and `stop`."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar

from callsheet._model.facts import Alive, Exited, HostLost, HostUp, Progressed
from callsheet._model.features import FEATURES
from callsheet._model.requests import Abandon, Launch, Plan, Signal
from callsheet._model.resources import Host
from callsheet.backends.agents.backend import AgentBackend
from callsheet.backends.agents.rendezvous import Sponsor
from callsheet.backends.dragon.launcher import DragonSponsor, Refusal
from callsheet.backends.dragon.messages import (
    AgentDied,
    Casting,
    Identity,
    PmixStranded,
    ReleaseStandIns,
    StandInsFailed,
    StandInsReleased,
)
from callsheet.backends.system.threads import in_thread
from callsheet.backends.wire.flow import Link, LinkError, Packet
from callsheet.backends.wire.messages import ModuleTexts

if TYPE_CHECKING:
    from callsheet.backends.dragon.relays import Fleet, Station

# A core queue holds half of this much work, which must last for a round trip. Over TCP to a busy node,
# that takes up to 0.4 s.
_LOOKAHEAD_ON_ONE_NODE = 0.15
_LOOKAHEAD_ACROSS_NODES = 1.0
_FROM_THE_RELAY = frozenset({AgentDied, Identity, PmixStranded, StandInsFailed, StandInsReleased})
_STRANDED = (
    "needs PMIx for mpi=True, but Dragon's is stuck in an earlier job across nodes, which ended with "
    "only some ranks in MPI_Init or MPI_Finalize. Another job would crash Dragon. Start `dragon` again."
)


class DragonBackend(AgentBackend):
    """Runs tasks on every node of the Dragon runtime that this program was started in."""

    features = frozenset(FEATURES)
    _stranded: ClassVar[str | None] = None  # it lasts as long as Dragon does, through any number of runtimes

    def __init__(self) -> None:
        if "DRAGON_GS_QD" not in os.environ:
            raise RuntimeError(_how_to_launch())
        self._fleet: Fleet | None = None

    def start(self) -> Sequence[Host]:
        from callsheet.backends.dragon.relays import Fleet  # half a second, which the loop is spared here

        self._stations: dict[str, Station] = {}
        self._links: dict[str, Link] = {}
        self._mpi_line: dict[int, Launch] = {}
        self._sponsors: dict[int, DragonSponsor] = {}
        reactor = self._reactor
        self._fleet = Fleet(self.settings, lambda *mail: reactor.call(partial(self._on_mail, *mail)))
        stations = self._fleet.open()
        for station in stations:
            self._connect(station)
        hellos = [station.hello.result() for station in stations]
        self._pmix_trouble = next(filter(None, (hello.pmix_trouble for hello in hellos)), None)
        self._lookahead = _LOOKAHEAD_ON_ONE_NODE if len(stations) == 1 else _LOOKAHEAD_ACROSS_NODES
        return [hello.host for hello in hellos]

    def stop(self) -> None:
        if self._fleet is not None:
            fleet, self._fleet = self._fleet, None
            fleet.close()
            self._links = {}

    def on_launch(self, launch: Launch) -> None:
        if launch.job.plan.options.mpi:
            self._mpi_line[launch.attempt] = launch
            self._start_mpi_jobs()
        else:
            super().on_launch(launch)

    def on_signal(self, signal: Signal) -> None:
        launch = signal.launch
        if signal.stopping and launch.attempt in self._mpi_line:
            self._call_off(launch)
        elif signal.stopping:
            # A signal overtakes a run that is still on its way, so that run must never arrive.
            hosts = {slot.host for slot in launch.slots} & self._links.keys()
            unreached = {host for host in hosts if self._links[host].withdraw(launch.attempt)}
            for slot in launch.slots:
                if slot.host in unreached:
                    self._route(Exited(launch.attempt, slot.rank, None, started=False, stopped=True))
        super().on_signal(signal)

    def on_abandon(self, abandon: Abandon) -> None:
        assert self._fleet is not None
        host, reactor = abandon.host, self._reactor
        del self._links[host]
        replacing = in_thread("dragon-replace", partial(self._fleet.replace, self._stations.pop(host)))
        replacing.add_done_callback(lambda done: reactor.call(partial(self._on_replaced, host, done)))
        for launch in list(self._mpi_line.values()):
            if any(slot.host == host for slot in launch.slots):
                self._call_off(launch)
        for sponsor in list(self._sponsors.values()):
            sponsor.forget(host)
        super().on_abandon(abandon)
        self._start_mpi_jobs()

    def _start_mpi_jobs(self) -> None:
        """Let a job start only when no other is on its nodes: Dragon's PMIx aborts one of two that meet."""
        taken = {host for sponsor in self._sponsors.values() for host in sponsor.mpi_hosts}
        for launch in list(self._mpi_line.values()):
            hosts = {slot.host for slot in launch.slots}
            if taken.isdisjoint(hosts):
                super().on_launch(self._mpi_line.pop(launch.attempt))
            taken |= hosts

    def _call_off(self, launch: Launch) -> None:
        del self._mpi_line[launch.attempt]
        for slot in launch.slots:
            self._deliver(Exited(launch.attempt, slot.rank, None, started=False, stopped=True))
        self._reactor.defer(self._start_mpi_jobs)

    def _obstacle(self, plan: Plan) -> str | None:
        return (self._pmix_trouble or self._stranded) if plan.options.mpi else None

    def _sponsor(self, launch: Launch) -> Sponsor | None:
        options = launch.job.options
        if not (options.mpi or options.dragon):
            return None
        if options.mpi and self._stranded:  # it was spawned before that
            return Refusal(f"it {self._stranded}")
        stations = [self._stations[slot.host] for slot in launch.slots]
        castings = [Casting(rank, each.node, each.hello.result().door) for rank, each in enumerate(stations)]
        return DragonSponsor(launch, castings, self._send, self._sponsors)

    def _send(self, host: str, message: object, size: int = 0) -> None:
        if link := self._links.get(host):  # else the monitor knows that the host is lost
            if type(message) is tuple:
                link.send(message, size, key=message[0])
            elif type(message) is ModuleTexts:  # which must come before the runs that need it
                link.send(message, size)
            else:
                link.send_urgently(message)

    def _connect(self, station: Station) -> None:
        self._stations[station.host] = station
        self._links[station.host] = Link(self._reactor, self.settings, station.unsent.put)

    def _on_replaced(self, host: str, replacing: Future[Station]) -> None:
        if error := replacing.exception():
            self._deliver(HostLost(host, f"it stopped answering, and could not be brought back: {error}"))
        else:
            self._connect(replacing.result())
            self._deliver(HostUp(host))

    def _on_mail(self, station: Station, mail: Packet | Exception) -> None:
        host = station.host
        if self._stations.get(host) is not station:
            return
        if isinstance(mail, Exception):
            self._deliver(HostLost(host, f"Dragon's queue failed: {mail!r}", returning=True))
            return
        link = self._links[host]
        try:
            messages = link.receive(mail)
        except LinkError as error:
            self._on_mail(station, error)
            return
        # A relay gives receipts even if its agent is stuck, so alone they count only during a transfer.
        if mail.cost or link.transferring:
            self._deliver(Alive(host))
        if mail.piece is not None and isinstance(mail.piece.key, tuple):
            self._deliver(Progressed(mail.piece.key[0]))  # a result on its way is no stall
        if _FROM_THE_RELAY.isdisjoint(map(type, messages)):
            self._hear(messages)
        else:
            for message in messages:
                self._hear_one(host, message)

    def _hear_one(self, host: str, message: Any) -> None:
        if isinstance(message, AgentDied):
            self._deliver(HostLost(host, f"its agent died: {message.reason}", returning=True))
        elif isinstance(message, PmixStranded):
            DragonBackend._stranded = _STRANDED
        elif type(message) not in _FROM_THE_RELAY:
            self._hear([message])
        elif sponsor := self._sponsors.get(message.attempt):
            sponsor.hear(host, message)
            self._reactor.defer(self._start_mpi_jobs)
        elif isinstance(message, Identity):  # its task ended while it was starting
            self._send(host, ReleaseStandIns(message.attempt))


def _how_to_launch() -> str:
    script = sys.argv[0] if sys.argv and sys.argv[0].endswith(".py") else "app.py"
    launch = f"start the program with `dragon {script}` (on one machine, `dragon -s {script}`)."
    if find_spec("dragon") is None:
        install = 'run `pip install ".[dragon]"` in callsheet\'s folder'
        return f"The Dragon backend needs dragonhpc: {install}, then {launch}"
    return f"The Dragon backend needs Dragon's launcher: {launch}"
