"""Getting an attempt's ranks their identity as Dragon processes, or as members of a PMIx job."""

from collections.abc import Callable, Mapping, Sequence

from callsheet._model.requests import Launch
from callsheet.backends.dragon.messages import (
    Casting,
    Identity,
    ReleaseStandIns,
    StandInsFailed,
    StandInsReleased,
    StartStandIns,
)


class DragonSponsor:
    """Has the relays start the stand-ins, so that the application makes no call that a dead node can hang."""

    def __init__(
        self,
        launch: Launch,
        castings: Sequence[Casting],
        send: Callable[[str, object], None],
        register: "dict[int, DragonSponsor]",
    ) -> None:
        self._launch = launch
        self._send = send
        self._register = register
        self._castings = castings
        self._identities: dict[int, Mapping[str, str]] = {}
        self._hosts = {slot.host for slot in launch.slots}
        self.mpi_hosts = frozenset(self._hosts if launch.job.options.mpi else ())
        self._closed: Callable[[], None] | None = None

    def open(
        self, ready: Callable[[Sequence[Mapping[str, str]]], None], failed: Callable[[str], None]
    ) -> None:
        self._ready, self._failed = ready, failed
        attempt, slots, options = self._launch.attempt, self._launch.slots, self._launch.job.options
        self._register[attempt] = self
        shares: dict[str, list[Casting]] = {}
        for slot, casting in zip(slots, self._castings, strict=True):
            # An MPI job is one group, which one relay must start.
            shares.setdefault(slots[0].host if options.mpi else slot.host, []).append(casting)
        for host, castings in shares.items():
            self._send(host, StartStandIns(attempt, tuple(castings), options.mpi, options.dragon))

    def hear(self, host: str, message: Identity | StandInsFailed | StandInsReleased) -> None:
        if isinstance(message, StandInsReleased):
            self.forget(host)
        elif isinstance(message, StandInsFailed):
            self._failed(message.reason)
        elif self._closed is not None:
            self._send(host, ReleaseStandIns(message.attempt))  # its task ended while it was starting
        else:
            self._identities[message.rank] = message.variables
            if len(self._identities) == len(self._castings):
                self._ready([self._identities[rank] for rank in range(len(self._castings))])

    def close(self, closed: Callable[[], None]) -> None:
        self._closed = closed
        for host in self._hosts:
            self._send(host, ReleaseStandIns(self._launch.attempt))
        self._finish_if_released()

    def forget(self, host: str) -> None:
        """Wait no longer for a host: it has released its stand-ins, or is lost."""
        self._hosts.discard(host)
        self._finish_if_released()

    def _finish_if_released(self) -> None:
        if self._closed is not None and not self._hosts:
            del self._register[self._launch.attempt]
            self._closed()


class Refusal:
    """The sponsor of a job that must not be started."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def open(
        self, ready: Callable[[Sequence[Mapping[str, str]]], None], failed: Callable[[str], None]
    ) -> None:
        failed(self._reason)

    def close(self, closed: Callable[[], None]) -> None:
        closed()
