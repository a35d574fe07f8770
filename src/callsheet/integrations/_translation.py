"""From a RHAPSODY or asyncflow task's dictionary to a `Task` or `Command`."""

import re
import shlex
import socket
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any

from callsheet._model import checks
from callsheet._model.gpus import showing
from callsheet._model.options import Options, Ranks
from callsheet._model.resources import Host, gpus_of
from callsheet._model.tasks import Command, Description, Task

_SETTINGS = ("shell", "process_template", "process_templates", *Options._fields)
_TEMPLATE_KEYS = ("cwd", "env", "policy", "stdout", "stderr")
_OPERATOR = re.compile(r"\|\|?|&&?|;|\d?(<|>>?|>&\d)|&>|\d?>>?[/.\w-]+")
_SCRIPT_FLAG = re.compile(r"-[a-zA-Z]{0,2}c")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_WAS_QUOTED = re.compile(r"""^$|[\s'"\\]|\w\(.*\)""")
_VARIABLE = re.compile(r"\$([A-Za-z_]\w*|\{[A-Za-z_]\w*\})", re.ASCII)


def describe(task: Mapping[str, Any], hosts: Sequence[Host], mpi: bool) -> Description[Any]:
    """Raise for whatever cannot be honoured. `mpi` is the default for `process_templates`."""
    if task.get("prompt") is not None:
        raise NotImplementedError("callsheet runs functions and executables. Route prompts to an AI backend.")
    given = _mapping("task_backend_specific_kwargs", task.get("task_backend_specific_kwargs") or {})
    checks.known("task_backend_specific_kwargs", given, _SETTINGS)
    options = {name: value for name, value in given.items() if value is not None}
    options.setdefault("name", str(task.get("name") or task["uid"]))
    shell = options.pop("shell", None)
    _apply_templates(options, hosts, mpi)
    if (function := task.get("function")) is not None:
        if shell:
            raise ValueError("'shell' is for executables, and this task is a function. Leave it out.")
        return Task(function, task.get("args") or (), task.get("kwargs"), **options)
    if task.get("executable") is None:
        raise ValueError("The task has neither a 'function' nor an 'executable'.")
    return _command(task, shell, options)


def _command(task: Mapping[str, Any], shell: object, options: dict[str, Any]) -> Description[Any]:
    given = task.get("arguments") or ()
    if isinstance(given, str | bytes):
        raise TypeError(f"'arguments' must be a list, such as ['-l'], not the string {given!r}.")
    executable = checks.word("executable", task["executable"])
    arguments = [checks.word(f"arguments[{index}]", each) for index, each in enumerate(given)]
    use_shell = shell is not None and checks.flag("shell", shell)
    if "is_service" in task and shell is not False:  # which only asyncflow sets
        return Command(_asyncflow_line([executable, *arguments]), shell=True, **options)
    if not use_shell:
        return Command([executable, *arguments], **options)
    # Other backends hand these to a shell, so as text they would silently do something else.
    for operator in filter(_OPERATOR.fullmatch, arguments):
        raise ValueError(
            f"The argument {operator!r} looks like shell syntax, but arguments stay text. To use a "
            "shell, run sh -c with the whole line as one argument. For text, set 'shell': False."
        )
    return Command(" ".join([executable, *map(shlex.quote, arguments)]), shell=True, **options)


def _asyncflow_line(words: list[str]) -> str:
    """Join the words that asyncflow has split a command into, for a shell, as its own backend does.

    That backend loses the user's quotes. Here a word that must have been quoted stays one word.
    """
    line = []
    for before, word in pairwise(["", *words]):
        if _SCRIPT_FLAG.fullmatch(before) and _WAS_QUOTED.search(word):
            line.append(shlex.quote(word))  # for another interpreter to read
        elif assignment := _ASSIGNMENT.match(word):
            line.append(assignment[0] + _requoted(word[assignment.end() :]))
        else:
            line.append(_requoted(word))
    return " ".join(line)


def _requoted(word: str) -> str:
    if not _WAS_QUOTED.search(word):
        return word
    # Whether the quotes were double is not known. A variable that is set is expanded, and `$NF` is kept.
    pieces = _VARIABLE.split(word)
    for at in range(1, len(pieces), 2):
        pieces[at] = '"${{{0}-\\${0}}}"'.format(pieces[at].strip("{}"))
    pieces[::2] = map(shlex.quote, pieces[::2])
    return "".join(pieces)


