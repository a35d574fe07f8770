"""Fitting a job's ranks onto hosts: all of them or none.

A job that got only some of its ranks would hold their cores while it waited for the rest. `place` is greedy
and books nothing. `obstacle` tries the same `place` on idle hosts, so `spawn` refuses just those jobs that
the submitter could never start.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from callsheet._model.gpus import is_mig, showing
from callsheet._model.memory import shown
from callsheet._model.options import FrozenEnv
from callsheet._model.resources import Demand, Host, Need, Slot, cores_of, gpus_of

_HOSTS_LISTED = 20
_WHOLE_GPU = 10**6  # shares are counted in whole parts, so that ten tenths fit and leave nothing over


class Vacancy:
    """The part of a host that is not booked."""

    __slots__ = ("cores", "cpus", "gpus", "host", "memory", "shared_gpus")

    def __init__(self, host: Host) -> None:
        self.host = host
        self.cores = host.cores
        """Negative while a task has taken back cores that it had lent, and the borrower still runs."""
        self.memory = host.memory
        self.cpus = set(host.cpus)
        self.gpus = set(host.gpus)
        self.shared_gpus: dict[str, int] = {}
        """The parts that are left of each GPU that has tenants with shares."""

    @property
    def has_gpus(self) -> bool:
        return bool(self.gpus) or any(self.shared_gpus.values())

    @property
    def is_idle(self) -> bool:
        host = self.host
        has_all_ids = (self.cpus, self.gpus) == (set(host.cpus), set(host.gpus))
        return has_all_ids and (self.cores, self.memory) == (host.cores, host.memory)

    def take(self, slot: Slot) -> None:
        self.cores -= slot.cores
        self.memory -= slot.memory
        if not (slot.cpus or slot.gpus):
            return
        self.cpus.difference_update(slot.cpus)
        self.gpus.difference_update(slot.gpus)
        if slot.gpu_share:
            (gpu,) = slot.gpus
            self.shared_gpus[gpu] = self.shared_gpus.get(gpu, _WHOLE_GPU) - _parts(slot.gpu_share)

    def give_back(self, slot: Slot) -> None:
        self.cores += slot.cores
        self.memory += slot.memory
        if not (slot.cpus or slot.gpus):
            return
        self.cpus.update(slot.cpus)
        if slot.gpu_share:
            (gpu,) = slot.gpus
            self.shared_gpus[gpu] += _parts(slot.gpu_share)
            if self.shared_gpus[gpu] < _WHOLE_GPU:
                return
            del self.shared_gpus[gpu]
        self.gpus.update(slot.gpus)

    def offer(self, need: Need, index: int, rank: int) -> Slot | None:
        """Return a slot for the need's `index`th rank, if there is room for it."""
        # A host without any cores is one that has been lost.
        if (need.cores and self.cores < need.cores) or not self.host.cores or self.memory < need.memory:
            return None
        gpu_count = need.gpus or 0
        # These are the rank's share of the ids that the task named. They are empty if it gave only counts.
        cpus = need.cpus[index * need.cores : (index + 1) * need.cores]
        gpus = need.gpu_ids[index * gpu_count : (index + 1) * gpu_count]
        if not (self.cpus.issuperset(cpus) and self.gpus.issuperset(gpus)):
            return None
        if need.gpu_share:
            # The fullest that has room, so that whole GPUs stay free for as long as possible.
            roomy = [(left, gpu) for gpu, left in self.shared_gpus.items() if left >= _parts(need.gpu_share)]
            gpus = tuple(gpu for _, gpu in sorted(roomy)[:1])
        if gpu_count and not gpus:
            gpus = tuple(gpu for gpu in self.host.gpus if gpu in self.gpus)[:gpu_count]
        if len(gpus) < gpu_count:
            return None
        return Slot(
            rank,
            self.host.name,
            need.cores,
            cpus,
            gpus,
            need.env,
            need.cwd,
            gpu_share=need.gpu_share,
            memory=need.memory,
        )


def _parts(share: float) -> int:
    return int(share * _WHOLE_GPU)


def fits_beside(demand: Demand, hosts: Sequence[Host], taken: Iterable[Slot]) -> bool:
    """Whether the demand could be met if nothing ran but the ranks in these slots."""
    vacancies = {host.name: Vacancy(host) for host in hosts}
    for slot in taken:
        vacancies[slot.host].take(slot)
    return place(demand, vacancies, vacancies) is not None


