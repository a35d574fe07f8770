"""`explore` and `replay`.

A story is replayed from its text and not from Hypothesis's draws, which change with its version.
"""

import secrets
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import hypothesis
from hypothesis import strategies as st

from callsheet._model import checks
from callsheet.actors import Actor
from callsheet.testing._simulator import drawing
from callsheet.testing._simulator.rules import Invariant, Moment, ending, moment_of
from callsheet.testing._simulator.scenario import FAULTS, Scenario, check_faults, checked_scenario
from callsheet.testing._simulator.stage import Broken
from callsheet.testing._simulator.story import Telling, follow, is_step, shrink
from callsheet.testing._simulator.world import Subject, World

# Hypothesis remembers every example of a run, so a long search is made of many short ones.
_EXAMPLES_PER_RUN = 1000


@dataclass
class Exploration:
    """What a search that found nothing went through."""

    seed: int
    examples: int = 0
    steps: int = 0
    messages: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    outcomes: Counter[str] = field(default_factory=Counter)
    """Tasks by how they ended: DONE, CANCELED, or the kind of their failure."""

    def __str__(self) -> str:
        outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in self.outcomes.most_common())
        return (
            f"No invariant was broken in {self.examples:,} examples with seed {self.seed}: "
            f"{self.steps:,} steps and {self.faults.total():,} faults. Tasks: {outcomes}."
        )

    def _count(self, world: World) -> None:
        self.examples += 1
        self.steps += len(world.taken)
        self.messages.update(step.kind.__name__ for step in world.taken if step.sender not in ("app", "os"))
        self.faults.update(step.fault for step in world.taken if step.fault)
        self.outcomes.update(map(ending, world.app.handles.values()))


class _Found(BaseException):
    """Gets past Hypothesis, whose shrinking of the draws would be slower than ours of the story."""

    def __init__(self, telling: Telling) -> None:
        self.telling = telling


def explore(
    scenario: Scenario | st.SearchStrategy[Scenario] | None = None,
    *,
    faults: Iterable[str] = FAULTS,
    invariants: Iterable[Invariant] = (),
    examples: int = 1000,
    seed: int | None = 0,
    **actors: Callable[[], Actor],
) -> Exploration:
    """Run the actors through many orders of messages and faults, and raise `Violation` if one breaks a rule.

    Without a scenario, the tasks and hosts are drawn too. `submitter=`, `monitor=`, `reaper=` and
    `collector=` take subclasses. `seed=None` is a fresh one.
    """
    subject, allowed = Subject.of(actors, invariants), check_faults(faults)
    wanted = checks.whole("examples", examples, 1)
    if not isinstance(scenario, st.SearchStrategy):
        scenario = drawing.scenarios() if scenario is None else st.just(checked_scenario(scenario))
    result = Exploration(secrets.randbits(32) if seed is None else checks.whole("seed", seed, 0))

    def run(drawn: Scenario, schedule: drawing.Schedule) -> None:
        world = World(checked_scenario(drawn), subject)
        try:
            schedule.drive(world, allowed)
        except Broken as broken:
            raise _Found(Telling(world, broken)) from None
        result._count(world)

    try:
        while result.examples < wanted:
            settings = hypothesis.settings(
                max_examples=min(_EXAMPLES_PER_RUN, wanted - result.examples),
                phases=[hypothesis.Phase.generate],
                derandomize=False,
                database=None,
                deadline=None,
                suppress_health_check=list(hypothesis.HealthCheck),
            )
            test = hypothesis.given(scenario, drawing.schedules())(run)
            hypothesis.seed(f"{result.seed}/{result.examples}")(settings(test))()
    except _Found as found:
        telling = found.telling
    else:
        return result
    violation = shrink(telling, subject).violation()
    violation.add_note(f"Found in example {result.examples + 1:,} with seed {result.seed}.")
    raise violation


def replay(
    scenario: Scenario, story: str, *, invariants: Iterable[Invariant] = (), **actors: Callable[[], Actor]
) -> Moment:
    """Follow a story, let the rest happen without faults, and return the end, or raise `Violation`.

    A step that is not possible is skipped, so the story of a bug stays a test when the bug is fixed.
    """
    lines = [line.strip() for line in story.splitlines() if line.strip()]
    for line in lines:
        if not is_step(line):
            raise ValueError(f"{line!r} is not a step. Copy the lines of a story as they were printed.")
    told = follow(checked_scenario(scenario), Subject.of(actors, invariants), lines)
    if told.broken is not None:
        raise told.violation()
    return moment_of(told.world.app, told.world.cluster, at_rest=True)
