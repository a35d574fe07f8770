"""Holding a free port for the ranks of a job to meet on.

Finding a free port and letting it go would leave a gap in which another process could take it. So the port
stays bound, but nothing listens on it. The kernel then gives it to nobody else, while the job's own server,
which asks for it by number with SO_REUSEADDR, can still have it.

A job asks for its port before any of its ranks has a worker. So that ports do not take the descriptors that
workers need, no more jobs hold one than could have a worker here, and the others wait.
"""

import errno
from collections.abc import Callable

from callsheet._model.facts import LaunchFailed
from callsheet.backends.node.agent.shared import Shared
from callsheet.backends.system import limits
from callsheet.backends.wire.messages import PortReserved

_DESCRIPTORS_PER_JOB = 10  # a port and one worker


class Ports:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._holders: dict[int, Callable[[], None]] = {}  # what lets each port go
        self._waiting: dict[int, None] = {}  # launch ids, oldest first

    def reserve(self, launch_id: int) -> None:
        self._waiting[launch_id] = None
        self._serve()

    def release(self, launch_id: int) -> None:
        self._waiting.pop(launch_id, None)
        if let_go := self._holders.pop(launch_id, None):
            let_go()
            self._serve()

    def _serve(self) -> None:
        while self._waiting and len(self._holders) <= limits.most_descriptors() // _DESCRIPTORS_PER_JOB:
            launch_id = next(iter(self._waiting))
            del self._waiting[launch_id]
            self._shared.link.send(self._bind(launch_id))
        if self._waiting:
            self._shared.report_shortage(errno.EMFILE)

    def _bind(self, launch_id: int) -> PortReserved | LaunchFailed:
        try:
            port, self._holders[launch_id] = self._shared.machine.hold_port()
        except OSError as error:
            return LaunchFailed(launch_id, None, f"no port could be reserved for its ranks: {error}")
        return PortReserved(launch_id, port)
