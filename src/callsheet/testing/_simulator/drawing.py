"""Drawing a scenario. Each first draws the few features that it will use, and then uses those a lot.

If every task drew from every feature, any one combination would be too rare to meet the fault that it needs.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any, NamedTuple

from hypothesis import strategies as st

from callsheet._model.options import Options, Ranks, Retry, check_options
from callsheet._model.resources import Host, cores_of, demand_of
from callsheet._model.service import Service
from callsheet._model.serving import PORT
from callsheet._model.settings import GIB
from callsheet._model.tasks import Command, Description, Task
from callsheet.testing._simulator.clusters.scripts import ITEM_BYTES
from callsheet.testing._simulator.rules.refusals import is_refused, is_short_of_resources
from callsheet.testing._simulator.scenario import FEATURES, USUAL_SETTINGS, Scenario
from callsheet.testing._simulator.schedules import SEEDS
from callsheet.testing._simulator.themes import THEMES

_NAMES = "abcdefghijkl"
_RESOURCES = {"licence": 2, "seat": 1}
_LARGE_BYTES = 2000
_CORES = ((1,), (1,), (2,), (2,), (3,), (4,), (1, 1), (2, 1), (1, 2), (3, 2), (1, 2, 1))  # of each host

# What a task may ask for, by feature.
_OPTIONS: dict[str, list[dict[str, Any]]] = {
    "ranks": [
        *({"ranks": count} for count in (1, 2, 2, 2, 3)),
        {"ranks": [Ranks(1, env={"ROLE": "lead"}, cwd="/lead"), Ranks(1)]},
        {"ranks": [Ranks(1), Ranks(1, cores=2)]},
    ],
    "pins": [
        *({"host": host} for host in ("n1", "n1", "n2")),
        {"ranks": [Ranks(1), Ranks(1, host="n2")]},
        {"ranks": [Ranks(1, host="n1"), Ranks(1, host="n2")]},
    ],
    "cores": [{"cores": 2}, {"cores": 2}, {"cores": 3}, {"fresh": True}],
    "no cores": [{"cores": 0}],
    "cpus": [{"cores": [0]}, {"cores": [1]}, {"cores": [0, 1]}, {"cores": [0, 1], "ranks": 2}],
    "gpus": [
        *({"gpus": gpus} for gpus in (1, 1, 1, 2, 0, ["0"], 0.5, 0.5, 0.75, 0.25)),
        {"gpus": ["1", "0"], "ranks": 2},
        {"ranks": [Ranks(1), Ranks(1, gpus=1)]},
        {"ranks": [Ranks(1, gpus=1), Ranks(1, gpus=["0"])]},
    ],
    "memory": [{"memory": count * GIB} for count in (1, 2, 2, 3)],
    "resources": [
        {"resources": each} for each in ({"licence": 1}, {"licence": 2}, {"seat": 1, "licence": 1})
    ],
    "priority": [{"priority": each} for each in (1, -1, 2, 0.5, math.inf)],
    "timeouts": [
        {"timeout": 10},
        {"timeout": 10},
        {"stall_timeout": 10},
        {"timeout": 10, "stall_timeout": 5},
    ],
    "retries": [
        {"retry": Retry(1)},
        {"retry": Retry(1, delay=2)},
        {
            "retry": Retry(
                2,
                on=["raised", "crashed", "timeout", "stalled", "lost", "launch", "output", "memory"],
                scale=2,
            )
        },
    ],
    "files": [{"outputs": ["out"]}, {"outputs": ["out"]}, {"inputs": ["in"]}],
    "mpi": [{"mpi": True, "ranks": 2}],
    "large": [{"args": [bytes(_LARGE_BYTES)]}],
}
# What only a command takes.
_REDIRECTS: list[dict[str, Any]] = [{"stdout": "out"}, {"stderr": "err"}, {"stdout": "out", "stderr": "err"}]
_TOO_MUCH: list[dict[str, Any]] = [
    *({key: count} for key in ("ranks", "cores", "gpus") for count in (2, 3, 7)),
    *({"memory": count * GIB} for count in (2, 3, 5, 6)),
    *({"host": host} for host in ("n1", "elsewhere")),
    *({"resources": each} for each in ({"licence": 2}, {"licence": 3}, {"dongle": 1})),
    {"cores": [7]},
    {"gpus": ["7"]},
    {"gpus": 0.5, "ranks": 5},
    {"ranks": [Ranks(3, cores=2, host="n1"), Ranks(3, cores=2)]},
]
# The odds of each feature. Those that are not in `_OPTIONS` shape the scenario as a whole.
_ODDS = {
    **dict.fromkeys(("ranks", "timeouts", "retries", "commands", "after"), 0.35),
    **dict.fromkeys(("pins", "cores", "gpus", "objects", "children", "tight settings"), 0.25),
    **dict.fromkeys(("memory", "resources", "priority", "generators", "elastic", "cold"), 0.17),
    **dict.fromkeys(("no cores", "files", "servers", "keys", "other way", "plain backend"), 0.12),
    **dict.fromkeys(("cpus", "mpi", "large", "agent", "hooks"), 0.08),
}
# Features that meet in the same decisions. Most scenarios begin with one such set, and add few others.
_TOGETHER = (
    *("", "", "priority, large, tight settings", "pins, priority", "cores, ranks", "cores, pins, ranks"),
    *("gpus, cores", "gpus, memory, resources", "gpus, pins, no cores", "no cores, tight settings, ranks"),
    *("children, gpus", "children, gpus", "children, resources, cpus", "children, tight settings, priority"),
    *(
        "objects, children",
        "objects, children, after",
        "objects, children, gpus, retries",
        "objects, retries",
    ),
    *("objects, ranks, mpi", "objects, gpus, cores", "objects, generators", "objects, after, timeouts"),
    *("generators, gpus", "generators, resources, after", "generators, ranks, retries"),
    *("servers, after", "servers, ranks, retries", "elastic, timeouts, cores", "elastic, objects, children"),
    *("memory, retries, timeouts", "keys, files, after", "commands, ranks, files"),
    *("crowd", "crowd, large, tight settings", "crowd, objects, large, tight settings", "hooks, timeouts"),
    *("commands, files", "servers, timeouts"),
)
_SHARE_OF_OTHERS = 0.3
_ODDS_OF_A_THEME = 0.25
_NEED_AGENTS = {"objects", "servers", "children", "generators", "elastic", "agent"}
# The features of a user's backend that each needs.
_NEEDS = {
    "ranks": "ranks",
    "cpus": "cpus",
    "gpus": "gpus",
    "memory": "memory",
    "files": "files",
    "mpi": "mpi",
}
_TIGHT: list[dict[str, Any]] = [
    {"waiting_tasks_per_core": 1, "coreless_ranks": 2},
    {"waiting_tasks_per_core": 1, "coreless_ranks": 1, "map_window": 2},
    {"send_ahead": 2, "send_ahead_bytes": _LARGE_BYTES - 1, "value_bytes": 3 * ITEM_BYTES},
    {"send_ahead": 3, "send_ahead_bytes": _LARGE_BYTES, "tasks_per_worker": 2, "idle_workers_per_core": 1},
]


class BackendLimits(NamedTuple):
    """What a user's backend can run."""

    features: frozenset[str]
    hosts: Sequence[Host]


