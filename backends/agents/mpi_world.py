"""One attempt's MPI world, whichever MPI its ranks turn out to use.

An MPI library that does not find the kind of launcher that it knows makes a world of one, in silence. Which
library a rank will load cannot be told beforehand, since a script or mpi4py may choose it. So each rank is
shown both kinds, at one port of its agent (`node/agent/mpi_ports.py`). PMI is answered here. PMIx is put
through to the job's launcher, and if there is none, the rank fails and says so.

Either way an abort is heard of with its rank and code, which the rank's exit status would not show.
"""

import re
import signal
from collections.abc import Callable, Mapping
from typing import NamedTuple

from callsheet._model.diagnosis.aborts import MPI_ABORT, NOT_FINALIZED
from callsheet._model.diagnosis.evidence import succeeded
from callsheet._model.facts import Exited, Problem
from callsheet._model.failures import FailureKind
from callsheet._model.requests import Launch
from callsheet._model.settings import Settings
from callsheet.backends.agents.connection import AgentConnection
from callsheet.backends.agents.pmi import Client, PmiServer
from callsheet.backends.agents.ranks import RankSender
from callsheet.backends.agents.rendezvous import Identities, Launcher
from callsheet.backends.system.reactor import Reactor, Timer
from callsheet.backends.wire.mpi import (
    AnswerPmi,
    CloseMpiPorts,
    MpiNews,
    MpiPortOpened,
    MpiUnserved,
    OpenMpiPort,
    PmiSaid,
    PmixAborted,
)

NO_PMIX_SERVER = "CALLSHEET_NO_PMIX_SERVER"
"""A launcher that could not start gives this in place of an identity, with the reason."""

_PMIX_ADDRESS = re.compile(r"(?<=;tcp4://)([\d.]+):(\d+)$")
_PMIX_URIS = [f"PMIX_SERVER_URI{version}" for version in ("2", "21", "3", "4", "41")]
_DEFAULTS = {
    # MPICH 5 refuses to choose when it sees both kinds. A build without PMI-1 still takes PMIx.
    "MPIR_CVAR_PMI_VERSION": "1",
    # Its other plugins make Open MPI 4 a world of one under any launcher but its own, and Slurm's.
    "OMPI_MCA_schizo": "ompi",
}
_EXIT_CODES = 256


class _Fault(NamedTuple):
    """Why a rank has failed, however its process then ends."""

    problem: Problem
    exit_code: int | None
    clock: float


