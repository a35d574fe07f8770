"""Telling a run as lines of text, following such lines again, and making them fewer.

Users keep stories as regression tests, so the wording of a line is a promise. A line names tasks and ranks,
never launch ids, so that it still makes sense when shrinking has dropped the lines before it.
"""

import re
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from signal import Signals
from typing import Any, NamedTuple

from callsheet._model import facts
from callsheet._model.requests import Answer, Job, Launch, Signal
from callsheet.actors import messages as m
from callsheet.testing._simulator.application import calls
from callsheet.testing._simulator.clusters.machine import AgentTimer
from callsheet.testing._simulator.clusters.ranks import VERBS, Act, HostAct, Turn, label
from callsheet.testing._simulator.scenario import Scenario
from callsheet.testing._simulator.stage import Broken, Step
from callsheet.testing._simulator.subject import Subject
from callsheet.testing._simulator.world import World, launch_id_of

_STEP = re.compile(
    rf"\w+ -> \w+: \w+\(.*\)(, though cancelled)?|app ({'|'.join(calls.VERBS)})( .+)?|.+ ({VERBS})"
    r"|the (application|agent on|process of|backend's) .+"
)
# One attempt may be launched again after it was withdrawn, so two steps can read alike.
_WHICH = re.compile(r"(.*) \(number (\d+)\)")
# Users keep stories as tests, and a step that is not recognised would be skipped in silence.
_RENAMED_MESSAGES = {"Recall": "Withdraw", "ReviewLanes": "ReviewCoreQueues"}


class Telling(NamedTuple):
    world: World
    broken: Broken | None
    skipped: tuple[str, ...] = ()
    told: tuple[str, ...] = ()
    """The steps that were taken, as lines. Only `follow` and `retell` fill it in."""

    @property
    def lines(self) -> list[str]:
        return list(self.told[: len(self.world.taken)])


class Violation(AssertionError):
    """An invariant was broken. `replay(scenario, story)` breaks it again."""

    __module__ = "callsheet.testing"

    def __init__(self, telling: Telling) -> None:
        assert telling.broken is not None
        self.rule = telling.broken.rule
        self.scenario = telling.world.scenario
        self.story = "\n".join(telling.lines)
        told, more = textwrap.indent(self.story, "    "), telling.world.subject.as_arguments()
        super().__init__(f'{telling.broken}\n\nreplay({self.scenario!r}{more}, story="""\n{told}\n""")')
        self.__cause__ = telling.broken.__cause__


def line_of(step: Step, world: World) -> str:
    message = step.message
    if isinstance(message, Turn):
        return f"{message.who} {message.what}"
    if isinstance(message, calls.Call):
        return f"app {message.verb} {message.name}".rstrip()
    if isinstance(message, Act):
        return f"{_attempt(message.attempt, message.rank, world)} {message.verb}"
    if isinstance(message, HostAct):
        return f"host {message.host} {message.verb}"
    late = ", though cancelled" if step.fault == "late" else ""
    return f"{step.sender} -> {step.receiver}: {step.kind.__name__}({_about(message, world)}){late}"


def is_step(line: str) -> bool:
    """Tell a slip of the pen from a step that is merely not possible."""
    return bool(_STEP.fullmatch(_without_number(line)[0]))


def _task(number: int, world: World) -> str:
    return world.app.tasks[number - 1].name if number > 0 else f"look at files {-number}" * bool(number)


def _attempt(attempt: int, rank: int | None, world: World) -> str:
    return label(world.launches[attempt], rank) if attempt in world.launches else "unknown"


def _about(message: Any, world: World) -> str:
    match message:
        case AgentTimer():
            return f"{message.host}, {message.purpose}"
        case Job():
            return label(Launch(0, message, ()))
        case Launch():
            hosts = ", ".join(dict.fromkeys(slot.host for slot in message.slots))
            return label(message) + (f" on {hosts}" if len(world.scenario.hosts) > 1 else "")
        case Signal():
            return f"{label(message.launch)}, {Signals(message.number).name}"
        case facts.Exited():
            how = f"code {message.exit_code}" if message.started else "never started"
            return f"{_attempt(message.attempt, message.rank, world)}, {how}"
        case facts.Withdrawn() | facts.CallsWithdrawn():
            return ", ".join(_attempt(attempt, None, world) for attempt in message.attempts)
        case facts.Requested():
            return f"{_attempt(message.attempt, message.rank, world)}, {type(message.request).__name__}"
        case m.RequestArrived():
            return f"{label(message.launch, message.rank)}, {type(message.request).__name__}"
        case Answer():
            return f"{label(message.launch, message.rank)}, {type(message.answer).__name__}"
        case m.Waits() | m.StopsWaiting():
            return f"{_task(message.task, world)}, {_task(message.child, world)}"
        case m.Lend():
            return f"{_task(message.task, world)}, {message.loan and message.loan.name}"
    if hasattr(message, "launch"):
        return label(message.launch, getattr(message, "rank", None))
    if (launch_id := launch_id_of(message)) is not None:
        return _attempt(launch_id, getattr(message, "rank", None), world)
    return _task(message.task, world) if hasattr(message, "task") else getattr(message, "host", "")


