"""What is free on some hosts, and whether a demand fits there, worked out afresh for each question."""

from collections.abc import Container, Iterable
from dataclasses import dataclass

from callsheet._model.resources import Demand, Host, Need, Slot

_ROUNDING = 1e-6


@dataclass(slots=True)
class _Free:
    cores: int
    memory: int
    cpus: set[int]
    gpus: dict[str, float]
    """The share that is left of each."""

    def copy(self) -> "_Free":
        return _Free(self.cores, self.memory, set(self.cpus), dict(self.gpus))

    def take(self, slot: Slot) -> None:
        self.cores -= slot.cores
        self.memory -= slot.memory
        self.cpus -= set(slot.cpus)
        for gpu in slot.gpus:
            self.gpus[gpu] -= slot.gpu_share or 1

    def slot_for(self, need: Need, index: int) -> Slot | None:
        count = need.gpus or 0
        cpus = need.cpus[index * need.cores :][: need.cores]
        roomy = [gpu for gpu, left in self.gpus.items() if left >= (need.gpu_share or 1) - _ROUNDING]
        gpus = need.gpu_ids[index * count :][:count] or sorted(roomy, key=self.gpus.__getitem__)[:count]
        has_gpus = len(gpus) == count and set(gpus) <= set(roomy)
        if (
            has_gpus
            and (not need.cores or need.cores <= self.cores)
            and need.memory <= self.memory
            and set(cpus) <= self.cpus
        ):
            return Slot(0, "", need.cores, cpus, tuple(gpus), gpu_share=need.gpu_share, memory=need.memory)
        return None


class Room:
    def __init__(self, hosts: Iterable[Host], taken: Iterable[Slot] = ()) -> None:
        self.free = {h.name: _Free(h.cores, h.memory, set(h.cpus), dict.fromkeys(h.gpus, 1.0)) for h in hosts}
        for slot in taken:
            if slot.host in self.free:
                self.free[slot.host].take(slot)

    def fits(self, demand: Demand, closed: Container[str] = ()) -> bool:
        """Unlike ranks might fit in some other order, though this says no."""
        free = {name: each.copy() for name, each in self.free.items() if name not in closed}
        for need in sorted(demand, key=_choosiest_first):
            placed = 0
            for name, each in free.items():
                while (
                    need.host in (None, name)
                    and placed < need.ranks
                    and (slot := each.slot_for(need, placed))
                ):
                    each.take(slot)
                    placed += 1
            if placed < need.ranks:
                return False
        return True

    def may_fit(self, demand: Demand, closed: Container[str] = ()) -> bool:
        """False only if no order could fit it."""
        if len(demand) == 1 or all(need.host for need in demand):
            return self.fits(demand, closed)
        cores = sum(max(each.cores, 0) for name, each in self.free.items() if name not in closed)
        has_cores = sum(need.ranks * need.cores for need in demand) <= cores
        return has_cores and all(self.fits((need,), closed) for need in demand)


def _choosiest_first(need: Need) -> tuple[bool, bool, float, int]:
    return (
        need.host is None,
        not (need.cpus or need.gpu_ids),
        -(need.gpu_share or need.gpus or 0),
        -need.cores,
    )


def without_cores(slots: Iterable[Slot]) -> list[Slot]:
    return [slot._replace(cores=0) for slot in slots]
