"""Introducing the ranks of one attempt to each other before they start."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from callsheet._model.facts import Exited, LaunchFailed
from callsheet._model.requests import Launch
from callsheet.backends.wire.messages import ReleasePort, ReservePort

if TYPE_CHECKING:
    from callsheet.backends.agents.backend import AgentBackend


class Sponsor(Protocol):
    """Another launcher, such as mpiexec, which starts a stand-in for each rank.

    A stand-in only hands over the variables that its launcher gave it. The real rank runs under the node
    agent with those variables, and so keeps its output, stack, value and every other promise.
    """

    def open(
        self, ready: Callable[[Sequence[Mapping[str, str]]], None], failed: Callable[[str], None]
    ) -> None:
        """Call `ready` with each rank's variables, or `failed`."""

    def close(self, closed: Callable[[], None]) -> None:
        """End the stand-ins, and call `closed` when they are gone."""


class Rendezvous:
    """Holds a port on rank 0's host, and the sponsor, from before the first rank until after the last."""

    def __init__(self, backend: AgentBackend, launch: Launch, sponsor: Sponsor | None) -> None:
        self._backend = backend
        self._launch = launch
        self._sponsor = sponsor
        self._lead = launch.slots[0].host
        self._live = {slot.rank for slot in launch.slots}
        self._shared: dict[str, str] | None = {} if launch.size is None else None
        self._identities: Sequence[Mapping[str, str]] | None = None if sponsor else [{}] * len(launch.slots)
        self.launched = False

    def open(self) -> None:
        if self._shared is None:
            self._backend._send(self._lead, ReservePort(self._launch.attempt))
        if self._sponsor is not None:
            timeout = self._backend.settings.start_timeout
            late = f"its launcher did not start the ranks within {timeout:g} s"
            self._deadline = self._backend._reactor.after(timeout, lambda: self._fail(late))
            self._sponsor.open(self._set_identities, self._fail)

    def set_port(self, port: int) -> None:
        address = self._backend._address(self._lead, {slot.host for slot in self._launch.slots})
        self._shared = {"MASTER_ADDR": address, "MASTER_PORT": str(port)}
        self._start_if_ready()

    def call_off(self) -> None:
        for rank in sorted(self._live):
            self.note_end(Exited(self._launch.attempt, rank, None, started=False, stopped=True))

    def lose_host(self, host: str) -> None:
        if not self._live:
            return
        self._live -= {slot.rank for slot in self._launch.slots if slot.host == host}
        if not self._live:
            self._close(lambda: None)
        elif not self.launched and len(self._live) < len(self._launch.slots):
            self.call_off()

    def note_end(self, fact: Exited | LaunchFailed) -> None:
        if not self._live:
            return
        self._live = set() if fact.rank is None else self._live - {fact.rank}
        if self._live:
            self._backend._deliver(fact)
        else:  # the task ends with its last rank, and by then the stand-ins must be gone too
            self._close(lambda: self._backend._deliver(fact))

    def _set_identities(self, identities: Sequence[Mapping[str, str]]) -> None:
        self._identities = identities
        self._start_if_ready()

    def _fail(self, reason: str) -> None:
        if not self.launched:
            self.note_end(LaunchFailed(self._launch.attempt, None, reason))

    def _start_if_ready(self) -> None:
        if self._shared is not None and self._identities is not None and self._live and not self.launched:
            self.launched = True
            for slot in self._launch.slots:
                self._backend._run(self._launch, slot, {**self._shared, **self._identities[slot.rank]})

    def _close(self, then: Callable[[], None]) -> None:
        del self._backend._meetings[self._launch.attempt]
        self._backend._send(self._lead, ReleasePort(self._launch.attempt))
        if self._sponsor is None:
            then()
        else:
            self._deadline.cancel()
            self._sponsor.close(then)
