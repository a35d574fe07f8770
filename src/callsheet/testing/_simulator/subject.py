"""What is being checked, and how each party to a run is made from it."""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from inspect import iscoroutinefunction
from typing import Any, NamedTuple

from callsheet._engine.choice import check_hooks
from callsheet._model import checks
from callsheet._sync.executor.withdrawing import WithdrawingSubmitter
from callsheet.actors import Collector, Monitor, Reaper, Submitter
from callsheet.actors.table import TaskTable
from callsheet.backends.base import Backend
from callsheet.testing._simulator.application.application import Application
from callsheet.testing._simulator.clusters.agents import AgentCluster
from callsheet.testing._simulator.clusters.base import BRIEF, Cluster
from callsheet.testing._simulator.clusters.custom import CustomCluster
from callsheet.testing._simulator.clusters.model import ModelCluster
from callsheet.testing._simulator.failing_hooks import FAILING, Failing, FailingReaper
from callsheet.testing._simulator.rules.moments import Invariant
from callsheet.testing._simulator.scenario import Scenario
from callsheet.testing._simulator.stage import Broken, SimulatedStage, Step, Unset

ROLES: dict[str, type] = {
    "tasks": TaskTable,
    "submitter": Submitter,
    "monitor": Monitor,
    "reaper": Reaper,
    "collector": Collector,
}
PARTIES = (*ROLES, "backend")


class Subject(NamedTuple):
    actors: Mapping[str, Callable[[], Any]]
    """Those that the user gave, by role."""
    invariants: Sequence[Invariant]

    @classmethod
    def of(cls, actors: Mapping[str, Any], invariants: Iterable[Invariant]) -> "Subject":
        bases = ROLES | {"backend": Backend}
        checks.known("The simulator", actors, bases)
        for role, given in actors.items():
            if not (callable(given) and isinstance(made := given(), bases[role])):
                raise TypeError(
                    f"{role} must be a subclass of {bases[role].__name__}, or a function that makes "
                    f"one, since every run needs a new one. It is {given!r}."
                )
            check_hooks(type(made), bases[role])
            if isinstance(made, Backend) and made._has_agents:
                raise TypeError(
                    f'{type(made).__name__} only reaches node agents. Explore those by the feature "agent".'
                )
        listed = (invariants,) if callable(invariants) else tuple(invariants)
        if any(map(iscoroutinefunction, listed)):
            raise TypeError(
                "An invariant cannot be async, since nothing is awaited. Write it with a plain def."
            )
        return cls(dict(actors), listed)

    def make(self, party: str, stage: SimulatedStage, scenario: Scenario) -> Any:
        if party == "backend":
            return self._cluster(stage, scenario)
        actor = self._actor(party, stage, scenario)
        if party == "tasks":
            app, submitter = Application(stage, scenario, actor), self._actor("submitter", stage, scenario)
            actor.grouped = submitter._grouped if submitter._has_groups else None
            return app
        if not isinstance(actor, Failing):
            actor._hook_failed = _hook_failed
        actor._join(stage)
        if isinstance(actor, Submitter) and scenario.warm:
            actor._typical_seconds = BRIEF
        if isinstance(actor, Collector):
            stage.keeps_output_as_written = type(actor).keep is Collector.keep
        if isinstance(actor, Reaper):
            stage.asks_with_sigterm = type(actor).stop_signal in (
                Reaper.stop_signal,
                FailingReaper.stop_signal,
            )
        return actor

    def _actor(self, role: str, stage: SimulatedStage, scenario: Scenario) -> Any:
        if role == "submitter" and scenario.through == "executor":
            if role in self.actors:
                raise ValueError(
                    "An executor has a submitter of its own. Leave `submitter` or `through` out."
                )
            return WithdrawingSubmitter()
        if "hooks" in scenario.features and role in FAILING.keys() - self.actors.keys():
            return FAILING[role](stage)
        return self.actors.get(role, ROLES[role])()

    def _cluster(self, stage: SimulatedStage, scenario: Scenario) -> Cluster:
        if "backend" in self.actors:
            return CustomCluster(stage, scenario, self.actors["backend"])
        return (AgentCluster if "agent" in scenario.features else ModelCluster)(stage, scenario)

    def as_arguments(self) -> str:
        """Return what a call needs beside its scenario and story, as source code."""
        given = [f"{role}={_name(make)}" for role, make in self.actors.items()]
        given += [f"invariants=[{', '.join(map(_name, self.invariants))}]"] * bool(self.invariants)
        return "".join(f", {each}" for each in given)


def _name(function: object) -> str:
    name: str = getattr(function, "__name__", "")
    return name if name.isidentifier() else "..."


def _hook_failed(hook: str, error: Exception, consequence: str) -> None:
    raise Broken("No hook raises", f"{hook}() did: {error!r}") from error


class _Performing(threading.local):
    stage: SimulatedStage | None = None

    def filter(self, record: logging.LogRecord) -> bool:
        """What is logged in a simulated run is for the rules, and not for the user's log."""
        if self.stage is None:
            return True
        self.stage.log.append(record.getMessage())
        if record.exc_info and isinstance(error := record.exc_info[1], Exception):  # such as an observer's
            self.stage.logged_errors.append((record.getMessage(), error))
        return False


_performing = _Performing()
logging.getLogger("callsheet").addFilter(_performing)


def perform(
    stage: SimulatedStage, name: str, receive: Callable[[Any], None], message: Any
) -> list[Step | Unset]:
    """Have a party handle a message, and return what it sent."""
    stage.acting, stage.outbox, stage.log, _performing.stage = name, [], [], stage
    stage.logged_errors, stage.hook_faults = [], []
    try:
        receive(message)
        for _, error in () if stage.hook_faults else stage.logged_errors:
            raise error
    except Broken:
        raise
    except Exception as error:
        raise Broken(f"No handler raises ({type(error).__name__})", f"the {name}'s did: {error}") from error
    finally:
        _performing.stage = None
    return stage.outbox