def place(
    demand: Demand, vacancies: Mapping[str, Vacancy], preferred: Iterable[str]
) -> tuple[Slot, ...] | None:
    """Return a slot per rank, or None. Ranks fill the `preferred` hosts in order. Nothing is booked."""
    groups = []
    first_rank = 0
    for need in demand:
        groups.append((need, first_rank))
        first_rank += need.ranks
    groups.sort(key=_hardest_first)

    # Each slot is taken for the moment, so that the next rank sees what is left. All are given back below.
    slots: list[Slot] = []
    try:
        for need, first_rank in groups:
            allowed = preferred if need.host is None else vacancies.keys() & {need.host}
            placed = 0
            for name in allowed:
                vacancy = vacancies[name]
                while placed < need.ranks and (slot := vacancy.offer(need, placed, first_rank + placed)):
                    vacancy.take(slot)
                    slots.append(slot)
                    placed += 1
                if placed == need.ranks:
                    break
            else:
                return None
    finally:
        for slot in slots:
            vacancies[slot.host].give_back(slot)
    slots.sort(key=lambda slot: slot.rank)
    return _with_local_details(slots, demand, vacancies)


def _hardest_first(group: tuple[Need, int]) -> tuple[bool, bool, float, int]:
    """Order the groups so that one which could go anywhere does not take another's only place."""
    need, _ = group
    any_host = need.host is None
    any_ids = not (need.cpus or need.gpu_ids)
    return any_host, any_ids, -(need.gpu_share or need.gpus or 0), -need.cores


def _with_local_details(
    slots: list[Slot], demand: Demand, vacancies: Mapping[str, Vacancy]
) -> tuple[Slot, ...]:
    """Give each rank its number among the job's ranks on its host, and let it see all their GPUs.

    A script that was written for torchrun picks `cuda:LOCAL_RANK`, which is right only if each rank sees the
    GPUs of all the local ranks, in rank order.
    """
    uses_gpus = any(need.gpus is not None for need in demand)
    if len(slots) == 1 and not uses_gpus:
        return tuple(slots)
    local_sizes = Counter(slot.host for slot in slots)
    local_gpus: dict[str, list[str]] = {}
    for slot in slots:
        local_gpus.setdefault(slot.host, []).extend(slot.gpus)
    next_local_rank: Counter[str] = Counter()
    completed = []
    for slot in slots:
        env = slot.env
        if uses_gpus:
            visible: Sequence[str] = local_gpus[slot.host]
            if any(map(is_mig, visible)) or len(set(visible)) < len(visible):
                # A process uses the first MIG instance that it sees, so all ranks would crowd onto one.
                # And where ranks share a GPU, CUDA would refuse a list that names it twice.
                visible = slot.gpus
            gpu_env = showing(visible, vacancies[slot.host].host.gpu_variables)
            env = FrozenEnv({**gpu_env, **(env or {})})
        local_rank = next_local_rank[slot.host]
        next_local_rank[slot.host] += 1
        completed.append(slot._replace(env=env, local_rank=local_rank, local_size=local_sizes[slot.host]))
    return tuple(completed)


def obstacle(
    demand: Demand, hosts: Sequence[Host], typed_memory: str | None = None, *, are_planned: bool = False
) -> str | None:
    """Say why the demand could not be met even if every host were idle, and what to do about it.

    The text continues a sentence that begins with the task's name. None means that the demand can be met.
    Hosts that `are_planned` have made-up names, and asking for larger ones is better than oversubscribing.
    """
    by_name = {host.name: host for host in hosts}
    for need in demand:
        if need.host is not None and need.host not in by_name:
            known = f"The hosts are: {_listed(list(by_name))}." if hosts else "No host has joined yet."
            return f"is pinned to the unknown host {need.host!r}. {known}"
        allowed = hosts if need.host is None else [by_name[need.host]]
        if reason := _unknown_id(need, allowed):
            return reason
    pins = {need.host for need in demand}
    usable = hosts if None in pins else [host for host in hosts if host.name in pins]
    owner = "this runtime" if len(usable) == len(hosts) else "its host"
    if reason := _shortage(demand, usable, owner, are_planned):
        return reason
    if reason := _memory_shortage(demand, usable, owner, typed_memory, are_planned):
        return reason
    vacancies = {host.name: Vacancy(host) for host in hosts}
    if place(demand, vacancies, vacancies) is not None:
        return None
    sizes = [_with_size(host, any(need.memory for need in demand)) for host in usable]
    return (
        f"has ranks that do not fit on the hosts: {_listed(sizes)}. A rank cannot span hosts, and no id can "
        "be used twice. Ask for less per rank, give each its own ids, or pin fewer ranks to one host."
    )


