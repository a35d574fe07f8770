"""From a RHAPSODY or asyncflow task's dictionary to a `Task` or `Command`.

The aim is that a task which was written for their own backends does the same here, or is refused with the
reason. No key is ignored. Two things take most of the work: shell commands, whose quoting has been lost by
the time that a backend sees them, and Dragon's process templates, which place ranks in other terms than ours.
"""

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
# A whole word that a shell would take for a pipe, a separator or a redirection.
_OPERATOR = re.compile(r"\|\|?|&&?|;|\d?(<|>>?|>&\d)|&>|\d?>>?[/.\w-]+")
_SCRIPT_FLAG = re.compile(r"-[a-zA-Z]{0,2}c")  # as in `python -c` or `bash -lc`
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
# A word that cannot have been written bare: it is empty, or has a space, a quote, a backslash or a call.
_WAS_QUOTED = re.compile(r"""^$|[\s'"\\]|\w\(.*\)""")
_VARIABLE = re.compile(r"\$([A-Za-z_]\w*|\{[A-Za-z_]\w*\})", re.ASCII)


def describe(task: Mapping[str, Any], hosts: Sequence[Host], mpi: bool) -> Description[Any]:
    """Translate a task, or raise if it cannot be honoured. `mpi` is the default for `process_templates`."""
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
    from_asyncflow = "is_service" in task  # which RHAPSODY never sets
    if from_asyncflow and shell is not False:
        return Command(_asyncflow_line([executable, *arguments]), shell=True, **options)
    if not use_shell:
        return Command([executable, *arguments], **options)
    # Other backends hand these to a shell, so as text they would silently do something else.
    for argument in arguments:
        if _OPERATOR.fullmatch(argument):
            raise ValueError(
                f"The argument {argument!r} looks like shell syntax, but arguments stay text. To use a "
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
            # With its name inside the quotes, it would be an assignment no longer.
            line.append(assignment.group() + _requoted(word[assignment.end() :]))
        else:
            line.append(_requoted(word))
    return " ".join(line)


def _requoted(word: str) -> str:
    if not _WAS_QUOTED.search(word):
        return word
    # Whether the quotes were double is not known. So `$NAME` becomes `${NAME-\$NAME}`, which expands a
    # variable that is set, and leaves one that is not, such as awk's `$NF`, as it was written.
    pieces = []
    for index, piece in enumerate(_VARIABLE.split(word)):
        is_variable = index % 2 == 1  # `split` gives text and names in turn
        if is_variable:
            name = piece.strip("{}")
            pieces.append(f'"${{{name}-\\${name}}}"')
        else:
            pieces.append(shlex.quote(piece))
    return "".join(pieces)


def _mapping(name: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dictionary, not {value!r}.")
    return value


def _apply_templates(options: dict[str, Any], hosts: Sequence[Host], mpi: bool) -> None:
    """Replace `process_template` or `process_templates` in `options` by the options that mean the same."""
    shapes = [name for name in ("process_template", "process_templates", "ranks") if name in options]
    if len(shapes) > 1:
        raise ValueError(f"{' and '.join(shapes)} each say what processes to run. Give only one.")
    if "process_template" in options:
        # Its settings become the task's own. With `ranks`, the value would be a list.
        (process,) = _ranks(1, options.pop("process_template"), hosts)
        for name in ("host", "cores", "gpus", "cwd"):
            if (value := getattr(process, name)) is not None:
                options[name] = value
        if process.env:
            options["env"] = {**_mapping("env", options.get("env", {})), **process.env}
    elif "process_templates" in options:
        pairs = options.pop("process_templates")
        if not pairs or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            raise ValueError(f"process_templates must be a list such as [(2, {{}})], not {pairs!r}.")
        groups = [group for count, template in pairs for group in _ranks(count, template, hosts)]
        options["ranks"] = _sharing_gpus(groups, hosts)
        options.setdefault("mpi", mpi)


def _ranks(count: int, template: object, hosts: Sequence[Host]) -> list[Ranks]:
    """Return the groups for `count` processes of one template: one, unless they are dealt over the hosts."""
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
    can_spread = host is None and count > 1 and len(hosts) > 1
    if can_spread and policy.distribution.name == "ROUNDROBIN":
        groups = [replace(group, count=1, host=names[rank % len(names)]) for rank in range(count)]
    else:
        groups = [group]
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
    gpus = [host.gpus[position] for position in positions]
    # These ids are one host's. Ranks that share them must all be there, and so must a single rank if the
    # other hosts call their GPUs something else.
    may_go_anywhere = group.count == 1 and all(each.gpus == host.gpus for each in candidates)
    return replace(group, host=group.host if may_go_anywhere else host.name, gpus=gpus)


def _sharing_gpus(groups: list[Ranks], hosts: Sequence[Host]) -> list[Ranks]:
    """Under Dragon each rank sees just the GPUs of its policy, and may share them with the job's others.

    callsheet books a GPU only once. So each GPU is booked for just one of the ranks that use it, and `env`
    shows every rank all the GPUs of its policy.
    """
    by_name = {host.name: host for host in hosts}
    booked: set[tuple[str, int | str]] = set()
    ranks = []
    for group in groups:
        if not isinstance(group.gpus, tuple):
            ranks.append(group)
            continue
        host = by_name[group.host] if group.host else hosts[0]
        env = {**showing(group.gpus, host.gpu_variables), **(group.env or {})}
        if group.host or len(hosts) == 1:
            unbooked = [gpu for gpu in group.gpus if (host.name, gpu) not in booked]
            booked.update((host.name, gpu) for gpu in unbooked)
        else:
            unbooked = list(group.gpus)  # it is one rank, which may land anywhere and so books its own
        cpus = group.cores if isinstance(group.cores, tuple) else ()
        cpus_per_rank, spare = divmod(len(cpus), group.count)
        if spare:
            raise ValueError(f"cpu_affinity={list(cpus)} cannot be split evenly over {group.count} ranks.")
        for rank in range(group.count):
            own_cpus = cpus[rank * cpus_per_rank : (rank + 1) * cpus_per_rank]
            own_gpus = unbooked[rank :: group.count]
            ranks.append(replace(group, count=1, cores=own_cpus or None, gpus=own_gpus, env=env))
    return ranks


def _host(policy: Any, hosts: Sequence[str]) -> str | None:
    """Return the host that a policy names, whatever its `placement` says; None if it names none."""
    placement = policy.placement.name
    name = policy.host_name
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
