"""An MPI world on one host, by way of Open MPI's `mpiexec`.

Ranks that `mpiexec` started itself would have their output mixed and their errors reduced to one exit code.
So it starts placeholders, and only serves as the PMIx server that the real ranks connect to.
"""

import dataclasses
import json
import os
import shutil
import signal
import sys
from collections.abc import Callable

from callsheet._model.facts import Exited, Fact, LaunchFailed, Output
from callsheet._model.lines import decode
from callsheet._model.options import NO_OPTIONS
from callsheet._model.requests import Launch, Plan, Program
from callsheet._model.resources import Slot
from callsheet.backends.agents.ranks import RankSender
from callsheet.backends.agents.rendezvous import Identities
from callsheet.backends.system.reactor import Reactor

MISSING = (
    'needs MPI, but there is no mpiexec on PATH. Load an Open MPI module, or `pip install ".[mpi]"` in '
    "callsheet's folder."
)

# One write, so that the placeholders' lines do not mix. Each then waits for SIGWINCH, which mpiexec
# ignores: ending mpiexec itself takes a second longer.
_PLACEHOLDER = """
import json, os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
mine = {name: value for name, value in os.environ.items() if name.startswith(("PMIX_", "OMPI_", "OPAL_"))}
os.write(1, json.dumps(mine).encode() + b"\\n")
signal.sigwait([signal.SIGWINCH])
"""
_MPIEXEC_SETTINGS = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


def find_mpiexec(plan: Plan) -> str | None:
    """Look on the task's PATH, then beside the interpreter, for a venv that was never activated."""
    variables = {**plan.surroundings.inherited, **plan.surroundings.overlay}
    folders = [variables.get("PATH") or os.defpath, os.path.dirname(sys.executable)]
    return shutil.which("mpiexec", path=os.pathsep.join(folders))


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
        self._mpiexec = _launch_of_mpiexec(launch)
        self._output = {"stdout": b"", "stderr": b""}
        self._all_up = False
        self._closed: Callable[[], None] | None = None

    def open(self, ready: Callable[[Identities], None], failed: Callable[[str], None]) -> None:
        self._ready, self._failed = ready, failed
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
                self._failed(f"mpiexec ended early (mpi=True needs Open MPI 4.1 or later): {self._why(fact)}")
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
        *whole_lines, _ = self._output["stdout"].split(b"\n")
        lines = [line for line in whole_lines if line.startswith(b'{"')]  # mpiexec may add warnings
        if len(lines) != self._size:
            return
        self._all_up = True
        identities = {int(each.get("PMIX_RANK", -1)): each for each in map(json.loads, lines)}
        if identities.keys() == set(range(self._size)):
            self._ready([identities[rank] for rank in range(self._size)])
        else:
            self._failed("this mpiexec does not speak PMIx; mpi=True needs Open MPI 4.1 or later")


def _launch_of_mpiexec(launch: Launch) -> Launch:
    """Its id is the negative of the job's, and so is no task's."""
    plan, size = launch.job.plan, len(launch.slots)
    argv = [find_mpiexec(plan) or "mpiexec", "-n", str(size), "--host", f"localhost:{size}"]
    # The runtime has booked the cores and sets any affinity, so mpiexec is told to do neither.
    argv += ["--oversubscribe", "--bind-to", "none"]
    argv += [sys.executable, "-I", "-S", "-c", _PLACEHOLDER]
    overlay = {**_MPIEXEC_SETTINGS, **plan.surroundings.overlay}
    surroundings = dataclasses.replace(plan.surroundings, overlay=overlay, cwd="/")
    own_plan = Plan(NO_OPTIONS, (), surroundings, None, Program(tuple(argv)))
    job = launch.job._replace(plan=own_plan, arguments=b"", inputs=b"")
    return Launch(-launch.attempt, job, (Slot(0, launch.slots[0].host),))
