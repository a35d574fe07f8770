"""Checking backends, actor subclasses and workloads. Needs the `testing` extra."""

from typing import TYPE_CHECKING

from callsheet._lazy import lazy_exports

if TYPE_CHECKING:
    from callsheet.testing._simulator.rules.moments import Moment, Process, Replay
    from callsheet.testing._simulator.scenario import FAULTS, Scenario
    from callsheet.testing._simulator.search import Exploration, explore, replay
    from callsheet.testing._simulator.story import Violation
    from callsheet.testing._simulator.walking import Walk, walk
    from callsheet.testing.conformance import BackendConformance

__all__ = [
    "FAULTS",
    "BackendConformance",
    "Exploration",
    "Moment",
    "Process",
    "Replay",
    "Scenario",
    "Violation",
    "Walk",
    "explore",
    "replay",
    "walk",
]

if not TYPE_CHECKING:
    _load, __dir__ = lazy_exports(
        globals(),
        {
            "callsheet.testing._simulator.rules.moments": "Moment Process Replay",
            "callsheet.testing._simulator.scenario": "FAULTS Scenario",
            "callsheet.testing._simulator.search": "Exploration explore replay",
            "callsheet.testing._simulator.story": "Violation",
            "callsheet.testing._simulator.walking": "Walk walk",
            "callsheet.testing.conformance": "BackendConformance",
        },
    )

    def __getattr__(name: str) -> object:
        try:
            return _load(name)
        except ModuleNotFoundError as error:
            if error.name not in ("hypothesis", "pytest"):
                raise
            cure = 'In callsheet\'s folder, run: pip install ".[testing]"'
            raise ModuleNotFoundError(
                f"callsheet.testing needs {error.name}. {cure}", name=error.name
            ) from None