def scenarios(
    backend: BackendLimits | None = None, has_own_submitter: bool = False
) -> st.SearchStrategy[Scenario]:
    # One draw, since drawing each option would cost more than simulating does.
    return SEEDS.map(partial(scenario_from, backend=backend, has_own_submitter=has_own_submitter))


def scenario_from(
    seed: bytes, backend: BackendLimits | None = None, has_own_submitter: bool = False
) -> Scenario:
    random = Random(b"scenario" + seed)
    if backend is None and not has_own_submitter and random.random() < _ODDS_OF_A_THEME:
        return random.choice(THEMES)(random)
    used = _features(random, backend)
    drawing = _Drawing(random, used, _hosts(random, used, backend), backend)
    ways = ["map", "unordered map", "map of handles", *["executor"] * (0 if has_own_submitter else 2)]
    count = random.choice([1, 2, 3, 4, 5, 6, 7, 8, 8]) + bool(used & _NEED_AGENTS)
    for name in _NAMES if "crowd" in used else _NAMES[:count]:
        drawing.add(name)
    drawing.ask_for_too_much()
    features: Sequence[str] = [*FEATURES, *(used & {"elastic", "agent"})]
    if "plain backend" in used:
        features = random.choice([(), ("ping", "stacks")])
    features = [*features, *(used & {"hooks"})]
    tasks = list(drawing.tasks.values())
    most_cores = max(cores_of(demand_of(task._options)) for task in tasks) + random.randint(0, 1)
    return Scenario(
        tasks,
        drawing.hosts,
        features=features,
        warm="cold" not in used,
        calls=drawing.calls,
        parents=drawing.parents,
        items=drawing.items,
        resources=_RESOURCES if "resources" in used else None,
        settings=replace(USUAL_SETTINGS, **random.choice(_TIGHT)) if "tight settings" in used else None,
        through=random.choice(ways) if "other way" in used else "spawn",
        max_workers=max(most_cores, 1) if "most workers" in used else None,
        stored=[name for name in drawing.keyed if random.random() < 0.6] if "keys" in used else None,
    )


