"""What is simulated: tasks, hosts, the kind of backend, and what may go wrong.

Tasks are ordinary `Task` and `Command` values, so users can explore their own workloads. Only their options
matter: no function is called and no program is run.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any

from callsheet._model import checks
from callsheet._model.environment import Surroundings
from callsheet._model.files import Files
from callsheet._model.options import Ranks, Retry
from callsheet._model.requests import Job, Plan, Program
from callsheet._model.resources import Host, demand_of
from callsheet._model.tasks import Command, Description, command_name, exec_argv, function_name
from callsheet.actors.submitter.placement import obstacle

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

_NOWHERE = Surroundings({}, {}, "/", (), "asyncio")


def check_faults(faults: Iterable[str]) -> tuple[str, ...]:
    named = (faults,) if isinstance(faults, str) else tuple(faults)
    if unknown := [fault for fault in named if fault not in FAULTS]:
        raise ValueError(f"There is no fault {unknown[0]!r}. The faults are: {', '.join(FAULTS)}.")
    return named


@dataclass(frozen=True)
class Scenario:
    """Tasks to spawn in order. They are never run: only their options count.

    `after` holds earlier tasks of the scenario, or their names. `features` says whether the backend sends
    brief tasks ahead ("lanes"), answers pings and shows stacks. With `warm`, brief tasks have run before.
    """

    tasks: Sequence[Description[Any]]
    hosts: Sequence[Host] = (Host("n1", 2),)
    _: KW_ONLY
    features: Collection[str] = FEATURES
    warm: bool = True
    _jobs: list[tuple[Job, tuple[int, ...]]] = field(init=False, repr=False, compare=False)
    """Each task's job, and the positions of those that it waits for."""

    def __post_init__(self) -> None:
        if not isinstance(self.tasks, Sequence) or not all(isinstance(t, Description) for t in self.tasks):
            raise TypeError(f"tasks must be a list of Task and Command, not {self.tasks!r}.")
        if not self.hosts or not all(isinstance(host, Host) for host in self.hosts):
            raise TypeError(f"hosts must be a list such as [Host('n1', cores=2)], not {self.hosts!r}.")
        checks.known("Scenario.features", self.features, FEATURES)
        if "lanes" in self.features and "ping" not in self.features:
            raise ValueError('A backend with "lanes" also has "ping". Add it to features.')
        object.__setattr__(self, "_jobs", [])
        for task in self.tasks:
            self._jobs.append((self._job(task), tuple(map(self._position, task.after))))

    def _job(self, task: Description[Any]) -> Job:
        options, number = task._options, len(self._jobs) + 1
        if isinstance(task, Command):
            name, function, program = command_name(task), None, Program(exec_argv(task))
        else:
            name, function, program = function_name(task._parts[0]), b"", None
        name = options.name or name
        if any(job.name == name for job, _ in self._jobs):
            if options.name:
                raise ValueError(f"Two tasks are named {name!r}. A story needs to tell them apart.")
            name = f"{name}-{number}"
        demand = demand_of(options)
        if reason := obstacle(demand, self.hosts):
            raise ValueError(f'Task "{name}" {reason}')
        plan = Plan(options, demand, _NOWHERE, function, program)
        # Like tasks share one, as in a runtime, since the submitter sends those ahead in runs.
        plan = next((job.plan for job, _ in self._jobs if job.plan == plan), plan)
        # With outputs there is a step between the last exit and DONE, in which a cancel can arrive.
        return Job(number, name, plan, files=Files("/") if options.outputs else None)

    def _position(self, upstream: object) -> int:
        for position, (job, _) in enumerate(self._jobs):
            if upstream is self.tasks[position] or upstream == job.name:
                return position
        raise ValueError(f"after names {upstream!r}, which is not an earlier task of the scenario.")

    def _options(self) -> list[dict[str, Any]]:
        """Return each task's options, with its name and with `after` as names."""
        return [
            {"name": job.name}
            | task._given()
            | ({"after": [self._jobs[position][0].name for position in after]} if after else {})
            for task, (job, after) in zip(self.tasks, self._jobs, strict=True)
        ]

    def __repr__(self) -> str:
        """Return source code that makes an equivalent scenario."""
        lines = [
            _call("Command", ["['true']"], options)
            if isinstance(task, Command)
            else _call("Task", ["print"], options)
            for task, options in zip(self.tasks, self._options(), strict=True)
        ]
        rest: dict[str, object] = {"hosts": list(self.hosts)}
        if set(self.features) != set(FEATURES):
            rest["features"] = set(self.features)
        if not self.warm:
            rest["warm"] = False
        return _call("Scenario", ["[\n" + "".join(f"    {line},\n" for line in lines) + "]"], rest)


def checked_scenario(scenario: Any) -> Scenario:
    if not isinstance(scenario, Scenario):
        raise TypeError(f"Give a Scenario, such as Scenario([Task(f), Task(g, ranks=2)]), not {scenario!r}.")
    return scenario


def _call(name: str, arguments: list[str], options: dict[str, Any]) -> str:
    return f"{name}({', '.join([*arguments, *(f'{key}={_source(each)}' for key, each in options.items())])})"


def _source(value: Any) -> str:
    if isinstance(value, Host):
        ids = {name: getattr(value, name) for name in ("cpus", "gpus") if getattr(value, name)}
        return _call("Host", [repr(value.name), str(value.cores), *(f"{k}={v}" for k, v in ids.items())], {})
    if isinstance(value, Retry):
        chosen = {"on": value.on} if value.on != Retry(0).on else {}
        return _call("Retry", [str(value.times)], chosen | ({"delay": value.delay} if value.delay else {}))
    if isinstance(value, Ranks):
        given = {each.name: getattr(value, each.name) for each in fields(value)[1:]}
        return _call("Ranks", [str(value.count)], {k: v for k, v in given.items() if v is not None})
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_source, value))}]"
    if isinstance(value, set):
        return f"{{{', '.join(map(repr, sorted(value)))}}}" if value else "set()"
    if isinstance(value, type):
        return value.__name__
    return repr(str(value) if isinstance(value, str) else value)
