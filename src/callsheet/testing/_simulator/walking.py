"""`walk`: every order of messages and faults, for a small scenario.

The search is breadth first, so the first violation that it meets has a short story.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from callsheet._model import checks
from callsheet.actors import Actor
from callsheet.testing._simulator.rules.moments import Invariant, check_users, ending
from callsheet.testing._simulator.rules.tasks import check_task
from callsheet.testing._simulator.scenario import Scenario, check_faults, checked_scenario
from callsheet.testing._simulator.shrinking import violation_of
from callsheet.testing._simulator.stage import Broken, Step
from callsheet.testing._simulator.states import Party, Steps
from callsheet.testing._simulator.story import Telling
from callsheet.testing._simulator.subject import PARTIES, Subject
from callsheet.testing._simulator.world import World, check_rest, elapsed, when_quiet

State: TypeAlias = tuple[Any, ...]
"""Each party's state; the timers, the cancelled timers and the faults left; then each FIFO."""

_APP, _CLUSTER = PARTIES.index("tasks"), PARTIES.index("backend")
_TIMERS, _STALE, _FAULTS, _FIFOS = range(len(PARTIES), len(PARTIES) + 4)


@dataclass(frozen=True)
class Walk:
    """What a walk that found nothing went through."""

    states: int
    transitions: int
    endings: Counter[tuple[str, ...]]
    """The states at rest, by how each task ended: DONE, CANCELED, or the kind of its failure."""

    def __str__(self) -> str:
        return (
            f"No invariant is broken in any of {self.states:,} states and {self.transitions:,} transitions. "
            f"Endings: {'; '.join(', '.join(ending) for ending in sorted(self.endings))}."
        )


def walk(
    scenario: Scenario,
    *,
    faults: Iterable[str] = (),
    invariants: Iterable[Invariant] = (),
    max_states: int = 2_000_000,
    **actors: Callable[[], Actor],
) -> Walk:
    """Visit every state that a scenario can reach, and raise `Violation` if one breaks a rule.

    Each fault happens at most as often as it is listed, at any moment or not at all.
    """
    if "backend" in actors or "agent" in checked_scenario(scenario).features or scenario.through != "spawn":
        raise ValueError(
            'The states of a backend, the "agent", a map and an executor cannot be listed. Use explore().'
        )
    walker = _Walker(checked_scenario(scenario), Subject.of(actors, invariants), check_faults(faults))
    return walker.run(checks.whole("max_states", max_states, 1))


