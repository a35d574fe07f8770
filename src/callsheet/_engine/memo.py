"""Doing the work on a dependency's value once, when many tasks have been waiting for it.

The tasks that wait for one value are all released in the same turn. Pickling or hashing a large value for
each of them would take time, and memory, in proportion to their number.
"""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from callsheet._engine.engine import Engine
from callsheet.backends.wire.payloads import is_plain

T = TypeVar("T")


class BriefMemo(Generic[T]):
    """Remembers by identity, until the actors have caught up: after that the values may have changed."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._known: dict[tuple[int, ...], tuple[object, T]] = {}

    def get(self, values: Sequence[object], compute: Callable[[], T]) -> T:
        if all(map(is_plain, values)):  # such as numbers, which cost less than remembering them
            return compute()
        if not self._known:
            self._engine.call(self._known.clear)  # the engine runs calls only when it has no mail
        if (key := tuple(map(id, values))) not in self._known:
            self._known[key] = values, compute()  # keeping the values keeps their ids
        return self._known[key][1]
