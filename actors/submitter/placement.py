"""Fitting a job's ranks onto hosts: all of them or none."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from callsheet._model.gpus import is_mig, showing
from callsheet._model.options import FrozenEnv
from callsheet._model.resources import Demand, Host, Need, Slot, gpus_of

_HOSTS_LISTED = 20


class Vacancy:
    """The part of a host that is not booked."""

    __slots__ = ("cores", "cpus", "gpus", "host")

    def __init__(self, host: Host) -> None:
        self.host = host
        self.cores = host.cores
        self.cpus = set(host.cpus)
        self.gpus = set(host.gpus)

    def take(self, slot: Slot) -> None:
        self.cores -= slot.cores
        self.cpus.difference_update(slot.cpus)
        self.gpus.difference_update(slot.gpus)

    def give_back(self, slot: Slot) -> None:
        self.cores += slot.cores
        self.cpus.update(slot.cpus)
        self.gpus.update(slot.gpus)

    def offer(self, need: Need, index: int, rank: int) -> Slot | None:
        """Return a slot for the need's `index`th rank, if there is room for it."""
        count = need.gpus or 0
        cpus = need.cpus[index * need.cores : (index + 1) * need.cores]
        gpus = need.gpu_ids[index * count : (index + 1) * count]
        if count and not gpus:
            gpus = tuple(gpu for gpu in self.host.gpus if gpu in self.gpus)[:count]
        if self.cores < need.cores or len(gpus) < count:
            return None
        if not (self.cpus.issuperset(cpus) and self.gpus.issuperset(gpus)):
            return None
        return Slot(rank, self.host.name, need.cores, cpus, gpus, need.env, need.cwd)


def place(
    demand: Demand, vacancies: Mapping[str, Vacancy], preferred: Iterable[str]
) -> tuple[Slot, ...] | None:
    """Return a slot per rank, or None. Ranks fill the `preferred` hosts in order. Nothing is booked."""
    firsts = [0]
    for need in demand:
        firsts.append(firsts[-1] + need.ranks)
    slots: list[Slot] = []
    try:
        # The choosiest go first, so that the easy ones do not take their only place.
        for need, first in sorted(zip(demand, firsts, strict=False), key=lambda pair: _ease(pair[0])):
            index = 0
            for name in preferred if need.host is None else vacancies.keys() & {need.host}:
                while index < need.ranks and (slot := vacancies[name].offer(need, index, first + index)):
                    vacancies[name].take(slot)
                    slots.append(slot)
                    index += 1
                if index == need.ranks:
                    break
            else:
                return None
    finally:
        for slot in slots:
            vacancies[slot.host].give_back(slot)
    return _introduce(sorted(slots, key=lambda slot: slot.rank), demand, vacancies)


def _ease(need: Need) -> tuple[bool, bool, int, int]:
    return need.host is None, not (need.cpus or need.gpu_ids), -(need.gpus or 0), -need.cores


def _introduce(slots: list[Slot], demand: Demand, vacancies: Mapping[str, Vacancy]) -> tuple[Slot, ...]:
    """Tell each rank about its job's other ranks, and their GPUs, on its host."""
    uses_gpus = any(need.gpus is not None for need in demand)
    if len(slots) == 1 and not uses_gpus:
        return tuple(slots)
    sizes = Counter(slot.host for slot in slots)
    visible: dict[str, list[str]] = {}
    for slot in slots:
        visible.setdefault(slot.host, []).extend(slot.gpus)
    seen: Counter[str] = Counter()
    introduced = []
    for slot in slots:
        env = slot.env
        if uses_gpus:
            # A process uses the first MIG instance that it sees, so all ranks would crowd onto one.
            seen_gpus = slot.gpus if any(map(is_mig, visible[slot.host])) else visible[slot.host]
            env = FrozenEnv({**showing(seen_gpus, vacancies[slot.host].host.gpu_variables), **(env or {})})
        introduced.append(slot._replace(env=env, local_rank=seen[slot.host], local_size=sizes[slot.host]))
        seen[slot.host] += 1
    return tuple(introduced)


def obstacle(demand: Demand, hosts: Sequence[Host]) -> str | None:
    """Say why the demand could not be met even if every host were idle, and what to do about it."""
    by_name = {host.name: host for host in hosts}
    for need in demand:
        if need.host is not None and need.host not in by_name:
            return f"is pinned to the unknown host {need.host!r}. The hosts are: {_listed(list(by_name))}."
        if reason := _unknown_id(need, hosts if need.host is None else [by_name[need.host]]):
            return reason
    pins = {need.host for need in demand}
    usable = hosts if None in pins else [host for host in hosts if host.name in pins]
    if reason := _shortage(demand, usable, "this runtime" if len(usable) == len(hosts) else "its host"):
        return reason
    vacancies = {host.name: Vacancy(host) for host in hosts}
    if place(demand, vacancies, vacancies) is not None:
        return None
    sizes = [
        f"{host.name} ({_count(host.cores, 'core')}, {_count(len(host.gpus), 'GPU')})" for host in usable
    ]
    return (
        f"has ranks that do not fit on the hosts: {_listed(sizes)}. A rank cannot span hosts, and no id can "
        "be used twice. Ask for less per rank, or pin fewer ranks to one host."
    )


def _unknown_id(need: Need, hosts: Sequence[Host]) -> str | None:
    for cpu in need.cpus:
        if not any(cpu in host.cpus for host in hosts):
            there = ", ".join(map(str, hosts[0].cpus))
            return f"asks for CPU {cpu}, outside the allocation. Host {hosts[0].name} has CPUs {there}."
    for gpu in need.gpu_ids:
        if not any(gpu in host.gpus for host in hosts):
            return f"asks for GPU {gpu}, outside the allocation. {gpus_of(hosts[0])}"
    return None


def _shortage(demand: Demand, hosts: Sequence[Host], owner: str) -> str | None:
    ranks = sum(need.ranks for need in demand)
    cores, has_cores = sum(need.ranks * need.cores for need in demand), sum(host.cores for host in hosts)
    gpus = sum(need.ranks * (need.gpus or 0) for need in demand)
    if gpus > (has_gpus := sum(len(host.gpus) for host in hosts)):
        return f"needs {_count(gpus, 'GPU')}, but {owner} has {has_gpus}. {gpus_of(hosts[0])} Ask for fewer."
    if cores > has_cores:
        split = f" ({ranks} ranks of {demand[0].cores})" if len(demand) == 1 and ranks > 1 else ""
        return (
            f"needs {cores} cores{split}, but {owner} has {has_cores}. "
            f"Use fewer {'ranks' if ranks > 1 else 'cores'}, "
            f"or oversubscribe with Runtime(cores={-(-cores // len(hosts))})."
        )
    return None


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _listed(names: list[str]) -> str:
    more = len(names) - _HOSTS_LISTED
    return ", ".join(names[:_HOSTS_LISTED]) + (f" and {more} more" if more > 0 else "")
