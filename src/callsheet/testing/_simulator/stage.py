"""A stage on which nothing is delivered and no time passes, unless the simulator says so.

Whatever an actor sends, or sets a timer for, becomes a `Step` that the simulator may take at any later time.
To take a timer's step is to move the clock on to its time, however much else has yet to happen.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from callsheet.actors import messages as m
from callsheet.actors.actor import Address, Timer
from callsheet.actors.observer import Observers
from callsheet.actors.view import TaskView
from callsheet.testing._simulator.scenario import Scenario

_EARLY_IS_A_FAULT = {
    m.TimeoutExpired: "timeout",
    m.StallExpired: "timeout",
    m.ReadyExpired: "timeout",
    m.StopExpired: "timeout",
    m.ReaderIdle: "slow",
    m.KillExpired: "unconfirmed_kill",
    m.KillUnconfirmed: "unconfirmed_kill",
    m.Sweep: "silence",
}


class Broken(Exception):
    """An invariant does not hold."""

    def __init__(self, rule: str, detail: str) -> None:
        super().__init__(f"{rule}: {detail}" if detail else rule)
        self.rule = rule


class Unsupported(BaseException):
    """The user's code does what cannot be simulated. That is no race, and no handler is to catch it."""


class Step(NamedTuple):
    """One thing that can happen next. "app", "os" and "clock" act of their own accord; others' messages
    wait their turn in a FIFO for each sender and receiver."""

    sender: str
    receiver: str
    kind: type
    """The message's, since named tuples of different types can be equal."""
    message: Any
    fault: str | None = None
    due: float = 0.0
    """For a timer."""

    @property
    def is_periodic(self) -> bool:
        """Whether it is a timer that comes again for as long as anything runs."""
        return self.kind in (m.Sweep, m.ReviewWorkload) or getattr(self.message, "is_periodic", False)


class Unset(NamedTuple):
    timer: Step


class HookFault(NamedTuple):
    """One of the simulator's own hooks has failed on purpose."""

    owner: str
    hook: str
    task: str
    error: type[Exception]


class _Address:
    def __init__(self, stage: "SimulatedStage", name: str) -> None:
        self._stage = stage
        self.name = name

    def tell(self, message: Any) -> None:
        self._stage.outbox.append(Step(self._stage.acting, self.name, type(message), message))


class _Timer(NamedTuple):
    stage: "SimulatedStage"
    step: Step

    def cancel(self) -> None:
        self.stage.outbox.append(Unset(self.step))


class SimulatedStage:
    tasks: Address
    submitter: Address
    monitor: Address
    reaper: Address
    collector: Address
    backend: Address

    def __init__(self, scenario: Scenario) -> None:
        for name in ("tasks", "submitter", "monitor", "reaper", "collector", "backend"):
            setattr(self, name, _Address(self, name))
        self.settings = scenario._settings
        self.grace = 5.0
        self.hosts = scenario.hosts
        self.elastic = "elastic" in scenario.features
        self.most_cores = scenario.max_workers
        self.resources: Mapping[str, int] = scenario.resources or {}
        self.features = frozenset(scenario.features) | {"files"}
        self.lookahead = 0.05 if "lanes" in scenario.features else 0.0
        self.observers = Observers()
        self.find: Callable[[int], TaskView | None] = lambda task_id: None
        self.keeps_output_as_written = self.asks_with_sigterm = True
        self.log: list[str] = []
        """What the step in hand has logged."""
        self.logged_errors: list[tuple[str, Exception]] = []
        self.hook_faults: list[HookFault] = []
        self.acting = ""
        self.outbox: list[Step | Unset] = []
        self.time = 1.0
        """A `World` moves it on. In a walk it stands still, or no two states would be alike."""

    def now(self) -> float:
        return self.time

    def after(self, seconds: float, address: Any, message: Any) -> Timer:
        kind = type(message)
        step = Step("clock", address.name, kind, message, _EARLY_IS_A_FAULT.get(kind), self.time + seconds)
        self.outbox.append(step)
        return _Timer(self, step)
