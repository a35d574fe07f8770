"""Holding a free port for the ranks of a job to meet on.

Finding a free port and letting it go would leave a gap in which another process could take it. So the port
stays bound, but nothing listens on it. The kernel then gives it to nobody else, while the job's own server,
which asks for it by number with SO_REUSEADDR, can still have it.
"""

import socket

from callsheet._model.facts import LaunchFailed
from callsheet.backends.wire.messages import PortReserved


class Ports:
    def __init__(self) -> None:
        self._holders: dict[int, socket.socket] = {}

    def reserve(self, launch_id: int) -> PortReserved | LaunchFailed:
        try:
            holder = self._holders[launch_id] = socket.socket()
            holder.bind(("", 0))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        except OSError as error:
            return LaunchFailed(launch_id, None, f"no port could be reserved for its ranks: {error}")
        _, port = holder.getsockname()
        return PortReserved(launch_id, port)

    def release(self, launch_id: int) -> None:
        if holder := self._holders.pop(launch_id, None):
            holder.close()