def _features(random: Random, backend: BackendLimits | None) -> set[str]:
    together = random.choice(_TOGETHER).split(", ") if random.random() < 0.6 else None
    share = 1 if together is None else _SHARE_OF_OTHERS
    used = {feature for feature, odds in _ODDS.items() if random.random() < odds * share}
    used.update(together or ())
    if backend is not None:
        used -= _NEED_AGENTS | {
            *("pins", "hooks", "crowd"),
            *(each for each, needed in _NEEDS.items() if needed not in backend.features),
        }
        return used | {"plain backend"}
    if "plain backend" in used:
        used -= _NEED_AGENTS
    if "agent" in used:
        used -= {"elastic", "servers", "mpi"}
    if "crowd" in used:
        used.add("other way")
    if used & {"objects", "servers"}:
        used.discard("other way")
    elif "elastic" in used and "children" not in used and random.random() < 0.3:
        used.add("most workers")
    return used


def _hosts(random: Random, used: set[str], backend: BackendLimits | None) -> list[Host]:
    if backend is not None:
        return [host._replace(cores=random.randint(1, 2)) for host in backend.hosts[:2]]
    hosts = []
    for number, cores in enumerate(random.choice(_CORES), 1):
        gpus = random.choice([("0",), ("0", "1"), ("0", "1")] + [(), ("MIG-0", "MIG-1")] * (number > 1))
        hosts.append(
            Host(
                f"n{number}",
                cores,
                cpus=tuple(range(cores)) if "cpus" in used else (),
                gpus=gpus if "gpus" in used else (),
                memory=random.choice([2, 4, 5]) * GIB if "memory" in used else 0,
            )
        )
    return hosts


