"""An MPI world on this machine, by way of Open MPI's `mpiexec`."""

from __future__ import annotations

import dataclasses
import json
import os
import shutil
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from callsheet._model.facts import Exited, Fact, LaunchFailed, Output
from callsheet._model.lines import decode
from callsheet._model.options import NO_OPTIONS
from callsheet._model.requests import Launch, Plan, Program, Signal
from callsheet._model.resources import Slot

if TYPE_CHECKING:
    from callsheet.backends.local import LocalBackend

MISSING = (
    'needs MPI, but there is no mpiexec on PATH. Load an Open MPI module, or `pip install ".[mpi]"` in '
    "callsheet's folder."
)

# One write, so that the ranks' lines do not mix. A rank that has handed over its variables waits for
# SIGWINCH, which mpiexec ignores: ending mpiexec itself takes a second longer.
_STAND_IN = """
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


class MpiexecSponsor:
    """Runs `mpiexec` as a command of the runtime's own, so that it is cleaned up like any other."""

    def __init__(self, backend: LocalBackend, launch: Launch) -> None:
        self._backend = backend
        self._size = size = len(launch.slots)
        plan = launch.job.plan
        # The runtime has booked the cores and sets any affinity, so mpiexec is told to do neither.
        argv = [find_mpiexec(plan) or "mpiexec", "-n", str(size), "--host", f"localhost:{size}"]
        argv += ["--oversubscribe", "--bind-to", "none", sys.executable, "-I", "-S", "-c", _STAND_IN]
        overlay = {**_MPIEXEC_SETTINGS, **plan.surroundings.overlay}
        surroundings = dataclasses.replace(plan.surroundings, overlay=overlay, cwd="/")
        errand = Plan(NO_OPTIONS, (), surroundings, None, Program(tuple(argv)))
        job = launch.job._replace(plan=errand, arguments=b"", inputs=b"")
        self._errand = Launch(-launch.attempt, job, (Slot(0, launch.slots[0].host),))
        self._said = {"stdout": b"", "stderr": b""}
        self._all_up = False
        self._closed: Callable[[], None] | None = None

    def open(
        self, ready: Callable[[Sequence[Mapping[str, str]]], None], failed: Callable[[str], None]
    ) -> None:
        self._ready, self._failed = ready, failed
        self._backend._errands[self._errand.attempt] = self._hear
        self._backend._run(self._errand, self._errand.slots[0])

    def close(self, closed: Callable[[], None]) -> None:
        if self._errand.attempt not in self._backend._errands:
            closed()
            return
        self._closed = closed
        self._backend.on_signal(Signal(self._errand, signal.SIGWINCH if self._all_up else signal.SIGTERM))
        self._kill = self._backend._reactor.after(
            self._backend.settings.exit_timeout,
            lambda: self._backend.on_signal(Signal(self._errand, signal.SIGKILL)),
        )

    def _hear(self, fact: Fact) -> None:
        if isinstance(fact, Output):
            self._said[fact.stream] += fact.data
            if fact.stream == "stdout" and self._closed is None:
                self._read_identities()
        elif isinstance(fact, Exited | LaunchFailed):
            del self._backend._errands[self._errand.attempt]
            if self._closed is not None:
                self._kill.cancel()
                self._closed()
            else:
                own = fact.error if isinstance(fact, LaunchFailed) else fact.problem and fact.problem.message
                said = decode(self._said["stderr"]).strip() or own
                self._failed(f"mpiexec ended early (mpi=True needs Open MPI 4.1 or later): {said}")

    def _read_identities(self) -> None:
        lines = [line for line in self._said["stdout"].split(b"\n")[:-1] if line.startswith(b'{"')]
        if len(lines) == self._size:
            self._all_up = True
            identities = {int(each.get("PMIX_RANK", -1)): each for each in map(json.loads, lines)}
            if identities.keys() == set(range(self._size)):
                self._ready([identities[rank] for rank in range(self._size)])
            else:
                self._failed("this mpiexec does not speak PMIx; mpi=True needs Open MPI 4.1 or later")
