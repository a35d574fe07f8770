"""Getting an attempt's ranks their identity as Dragon processes, or as members of a PMIx job.

This is the application's side of `placeholders.py`. The relays start the placeholders, so that the
application makes no call that a dead node can hang.
"""

from collections.abc import Callable, Mapping, Sequence

from callsheet._model.requests import Launch
from callsheet.backends.agents.connection import AgentConnection
from callsheet.backends.agents.rendezvous import Identities
from callsheet.backends.dragon.messages import (
    Identity,
    Placeholder,
    PlaceholdersFailed,
    PlaceholdersReleased,
    ReleasePlaceholders,
    StartPlaceholders,
)


class DragonLauncher:
    def __init__(
        self,
        launch: Launch,
        placeholders: Sequence[Placeholder],
        connections: Mapping[str, AgentConnection],
        open_launchers: "dict[int, DragonLauncher]",
    ) -> None:
        """It is in `open_launchers`, under its launch id, from `open` until its placeholders are gone."""
        self._launch = launch
        self._placeholders = placeholders
        self._connections = connections
        self._open_launchers = open_launchers
        self._identities: dict[int, Mapping[str, str]] = {}
        self._unreleased = {slot.host for slot in launch.slots}
        self._closed: Callable[[], None] | None = None
        self.mpi_hosts = frozenset(self._unreleased if launch.job.options.mpi else ())

    def open(self, ready: Callable[[Identities], None], failed: Callable[[str], None]) -> None:
        self._ready, self._failed = ready, failed
        launch_id, slots, options = self._launch.attempt, self._launch.slots, self._launch.job.options
        self._open_launchers[launch_id] = self
        by_starter: dict[str, list[Placeholder]] = {}
        for slot, placeholder in zip(slots, self._placeholders, strict=True):
            # An MPI job is one group, which one relay must start.
            starter = slots[0].host if options.mpi else slot.host
            by_starter.setdefault(starter, []).append(placeholder)
        for host, placeholders in by_starter.items():
            self._send(host, StartPlaceholders(launch_id, tuple(placeholders), options.mpi, options.dragon))

    def on_message(self, host: str, message: Identity | PlaceholdersFailed | PlaceholdersReleased) -> None:
        if isinstance(message, PlaceholdersReleased):
            self.forget(host)
        elif isinstance(message, PlaceholdersFailed):
            self._failed(message.reason)
        elif self._closed is not None:
            self._send(host, ReleasePlaceholders(message.launch_id))  # its task ended while it was starting
        else:
            self._identities[message.rank] = message.variables
            if len(self._identities) == len(self._placeholders):
                self._ready([self._identities[rank] for rank in range(len(self._placeholders))])

    def close(self, closed: Callable[[], None]) -> None:
        self._closed = closed
        for host in self._unreleased:
            self._send(host, ReleasePlaceholders(self._launch.attempt))
        self._finish_if_released()

    def forget(self, host: str) -> None:
        """Wait no longer for a host: it has released its placeholders, or is lost."""
        self._unreleased.discard(host)
        self._finish_if_released()

    def _send(self, host: str, message: object) -> None:
        self._connections[host].send(message, 0)

    def _finish_if_released(self) -> None:
        if self._closed is not None and not self._unreleased:
            del self._open_launchers[self._launch.attempt]
            self._closed()


class RefusingLauncher:
    """The launcher of a job that must not be started."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def open(self, ready: Callable[[Identities], None], failed: Callable[[str], None]) -> None:
        failed(self._reason)

    def close(self, closed: Callable[[], None]) -> None:
        closed()
