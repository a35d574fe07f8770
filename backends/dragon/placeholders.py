"""A relay's stand-ins: the processes that Dragon launches in place of a task's ranks."""

import json
import logging
import os
import socket
import struct
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial

from callsheet._model.settings import Settings
from callsheet.backends.dragon import calls
from callsheet.backends.dragon.messages import (
    Casting,
    Identity,
    PmixStranded,
    StandInsFailed,
    StandInsReleased,
    StartStandIns,
)
from callsheet.backends.system.reactor import Reactor
from callsheet.backends.system.threads import in_thread

logger = logging.getLogger("callsheet")

# It leaves Dragon alone, since only one process can take up an identity. It ends when the relay hangs up.
_STAND_IN = """
import json, os, socket, sys
door, attempt, rank, *prefixes = sys.argv[1:]
mine = {name: value for name, value in os.environ.items() if name.startswith(tuple(prefixes))}
with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as relay:
    if not relay.connect_ex(bytes.fromhex(door)):
        relay.send(json.dumps([int(attempt), int(rank), mine]).encode())
        relay.recv(1)
"""
_MPI_PREFIXES = ("PMIX_", "MPICH_OFI_CXI_PID_BASE", "FI_CXI_RX_MATCH_MODE", "MPIR_CVAR_ENABLE_GPU")
_CREDENTIALS = struct.Struct("3i")


class StandIns:
    def __init__(self, reactor: Reactor, settings: Settings, tell: Callable[[object], None]) -> None:
        self._reactor = reactor
        self._settings = settings
        self._tell = tell
        self._waiting: dict[int, list[tuple[socket.socket, Identity]]] = {}
        self._releases: dict[int, threading.Event] = {}
        self._judgements: dict[int, threading.Event] = {}
        self._strangers: set[socket.socket] = set()
        self._errands: set[Future[None]] = set()
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind("")  # a name of the kernel's choosing, which leaves no file
        self._listener.listen(socket.SOMAXCONN)
        self.door: bytes = self._listener.getsockname()
        reactor.watch(self._listener.fileno(), self._admit)

    def start(self, request: StartStandIns) -> None:
        def report(error: BaseException | None) -> None:
            if error is not None and released.is_set():
                logger.error("Dragon did not clean up after a job", exc_info=error)
            elif error is not None:
                self._tell(StandInsFailed(request.attempt, f"Dragon could not launch it: {error!r}"))

        released = self._releases[request.attempt] = threading.Event()
        judged = threading.Event()
        if request.mpi and len({casting.node for casting in request.castings}) > 1:
            self._judgements[request.attempt] = judged

        def judge(stranded: bool) -> None:
            if stranded:
                self._reactor.call(partial(self._tell, PmixStranded()))
            judged.set()

        self._run(partial(_launch, request, released, self._settings, judge), report)

    def release(self, attempt: int) -> None:
        def report(error: BaseException | None) -> None:
            if deadline.callback is not None:
                deadline.cancel()
                released()
            if error is not None:
                logger.error("Dragon processes that a task started may outlive it", exc_info=error)

        if attempt in self._releases:
            self._releases.pop(attempt).set()
        released = partial(self._tell, StandInsReleased(attempt))
        # A process on a dead node is never seen to end, and the task must end all the same.
        deadline = self._reactor.after(self._settings.call_timeout, released)
        stand_ins, judged = self._waiting.pop(attempt, []), self._judgements.pop(attempt, None)

        def dismiss() -> None:
            _dismiss(stand_ins)
            if judged is not None:  # before the task ends, since its retry may start at once
                judged.wait(self._settings.call_timeout)

        self._run(dismiss, report)

    def close(self) -> None:
        for each in (self._listener, *self._strangers):
            each.close()
        for attempt in {*self._waiting, *self._releases}:
            self.release(attempt)

    def wait(self, timeout: float) -> None:
        """Give Dragon time to answer the calls that are under way, and to take its MPI jobs down."""
        wait(self._errands, timeout)

    def _run(self, work: Callable[[], None], then: Callable[[BaseException | None], None]) -> None:
        def finish() -> None:
            self._errands.remove(errand)
            then(errand.exception())

        errand = in_thread("dragon", work)
        self._errands.add(errand)
        errand.add_done_callback(lambda _: self._reactor.call(finish))

    def _admit(self) -> None:
        caller, _ = self._listener.accept()
        credentials = caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if _CREDENTIALS.unpack(credentials)[1] == os.geteuid():
            self._strangers.add(caller)
            self._reactor.watch(caller.fileno(), partial(self._listen, caller))
        else:
            caller.close()  # the socket has no file, and so no permissions

    def _listen(self, caller: socket.socket) -> None:
        self._reactor.unwatch(caller.fileno())
        self._strangers.remove(caller)
        if said := caller.recv(caller.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)):
            identity = Identity(*json.loads(said))
            self._waiting.setdefault(identity.attempt, []).append((caller, identity))
            self._tell(identity)
        else:
            caller.close()


def _dismiss(stand_ins: list[tuple[socket.socket, Identity]]) -> None:
    for caller, identity in stand_ins:
        with caller:  # last, so that an answer to the dead rank still has somewhere to go
            if process := identity.variables.get("DRAGON_MY_PUID"):
                calls.end_descendants(int(process))


def _launch(
    request: StartStandIns, released: threading.Event, settings: Settings, judge: Callable[[bool], None]
) -> None:
    prefixes = [*(_MPI_PREFIXES if request.mpi else ()), *(["DRAGON_"] if request.dragon else ())]

    def command(casting: Casting) -> tuple[list[str], str]:
        terms = [casting.door.hex(), str(request.attempt), str(casting.rank), *prefixes]
        return [sys.executable, "-I", "-S", "-c", _STAND_IN, *terms], casting.node

    if request.mpi:
        with calls.mpi_group(list(map(command, request.castings)), request.dragon, settings, judge):
            released.wait()
    else:
        for casting in request.castings:
            calls.start_process(*command(casting))
