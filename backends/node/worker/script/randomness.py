"""Keeping tasks' random numbers apart.

A library's global generator is seeded from the system in each new worker. A task that seeds it would decide
what the next task draws, and a module that seeds it as it is imported would make all workers alike. Seeding
anew after every task would cost more than a brief task does, so each library has a cheap mark that its
`seed` removes.

A generator of the user's own cannot be seeded behind their back. A task that draws from one says so, and the
application warns if another task has drawn from the same state.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from callsheet._pickling.generators import state_of
from callsheet._pickling.guards import Guard
from callsheet._pickling.notices import Drew


class _Library(NamedTuple):
    read_mark: Callable[[Any], object]
    renew: Callable[[Any, bool], object]
    """Sets the mark, and with True also seeds from the system."""


def _renew_standard(random: Any, seed: bool) -> None:
    if seed:
        random.seed()
    random.Random.gauss_next = None  # for `gauss` to find
    vars(random._inst).pop("gauss_next", None)  # `seed` and `setstate` assign it


def _renew_numpy(mtrand: Any, seed: bool) -> None:
    state = mtrand._rand.get_state(legacy=False)
    if state["bit_generator"] == "MT19937" or seed:
        mtrand._rand.__init__()  # `seed` drops the sequence that this makes
        if not seed:
            mtrand._rand.set_state(state)


_LIBRARIES = {
    "random": _Library(lambda random: "gauss_next" in random._inst.__dict__, _renew_standard),
    "numpy.random.mtrand": _Library(attrgetter("_rand._bit_generator._seed_seq"), _renew_numpy),
    "torch.random": _Library(lambda torch: torch.initial_seed(), lambda torch, seed: seed and torch.seed()),
}


class GlobalGenerators:
    def __init__(self, keeps_seeds_of_imports: bool) -> None:
        """The ranks of one job may rely on a module's seed to agree with each other."""
        self._keeps_seeds_of_imports = keeps_seeds_of_imports
        self._marks: dict[str, object] = {}
        self.renew()

    def renew(self, seed: bool = True, spared: frozenset[str] = frozenset()) -> None:
        for name in self._seeded() - spared:
            _LIBRARIES[name].renew(sys.modules[name], seed)
            self._marks[name] = _LIBRARIES[name].read_mark(sys.modules[name])

    def add_to(self, guard: Guard) -> None:
        for name in self._marks:
            guard.equal(partial(_LIBRARIES[name].read_mark, sys.modules[name]))

    @contextmanager
    def importing(self, in_application: bool) -> Iterator[None]:
        by_the_task = self._seeded()
        try:
            yield
        finally:
            if not self._keeps_seeds_of_imports:
                self.renew(spared=by_the_task)

    def _seeded(self) -> frozenset[str]:
        # A module of the user's may have a library's name.
        loaded = [name for name in _LIBRARIES if hasattr(sys.modules.get(name), "seed")]
        return frozenset(
            name
            for name in loaded
            if name not in self._marks or _LIBRARIES[name].read_mark(sys.modules[name]) != self._marks[name]
        )


Watched = tuple[str, object, object]
"""A generator's name for the user, what tells it from all others, and the generator."""


class Draws:
    """Which of the user's own generators a task draws from."""

    def __init__(self, generators: list[Watched]) -> None:
        self._starts = [(*each, state_of(each[2])) for each in generators]

    def notes(self, task: int) -> list[Drew]:
        starts = self._starts
        return [
            Drew(label, (token, start), task)
            for label, token, each, start in starts
            if state_of(each) != start
        ]
