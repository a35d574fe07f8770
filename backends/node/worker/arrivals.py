"""What unpickling a task can bring besides its function and arguments. The application names `arrive`."""

from collections.abc import Sequence
from typing import TypeVar

from callsheet._pickling.places import Place
from callsheet.backends.node.worker.script.randomness import Watched

T = TypeVar("T")

shared: list[tuple[Place, object]] = []
"""Variables of modules that hold the very objects that the task does."""
generators: list[Watched] = []


def arrive(value: T, variables: Sequence[tuple[Place, object]], watched: Sequence[Watched]) -> T:
    shared.extend(variables)
    generators.extend(watched)
    return value
