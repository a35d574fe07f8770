"""A PMIx server for an MPI world on one host, by way of Open MPI's `mpiexec`.

Ranks that `mpiexec` started itself would have their output mixed and their errors reduced to one exit code.
So it starts placeholders, and only serves as the PMIx server that the real ranks connect to.
MPICH needs no launcher here (see `pmi.py`), so its `mpiexec` is passed over.
"""

import dataclasses
import os
import re
import shutil
import signal
import sys
from collections.abc import Callable, Iterator

from callsheet._model.facts import Exited, Fact, LaunchFailed, Output
from callsheet._model.lines import decode
from callsheet._model.options import NO_OPTIONS
from callsheet._model.requests import Launch, Plan, Program
from callsheet._model.resources import Slot
from callsheet.backends.agents.mpi_world import NO_PMIX_SERVER
from callsheet.backends.agents.ranks import RankSender
from callsheet.backends.agents.rendezvous import Identities
from callsheet.backends.system.reactor import Reactor

MISSING = (
    'needs MPI, but there is no mpiexec on PATH. Load an MPI module, or `pip install ".[mpi]"` in '
    "callsheet's folder."
)

# It says only its process id, in one write. Open MPI 4 cuts longer lines and mixes the pieces, so the
# variables are read from /proc. Each then waits for SIGWINCH, which mpiexec ignores: ending mpiexec itself
# takes a second longer.
_PLACEHOLDER = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
os.write(1, b"placeholder %d is up\\n" % os.getpid())
signal.sigwait([signal.SIGWINCH])
"""
_PLACEHOLDER_IS_UP = re.compile(rb"placeholder (\d+) is up")  # mpiexec may add warnings and labels
_PREFIXES = ("PMIX_", "OMPI_", "OPAL_")
_MPIEXEC_SETTINGS = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


def find_launchers(plan: Plan) -> Iterator[str]:
    """Look on the task's PATH, then beside the interpreter, for a venv that was never activated."""
    variables = {**plan.surroundings.inherited, **plan.surroundings.overlay}
    folders = [*(variables.get("PATH") or os.defpath).split(os.pathsep), os.path.dirname(sys.executable)]
    for folder in folders:
        for name in ("mpiexec", "mpiexec.openmpi"):  # Debian's name, while `mpiexec` is MPICH's
            if found := shutil.which(name, path=folder or os.curdir):
                yield found


def _is_mpichs(mpiexec: str) -> bool:
    """It is a link to Hydra, or a copy or a script that lies beside it, as Intel's does."""
    folder, name = os.path.split(os.path.realpath(mpiexec))
    return name in ("mpiexec", "mpiexec.hydra") and os.path.exists(os.path.join(folder, "mpiexec.hydra"))