class _Drawing:
    def __init__(
        self, random: Random, used: set[str], hosts: list[Host], backend: BackendLimits | None
    ) -> None:
        self._random, self._used, self._backend = random, used, backend
        self._odds = random.choice([0.35, 0.6, 0.85])  # that a task uses each of the features
        self.hosts = hosts
        self.tasks: dict[str, Description[Any]] = {}
        self.calls: dict[str, str] = {}
        self.parents: dict[str, str] = {}
        self.items: dict[str, int] = {}
        self.keyed: list[str] = []
        self._objects: list[str] = []
        self._functions: list[str] = []

    def add(self, name: str) -> None:
        random = self._random
        if self._functions and self._uses("children"):
            self.parents[name] = random.choice(self._functions[-3:])
        # A task can call only a service that was there before the application spawned it, or its ancestor.
        services = [each for each in self._objects if each < self._root(name)]
        is_first = not self.tasks
        if services and random.random() < 0.6:
            self.calls[name] = random.choice(services)
            self._add_function(name, self._options(name, ("timeouts", "retries", "large")))
        elif name not in self.parents and "objects" in self._used and (is_first or random.random() < 0.3):
            options = self._options(name, _OPTIONS.keys() - {"files", "large"})
            start_timeout = random.choice([None, None, None, 10])
            self.tasks[name] = Service(
                object, concurrency=random.choice([1, 1, 2]), start_timeout=start_timeout, **options
            )
            self._objects.append(name)
            self._functions += [name] * (random.random() < 0.4)
        elif (
            name not in self.parents
            and "servers" in self._used
            and random.random() < (0.8 if is_first else 0.3)
        ):
            options = self._options(name, _OPTIONS.keys() - {"files", "large"})
            options["start_timeout"] = random.choice([None, 10])
            self.tasks[name] = Service(
                Command(["true"]), ready=random.choice([PORT, "up", "up", None]), **options
            )
        elif self._is_command():
            options = self._options(name, _OPTIONS.keys() - {"large"})
            if (
                self._backend is None
                and "agent" not in self._used
                and "ranks" not in options
                and self._uses("files")
            ):
                options |= random.choice(_REDIRECTS)
            self.tasks[name] = Command(["true"], **self._with_key(name, options))
        else:
            self._add_function(name, self._with_key(name, self._options(name, _OPTIONS.keys())))

    def _is_command(self) -> bool:
        if self._backend is not None and not {"commands", "functions"} <= self._backend.features:
            return "commands" in self._backend.features
        return self._uses("commands")

    def _add_function(self, name: str, options: dict[str, Any]) -> None:
        self.tasks[name] = Task(print, **options)
        self._functions.append(name)
        if self._uses("generators"):
            self.items[name] = self._random.randint(1, 5)

    def _with_key(self, name: str, options: dict[str, Any]) -> dict[str, Any]:
        if not self._uses("keys"):
            return options
        self.keyed.append(name)
        return options | {"key": name}

    def _options(self, name: str, features: Any) -> dict[str, Any]:
        random = self._random
        options: dict[str, Any] = {"name": name}
        for feature, choices in _OPTIONS.items():
            if (
                feature in features
                and self._uses(feature)
                and self._can_run(more := options | random.choice(choices))
            ):
                options = more
        siblings = [each for each in self.tasks if self.parents.get(each) == self.parents.get(name)]
        if siblings and self._uses("after"):
            options["after"] = random.sample(siblings, min(len(siblings), random.randint(1, 2)))
        return options

    def _can_run(self, given: dict[str, Any]) -> bool:
        if (options := _checked(given)) is None:
            return False
        demand = demand_of(options)
        if self._backend is not None:
            groups = options.ranks if isinstance(options.ranks, tuple) else ()
            needs = {"fresh": options.fresh, "ranks": options.ranks, "env": any(each.env for each in groups)}
            if not all(feature in self._backend.features for feature in needs if needs[feature]):
                return False
        return not is_refused(demand, self.hosts)

    def ask_for_too_much(self) -> None:
        """Such a task is in no scenario, but the rules see its refusal."""
        random = self._random
        given = {
            key: each for ask in random.sample(_TOO_MUCH, random.randint(1, 2)) for key, each in ask.items()
        }
        hosts = self.hosts
        if random.random() < 0.2:
            hosts = [
                hosts[0]._replace(name=f"n{number + 1}") for number in range(random.choice([20, 21, 22]))
            ]
        elif "host" in given and random.random() < 0.2:
            hosts = []
        if (options := _checked(given)) is not None:
            is_refused(demand_of(options), hosts, are_planned=random.random() < 0.3)
            is_short_of_resources(demand_of(options), random.choice([_RESOURCES, {}]))

    def _uses(self, feature: str) -> bool:
        return feature in self._used and self._random.random() < self._odds

    def _root(self, name: str) -> str:
        return self._root(self.parents[name]) if name in self.parents else name


def _checked(given: dict[str, Any]) -> Options | None:
    try:
        options = check_options("Task", {key: each for key, each in given.items() if key != "args"})
        demand_of(options)
    except ValueError:
        return None  # they do not fit together
    return options
