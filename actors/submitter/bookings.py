"""The submitter's books: which cores and GPUs are taken, and which core queues have room.

A core queue is one booked core with a line of one-core tasks, which lets a worker go from one brief task to
the next without waiting for the application. No operation here looks at every host.
"""

from collections import OrderedDict
from collections.abc import Container, Iterable, Iterator, Sequence

from callsheet._model.requests import Launch
from callsheet._model.resources import Demand, Host, Slot
from callsheet.actors.submitter.placement import Vacancy, place

_DEMANDS_REMEMBERED = 8


class CoreQueue:
    __slots__ = ("host", "id", "listed", "progressed", "size", "slots", "stuck", "withdrawing")

    def __init__(self, core_queue_id: int, slots: tuple[Slot, ...]) -> None:
        self.id = core_queue_id
        self.slots = slots
        self.host = slots[0].host
        self.size = 0
        self.progressed = True  # since the last review
        self.stuck = False
        self.withdrawing = False
        self.listed = False  # among those that may have room


class Bookings:
    def __init__(self, hosts: Sequence[Host]) -> None:
        self._hosts = {host.name: Vacancy(host) for host in hosts}
        self._up = dict(self._hosts)
        self._single = {host.name: (Slot(0, host.name),) for host in hosts}
        self.free: OrderedDict[str, Vacancy] = OrderedDict(self._hosts)
        """Hosts that are up and have a free core, least recently chosen first."""
        self.core_queues: dict[int, CoreQueue] = {}
        self.backed_up: dict[int, CoreQueue] = {}
        """Core queues with a task waiting behind another."""
        self.movable: dict[int, CoreQueue] = {}
        """Those of them with a task that another host could run."""
        self._core_queues_on: dict[str, dict[int, CoreQueue]] = {name: {} for name in self._hosts}
        self._freed: set[str] = set()  # hosts that got a core back while a core queue was backed up
        self._with_gpus = OrderedDict.fromkeys(host.name for host in hosts if host.gpus)  # up, one free
        self._down: set[str] = set()
        # For a demand that did not fit, the only hosts on which a rank of it may fit now.
        self._hopes: dict[Demand, OrderedDict[str, None]] = {}
        # Core queues that may have room, under their host and under None. `core_queue_with_room` weeds them.
        self._roomy: dict[str | None, OrderedDict[int, CoreQueue]] = {
            name: OrderedDict() for name in (None, *self._hosts)
        }
        self._last_core_queue = 0

    def set_up(self, name: str, up: bool) -> None:
        if up:
            self._up[name] = self._hosts[name]
            self._down.discard(name)
        else:
            self._down.add(name)
            self._up.pop(name, None)
        self._refile(name)

    def book(self, demand: Demand, reserved: set[str]) -> tuple[Slot, ...] | None:
        if not self.free or any(need.host in reserved for need in demand):
            return None
        if len(demand) == 1 and demand[0].host is None:
            slots = self._place_anywhere(demand, reserved)
        else:
            slots = place(demand, self._up, _Except(self.free, reserved))
        if slots is None and len(demand) > 1:
            # Whether unlike ranks fit depends on the hosts' order, and `spawn` checked this one.
            slots = place(demand, self._up, _Except(self._hosts, reserved | self._down))
        for slot in slots or ():
            self._take(slot)
        return slots

    def lacks_gpus(self, demand: Demand, reserved: set[str]) -> bool:
        """Whether the demand would wait for GPUs even if it had its cores."""
        only_gpus = tuple(need._replace(cores=0, cpus=()) for need in demand if need.gpus)
        return place(only_gpus, self._up, _Except(self._with_gpus, reserved)) is None

    def without(self, lost: Container[str], holding: Iterable[Launch]) -> dict[str, Host]:
        """Return the hosts as they would be when idle, but for those lost and what some launches hold."""
        left = {name: Vacancy(vacancy.host) for name, vacancy in self._hosts.items()}
        for slots in {launch.core_queue or -launch.attempt: launch.slots for launch in holding}.values():
            for slot in slots:
                left[slot.host].take(slot)
        return {
            name: Host(name, 0)
            if name in lost
            else Host(name, each.cores, tuple(each.cpus), tuple(g for g in each.host.gpus if g in each.gpus))
            for name, each in left.items()
        }

    def core_queues_to_relieve(self, reserved: set[str]) -> Iterator[CoreQueue]:
        """Yield core queues in which a task waits behind another, while a core that it could use is free."""
        freed, self._freed = self._freed, set()
        if not self.backed_up:
            return
        for name in sorted(freed):
            if name in self.free and name not in reserved:
                crowded = [
                    core_queue for core_queue in self._core_queues_on[name].values() if core_queue.size > 1
                ]
                yield from crowded[: self.free[name].cores]
        movable = iter(self.movable.values())
        idle = 0
        for name in _Except(self.free, reserved):
            idle += self.free[name].cores
            while idle > 0:
                if (core_queue := next(movable, None)) is None:
                    return
                idle -= core_queue.size - 1
                yield core_queue

    def release(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            self._hosts[slot.host].give_back(slot)
            self._refile(slot.host)

    def open_core_queue(self, pin: str | None, reserved: set[str]) -> CoreQueue | None:
        for name in self.free if pin is None else (pin,):
            if name not in reserved and name in self.free:
                break
        else:
            return None
        self._last_core_queue += 1
        core_queue = self.core_queues[self._last_core_queue] = CoreQueue(
            self._last_core_queue, self._single[name]
        )
        self._core_queues_on[name][core_queue.id] = core_queue
        self._take(core_queue.slots[0])
        self.note_room(core_queue)
        return core_queue

    def core_queue_with_room(self, pin: str | None, reserved: set[str], window: int) -> CoreQueue | None:
        roomy = self._roomy[pin]
        while roomy:
            core_queue = roomy[next(iter(roomy))]
            usable = core_queue.host in self._up and core_queue.host not in reserved
            if usable and core_queue.size < window and not (core_queue.stuck or core_queue.withdrawing):
                roomy.move_to_end(core_queue.id)
                return core_queue
            del roomy[core_queue.id]
            core_queue.listed = False
        return None

    def note_room(self, core_queue: CoreQueue) -> None:
        self._roomy[None][core_queue.id] = self._roomy[core_queue.host][core_queue.id] = core_queue
        core_queue.listed = True

    def leave_core_queue(self, core_queue: CoreQueue) -> None:
        core_queue.size -= 1
        if core_queue.size == 1:
            self.backed_up.pop(core_queue.id, None)
            self.movable.pop(core_queue.id, None)
        if core_queue.size:
            if not core_queue.listed:
                self.note_room(core_queue)
            return
        del self.core_queues[core_queue.id], self._core_queues_on[core_queue.host][core_queue.id]
        self._roomy[None].pop(core_queue.id, None)
        self._roomy[core_queue.host].pop(core_queue.id, None)
        self.release(core_queue.slots)

    def _place_anywhere(self, demand: Demand, reserved: set[str]) -> tuple[Slot, ...] | None:
        hopes = self._hopes.get(demand)
        slots = place(demand, self._up, _Except(self.free if hopes is None else hopes, reserved))
        if slots is None:
            need = demand[0]
            exact = need.cpus or need.gpu_ids  # then each rank needs something else
            if hopes is None and len(self._hopes) >= _DEMANDS_REMEMBERED:
                self._hopes.clear()
            self._hopes[demand] = OrderedDict.fromkeys(
                name
                for name in (self.free if hopes is None else hopes)
                if exact or self._hosts[name].offer(need, 0, 0)
            )
        elif hopes is not None:
            for slot in slots:
                hopes.move_to_end(slot.host)
        return slots

    def _take(self, slot: Slot) -> None:
        vacancy = self._hosts[slot.host]
        vacancy.take(slot)
        if slot.gpus and not vacancy.gpus:
            del self._with_gpus[slot.host]
        if vacancy.cores:
            self.free.move_to_end(slot.host)
        else:
            del self.free[slot.host]

    def _refile(self, name: str) -> None:
        vacancy = self._up.get(name)
        if vacancy is not None and vacancy.cores:
            self.free[name] = vacancy
            for hopes in self._hopes.values():
                hopes[name] = None
            if self.backed_up:
                self._freed.add(name)
        else:
            self.free.pop(name, None)
            for hopes in self._hopes.values():
                hopes.pop(name, None)
        if vacancy is not None and vacancy.gpus:
            self._with_gpus[name] = None
        else:
            self._with_gpus.pop(name, None)


class _Except:
    """Some hosts but for others, without copying them."""

    def __init__(self, names: Iterable[str], left_out: set[str]) -> None:
        self._names, self._left_out = names, left_out

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names if name not in self._left_out)