def follow(scenario: Scenario, subject: Subject, lines: Iterable[str], patient: bool = False) -> Telling:
    """Take each step that is possible, skip the others, and then let the world settle.

    A message brings along those before it in its FIFO. With `patient`, a step that is not possible yet is
    waited for while other messages are delivered.
    """
    skipped = []
    with _ToldWorld(scenario, subject) as world:
        try:
            for line in lines:
                while not (is_taken := _take(_in_todays_words(line), world)) and patient and world.channels:
                    world.take(next(iter(world.channels.values()))[0])
                skipped += [line] * (not is_taken)
            world.settle()
        except Broken as broken:
            return Telling(world, broken, tuple(skipped), tuple(world.lines))
    return Telling(world, None, tuple(skipped), tuple(world.lines))


def retell(run: World) -> list[str]:
    """Take the steps of a run again, this time noting their lines, which would slow every search."""
    with _ToldWorld(run.scenario, run.subject) as world, suppress(Broken):  # as it was the first time
        for step in run.taken:
            candidates = [world.channels[step[:2]][0]] if step[:2] in world.channels else _unprompted(world)
            if (
                same := next(
                    (each for each in candidates if each.kind is step.kind and _is_same(each, step)), None
                )
            ) is None:
                break  # some code does not do the same each time
            world.take(same)
    return world.lines


def _is_same(one: Step, other: Step) -> bool:
    is_late = (one.fault == "late") == (other.fault == "late")
    return one[:2] == other[:2] and (
        one.sender not in ("app", "os", "clock") or (one.message == other.message and is_late)
    )


class _ToldWorld(World):
    def __init__(self, scenario: Scenario, subject: Subject) -> None:
        super().__init__(scenario, subject)
        self.lines: list[str] = []

    def take(self, step: Step) -> None:
        line = line_of(step, self)
        if step.sender == "clock" or step.kind is Act:
            number = [each.message for each in _reading(line, self)].index(step.message) + 1
            line += f" (number {number})" * (number > 1)
        self.lines.append(line)
        super().take(step)


def _in_todays_words(line: str) -> str:
    route, colon, message = line.partition(": ")
    name, bracket, about = message.partition("(")
    return route + colon + _RENAMED_MESSAGES.get(name, name) + bracket + about


def _without_number(line: str) -> tuple[str, int]:
    which = _WHICH.fullmatch(line)
    return (which[1], int(which[2])) if which else (line, 1)


def _take(line: str, world: World) -> bool:
    route = re.match(r"(\w+) -> (\w+): ", line)
    if route and route[1] != "clock":
        channel = [] if world.app.was_torn_down else list(world.channels.get((route[1], route[2]), ()))
        for position, step in enumerate(channel):
            if line_of(step, world) == line:
                for each in channel[: position + 1]:
                    world.take(each)
                return True
        return False
    line, number = _without_number(line)
    for step in _reading(line, world)[number - 1 : number]:
        world.take(step)
        return True
    return False


def _reading(line: str, world: World) -> list[Step]:
    """Return the steps that the line could mean. One that is no fault now is taken for none."""
    steps: dict[Any, Step] = {}
    for step in _unprompted(world, timers_only=line.startswith("clock")):
        if line_of(step, world) == line:
            steps.setdefault(step.message, step)
    return list(steps.values())


def _unprompted(world: World, timers_only: bool = False) -> Iterator[Step]:
    yield from (step for step in world.calm_steps() if step.sender in ("app", "os", "clock"))
    if not world.app.was_torn_down:
        yield from [*world.timers, *world.stale] if timers_only else world.other_steps()
