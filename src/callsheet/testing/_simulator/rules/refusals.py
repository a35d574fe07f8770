"""A task is refused just when it could never run, with true figures and with advice that would help.

No story leads to a refusal, so a wrong one is an `AssertionError` and no `Violation`.
"""

import math
import re
from collections.abc import Mapping, Sequence

from callsheet._model.memory import shown
from callsheet._model.resources import Demand, Host
from callsheet.actors.submitter.counted import shortage
from callsheet.actors.submitter.placement import obstacle
from callsheet.testing._simulator.rules.room import Room

_HOSTS_LISTED = 20
_NOT_IN_AN_EXECUTOR = "(not in an Executor)"


def is_refused(demand: Demand, hosts: Sequence[Host], are_planned: bool = False) -> bool:
    refusal, room = obstacle(demand, hosts, are_planned=are_planned), Room(hosts)
    asked = f"{demand} on {hosts}: {refusal}"
    assert room.may_fit(demand) if refusal is None else not room.fits(demand), asked
    if refusal is None:
        return False
    advice = re.search(r"Runtime\(cores=(\d+)\)", refusal)
    assert refusal == _true_refusal(demand, hosts, are_planned, advice[1] if advice else ""), asked
    if advice:
        only_cores = tuple(need._replace(gpus=None, gpu_ids=(), cpus=(), memory=0) for need in demand)
        larger = [host._replace(cores=int(advice[1])) for host in hosts]
        assert Room(larger).may_fit(only_cores) and int(advice[1]) <= _cores(demand), asked
    return True


def is_short_of_resources(demand: Demand, totals: Mapping[str, int]) -> bool:
    expected = None
    for name, count in reversed(demand[0].resources):
        if name not in totals:
            has = f"only {', '.join(map(repr, totals))}" if totals else "none"
            expected = (
                f"needs the resource {name!r}, but this runtime has {has}. Say how many there are: "
                f"Runtime(resources={ {name: count} }) {_NOT_IN_AN_EXECUTOR}. Or leave it out."
            )
        elif count > totals[name]:
            expected = (
                f"needs {count} of the resource {name!r}, but this runtime has {totals[name]}. Ask for fewer."
            )
    assert (refusal := shortage(demand, totals)) == expected, f"{demand} with {totals}: {refusal}"
    return expected is not None


def _true_refusal(demand: Demand, hosts: Sequence[Host], are_planned: bool, cores_advised: str) -> str:
    if reason := _what_is_unknown(demand, hosts):
        return reason
    usable = [host for host in hosts if any(need.host in (None, host.name) for need in demand)]
    owner = "this runtime" if usable == list(hosts) else "its host"
    gpus = math.ceil(sum(need.ranks * (need.gpu_share or need.gpus or 0) for need in demand))
    if gpus > (has := sum(len(host.gpus) for host in usable)):
        which = "" if are_planned else f" {_gpus_of(usable[0])}"
        return f"needs {_counted(gpus, 'GPU')}, but {owner} has {has}.{which} Ask for fewer."
    if _cores(demand) > (has := sum(host.cores for host in usable)):
        ranks = sum(need.ranks for need in demand)
        split = f" ({ranks} ranks of {demand[0].cores})" * (len(demand) == 1 < ranks)
        is_too_wide = all(max(need.cores for need in demand) > host.cores for host in usable)
        fewer = " and ".join(["ranks"] * (ranks > has or not is_too_wide) + ["cores"] * is_too_wide)
        more = f", or oversubscribe with Runtime(cores={cores_advised}) or a larger Executor(max_workers=...)"
        cure = f"Use fewer {fewer}{'' if are_planned else more}."
        return f"needs {_cores(demand)} cores{split}, but {owner} has {has}. {cure}"
    return _lack_of_memory(demand, usable, owner, are_planned) or _does_not_fit(demand, usable)


def _what_is_unknown(demand: Demand, hosts: Sequence[Host]) -> str | None:
    for need in demand:
        allowed = [host for host in hosts if need.host in (None, host.name)]
        if not allowed:
            names = _listed([host.name for host in hosts])
            known = f"The hosts are: {names}." if hosts else "No host has joined yet."
            return f"is pinned to the unknown host {need.host!r}. {known}"
        for cpu in (cpu for cpu in need.cpus if all(cpu not in host.cpus for host in allowed)):
            there = f"Host {allowed[0].name} has CPUs {', '.join(map(str, allowed[0].cpus))}."
            return f"asks for CPU {cpu}, outside the allocation. {there}"
        for gpu in (gpu for gpu in need.gpu_ids if all(gpu not in host.gpus for host in allowed)):
            return f"asks for GPU {gpu}, outside the allocation. {_gpus_of(allowed[0])}"
    return None


def _lack_of_memory(demand: Demand, hosts: Sequence[Host], owner: str, are_planned: bool) -> str | None:
    each, ranks = demand[0].memory, sum(need.ranks for need in demand)
    sizes, needs = [host.memory for host in hosts], f"needs {shown(each)} of memory"
    setting = f"Runtime(memory=...) {_NOT_IN_AN_EXECUTOR}"
    if each and not any(sizes):
        cure = f"Leave `memory` out, or say how much with {setting}."
        return f"{needs}, but it is not known how much {owner} has. {cure}"
    if each > max(sizes):
        more = f", or oversubscribe with {setting}" * (not are_planned)
        who = owner if len(hosts) == 1 else "the largest host"
        return f"{needs}, but {who} has {shown(max(sizes))}. Ask for less{more}."
    if each * ranks > sum(sizes):
        return f"{needs} for each of {ranks} ranks, but {owner} has {shown(sum(sizes))}. Ask for less."
    return None


def _does_not_fit(demand: Demand, hosts: Sequence[Host]) -> str:
    def size_of(host: Host) -> str:
        sizes = [_counted(host.cores, "core"), _counted(len(host.gpus), "GPU"), shown(host.memory)]
        return f"{host.name} ({', '.join(sizes if demand[0].memory else sizes[:-1])})"

    return (
        f"has ranks that do not fit on the hosts: {_listed(list(map(size_of, hosts)))}. "
        "A rank cannot span hosts, and no id can be used twice. "
        "Ask for less per rank, give each its own ids, or pin fewer ranks to one host."
    )


def _cores(demand: Demand) -> int:
    return sum(need.ranks * need.cores for need in demand)


def _gpus_of(host: Host) -> str:
    return f"Host {host.name} has {'GPUs ' + ', '.join(host.gpus) if host.gpus else 'no GPUs'}."


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)


def _listed(names: list[str]) -> str:
    rest = names[_HOSTS_LISTED:]
    return ", ".join(names[:_HOSTS_LISTED]) + f" and {len(rest)} more" * bool(rest)
