"""The ways in which the application submits its tasks, and what each of them promises."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from callsheet._runtime.handle import Handle
from callsheet._runtime.waiters import Listener
from callsheet.testing._simulator.application.calls import Call
from callsheet.testing._simulator.stage import Step

Spawn: TypeAlias = Callable[[str, Listener | None], Handle[Any]]
"""Takes the name of a part."""


class Spawning:
    """One task after another, by `spawn`."""

    def __init__(self, names: list[str], spawn: Spawn, next_id: Callable[[], int]) -> None:
        self.unspawned = names
        self._spawn = spawn
        self._next_id = next_id
        self.unwanted: set[int] = set()
        """The tasks that it is right to have cancelled, though the table was told no `Cancel`."""

    @property
    def is_done(self) -> bool:
        """Whether the application may now leave its block."""
        return not self.unspawned

    def calm_steps(self) -> list[Step]:
        return [
            Step("app", "tasks", Call, Call("spawns", self._next_id(), name)) for name in self.unspawned[:1]
        ]

    def slow_steps(self) -> list[Step]:
        return []

    def faults(self) -> Iterator[Step]:
        return iter(())

    def do(self, call: Call) -> None:
        self._spawn(self.unspawned.pop(0), None)

    def check(self, at_rest: bool) -> None:
        """Raise `Broken` unless its promises hold."""

    def close(self) -> None:
        pass
