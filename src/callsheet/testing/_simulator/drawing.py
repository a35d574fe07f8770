"""What Hypothesis draws: a scenario, the faults, each channel's priority, and every choice on the way.

Picking the next step uniformly would almost never let one channel lag far behind the others, and most races
need just that. So each channel has a drawn priority, which changes now and then during the run.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from random import Random
from typing import Any, NamedTuple

from hypothesis import strategies as st

from callsheet._model.options import Ranks, Retry, check_options
from callsheet._model.requests import Launch, Withdraw
from callsheet._model.resources import Host, demand_of
from callsheet._model.tasks import Command, Description, Task
from callsheet.actors import messages as m
from callsheet.actors.submitter.placement import obstacle
from callsheet.testing._simulator.scenario import FEATURES, Scenario
from callsheet.testing._simulator.stage import Step
from callsheet.testing._simulator.world import PARTIES, World

_NAMES = "abcdefg"
_CLUSTERS = (
    (Host("n1", 1),),
    (Host("n1", 2),),
    (Host("n1", 2, cpus=(0, 1), gpus=("0",)),),
    (Host("n1", 1), Host("n2", 1)),
    (Host("n1", 2, gpus=("0", "1")), Host("n2", 1, cpus=(0,), gpus=("0",))),
    (Host("n1", 1), Host("n2", 2), Host("n3", 1, gpus=("0",))),
)
_BACKENDS: tuple[tuple[str, ...], ...] = (FEATURES, FEATURES, FEATURES, (), ("ping", "stacks"))
_PLACEMENTS: list[dict[str, Any]] = [
    *[{}] * 8,
    *[{"ranks": 2}] * 3,
    {"ranks": 1},
    {"ranks": 3},
    {"host": "n1"},
    {"host": "n2"},
    {"cores": 2},
    {"cores": [0]},
    {"gpus": 1},
    {"gpus": ["0"]},
    {"gpus": 1, "ranks": 2},
    {"ranks": [Ranks(1, host="n2"), Ranks(1)]},
    {"ranks": [Ranks(1), Ranks(1, gpus=1)]},
    {"fresh": True},
    {"host": "n1", "cores": 2},
    {"host": "n1", "gpus": 1},
    {"host": "n2", "gpus": 1},
    {"ranks": [Ranks(1, host="n1"), Ranks(1, host="n2")]},
    {"ranks": [Ranks(1, host="n1", gpus=1), Ranks(1, host="n2")]},
]
_LIMITS: list[dict[str, Any]] = [
    {},
    {},
    {"timeout": 10},
    {"stall_timeout": 10},
    {"timeout": 10, "stall_timeout": 5},
]
_RETRIES = [None, None, Retry(1), Retry(2, on=["raised", "crashed", "timeout", "stalled", "lost", "launch"])]

_ROUTES = [(sender, receiver) for sender in PARTIES for receiver in PARTIES]
_OWN_ACCORD = ["spawns", "starts", "is seen to run", "returns", "dies of the signal", "comes back"]
_BRIEF_TIMERS = (m.DelayExpired, m.LingerExpired)  # as likely to come first as any message
_CHANNELS = {key: index for index, key in enumerate([*_ROUTES, *_OWN_ACCORD, *_BRIEF_TIMERS])}
_PICKS = 384
_TIMERS, _STALE_TIMERS = "timers", "stale timers"
_OPENING_ODDS = 128
_TIMES_IN_DRAW = {"cancel": 3, "late": 3, "timeout": 3, "raise": 2, "crash": 2, "slow": 3, "output": 2}
# These are nearly always possible, and at full weight would end most runs before they got anywhere.
_WEIGHTS = {
    "shutdown": 1,
    "host_loss": 1,
    "silence": 1,
    "stacks": 1,
    "blocked_call": 1,
    "cancel": 3,
    "cancel_without_grace": 1,
    "forward": 1,
    "backend_error": 2,
    "late": 4,
    "duplicate": 2,
}
_LEAST_POOL = 16


@cache
def _placements(hosts: tuple[Host, ...]) -> list[dict[str, Any]]:
    return [each for each in _PLACEMENTS if not obstacle(demand_of(check_options("Task", each)), hosts)]


def _scenario(hosts: tuple[Host, ...], features: tuple[str, ...], style: str, draws: list[bytes]) -> Scenario:
    tasks: list[Description[Any]] = []
    placements = [each for each in _placements(hosts) if style != "brief" or each.keys() <= {"host"}]
    for name, (placement, limit, retry, after, kind) in zip(_NAMES, draws, strict=False):
        options = {**placements[placement % len(placements)], **_LIMITS[limit % len(_LIMITS)]}
        options |= {"name": name, "retry": _RETRIES[retry % len(_RETRIES)]}
        if after % 4 == 3:
            options["after"] = [_NAMES[at] for at in range(len(tasks)) if after >> (2 + at) & 1]
        tasks.append(Command(["true"], **options) if kind % 4 == 3 else Task(print, **options))
    return Scenario(tasks, hosts, features=features, warm=style != "cold")


def _bytes(size: int) -> st.SearchStrategy[bytes]:
    return st.binary(min_size=size, max_size=size)


def scenarios() -> st.SearchStrategy[Scenario]:
    # A task is one draw, not one for each option, since drawing costs more than simulating.
    return st.builds(
        _scenario,
        st.sampled_from(_CLUSTERS),
        st.sampled_from(_BACKENDS),
        st.sampled_from(["mixed", "brief", "cold"]),
        st.lists(_bytes(5), min_size=1, max_size=len(_NAMES)),
    )


class Schedule(NamedTuple):
    """Mostly the channel with the highest priority goes next, so that one can lag far behind the rest."""

    faults: bytes
    """A byte for each fault that may happen. Leaving most out lets the rest go deeper."""
    most_faults: int
    fault_odds: int
    """Out of 256, at each step."""
    shuffle_odds: int
    """Out of 256, that a step is picked regardless of priority, and its channel given a new one."""
    lingering: bool
    """Whether processes and hosts take longer than any message, as real ones mostly do."""
    priorities: bytes
    picks: bytes

    def drive(self, world: World, allowed: Sequence[str]) -> None:
        eligible = [fault for fault in allowed for _ in range(_TIMES_IN_DRAW.get(fault, 1))]
        chosen = [eligible[byte % len(eligible)] for byte in self.faults if eligible]
        kinds = {_TIMERS, *chosen}
        if "late" in allowed:
            kinds.add(_STALE_TIMERS)
        priorities, picks = list(self.priorities), iter(self.picks)
        if self.lingering:
            for verb in ("returns", "dies of the signal", "comes back"):
                priorities[_CHANNELS[verb]] = -1
        budget, timers, opening = self.most_faults, 0, False

        def priority(step: Step) -> int:
            return priorities[_channel(step)]

        for pick in picks:
            if not (steps := world.calm_steps()):
                break
            steps += [timer for timer in world.timers if timer.kind in _BRIEF_TIMERS]
            strikes = budget and pick < (_OPENING_ODDS if opening else self.fault_odds)
            if strikes and (step := _fault(world, kinds, picks)):
                budget -= 1
            elif pick >= 256 - self.shuffle_odds:
                step = steps[next(picks, 0) % len(steps)]
                priorities[_channel(step)] = next(picks, 0)
            else:
                step = max(steps, key=priority)
            world.take(step)
            # Races need a fault within a few steps of a new process or timer, or of another fault.
            began = len(world.timers) > timers or _has_just_started(world)
            opening = began or step.sender == "clock" or step.kind in (Launch, Withdraw)
            timers = len(world.timers)
        world.settle()


def _has_just_started(world: World) -> bool:
    return bool(world.taken) and getattr(world.taken[-1].message, "verb", "") == "starts"


def _channel(step: Step) -> int:
    if step.sender == "clock":
        return _CHANNELS.get(step.kind, 0)
    return _CHANNELS.get(step.message.verb if step.sender in ("app", "os") else step[:2], 0)


def _fault(world: World, kinds: set[str], picks: Iterator[int]) -> Step | None:
    """Pick the kind first, so that a rare one is not crowded out."""
    by_kind: dict[str, list[Step]] = {}
    for step in world.other_steps():
        kind = _STALE_TIMERS if step.sender == "clock" and step.fault == "late" else step.fault or _TIMERS
        if kind in kinds:
            by_kind.setdefault(kind, []).append(step)
    weights = {} if _has_just_started(world) else _WEIGHTS
    pool = [steps for kind, steps in by_kind.items() for _ in range(weights.get(kind, 6))]
    if (choice := next(picks, 0) % max(len(pool), _LEAST_POOL)) >= len(pool):
        return None
    return pool[choice][next(picks, 0) % len(pool[choice])]


def schedules() -> st.SearchStrategy[Schedule]:
    return st.builds(
        Schedule,
        st.sampled_from([3, 5, 8, 20]).flatmap(_bytes),
        st.sampled_from([3, 8, 24]),
        st.sampled_from([12, 32, 64, 96]),
        st.sampled_from([4, 24, 160]),
        st.booleans(),
        _bytes(len(_CHANNELS)),
        # Byte by byte, these would take longer to draw than the run takes.
        _bytes(8).map(lambda seed: Random(seed).randbytes(_PICKS)),
    )