def _mapping(name: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dictionary, not {value!r}.")
    return value


def _apply_templates(options: dict[str, Any], hosts: Sequence[Host], mpi: bool) -> None:
    shapes = [name for name in ("process_template", "process_templates", "ranks") if name in options]
    if len(shapes) > 1:
        raise ValueError(f"{' and '.join(shapes)} each say what processes to run. Give only one.")
    if "process_template" in options:
        (one,) = _ranks(1, options.pop("process_template"), hosts)
        for name in ("host", "cores", "gpus", "cwd"):
            if (value := getattr(one, name)) is not None:
                options[name] = value
        if one.env:
            options["env"] = {**_mapping("env", options.get("env", {})), **one.env}
    elif "process_templates" in options:
        pairs = options.pop("process_templates")
        if not pairs or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            raise ValueError(f"process_templates must be a list such as [(2, {{}})], not {pairs!r}.")
        groups = [group for count, template in pairs for group in _ranks(count, template, hosts)]
        options["ranks"] = _sharing_gpus(groups, hosts)
        options.setdefault("mpi", mpi)


def _ranks(count: int, template: object, hosts: Sequence[Host]) -> list[Ranks]:
    template = _mapping("A process template", template)
    checks.known("A process template", template, _TEMPLATE_KEYS)
    for stream in ("stdout", "stderr"):
        if template.get(stream) not in (None, subprocess.PIPE):
            raise ValueError(f"A template's {stream!r} can only be PIPE. For files, use capture_stdio=True.")
    group = Ranks(count, cwd=template.get("cwd"), env=template.get("env"))
    if (policy := template.get("policy")) is None:
        return [group]
    if not hasattr(policy, "gpu_affinity"):
        raise TypeError(f"'policy' must be a Dragon Policy, not {policy!r}.")
    if policy.gpu_env_str:
        raise ValueError("Policy.gpu_env_str cannot be honoured: each host sets its own GPUs' variable.")
    names = [host.name for host in hosts]
    host = _host(policy, names)
    group = replace(group, host=host, cores=policy.cpu_affinity or None)
    if host is not None or count == 1 or len(hosts) == 1 or policy.distribution.name != "ROUNDROBIN":
        groups = [group]
    else:
        groups = [replace(group, count=1, host=names[rank % len(names)]) for rank in range(count)]
    return [_with_gpus(each, policy.gpu_affinity, hosts) for each in groups]


def _with_gpus(group: Ranks, positions: Sequence[int], hosts: Sequence[Host]) -> Ranks:
    """Dragon's `gpu_affinity` counts the GPUs that a node shows, whatever the allocation calls them."""
    candidates = [host for host in hosts if group.host in (None, host.name)]
    if not positions or not candidates:  # an unknown host is refused later, with the hosts' names
        return group
    host = max(candidates, key=lambda each: len(each.gpus))
    for position in positions:
        if position not in range(len(host.gpus)):
            raise ValueError(f"gpu_affinity has {position!r}, but it counts GPUs from 0. {gpus_of(host)}")
    alike = group.count == 1 and all(each.gpus == host.gpus for each in candidates)
    return replace(group, host=group.host if alike else host.name, gpus=[host.gpus[at] for at in positions])


def _sharing_gpus(groups: list[Ranks], hosts: Sequence[Host]) -> list[Ranks]:
    """Under Dragon each rank sees just the GPUs of its policy, and may share them with the job's others."""
    by_name = {host.name: host for host in hosts}
    booked: set[tuple[str, int | str]] = set()
    ranks = []
    for group in groups:
        if not isinstance(group.gpus, tuple):
            ranks.append(group)
            continue
        host = by_name[group.host] if group.host else hosts[0]
        env = {**showing(group.gpus, host.gpu_variables), **(group.env or {})}
        new = [gpu for gpu in group.gpus if (host.name, gpu) not in booked]
        if group.host or len(hosts) == 1:  # else it is one rank, which may land anywhere and books its own
            booked.update((host.name, gpu) for gpu in new)
        else:
            new = list(group.gpus)
        cpus = group.cores if isinstance(group.cores, tuple) else ()
        each, spare = divmod(len(cpus), group.count)
        if spare:
            raise ValueError(f"cpu_affinity={list(cpus)} cannot be split evenly over {group.count} ranks.")
        for rank in range(group.count):
            share = cpus[rank * each : (rank + 1) * each]
            ranks.append(replace(group, count=1, cores=share or None, gpus=new[rank :: group.count], env=env))
    return ranks


def _host(policy: Any, hosts: Sequence[str]) -> str | None:
    placement, name = policy.placement.name, policy.host_name
    if placement == "HOST_ID" or (not name and policy.host_id != -1):
        name = _name_of_node(policy.host_id)
    elif placement == "HOST_NAME" and not name:
        raise ValueError(f"The policy has no host_name. The hosts are: {', '.join(hosts)}.")
    # Dragon on one node calls it "localhost", and the local backend by its name.
    if len(hosts) == 1 and name in ("localhost", socket.gethostname()):
        return hosts[0]
    return name or None


@cache  # each look-up is a round trip to Dragon's services
def _name_of_node(host_id: int) -> str:
    import dragon
    from dragon.native.machine import Node, System

    if not dragon.in_dragon():
        raise ValueError("Policy.host_id means nothing outside the dragon launcher. Use host_name.")
    if host_id not in (known := System().nodes):
        raise ValueError(f"There is no node with host_id {host_id}. The ids are: {known}.")
    return str(Node(host_id).hostname)
