"""The part that each task of a scenario plays: its job, and how it stands to the others.

What a runtime would refuse is refused here too, and so is what the simulator cannot model.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import isasyncgenfunction, isgeneratorfunction
from typing import Any, NamedTuple

from callsheet._model import checks
from callsheet._model.environment import Surroundings
from callsheet._model.files import Files
from callsheet._model.options import NO_OPTIONS, check_options
from callsheet._model.reference import ServiceTarget
from callsheet._model.requests import Job, PackedFunction, Plan, Program
from callsheet._model.resources import Host, demand_of
from callsheet._model.service import Service
from callsheet._model.serving import no_calls
from callsheet._model.settings import Settings
from callsheet._model.tasks import Command, Description, Task, command_name, exec_argv, function_name
from callsheet.actors.submitter.counted import shortage
from callsheet.actors.submitter.placement import obstacle

READY_TEXT = "ready to serve"
"""What a simulated program writes, and so what stands in for any pattern `ready`."""
PORT_NUMBER = 8000
_USUAL_ITEMS = 3
_NOWHERE = Surroundings({}, {}, "/", (), "asyncio")
_NO_FUNCTION = PackedFunction((b"", b"", None, None), 0, 0, ())


class Part(NamedTuple):
    """Other parts are given by name."""

    job: Job
    """It gets its id when it is spawned."""
    after: tuple[str, ...]
    service: str | None
    parent: str | None
    items: int
    children: tuple[str, ...] = ()


@dataclass(frozen=True)
class Target(ServiceTarget):
    id: int = 0
    name: str = ""


def parts_of(
    tasks: Sequence[Description[Any]],
    hosts: Sequence[Host],
    resources: Mapping[str, int],
    calls: Mapping[str, str] | None,
    parents: Mapping[str, str] | None,
    items: Mapping[str, int] | None,
) -> dict[str, Part]:
    names = _names(tasks)
    calls, parents = _by_name("calls", calls, names), _by_name("parents", parents, names)
    items = _by_name("items", items, names)
    parts: dict[str, Part] = {}
    for task, name in zip(tasks, names, strict=True):
        earlier = dict(zip(parts, tasks, strict=False))
        service = _earlier("calls", calls[name], earlier) if name in calls else None
        parent = _earlier("parents", parents[name], earlier) if name in parents else None
        if service is None:
            plan = _plan(name, task, hosts, resources)
        else:
            plan = _plan_of_call(name, task, parts[service].job)
        # With files there is a step between the last exit and DONE, in which a cancel can arrive.
        has_files = plan.options.outputs or plan.options.inputs or plan.options.stdout or plan.options.stderr
        job = Job(
            0, name, plan, bytes(_size_of_arguments(task)), files=Files(f"/{name}") if has_files else None
        )
        after = [_earlier("after", each, earlier) for each in task.after]
        after += [_earlier(f'Task "{name}"', each, earlier) for each in _services_among_arguments(task)]
        parts[name] = Part(job, tuple(dict.fromkeys(after)), service, parent, _items(name, task, items))
        _check_dependencies(name, parts)
        if parent is not None:
            _adopt(name, parent, parts)
    return parts


def sharing_plans(parts: dict[str, Part], keeps_names: bool) -> dict[str, Part]:
    """Give like tasks one plan, as in a runtime, since the submitter sends those ahead together.

    The items of a map have no name among their options.
    """
    plans: list[Plan] = []
    shared = {}
    for name, part in parts.items():
        options = part.job.options if keeps_names else part.job.options._replace(name=None)
        plan = replace(part.job.plan, options=NO_OPTIONS if options == NO_OPTIONS else options)
        plans.append(next((each for each in plans if each == plan), plan))
        shared[name] = part._replace(job=part.job._replace(plan=plans[-1]))
    return shared


def _names(tasks: Sequence[Description[Any]]) -> list[str]:
    names: list[str] = []
    for task in tasks:
        runs = _runs(task)
        name = runs.name or (command_name(runs) if isinstance(runs, Command) else function_name(runs.fn))
        if name in names:
            if runs.name:
                raise ValueError(f"Two tasks are named {name!r}. A story needs to tell them apart.")
            name = f"{name}-{len(names) + 1}"
        names.append(name)
    return names


def _runs(task: Description[Any]) -> Description[Any]:
    return task._runs if isinstance(task, Service) else task


def _by_name(what: str, given: Mapping[str, Any] | None, names: list[str]) -> Mapping[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError(f"{what} must be a dict whose keys are the names of tasks, not {given!r}.")
    for name in given:
        if name not in names:
            raise ValueError(f"{what} names {name!r}, which is no task of the scenario: {', '.join(names)}.")
    return given


def _earlier(what: str, wanted: object, earlier: Mapping[str, Description[Any]]) -> str:
    for name, task in earlier.items():
        if wanted is task or wanted == name:
            return name
    raise ValueError(f"{what} names {wanted!r}, which is not an earlier task of the scenario.")


def _size_of_arguments(task: Description[Any]) -> int:
    return sum(len(each) for each in task.args if isinstance(each, bytes)) if isinstance(task, Task) else 0


def _services_among_arguments(task: Description[Any]) -> list[object]:
    runs = _runs(task)
    values = [*runs.args, *runs.kwargs.values()] if isinstance(runs, Task) else []
    opened: set[int] = set()
    for value in values:  # which grows
        if isinstance(value, list | tuple | set | dict) and id(value) not in opened:
            opened.add(id(value))
            values += value.values() if isinstance(value, dict) else value
    return [value for value in values if isinstance(value, Service)]


def _plan(name: str, task: Description[Any], hosts: Sequence[Host], resources: Mapping[str, int]) -> Plan:
    options, runs = task._options, _runs(task)
    _refuse_handle(name, task)
    demand = demand_of(options)
    if reason := obstacle(demand, hosts) or shortage(demand, resources):
        raise ValueError(f'Task "{name}" {reason}')
    spec = task._spec if isinstance(task, Service) else None
    if spec is not None and spec.pattern is not None:
        spec = spec._replace(pattern=re.compile(f"^{READY_TEXT}$"))
    if isinstance(runs, Command):
        return Plan(options, demand, _NOWHERE, None, Program(exec_argv(runs)), service=spec)
    return Plan(options, demand, _NOWHERE, _NO_FUNCTION, None, service=spec)


def _plan_of_call(name: str, task: Description[Any], service: Job) -> Plan:
    _refuse_handle(name, task)
    if not isinstance(task, Task):
        raise TypeError(f'"{name}" is a {type(task).__name__}, and only a Task can be a call.')
    if service.plan.service is None:
        raise TypeError(f'"{name}" is a call on "{service.name}", which is not a Service.')
    if service.plan.program is not None:
        raise no_calls(service.name)
    given = {key: value for key, value in task._given().items() if key != "after"}
    options = check_options("Task", given | {"on": Target(name=service.name)})
    return Plan(options._replace(ranks=service.options.ranks), (), _NOWHERE, _NO_FUNCTION, None)


def _refuse_handle(name: str, task: Description[Any]) -> None:
    if (on := task._options.on) is not None:
        raise ValueError(
            f'Task "{name}" is a call on a real service. Leave out `on`, put the Service in the scenario, '
            f"and give calls={{{name!r}: {on.name!r}}}."
        )


def _items(name: str, task: Description[Any], given: Mapping[str, int]) -> int:
    if not isinstance(task, Task):
        if name in given:
            raise TypeError(f'"{name}" is a {type(task).__name__}, and only a Task can yield items.')
        return 0
    if name in given:
        return checks.whole(f"items[{name!r}]", given[name], 1)
    return _USUAL_ITEMS if isgeneratorfunction(task.fn) or isasyncgenfunction(task.fn) else 0


def _check_dependencies(name: str, parts: dict[str, Part]) -> None:
    for upstream in parts[name].after:
        if parts[upstream].parent != parts[name].parent:
            raise ValueError(
                f'Task "{name}" cannot depend on "{upstream}", since only its spawner has a handle for that. '
                "Give the two the same parent."
            )


def _adopt(name: str, parent: str, parts: dict[str, Part]) -> None:
    if parts[name].job.plan.service is not None:
        raise TypeError(f'"{parent}" cannot spawn "{name}", since only the application spawns a Service.')
    if parts[parent].job.plan.program is not None:
        raise TypeError(f'"{parent}" cannot spawn "{name}", since it is a program.')
    parts[parent] = parts[parent]._replace(children=(*parts[parent].children, name))
    root, depth = parent, 1
    while (above := parts[root].parent) is not None:
        root, depth = above, depth + 1
    if depth > (most := Settings().sub_task_depth):
        raise ValueError(f'Task "{name}" would be nested {depth} deep, and the limit is {most}.')
    service = parts[name].service
    if service is None or service == parts[root].service or service in parts[root].after:
        return
    # A task can reach a service only by an argument, which makes it wait until that is ready.
    order = list(parts)
    if order.index(service) >= order.index(root):
        raise ValueError(f'"{root}" needs "{service}" for the call "{name}". List that service before it.')
    parts[root] = parts[root]._replace(after=(*parts[root].after, service))
