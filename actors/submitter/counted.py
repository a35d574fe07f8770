"""The user's own resources, such as licences. They belong to the whole runtime, and not to a host."""

import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Self

from callsheet._model.requests import Launch
from callsheet._model.resources import Demand


class Limit(str):
    """The name of a resource that the runtime was not given, and that therefore brings its own total."""

    total: int

    def __new__(cls, name: str, total: int = 0) -> Self:
        limit = super().__new__(cls, name)
        limit.total = total
        return limit


def total_of(name: str, totals: Mapping[str, int]) -> int:
    return name.total if isinstance(name, Limit) else totals[name]


class Counted:
    def __init__(self, totals: Mapping[str, int]) -> None:
        self._totals = totals
        self.taken: Counter[str] = Counter()

    def has_room_for(self, demand: Demand) -> bool:
        return self._fits(demand, self.taken)

    def room_for(self, demand: Demand) -> int:
        """Return how many jobs of a demand could have theirs now."""
        totals = self._totals
        left = ((total_of(name, totals) - self.taken[name]) // count for name, count in counts_of(demand))
        return min(left, default=sys.maxsize)

    def count(self, demand: Demand, change: int) -> None:
        """Take what a job needs, or with -1 give it back."""
        for name, count in counts_of(demand):
            self.taken[name] += change * count
            if not self.taken[name]:  # there may be a limit for each of any number of groups
                del self.taken[name]

    def fits_beside(self, demand: Demand, launches: Iterable[Launch]) -> bool:
        taken: Counter[str] = Counter()
        for launch in launches:
            taken.update(dict(counts_of(launch.job.plan.demand)))
        return self._fits(demand, taken)

    def _fits(self, demand: Demand, taken: Counter[str]) -> bool:
        return all(taken[name] + count <= total_of(name, self._totals) for name, count in counts_of(demand))


def counts_of(demand: Demand) -> tuple[tuple[str, int], ...]:
    return demand[0].resources


def shortage(demand: Demand, totals: Mapping[str, int]) -> str | None:
    """Like `placement.obstacle`, for these."""
    for name, count in counts_of(demand):
        if name not in totals:
            known = f"has only {', '.join(map(repr, totals))}" if totals else "has none"
            cure = f"Say how many there are: Runtime(resources={{{name!r}: {count}}}) (not in an Executor)"
            return f"needs the resource {name!r}, but this runtime {known}. {cure}. Or leave it out."
        if count > totals[name]:
            return (
                f"needs {count} of the resource {name!r}, but this runtime has {totals[name]}. Ask for fewer."
            )
    return None
