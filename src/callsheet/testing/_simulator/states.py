"""Each actor's distinct states, numbered, with every move between them worked out only once.

Actors share nothing but messages, so the state of the whole is a tuple of such numbers. That is what makes
a walk of millions of states affordable.
"""

import weakref
from array import array
from collections import deque
from collections.abc import Hashable
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, CoroutineType, FunctionType, MethodType
from typing import Any

from callsheet._model.environment import Surroundings
from callsheet._model.requests import Job
from callsheet.testing._simulator.scenario import Scenario
from callsheet.testing._simulator.stage import SimulatedStage, Step, Unset
from callsheet.testing._simulator.subject import Subject, perform

_CACHES = frozenset({"_handlers", "_task_handlers", "__weakref__", "__dict__", "warnings"})


def fingerprint(value: Any, seen: dict[int, int]) -> Hashable:
    """Return something that is equal for objects that hold the same."""
    if value is None or isinstance(value, int | float | str | bytes | type | Enum):
        return value
    if isinstance(value, Job):
        return value.id, value.attempt, value.name, value.lineage
    if isinstance(value, SimulatedStage | Scenario | Surroundings):
        return None
    if isinstance(value, tuple | list | deque | array | bytearray):
        return type(value), *(fingerprint(each, seen) for each in value)
    if isinstance(value, dict):
        return tuple((fingerprint(key, seen), fingerprint(each, seen)) for key, each in value.items())
    if isinstance(value, set | frozenset):
        return frozenset(fingerprint(each, seen) for each in value)
    if isinstance(value, weakref.ref):
        return fingerprint(value(), seen)
    if isinstance(value, partial):
        return fingerprint((value.func, value.args), seen)
    if isinstance(
        value, FunctionType
    ):  # two lambdas may have one name, and differ in what they have captured
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, *(each for each in cells if isinstance(each, int | str))
    if isinstance(value, BuiltinFunctionType | MethodType | CoroutineType):
        return value.__qualname__
    if id(value) in seen:
        return "seen", seen[id(value)]
    seen[id(value)] = len(seen)
    slots = [name for cls in type(value).__mro__ for name in getattr(cls, "__slots__", ())]
    names = sorted({*slots, *getattr(value, "__dict__", ())} - _CACHES)
    return tuple((name, fingerprint(getattr(value, name, None), seen)) for name in names) or repr(value)


class Steps:
    """Numbers for steps. Alike steps share one."""

    def __init__(self) -> None:
        self.all: list[Step] = []
        self._numbers: dict[Hashable, int] = {}

    def number(self, step: Step) -> int:
        number = self._numbers.setdefault(fingerprint(step, {}), len(self.all))
        if number == len(self.all):
            self.all.append(step)
        return number


class Party:
    def __init__(self, name: str, scenario: Scenario, subject: Subject, steps: Steps) -> None:
        self._name, self._scenario, self._subject, self._steps = name, scenario, subject, steps
        self._stage = SimulatedStage(scenario)
        self.states = [subject.make(name, self._stage, scenario)]
        """An instance in each state, which is only ever read."""
        self._histories: list[tuple[Any, ...]] = [()]
        self._numbers = {fingerprint(self.states[0], {}): 0}
        self._moves: dict[tuple[int, int], tuple[int, tuple[int, ...]]] = {}
        self._offers: dict[int, tuple[list[int], list[int]]] = {}

    def move(self, state: int, step: int) -> tuple[int, tuple[int, ...]]:
        """Return the next state and the steps sent. A cancelled timer's number is inverted."""
        if (known := self._moves.get((state, step))) is not None:
            return known
        # Copying an actor would need its help, so a new one is brought to the state by the same messages.
        party = self._subject.make(self._name, self._stage, self._scenario)
        history = (*self._histories[state], self._steps.all[step].message)
        for message in history:
            outbox = perform(self._stage, self._name, party.receive, message)
        after = self._numbers.setdefault(fingerprint(party, {}), len(self.states))
        if after == len(self.states):
            self.states.append(party)
            self._histories.append(history)
        number = self._steps.number
        sent = tuple(~number(each.timer) if isinstance(each, Unset) else number(each) for each in outbox)
        self._moves[state, step] = after, sent
        return after, sent

    def offers(self, state: int) -> tuple[list[int], list[int]]:
        """Return the calm steps and the faults that the application or the cluster can begin."""
        if state not in self._offers:
            party, number = self.states[state], self._steps.number
            self._offers[state] = list(map(number, party.calm_steps())), list(map(number, party.faults()))
        return self._offers[state]
