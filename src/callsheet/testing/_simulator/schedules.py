"""Which step is taken next: the faults that may happen, each channel's priority, and every choice on the way.

Picking the next step uniformly would almost never let one channel lag far behind the others, and most races
need just that. So each channel has a drawn priority, which changes now and then during the run.
"""

from collections.abc import Hashable, Sequence
from random import Random
from typing import NamedTuple

from hypothesis import strategies as st

from callsheet._model.requests import Launch, Withdraw
from callsheet.actors import messages as m
from callsheet.testing._simulator.stage import Step
from callsheet.testing._simulator.world import World

SEEDS = st.binary(min_size=8, max_size=8)
_BRIEF_TIMERS = (m.DelayExpired, m.LingerExpired)  # as likely to come first as any message
_BEGINNINGS = ("starts", "spawns a child", "waits for a child", "yields", "complains", "complains on stdout")
_ENDINGS = ("returns", "dies of the signal", "comes back")
_TIMERS, _STALE_TIMERS = "timers", "stale timers"
_MOST_STEPS = 600  # after which the world settles
_OPENING_ODDS = 0.5
_TIMES_IN_DRAW = {
    "cancel": 3,
    "late": 3,
    "timeout": 3,
    "raise": 2,
    "crash": 3,
    "slow": 4,
    "output": 3,
    "host_loss": 2,
}
# These are nearly always possible, and at full weight would end most runs before they got anywhere.
_WEIGHTS = {
    "shutdown": 1,
    "host_loss": 2,
    "silence": 1,
    "stacks": 2,
    "blocked_call": 1,
    "cancel": 3,
    "cancel_without_grace": 1,
    "forward": 1,
    "backend_error": 2,
    "late": 4,
    "duplicate": 2,
}
# These are possible only in some scenarios, and would there be outnumbered by the others of their kind.
_RARE_VERBS = dict.fromkeys(
    (
        "outgrows its memory",
        "finds a file amiss",
        "nears its end",
        "may get neighbours",
        "is taken away",
        "stops",
        "returns early",
        "turns slow to read from",
    ),
    4,
)
_USUAL_WEIGHT, _LEAST_POOL = 6, 16


class Schedule(NamedTuple):
    """Every choice follows from the seed. Drawn one by one, they would take longer than the run does."""

    seed: bytes

    def drive(self, world: World, allowed: Sequence[str]) -> None:
        random, scenario = Random(self.seed), world.scenario
        # Leaving most faults out lets the rest go deeper.
        eligible = [fault for fault in allowed for _ in range(_TIMES_IN_DRAW.get(fault, 1))]
        kinds = {_TIMERS, *(random.choices(eligible, k=random.choice([2, 3, 5, 8, 20])) if eligible else ())}
        kinds.update([_STALE_TIMERS] * ("late" in allowed))
        budget = random.choice([3, 8, 24])
        fault_odds, shuffle_odds = random.choice([0.05, 0.12, 0.25, 0.4]), random.choice([0.02, 0.1, 0.6])
        priorities: dict[Hashable, float] = {}
        if random.random() < 0.6:  # processes and hosts take longer than any message, as real ones mostly do
            priorities = dict.fromkeys(_ENDINGS, -1.0)
        # Services and sub-tasks unfold slowly, and the real agent takes more steps for everything.
        first_fault = (
            random.choice([0, 12, 20, 30, 45, 70])
            if scenario._needs_agents
            else random.choice([0, 0, 10, 25])
        )
        if "agent" in scenario.features:
            first_fault, fault_odds = 2 * first_fault, fault_odds / 2
        timers, opening = 0, False

        def priority(step: Step) -> float:
            channel = _channel(step)
            return priorities.get(channel) or priorities.setdefault(channel, random.random())

        while len(world.taken) < _MOST_STEPS and (steps := world.calm_steps()):
            steps += [timer for timer in world.timers if timer.kind in _BRIEF_TIMERS]
            strikes = budget and random.random() < (_OPENING_ODDS if opening else fault_odds)
            if strikes and len(world.taken) >= first_fault and (step := _fault(world, kinds, random)):
                budget -= 1
            elif random.random() < shuffle_odds:
                step = random.choice(steps)
                priorities[_channel(step)] = random.random()
            else:
                step = max(steps, key=priority)
            world.take(step)
            if getattr(step.message, "verb", "").startswith("complains") and "raise" in allowed:
                kinds.add("raise")  # an error line matters only to a rank that then fails
            # Races need a fault within a few steps of a new process or timer, or of another fault.
            began = len(world.timers) > timers or _has_just_started(world)
            opening = began or step.sender == "clock" or step.kind in (Launch, Withdraw)
            timers = len(world.timers)
        world.settle()


def _has_just_started(world: World) -> bool:
    return bool(world.taken) and getattr(world.taken[-1].message, "verb", "") in _BEGINNINGS


def _channel(step: Step) -> Hashable:
    if step.sender == "clock":
        return step.kind if step.kind in _BRIEF_TIMERS else _TIMERS
    if step.sender in ("app", "os"):
        return str(getattr(step.message, "verb", None) or step.message.kind)
    return step[:2]


def _fault(world: World, kinds: set[str], random: Random) -> Step | None:
    """Pick the kind first, so that a rare one is not crowded out."""
    by_kind: dict[str, list[Step]] = {}
    for step in world.other_steps():
        kind = _STALE_TIMERS if step.sender == "clock" and step.fault == "late" else step.fault or _TIMERS
        if kind in kinds:
            by_kind.setdefault(kind, []).append(step)
    weights = {} if _has_just_started(world) else _WEIGHTS
    pool = [steps for kind, steps in by_kind.items() for _ in range(weights.get(kind, _USUAL_WEIGHT))]
    choice = random.randrange(max(len(pool), _LEAST_POOL))
    if choice >= len(pool):
        return None
    steps = pool[choice]
    return random.choices(steps, [_RARE_VERBS.get(getattr(each.message, "verb", ""), 1) for each in steps])[0]


def schedules() -> st.SearchStrategy[Schedule]:
    return SEEDS.map(Schedule)