class MpiWorld:
    """A `Launcher` around the backend's own. It also sees each rank's end before the rendezvous does."""

    def __init__(
        self,
        launch: Launch,
        launcher: Launcher,
        *,
        connections: Mapping[str, AgentConnection],
        ranks: RankSender,
        reactor: Reactor,
        settings: Settings,
        report: Callable[[Exited], None],
        on_over: Callable[[], object],
    ) -> None:
        self._launch = launch
        self._launcher = launcher
        self._connections = connections
        self._ranks = ranks
        self._reactor = reactor
        self._linger_seconds = settings.linger_seconds
        self._report = report
        self._on_over = on_over
        self._pmi = PmiServer([slot.host for slot in launch.slots], settings.line_bytes, self)
        self._identities: Identities = ()
        self._ports: dict[int, int] = {}  # these three are by rank
        self._faults: dict[int, _Fault] = {}
        self._held_ends: dict[int, Exited] = {}
        self._kill_timers: list[Timer] = []
        self._clocks: dict[str, float] = {}  # each host's, when it was last heard from
        self._stopping = False

    # As a launcher

    def open(self, ready: Callable[[Identities], None], failed: Callable[[str], None]) -> None:
        self._ready = ready
        self._launcher.open(self._open_ports, failed)

    def close(self, closed: Callable[[], None]) -> None:
        self._stopping = True
        self._on_over()
        for timer in self._kill_timers:
            timer.cancel()
        for host in {slot.host for slot in self._launch.slots}:
            self._connections[host].send(CloseMpiPorts(self._launch.attempt), 0)
        self._launcher.close(closed)

    def _open_ports(self, identities: Identities) -> None:
        self._identities = identities
        for rank, identity in enumerate(identities):
            if not self._stopping:
                self._send(rank, OpenMpiPort(self._launch.attempt, rank, _pmix_server(identity)))

    def _variables(self, rank: int) -> dict[str, str]:
        address, identity = f"127.0.0.1:{self._ports[rank]}", self._identities[rank]
        if NO_PMIX_SERVER in identity:
            identity = dict.fromkeys(_PMIX_URIS, f"callsheet.0;tcp4://{address}")
            identity |= {"PMIX_NAMESPACE": "callsheet-job", "PMIX_RANK": str(rank)}
        inherited = self._launch.job.plan.surroundings.inherited
        return {
            **{name: value for name, value in _DEFAULTS.items() if name not in inherited},
            **{
                name: _PMIX_ADDRESS.sub(address, value) if name.startswith("PMIX_SERVER_URI") else value
                for name, value in identity.items()
            },
            "PMI_PORT": address,
            "PMI_ID": self._pmi.password,
            "PMI_RANK": str(rank),
            "PMI_SIZE": str(len(self._identities)),
        }

    # For the backend

    def on_news(self, news: MpiNews) -> None:
        rank = news.rank
        if isinstance(news, MpiPortOpened):
            self._ports[rank] = news.port
            if len(self._ports) == len(self._identities):
                self._ready([self._variables(each) for each in range(len(self._ports))])
            return
        self._clocks[self._launch.slots[rank].host] = news.clock
        match news:
            case PmiSaid(client=client, data=data):
                self._pmi.receive(Client(rank, client), data)
                if rank in self._held_ends:
                    self.note_end(self._held_ends.pop(rank))
            case PmixAborted(code=code):
                # The process waits, so a pipe behind it can be given a moment to pass on its last words.
                self._fail(rank, MPI_ABORT, code % _EXIT_CODES, after=self._linger_seconds)
            case MpiUnserved(error=None):
                lack = self._identities[rank].get(NO_PMIX_SERVER, "its launcher offers none")
                self.refused(
                    rank,
                    "Its MPI needs a PMIx launcher, as Open MPI does, and each rank would have run alone: "
                    f"{lack}. Put Open MPI's mpiexec on PATH, or build the program with MPICH.",
                )
            case MpiUnserved(error=error):
                self.refused(rank, f"It could not join its MPI world: {error}")

    def note_stop(self) -> None:
        """The job is being stopped, so whatever a rank does from now on is an effect of that."""
        self._stopping = True

    def note_end(self, exited: Exited) -> None:
        rank = exited.rank
        if self._pmi.is_connected(rank):
            # MPICH 5 waits for no answer to its abort, so the end may have overtaken it.
            self._held_ends[rank] = exited
            return
        if (fault := self._faults.get(rank)) is not None:
            exited = exited._replace(value=None, stopped=False, stack="", **fault._asdict())
        elif succeeded(exited) and self._launch.program is not None and rank in self._pmi.unfinalized:
            # As under Hydra. It is all that shows of an abort on a communicator other than the world.
            exited = exited._replace(problem=NOT_FINALIZED)
        elif succeeded(exited):
            self._pmi.note_departure(rank)
        self._report(exited)

    # For the PMI server

    def answer(self, client: Client, data: bytes) -> None:
        self._send(client.rank, AnswerPmi(self._launch.attempt, client.rank, client.number, data))

    def aborted(self, rank: int, code: int) -> None:
        self._fail(rank, MPI_ABORT, code % _EXIT_CODES)  # at once, since MPICH 5 runs on until it is killed

    def refused(self, rank: int, reason: str) -> None:
        self._fail(rank, Problem(FailureKind.LAUNCH, reason), None)

    def _fail(self, rank: int, problem: Problem, exit_code: int | None, after: float = 0.0) -> None:
        """Kill a rank and make this its failure. The monitor then stops the others, as for any failure."""
        if self._stopping or rank in self._faults:
            return
        if any(other.exit_code != exit_code for other in self._faults.values()):
            return  # ranks that abort together give one code, so this one only noticed that another had gone
        slot = self._launch.slots[rank]
        self._faults[rank] = _Fault(problem, exit_code, self._clocks[slot.host])
        alone = self._launch._replace(slots=(slot,))
        self._kill_timers.append(
            self._reactor.after(after, lambda: self._ranks.signal(alone, signal.SIGKILL))
        )

    def _send(self, rank: int, message: object) -> None:
        self._connections[self._launch.slots[rank].host].send(message, 0)


def _pmix_server(identity: Mapping[str, str]) -> tuple[str, int] | None:
    for name, value in identity.items():
        if name.startswith("PMIX_SERVER_URI") and (found := _PMIX_ADDRESS.search(value)):
            return found[1], int(found[2])
    return None
