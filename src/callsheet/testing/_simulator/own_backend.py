"""Preparing a search for a backend of the user's: its stand-ins, and scenarios that it can run."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Self

from callsheet._model.features import FEATURES, needed_features
from callsheet.testing._simulator.clusters.custom import CustomCluster
from callsheet.testing._simulator.clusters.stand_ins import standing_in
from callsheet.testing._simulator.drawing import BackendLimits
from callsheet.testing._simulator.scenario import Scenario
from callsheet.testing._simulator.stage import SimulatedStage, Unsupported
from callsheet.testing._simulator.subject import Subject


class OwnBackend:
    """If the subject has none, this changes nothing."""

    def __init__(self, subject: Subject) -> None:
        self._make = subject.actors.get("backend")
        self._backend = self._make and self._make()
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        if self._backend is not None:
            self._stack.enter_context(standing_in(type(self._backend)))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._stack.close()
        if isinstance(error, Unsupported):
            raise TypeError(f"{type(self._backend).__name__} cannot be explored. {error}") from None

    def limits(self) -> BackendLimits | None:
        if self._make is None:
            return None
        scenario = Scenario([], features=())
        cluster = CustomCluster(SimulatedStage(scenario), scenario, self._make)
        try:
            cluster.stop()
        finally:
            cluster.close()
        return BackendLimits(frozenset(cluster.backend.features), cluster.own_hosts)

    def suited(self, scenario: Scenario) -> Scenario:
        """Give a scenario the backend's own features, and refuse one that needs more."""
        if self._backend is None:
            return scenario
        declared, name = self._backend.features, type(self._backend).__name__
        if scenario._needs_agents or not {"elastic", "agent"}.isdisjoint(scenario.features):
            raise ValueError(
                f"Services, sub-tasks, streams and elastic hosts need node agents, and {name} has none."
            )
        for task, part in scenario._parts.items():
            needed = [*needed_features(part.job.plan), *["files"] * (part.job.files is not None)]
            for feature in (each for each in needed if each not in declared):
                raise ValueError(
                    f'Task "{task}" needs a backend that can {FEATURES[feature]}, unlike {name}.'
                )
        features = {"ping", "stacks"} & declared
        return scenario if set(scenario.features) == features else replace(scenario, features=features)