class _Walker:
    def __init__(self, scenario: Scenario, subject: Subject, faults: tuple[str, ...]) -> None:
        self._scenario, self._subject = scenario, subject
        self._steps = Steps()
        self._parties = [Party(name, scenario, subject, self._steps) for name in PARTIES]
        self._routes: dict[tuple[str, str], int] = {}
        self._checked: set[tuple[int, int]] = set()
        self._states: list[State] = [(*[0] * len(PARTIES), (), (), tuple(sorted(faults)))]
        self._came_from = [(0, 0)]
        self._endings: Counter[tuple[str, ...]] = Counter()

    def run(self, most: int) -> Walk:
        numbers, transitions = {self._states[0]: 0}, 0
        calm_next: list[int] = []
        for at, state in enumerate(self._states):  # grows as states are found
            taking: list[int] = []
            try:
                self._check(state)
                calm, others = self._choices(state)
                calm_next.append(-1)
                for step in (*calm, *others):
                    taking = [step]
                    after = self._take(state, step)
                    number = numbers.setdefault(after, len(self._states))
                    if number == len(self._states):
                        self._states.append(after)
                        self._came_from.append((at, step))
                    if calm and calm_next[at] < 0:
                        calm_next[at] = number
                    transitions += 1
            except Broken as broken:
                raise self._violation(at, taking, broken) from broken.__cause__
            if len(self._states) > most:
                raise ValueError(
                    f"This scenario has more than {most:,} states. Use fewer tasks or faults, "
                    "raise max_states, or sample it with explore()."
                )
        if (endless := _on_a_cycle(calm_next)) is not None:
            raise self._violation(endless, [], Broken("Every task ends", "the same steps repeat for ever"))
        return Walk(len(self._states), transitions, self._endings)

    def _instance(self, state: State, party: int) -> Any:
        return self._parties[party].states[state[party]]

    def _check(self, state: State) -> None:
        if (pair := (state[_APP], state[_CLUSTER])) not in self._checked:
            self._checked.add(pair)
            app, cluster = self._instance(state, _APP), self._instance(state, _CLUSTER)
            for task in app.tasks:
                check_task(task, app, cluster)
            if self._subject.invariants:
                check_users(self._subject.invariants, app, cluster, at_rest=False)

    def _choices(self, state: State) -> tuple[list[int], list[int]]:
        steps, left = self._steps.all, state[_FAULTS]
        if self._instance(state, _APP).was_torn_down:
            return [], []
        spawns, calls = self._parties[_APP].offers(state[_APP])
        acts, mishaps = self._parties[_CLUSTER].offers(state[_CLUSTER])
        calm = [fifo[0] for fifo in state[_FIFOS:] if fifo] + spawns + acts
        if not calm:
            app, cluster = self._instance(state, _APP), self._instance(state, _CLUSTER)
            quiet = when_quiet([steps[timer] for timer in state[_TIMERS]], app, cluster)
            if not (calm := list(map(self._steps.number, quiet))):
                check_rest(
                    self._subject, {name: self._instance(state, at) for at, name in enumerate(PARTIES)}
                )
                self._endings[tuple(map(ending, app.handles.values()))] += 1
        others = (*state[_TIMERS], *state[_STALE], *calls, *mishaps) if left else (*state[_TIMERS], *calls)
        return calm, [step for step in others if (fault := steps[step].fault) is None or fault in left]

    def _take(self, state: State, number: int) -> State:
        steps, new = self._steps.all, list(state)
        step = steps[number]
        if step.fault:
            new[_FAULTS] = _without(new[_FAULTS], step.fault)
        if step.sender == "clock":
            held = _STALE if step.fault == "late" else _TIMERS
            new[held] = _without(new[held], next(each for each in new[held] if steps[each][:4] == step[:4]))
            if (news := elapsed(step)) is not None:
                told = self._steps.number(Step("clock", "backend", type(news), news))
                new[_CLUSTER] = self._parties[_CLUSTER].move(new[_CLUSTER], told)[0]
        elif (fifo := self._routes.get(step[:2])) is not None:
            new[fifo] = new[fifo][1:]
        party = PARTIES.index(step.receiver)
        new[party], outbox = self._parties[party].move(new[party], number)
        for sent in outbox:
            self._post(new, sent)
        if "late" not in new[_FAULTS]:
            new[_STALE] = ()
        while len(new) > _FIFOS and not new[-1]:
            new.pop()
        return tuple(new)

    def _post(self, new: list[Any], sent: int) -> None:
        if sent < 0:
            if ~sent in new[_TIMERS]:
                new[_TIMERS] = _without(new[_TIMERS], ~sent)
                if "late" in new[_FAULTS]:
                    stale = self._steps.number(self._steps.all[~sent]._replace(fault="late"))
                    new[_STALE] = tuple(sorted((*new[_STALE], stale)))
        elif (step := self._steps.all[sent]).sender == "clock":
            new[_TIMERS] = tuple(sorted((*new[_TIMERS], sent)))
        else:
            fifo = self._routes.setdefault(step[:2], _FIFOS + len(self._routes))
            new += [()] * (fifo + 1 - len(new))
            new[fifo] += (sent,)

    def _violation(self, at: int, last: list[int], broken: Broken) -> AssertionError:
        """Go the same way in one world, whose story can be told."""
        path = list(last)
        while at:
            at, number = self._came_from[at]
            path.append(number)
        with World(self._scenario, self._subject) as world:
            try:
                for step in map(self._steps.all.__getitem__, reversed(path)):
                    world.take(world.channels.get(step[:2], [step])[0])
                world.settle()
            except Broken as again:
                broken = again
        return violation_of(Telling(world, broken))


def _without(items: tuple[Any, ...], item: object) -> tuple[Any, ...]:
    at = items.index(item)
    return items[:at] + items[at + 1 :]


def _on_a_cycle(successor: list[int]) -> int | None:
    """Return a state from which going on without faults never comes to rest."""
    reached_from = [-1] * len(successor)
    for start in range(len(successor)):
        at = start
        while at >= 0 and reached_from[at] < 0:
            reached_from[at], at = start, successor[at]
        if at >= 0 and reached_from[at] == start:
            return at
    return None