def _with_size(host: Host, with_memory: bool) -> str:
    memory = f", {shown(host.memory)}" if with_memory else ""
    return f"{host.name} ({_count(host.cores, 'core')}, {_count(len(host.gpus), 'GPU')}{memory})"


def _memory_shortage(
    demand: Demand, hosts: Sequence[Host], owner: str, typed: str | None, are_planned: bool
) -> str | None:
    each, ranks = demand[0].memory, sum(need.ranks for need in demand)
    largest, in_all = max(host.memory for host in hosts), sum(host.memory for host in hosts)
    asked = f"needs {typed or shown(each)} of memory"
    if each and not largest:
        cure = "Leave `memory` out, or say how much with Runtime(memory=...) (not in an Executor)."
        return f"{asked}, but it is not known how much {owner} has. {cure}"
    if each > largest:
        has = f"{owner} has" if len(hosts) == 1 else "the largest host has"
        other_cure = "" if are_planned else ", or oversubscribe with Runtime(memory=...) (not in an Executor)"
        return f"{asked}, but {has} {shown(largest)}. Ask for less{other_cure}."
    if each * ranks > in_all:
        return f"{asked} for each of {ranks} ranks, but {owner} has {shown(in_all)}. Ask for less."
    return None


def _unknown_id(need: Need, hosts: Sequence[Host]) -> str | None:
    for cpu in need.cpus:
        if not any(cpu in host.cpus for host in hosts):
            there = ", ".join(map(str, hosts[0].cpus))
            return f"asks for CPU {cpu}, outside the allocation. Host {hosts[0].name} has CPUs {there}."
    for gpu in need.gpu_ids:
        if not any(gpu in host.gpus for host in hosts):
            return f"asks for GPU {gpu}, outside the allocation. {gpus_of(hosts[0])}"
    return None


def _shortage(demand: Demand, hosts: Sequence[Host], owner: str, are_planned: bool) -> str | None:
    ranks = sum(need.ranks for need in demand)
    cores = cores_of(demand)
    parts = sum(need.ranks * _parts(need.gpu_share or need.gpus or 0) for need in demand)
    gpus = -(-parts // _WHOLE_GPU)  # rounded up
    has_cores = sum(host.cores for host in hosts)
    has_gpus = sum(len(host.gpus) for host in hosts)
    if gpus > has_gpus:
        which = "" if are_planned else f" {gpus_of(hosts[0])}"
        return f"needs {_count(gpus, 'GPU')}, but {owner} has {has_gpus}.{which} Ask for fewer."
    if cores > has_cores:
        split = f" ({ranks} ranks of {demand[0].cores})" if len(demand) == 1 and ranks > 1 else ""
        too_many = "ranks"
        if max(need.cores for need in demand) > max(host.cores for host in hosts):
            too_many = "ranks and cores" if ranks > has_cores else "cores"
        cure = f"Use fewer {too_many}"
        if not are_planned:
            enough = _cores_per_host(demand, len(hosts))
            cure += f", or oversubscribe with Runtime(cores={enough}) or a larger Executor(max_workers=...)"
        return f"needs {cores} cores{split}, but {owner} has {has_cores}. {cure}."
    return None


def _cores_per_host(demand: Demand, hosts: int) -> int:
    """Return a number that is enough. An even share may not be, since a rank cannot span hosts."""
    pinned: Counter[str] = Counter()
    spread = 0
    for need in demand:
        if need.host is None:
            spread += -(-need.ranks // hosts) * need.cores  # rounded up
        else:
            pinned[need.host] += need.ranks * need.cores
    return spread + max(pinned.values(), default=0)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _listed(names: list[str]) -> str:
    shown = ", ".join(names[:_HOSTS_LISTED])
    more = len(names) - _HOSTS_LISTED
    return f"{shown} and {more} more" if more > 0 else shown
