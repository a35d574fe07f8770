"""`explore` and `replay`.

A story is replayed from its text and not from Hypothesis's draws, which change with its version.
"""

import secrets
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from textwrap import indent
from typing import Any

import hypothesis
from hypothesis import strategies as st

from callsheet._model import checks
from callsheet.actors import Actor
from callsheet.testing._simulator import drawing, schedules
from callsheet.testing._simulator.own_backend import OwnBackend
from callsheet.testing._simulator.rules.moments import Invariant, Replay, ending, moment_of
from callsheet.testing._simulator.scenario import FAULTS, Scenario, check_faults, checked_scenario
from callsheet.testing._simulator.shrinking import violation_of
from callsheet.testing._simulator.stage import Broken
from callsheet.testing._simulator.story import Telling, Violation, follow, is_step
from callsheet.testing._simulator.subject import Subject
from callsheet.testing._simulator.world import World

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

    Without a scenario, the tasks and hosts are drawn too. `submitter=`, `monitor=`, `reaper=`, `collector=`
    and `backend=` take subclasses. `seed=None` is a fresh one.
    """
    subject, allowed = Subject.of(actors, invariants), check_faults(faults)
    wanted = checks.whole("examples", examples, 1)
    result = Exploration(secrets.randbits(32) if seed is None else checks.whole("seed", seed, 0))
    with OwnBackend(subject) as backend:
        if scenario is None:
            scenario = drawing.scenarios(backend.limits(), has_own_submitter="submitter" in actors)
        elif not isinstance(scenario, st.SearchStrategy):
            scenario = st.just(checked_scenario(scenario))

        def run(drawn: Scenario, schedule: schedules.Schedule) -> None:
            with World(backend.suited(checked_scenario(drawn)), subject) as world:
                try:
                    schedule.drive(world, allowed)
                except Broken as broken:
                    raise _Found(Telling(world, broken)) from None
            result._count(world)

        try:
            draw_examples(run, scenario, schedules.schedules(), wanted, result.seed)
        except _Found as found:
            telling = found.telling
        else:
            return result
        violation = violation_of(telling)
    violation.add_note(f"Found in example {result.examples + 1:,} with seed {result.seed}.")
    raise violation


def draw_examples(
    run: Callable[[Any, Any], None],
    scenarios: st.SearchStrategy[Any],
    orders: st.SearchStrategy[Any],
    count: int,
    seed: int,
) -> None:
    done = 0

    def run_and_count(scenario: Any, schedule: Any) -> None:
        nonlocal done
        run(scenario, schedule)
        done += 1

    while done < count:
        settings = hypothesis.settings(
            max_examples=min(_EXAMPLES_PER_RUN, count - done),
            phases=[hypothesis.Phase.generate],
            derandomize=False,
            database=None,
            deadline=None,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        test = hypothesis.given(scenarios, orders)(run_and_count)
        hypothesis.seed(f"{seed}/{done}")(settings(test))()


def replay(
    scenario: Scenario, story: str, *, invariants: Iterable[Invariant] = (), **actors: Callable[[], Actor]
) -> Replay:
    """Follow a story, let the rest happen without faults, and return the end, or raise `Violation`.

    A step that is not possible is skipped, so the story of a bug stays a test when the bug is fixed. The
    result's `skipped` has those lines.
    """
    lines = [line.strip() for line in story.splitlines() if line.strip()]
    for line in lines:
        if not is_step(line):
            raise ValueError(f"{line!r} is not a step. Copy the lines of a story as they were printed.")
    subject = Subject.of(actors, invariants)
    with OwnBackend(subject) as backend:
        told = follow(backend.suited(checked_scenario(scenario)), subject, lines)
    if told.broken is not None:
        violation = Violation(told)
        if told.skipped:
            violation.add_note("These steps were not possible:\n" + indent("\n".join(told.skipped), "    "))
        raise violation
    end = Replay(*moment_of(told.world.app, told.world.cluster, at_rest=True))
    end.skipped = told.skipped
    return end
