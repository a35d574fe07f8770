"""Introducing the ranks of one attempt to each other before they start.

Ranks find each other through variables: an address and a port for torch, and an identity for MPI or Dragon.
Neither is known when the launch is asked for. So the ranks wait here until the agent of rank 0 has reserved
a port and any launcher has answered, and both are held until the last rank has ended.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeAlias

from callsheet._model.facts import Exited, Fact, LaunchFailed
from callsheet._model.requests import Launch, torchrun_variables
from callsheet.backends.agents.connection import AgentConnection
from callsheet.backends.agents.ranks import RankSender
from callsheet.backends.system.reactor import Reactor
from callsheet.backends.wire.messages import ReleasePort, ReservePort

Identities: TypeAlias = Sequence[Mapping[str, str]]
"""The variables that a launcher gave each rank, in order."""


class Launcher(Protocol):
    """Something else that launches processes, such as mpiexec. It starts a placeholder for each rank.

    A placeholder only hands over the variables that its launcher gave it. The real rank runs under the node
    agent with those variables, and so keeps its output, stack, value and every other promise.
    """

    def open(self, ready: Callable[[Identities], None], failed: Callable[[str], None]) -> None:
        """Start the placeholders, and call `ready`, or `failed` with the reason."""

    def close(self, closed: Callable[[], None]) -> None:
        """End the placeholders, and call `closed` when they are gone."""


class Rendezvous:
    def __init__(
        self,
        launch: Launch,
        launcher: Launcher | None,
        *,
        lead: AgentConnection,
        address: str,
        ranks: RankSender,
        report: Callable[[Fact], None],
        on_over: Callable[[], object],
    ) -> None:
        """`lead` is the connection to rank 0's host, which the other ranks reach at `address`."""
        self._launch = launch
        self._launcher = launcher
        self._lead = lead
        self._address = address
        self._ranks = ranks
        self._report = report
        self._on_over = on_over
        self._live = {slot.rank for slot in launch.slots}  # those whose end has not been noted
        # Each of these two is None while it is awaited.
        self._common: Mapping[str, str] | None = {} if launch.size is None else None
        self._identities: Identities | None = [{}] * len(launch.slots) if launcher is None else None
        self.launched = False
        """Whether the ranks have been sent to their agents."""

    def open(self, reactor: Reactor, timeout: float) -> None:
        if self._launcher is not None:
            late = f"its launcher did not start the ranks within {timeout:g} s"
            self._deadline = reactor.after(timeout, lambda: self._fail(late))
        if self._common is None:
            self._lead.send(ReservePort(self._launch.attempt), 0)
        if self._launcher is not None and self._live:  # a connection without an agent refuses at once
            self._launcher.open(self._set_identities, self._fail)

    def set_port(self, port: int) -> None:
        self._common = {"MASTER_ADDR": self._address, "MASTER_PORT": str(port)}
        self._start_if_ready()

    def call_off(self) -> None:
        """End the ranks before they have been sent."""
        for rank in sorted(self._live):
            self.note_end(Exited(self._launch.attempt, rank, None, started=False, stopped=True))

    def lose_host(self, host: str) -> None:
        """The monitor itself ends the ranks on a lost host, so nothing is reported about them."""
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
            self._report(fact)
        else:  # the task ends with its last rank, and by then the placeholders must be gone too
            self._close(lambda: self._report(fact))

    def _set_identities(self, identities: Identities) -> None:
        self._identities = identities
        self._start_if_ready()

    def _fail(self, reason: str) -> None:
        if not self.launched:
            self.note_end(LaunchFailed(self._launch.attempt, None, reason))

    def _start_if_ready(self) -> None:
        if self._common is None or self._identities is None or self.launched or not self._live:
            return
        self.launched = True
        launch, torchrun = self._launch, torchrun_variables(self._launch)
        for slot in launch.slots:
            variables = {} if launch.size is None else torchrun.of(slot.rank)
            self._ranks.start(launch, slot, {**variables, **self._common, **self._identities[slot.rank]})

    def _close(self, then: Callable[[], None]) -> None:
        self._on_over()
        self._lead.send(ReleasePort(self._launch.attempt), 0)
        if self._launcher is None:
            then()
        else:
            self._deadline.cancel()
            self._launcher.close(then)