class MpiexecLauncher:
    """Runs `mpiexec` under the agent, as a command of the runtime's own, so that it ends like any other."""

    def __init__(
        self,
        launch: Launch,
        ranks: RankSender,
        listeners: dict[int, Callable[[Fact], None]],
        reactor: Reactor,
        exit_timeout: float,
    ) -> None:
        """While `mpiexec` runs, `listeners` has who is to get the facts about it, under its launch id."""
        self._ranks = ranks
        self._listeners = listeners
        self._reactor = reactor
        self._exit_timeout = exit_timeout
        self._size = len(launch.slots)
        first = next(find_launchers(launch.job.plan), "mpiexec")
        self._mpich_is_first = _is_mpichs(first)
        self._path = next((each for each in find_launchers(launch.job.plan) if not _is_mpichs(each)), first)
        self._mpiexec = _launch_of_mpiexec(self._path, launch)
        self._answered = False
        self._output = {"stdout": b"", "stderr": b""}
        self._all_up = False
        self._closed: Callable[[], None] | None = None

    def open(self, ready: Callable[[Identities], None], failed: Callable[[str], None]) -> None:
        self._ready, self._failed = ready, failed
        if _is_mpichs(self._path):
            self._fail(f"the only mpiexec on PATH is MPICH's, {self._path}")
            return
        self._listeners[self._mpiexec.attempt] = self._on_fact
        self._ranks.start(self._mpiexec, self._mpiexec.slots[0])

    def close(self, closed: Callable[[], None]) -> None:
        if self._mpiexec.attempt not in self._listeners:
            closed()
            return
        self._closed = closed
        self._signal(signal.SIGWINCH if self._all_up else signal.SIGTERM)
        self._kill_timer = self._reactor.after(self._exit_timeout, lambda: self._signal(signal.SIGKILL))

    def _signal(self, number: int) -> None:
        self._ranks.signal(self._mpiexec, number)

    def _on_fact(self, fact: Fact) -> None:
        if isinstance(fact, Output):
            self._output[fact.stream] += fact.data
            if fact.stream == "stdout" and self._closed is None:
                self._read_identities()
        elif isinstance(fact, Exited | LaunchFailed):
            del self._listeners[self._mpiexec.attempt]
            if self._closed is None:
                self._fail(f"{self._path} ended early (Open MPI must be 4.1 or later): {self._why(fact)}")
            else:
                self._kill_timer.cancel()
                self._closed()

    def _why(self, end: Exited | LaunchFailed) -> object:
        if said := decode(self._output["stderr"]).strip():
            return said
        if isinstance(end, LaunchFailed):
            return end.error
        return end.problem and end.problem.message

    def _read_identities(self) -> None:
        pids = _PLACEHOLDER_IS_UP.findall(self._output["stdout"])
        if self._answered or len(pids) != self._size:
            return
        self._all_up = True
        try:
            identities = {int(each.get("PMIX_RANK", -1)): each for each in map(_identity, map(int, pids))}
        except OSError as error:
            self._fail(f"what {self._path} started cannot be found on this host: {error}")
            return
        if identities.keys() == set(range(self._size)):
            self._answered = True
            self._ready([identities[rank] for rank in range(self._size)])
        else:
            self._fail(f"{self._path} does not speak PMIx; mpi=True needs MPICH, or Open MPI 4.1 or later")

    def _fail(self, reason: str) -> None:
        """Where MPICH comes first on PATH, the job fails only if it turns out to need Open MPI."""
        answered, self._answered = self._answered, True
        if not self._mpich_is_first:
            self._failed(reason)
        elif not answered:
            self._ready([{NO_PMIX_SERVER: reason}] * self._size)


def _identity(pid: int) -> dict[str, str]:
    with open(f"/proc/{pid}/environ", "rb") as file:
        entries = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0"))
    identity = {name: value for name, _, value in entries if name.startswith(_PREFIXES)}
    # PyPI's launcher names its own folder. That library has no plugins to find there, and any other
    # Open MPI would fail to find its own.
    if os.path.exists(os.path.join(identity.get("OPAL_PREFIX", os.devnull), "bin", "ompirun_wrapper")):
        del identity["OPAL_PREFIX"]
        identity.pop("PMIX_PREFIX", None)
    return identity


def _launch_of_mpiexec(path: str, launch: Launch) -> Launch:
    """Its id is the negative of the job's, and so is no task's."""
    plan, size = launch.job.plan, len(launch.slots)
    argv = [path, "-n", str(size), "--host", f"localhost:{size}"]
    # The runtime has booked the cores and sets any affinity, so mpiexec is told to do neither.
    argv += ["--oversubscribe", "--bind-to", "none"]
    argv += [sys.executable, "-I", "-S", "-c", _PLACEHOLDER]
    overlay = {**_MPIEXEC_SETTINGS, **plan.surroundings.overlay}
    surroundings = dataclasses.replace(plan.surroundings, overlay=overlay, cwd="/")
    own_plan = Plan(NO_OPTIONS, (), surroundings, None, Program(tuple(argv)))
    job = launch.job._replace(plan=own_plan, arguments=b"", inputs=b"")
    return Launch(-launch.attempt, job, (Slot(0, launch.slots[0].host),))
