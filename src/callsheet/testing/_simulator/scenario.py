"""What is simulated: tasks, hosts, the kind of backend, and what may go wrong.

Tasks are ordinary `Task`, `Command` and `Service` values, so users can explore their own workloads. Only
their options matter: no function is called and no program is run. `parts.py` turns them into jobs.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any

from callsheet._model import checks
from callsheet._model.memory import Size
from callsheet._model.options import NO_OPTIONS, Ranks, Retry, check_resources
from callsheet._model.resources import Host, cores_of
from callsheet._model.service import Service
from callsheet._model.settings import Settings
from callsheet._model.tasks import Command, Description, Task
from callsheet.testing._simulator.parts import Part, parts_of, sharing_plans

FAULTS = (
    "cancel",
    "cancel_without_grace",
    "shutdown",
    "forward",
    "stacks",
    "output",
    "timeout",
    "raise",
    "crash",
    "launch_failure",
    "slow",
    "ignored_sigterm",
    "unconfirmed_kill",
    "host_loss",
    "silence",
    "duplicate",
    "late",
    "blocked_call",
    "backend_error",
)
FEATURES = ("lanes", "ping", "stacks")
IN_RUNS = ("map in runs", "unordered map in runs")
WAYS_TO_SUBMIT = ("spawn", "map", "unordered map", "map of handles", "executor", *IN_RUNS)
# A host that never returns, or a reader that never reads, is given up after a few timers, for short stories.
USUAL_SETTINGS = Settings(start_timeout=20.0, stream_idle_seconds=2.5)


def check_faults(faults: Iterable[str]) -> tuple[str, ...]:
    named = (faults,) if isinstance(faults, str) else tuple(faults)
    if unknown := [fault for fault in named if fault not in FAULTS]:
        raise ValueError(f"There is no fault {unknown[0]!r}. The faults are: {', '.join(FAULTS)}.")
    return named


@dataclass(frozen=True)
class Scenario:
    """Tasks and services to spawn in order. They are never run: only their options count.

    `after` holds earlier tasks of the scenario, or their names. `features` says whether the backend sends
    brief tasks ahead ("lanes"), answers pings and shows stacks. With "elastic" too, hosts are preempted and
    join again. With "agent", the real node agent runs in place of a model of it. With "hooks", those of the
    actors that you do not replace fail for some tasks. With `warm`, brief tasks have run before.

    What the tasks' code would do is given by their names: `calls` has the service that a task is a call on,
    `parents` the task that spawns it, and `items` how many items it yields.
    `resources` and `settings` are as for `Runtime`, and `max_workers` is as for `Executor`. `through` says
    how the application submits its tasks. With `stored` there is a record, which has those tasks' values.
    """

    tasks: Sequence[Description[Any]]
    hosts: Sequence[Host] = (Host("n1", 2),)
    _: KW_ONLY
    features: Collection[str] = FEATURES
    warm: bool = True
    calls: Mapping[str, str] | None = None
    parents: Mapping[str, str] | None = None
    items: Mapping[str, int] | None = None
    resources: Mapping[str, int] | None = None
    settings: Settings | None = None
    through: str = "spawn"
    max_workers: int | None = None
    stored: Collection[str] | None = None
    _parts: dict[str, Part] = field(init=False, repr=False, compare=False)
    """By name, in the order of `tasks`."""

    def __post_init__(self) -> None:
        if not isinstance(self.tasks, Sequence) or not all(isinstance(t, Description) for t in self.tasks):
            raise TypeError(f"tasks must be a list of Task and Command and Service, not {self.tasks!r}.")
        if not self.hosts or not all(isinstance(host, Host) for host in self.hosts):
            raise TypeError(f"hosts must be a list such as [Host('n1', cores=2)], not {self.hosts!r}.")
        checks.known("Scenario.features", self.features, (*FEATURES, "elastic", "agent", "hooks"))
        if "lanes" in self.features and "ping" not in self.features:
            raise ValueError('A backend with "lanes" also has "ping". Add it to features.')
        for feature in ("elastic", "agent"):
            if feature in self.features and "lanes" not in self.features:
                raise ValueError(f'An "{feature}" backend also has "lanes". Add it to features.')
        totals = check_resources("resources", {} if self.resources is None else self.resources)
        parts = parts_of(self.tasks, self.hosts, totals, self.calls, self.parents, self.items)
        object.__setattr__(self, "_parts", sharing_plans(parts, keeps_names=self.through == "spawn"))
        if "lanes" not in self.features and self._needs_agents:
            raise ValueError(
                'Only a backend with "lanes" runs services, sub-tasks and streams. Add it to features.'
            )
        self._check_application()
        if "agent" in self.features:
            self._check_for_agent()

    def _check_application(self) -> None:
        if not isinstance(self.settings, Settings | None):
            raise TypeError(f"settings must be a Settings, not {self.settings!r}.")
        if self.through not in WAYS_TO_SUBMIT:
            raise ValueError(
                f"through must be one of {', '.join(map(repr, WAYS_TO_SUBMIT))}, not {self.through!r}."
            )
        if self.through != "spawn" and any(part.job.plan.service for part in self._parts.values()):
            raise ValueError(f"A service is spawned by itself, and not through {self.through!r}.")
        if self.through in IN_RUNS:
            self._check_for_runs()
        if self.max_workers is not None:
            if "elastic" not in self.features:
                raise ValueError(
                    'max_workers needs the feature "elastic". Otherwise give the hosts fewer cores.'
                )
            most = checks.whole("max_workers", self.max_workers, 1)
            if large := [name for name, part in self._parts.items() if cores_of(part.job.plan.demand) > most]:
                raise ValueError(f'Task "{large[0]}" needs more cores than max_workers={most}.')
        if isinstance(self.stored, str):
            raise TypeError(f"stored must be a list of names, such as [{self.stored!r}].")
        for name in self.stored or ():
            if name not in self._parts or self._parts[name].job.options.key is None:
                raise ValueError(f"stored names {name!r}, which is no task of the scenario that has a key.")

    def _check_for_runs(self) -> None:
        if "agent" not in self.features:
            raise ValueError(f'{self.through!r} needs the feature "agent", whose workers carry runs out.')
        for name, part in self._parts.items():
            job = part.job
            if job.options is not NO_OPTIONS or job.plan.program or part.after or part.parent or part.items:
                raise ValueError(f'Only plain functions without options go in runs, and "{name}" is none.')

    def _check_for_agent(self) -> None:
        if "elastic" in self.features:
            raise ValueError('Hosts of the real "agent" are not "elastic". Leave one of the two out.')
        for name, part in self._parts.items():
            plan = part.job.plan
            if plan.options.mpi or plan.options.dragon or (plan.service and plan.program):
                raise ValueError(
                    f'The real "agent" is simulated without MPI, Dragon and servers, but "{name}" is one.'
                )

    @property
    def _settings(self) -> Settings:
        return self.settings or USUAL_SETTINGS

    @property
    def _needs_agents(self) -> bool:
        return any(part.job.plan.service or part.parent or part.items for part in self._parts.values())

    def _part(self, name: str) -> Part:
        """Return the part that a task plays. A sub-task that is spawned again is "name~2", and so on."""
        return self._parts.get(name) or self._parts[name.rpartition("~")[0]]

    def _options(self) -> list[dict[str, Any]]:
        """Return each task's options, with its name and with `after` as names."""
        return [
            {"name": name}
            | (task._own_options() if isinstance(task, Service) else {})
            | task._given()
            | ({"args": [part.job.arguments]} if part.job.arguments else {})
            | ({"after": list(part.after)} if part.after else {})
            for task, (name, part) in zip(self.tasks, self._parts.items(), strict=True)
        ]

    def _relations(self) -> dict[str, dict[str, Any]]:
        """Return `calls`, `parents` and `items`, with what was found out from the tasks themselves."""
        parts = self._parts.items()
        return {
            "calls": {name: part.service for name, part in parts if part.service},
            "parents": {name: part.parent for name, part in parts if part.parent},
            "items": {name: part.items for name, part in parts if part.items},
        }

    def __repr__(self) -> str:
        """Return source code that makes an equivalent scenario."""
        lines = [_source_of(task, options) for task, options in zip(self.tasks, self._options(), strict=True)]
        rest: dict[str, object] = {"hosts": list(self.hosts)}
        if set(self.features) != set(FEATURES):
            rest["features"] = set(self.features)
        if not self.warm:
            rest["warm"] = False
        if self.through != "spawn":
            rest["through"] = self.through
        if self.stored is not None:
            rest["stored"] = sorted(self.stored)
        rest |= {
            key: given for key in ("resources", "settings", "max_workers") if (given := getattr(self, key))
        }
        rest |= {key: given for key, given in self._relations().items() if given}
        return _call("Scenario", ["[\n" + "".join(f"    {line},\n" for line in lines) + "]"], rest)


