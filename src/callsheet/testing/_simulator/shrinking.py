"""Making a story shorter and its scenario simpler, while it still breaks the same rule.

Every candidate is followed from its text, so the story that is printed has been seen to fail as it stands.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from callsheet._model.resources import Host
from callsheet.testing._simulator.scenario import Scenario, like
from callsheet.testing._simulator.story import Telling, Violation, follow, retell

_SHRINK_STEPS = 60_000


def violation_of(found: Telling) -> Violation:
    assert found.broken is not None
    lines, world = retell(found.world), found.world
    again = follow(_rebuilt(world.scenario, _tasks_of(world.scenario)), world.subject, lines)
    if again.broken is None or again.broken.rule != found.broken.rule:
        violation = Violation(found._replace(told=tuple(lines)))
        violation.add_note(
            "This story did not fail when it was followed again, so it is no regression test. Some actor, "
            "backend or invariant goes by more than the story: a clock, chance, or what earlier runs left."
        )
        return violation
    return Violation(_shrink(again))


def _shrink(found: Telling) -> Telling:
    """Return the shortest story, of the simplest scenario, that could be found to break the same rule."""
    assert found.broken is not None
    subject = found.world.subject
    rule, best, lines, effort = found.broken.rule, found, found.lines, 0

    def improves(scenario: Scenario, candidate: list[str], patient: bool = False) -> bool:
        nonlocal best, lines, effort
        if effort > _SHRINK_STEPS:
            return False
        try:
            told = follow(scenario, subject, candidate, patient)
        except LookupError:
            return False  # an invariant of the user's asks for a task that this scenario has dropped
        effort += len(candidate) + len(told.world.taken)
        if told.broken is None or told.broken.rule != rule:
            return False
        if scenario is best.world.scenario and len(told.world.taken) >= len(lines):
            return False
        # Where a run never rests, its story leaves out the settling, which may then go another way.
        if (again := follow(scenario, subject, told.lines).broken) is None or again.rule != rule:
            return False
        best, lines = told, told.lines
        return True

    progress = True
    while progress:
        progress = False
        while any(
            improves(simpler, renamed, patient)
            for simpler, renamed in _simpler(best.world.scenario, lines)
            for patient in (False, True)
        ):
            progress = True
        for size in (len(lines) // 2 + 1, 16, 4, 1):
            for start in reversed(range(0, len(lines), size)):
                if start < len(lines):
                    progress |= improves(best.world.scenario, lines[:start] + lines[start + size :])
    return best


def _tasks_of(scenario: Scenario) -> list[tuple[Any, dict[str, Any]]]:
    return list(zip(scenario.tasks, scenario._options(), strict=True))


def _rebuilt(scenario: Scenario, kept: list[tuple[Any, dict[str, Any]]], **changes: Any) -> Scenario:
    """Return the scenario as its printed form would make it, with only these tasks."""
    names = {options["name"] for _, options in kept}
    made = [
        like(task, options | {"after": [name for name in options.get("after", ()) if name in names]})
        for task, options in kept
    ]
    for key, given in scenario._relations().items():
        changes[key] = {name: each for name, each in changes.get(key, given).items() if name in names}
    if scenario.stored is not None:
        changes.setdefault("stored", [name for name in scenario.stored if name in names])
    return replace(scenario, tasks=made, **changes)


def _simpler(scenario: Scenario, lines: list[str]) -> Iterator[tuple[Scenario, list[str]]]:
    """Yield the scenario with one task, option or host fewer, and the story in its terms."""
    tasks, relations, rebuilt = _tasks_of(scenario), scenario._relations(), partial(_rebuilt, scenario)
    for setting in ("settings", "max_workers", "stored"):
        if getattr(scenario, setting) is not None:
            yield rebuilt(tasks, **{setting: None}), lines
    needed = {*relations["calls"].values(), *relations["parents"].values()}
    for at in reversed(range(len(tasks))):
        if tasks[at][1]["name"] not in needed:
            yield rebuilt(tasks[:at] + tasks[at + 1 :]), lines
    for name in relations["items"]:
        yield (
            rebuilt(tasks, items={key: count for key, count in relations["items"].items() if key != name}),
            lines,
        )
    for at, (task, options) in enumerate(tasks):
        for dropped in [key for key in options if key != "name"]:
            fewer = {key: value for key, value in options.items() if key != dropped}
            try:
                simpler = rebuilt([*tasks[:at], (task, fewer), *tasks[at + 1 :]])
            except ValueError:
                continue  # the options that are left do not fit together
            if simpler._options() == scenario._options():
                continue  # it follows from the others, as waiting for a service does from calling it
            if dropped != "ranks":
                yield simpler, lines
                continue
            for rank in (0, 1):  # the one that is left may have played either's part
                ranked = re.compile(rf"({re.escape(options['name'])}(?:#\d+)?)\[{rank}\]")
                yield simpler, [ranked.sub(r"\1", line) for line in lines]
    hosts = list(scenario.hosts)
    fewer_hosts = [hosts[:at] + hosts[at + 1 :] for at in range(len(hosts)) if len(hosts) > 1]
    for kept in [*fewer_hosts, [Host(host.name, host.cores) for host in hosts]]:
        try:
            simpler = rebuilt(tasks, hosts=kept)
        except ValueError:
            continue  # a task needs what was taken away
        if kept != hosts:
            yield simpler, lines if len(kept) > 1 else [re.sub(r" on .*\)$", ")", line) for line in lines]