def checked_scenario(scenario: Any) -> Scenario:
    if not isinstance(scenario, Scenario):
        raise TypeError(f"Give a Scenario, such as Scenario([Task(f), Task(g, ranks=2)]), not {scenario!r}.")
    return scenario


def like(task: Description[Any], options: dict[str, Any]) -> Description[Any]:
    """Return a task of the same kind, with other options."""
    if isinstance(task, Service):
        target: Any = Command(["true"]) if isinstance(task._runs, Command) else object
        return Service(target, **options)
    return Command(["true"], **options) if isinstance(task, Command) else Task(print, **options)


def _source_of(task: Description[Any], options: dict[str, Any]) -> str:
    if isinstance(task, Service):
        return _call(
            "Service", ["Command(['true'])" if isinstance(task._runs, Command) else "object"], options
        )
    if isinstance(task, Command):
        return _call("Command", ["['true']"], options)
    return _call("Task", ["print"], options)


def _call(name: str, arguments: list[str], options: dict[str, Any]) -> str:
    return f"{name}({', '.join([*arguments, *(f'{key}={_source(each)}' for key, each in options.items())])})"


def _source(value: Any) -> str:
    if isinstance(value, Host):
        ids = {name: getattr(value, name) for name in ("cpus", "gpus", "memory") if getattr(value, name)}
        return _call("Host", [repr(value.name), str(value.cores), *(f"{k}={v}" for k, v in ids.items())], {})
    if isinstance(value, Retry):
        given, usual = {name: getattr(value, name) for name in ("on", "delay", "scale")}, Retry(0)
        return _call("Retry", [str(value.times)], {k: v for k, v in given.items() if v != getattr(usual, k)})
    if isinstance(value, Settings):
        given = {each.name: getattr(value, each.name) for each in fields(value)}
        return _call("Settings", [], {k: v for k, v in given.items() if v != getattr(Settings(), k)})
    if isinstance(value, Ranks):
        given = {each.name: getattr(value, each.name) for each in fields(value)[1:]}
        return _call("Ranks", [str(value.count)], {k: v for k, v in given.items() if v is not None})
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_source, value))}]"
    if isinstance(value, Mapping):
        return repr(dict(value))
    if value == math.inf:
        return "float('inf')"
    if isinstance(value, bytes):
        return f"bytes({len(value)})"
    if isinstance(value, Size):
        return str(int(value))
    if isinstance(value, set):
        return f"{{{', '.join(map(repr, sorted(value)))}}}" if value else "set()"
    if isinstance(value, type):
        return value.__name__
    return repr(str(value) if isinstance(value, str) else value)
