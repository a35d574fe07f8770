"""Which cores, GPUs and memory are taken, and which core queues have room.

A core queue is one booked core with a line of one-core tasks, which lets a worker go from one brief task to
the next without waiting for the application. It is opened for a task that finds a free core, and gives the
core back when its last task has left.

A task should cost no more on a thousand hosts than on ten. So `Bookings` keeps an index for each question
that the submitter asks for every task, and updates them all as cores are taken and given back. Most are
ordered dictionaries, used as sets in which the members take turns.
"""

import sys
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from callsheet._model.resources import Demand, Host, Slot, cores_of
from callsheet.actors.submitter.counted import Counted
from callsheet.actors.submitter.placement import Vacancy, place

_DEMANDS_REMEMBERED = 8


class CoreQueue:
    __slots__ = ("host", "id", "listed", "progressed", "size", "slots", "stuck", "withdrawing")

    def __init__(self, core_queue_id: int, slots: tuple[Slot, ...]) -> None:
        self.id = core_queue_id
        self.slots = slots
        self.host = slots[0].host
        self.size = 0
        """How many launches it holds, including the one that has the core."""
        self.progressed = True
        """Whether a task has ended since the last review. A new one is given until the review after that."""
        self.stuck = False
        """It gets no more tasks until one of its own has ended."""
        self.withdrawing = False
        """It gets no more tasks until the backend has answered `Withdraw`."""
        self.listed = False
        """Whether it is known to be in both indexes of core queues with room."""


class Bookings:
    def __init__(
        self,
        hosts: Sequence[Host],
        resources: Mapping[str, int],
        *,
        packs: bool = False,
        most_cores: int | None = None,
    ) -> None:
        """With `packs`, tasks keep to as few hosts as they can, so that the others can be given back."""
        self.counted = Counted(resources)
        self._packs = packs
        self.spare_cores = sys.maxsize if most_cores is None else most_cores
        """How many more may be booked, wherever they are."""
        self._hosts: dict[str, Vacancy] = {}
        self._positions: dict[str, int] = {}
        self._up: dict[str, Vacancy] = {}
        self._down: set[str] = set()
        self._one_core: dict[str, tuple[Slot]] = {}
        """The slots that all of a host's core queues share."""
        self.free: OrderedDict[str, Vacancy] = OrderedDict()
        """Hosts that are up and have a free core. The least recently chosen is first, unless it packs."""
        self._with_gpus: OrderedDict[str, None] = OrderedDict()
        """Hosts that are up and have a free GPU."""
        self.coreless: Counter[str] = Counter()
        """How many ranks with `cores=0` each host has. The submitter counts them."""
        self._candidates: dict[Demand, OrderedDict[str, None]] = {}
        """For a demand that did not fit: the only hosts on which a rank of it may fit now."""

        self.core_queues: dict[int, CoreQueue] = {}
        self._core_queues_on: dict[str, dict[int, CoreQueue]] = {}
        self.backed_up: dict[int, CoreQueue] = {}
        """Core queues with a task waiting behind another."""
        self.movable: dict[int, CoreQueue] = {}
        """Those of them with a task that another host could run."""
        self._freed: set[str] = set()
        """Hosts that got a core back while some core queue was backed up."""
        self._with_room: dict[str | None, OrderedDict[int, CoreQueue]] = {None: OrderedDict()}
        """Core queues that may have room. Each is under its host, and under None for unpinned tasks."""
        self._last_core_queue = 0
        for host in hosts:
            self.add_host(host)

    def add_host(self, host: Host) -> None:
        name = host.name
        self._hosts[name] = Vacancy(host)
        self._positions[name] = len(self._positions)
        self._one_core[name] = (Slot(0, name),)
        self._core_queues_on[name] = {}
        self._with_room[name] = OrderedDict()
        self.set_host_up(name, True)

    def knows(self, name: str) -> bool:
        return name in self._hosts

    def hosts_up(self) -> list[Host]:
        """In their first order, on which it may depend whether ranks with exact ids are found to fit."""
        return [vacancy.host for name, vacancy in self._hosts.items() if name in self._up]

    def is_up(self, name: str) -> bool:
        return name in self._up

    def hosts_in_use(self) -> list[str]:
        """Return those whose books differ from an idle host's, in either direction."""
        return [name for name, vacancy in self._hosts.items() if self.coreless[name] or not vacancy.is_idle]

    def set_host_up(self, name: str, up: bool) -> None:
        if up:
            self._up[name] = self._hosts[name]
            self._down.discard(name)
        else:
            self._down.add(name)
            self._up.pop(name, None)
        self._reindex(name)

    def book(self, demand: Demand, reserved: set[str]) -> tuple[Slot, ...] | None:
        """Take a slot for every rank, on hosts that are not reserved. Return None if they do not all fit."""
        if not self.free or any(need.host in reserved for need in demand):
            return None
        if cores_of(demand) > self.spare_cores:
            return None
        if len(demand) == 1 and demand[0].host is None:
            slots = self._place_anywhere(demand, reserved)
        else:
            slots = place(demand, self._up, _Excluding(self.free, reserved))
        if slots is None and _has_unlike_ranks(demand):
            # Whether unlike ranks fit can depend on the order in which hosts are tried, and `free` keeps
            # changing its order. `spawn` accepted the job for the original order, so try that as well.
            slots = place(demand, self._up, _Excluding(self._hosts, reserved | self._down))
        for slot in slots or ():
            self._take(slot)
        return slots

    def book_coreless(self, demand: Demand, left_out: set[str]) -> tuple[Slot, ...] | None:
        """Like `book`, for ranks that take no core. They go where there are fewest of their kind."""
        if any(need.host in left_out for need in demand):
            return None
        hosts = sorted(
            self._up.keys() - left_out, key=lambda name: (self.coreless[name], self._positions[name])
        )
        slots = place(demand, self._up, hosts)
        if slots is None and _has_unlike_ranks(demand):  # as in `book`
            slots = place(demand, self._up, _Excluding(self._hosts, left_out | self._down))
        for slot in slots or ():
            self._take(slot)
        return slots

    def lend(self, slots: Iterable[Slot]) -> None:
        """Free the cores of ranks that go on running. They keep their GPUs and their CPU ids."""
        for slot in slots:
            self._hosts[slot.host].cores += slot.cores
            self.spare_cores += slot.cores
            self._reindex(slot.host)

    def take_back(self, slots: Iterable[Slot]) -> None:
        """Undo `lend`, even if the cores are in use. Nothing then starts there until enough has ended."""
        for slot in slots:
            self._hosts[slot.host].cores -= slot.cores
            self.spare_cores -= slot.cores
            self._reindex(slot.host)

    def lacks_gpus(self, demand: Demand, reserved: set[str]) -> bool:
        """Whether the demand would wait for GPUs even if it had its cores and memory."""
        only_gpus = tuple(need._replace(cores=0, cpus=(), memory=0) for need in demand if need.gpus)
        return place(only_gpus, self._up, _Excluding(self._with_gpus, reserved)) is None

    def lacks_memory(self, demand: Demand, reserved: set[str]) -> bool:
        """Whether the demand would wait for memory, where its GPUs are, even if it had its cores."""
        all_but_cores = tuple(need._replace(cores=0, cpus=()) for need in demand)
        return place(all_but_cores, self._up, _Excluding(self._up, reserved)) is None

    def all_hosts(self) -> list[Host]:
        return [vacancy.host for vacancy in self._hosts.values()]

    def core_queues_to_relieve(self, reserved: set[str]) -> Iterator[CoreQueue]:
        """Yield core queues in which a task waits behind another, while a core that it could use is free."""
        freed = self._freed
        self._freed = set()
        if self.spare_cores <= 0:
            return
        # Any waiting task, even a pinned one, can use a core that fell free on its own host.
        for name in sorted(freed):
            if name in self.free and name not in reserved:
                backed_up_here = [each for each in self._core_queues_on[name].values() if each.size > 1]
                yield from backed_up_here[: self.free[name].cores]
        # An unpinned task can use a core anywhere. Take back only enough of them to fill the idle cores.
        movable = iter(self.movable.values())
        idle_cores = 0
        for name in _Excluding(self.free, reserved):
            idle_cores += self.free[name].cores
            while idle_cores > 0:
                core_queue = next(movable, None)
                if core_queue is None:
                    return
                idle_cores -= core_queue.size - 1
                yield core_queue

    def release(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            self._hosts[slot.host].give_back(slot)
            self.spare_cores += slot.cores
            self._reindex(slot.host)
            if self._packs and slot.host in self.free:
                self.free.move_to_end(slot.host, last=False)

    def open_core_queue(self, pin: str | None, reserved: set[str]) -> CoreQueue | None:
        """Book a free core, on the host `pin` or else on any. Return None if there is none."""
        if self.spare_cores <= 0:
            return None
        allowed = self.free if pin is None else (pin,)
        for name in allowed:
            if name not in reserved and name in self.free:
                break
        else:
            return None
        self._last_core_queue += 1
        core_queue = CoreQueue(self._last_core_queue, self._one_core[name])
        self.core_queues[core_queue.id] = core_queue
        self._core_queues_on[name][core_queue.id] = core_queue
        self._take(core_queue.slots[0])
        self.note_room(core_queue)
        return core_queue

    def core_queue_with_room(self, pin: str | None, reserved: set[str], window: int) -> CoreQueue | None:
        """Return the next in turn of the core queues that can take a task.

        Room depends on the window and on reservations, which change without notice. So the index may list
        core queues that have none, and they are dropped from it here, as they are met.
        """
        with_room = self._with_room[pin]
        while with_room:
            core_queue = with_room[next(iter(with_room))]
            usable = core_queue.host in self._up and core_queue.host not in reserved
            if usable and core_queue.size < window and not (core_queue.stuck or core_queue.withdrawing):
                with_room.move_to_end(core_queue.id)
                return core_queue
            del with_room[core_queue.id]
            core_queue.listed = False
        return None

    def note_room(self, core_queue: CoreQueue) -> None:
        self._with_room[None][core_queue.id] = core_queue
        self._with_room[core_queue.host][core_queue.id] = core_queue
        core_queue.listed = True

    def leave_core_queue(self, core_queue: CoreQueue) -> None:
        """Note that one launch has left a core queue. After the last, close it and free its core."""
        core_queue.size -= 1
        if core_queue.size == 1:
            self.backed_up.pop(core_queue.id, None)
            self.movable.pop(core_queue.id, None)
        if core_queue.size:
            if not core_queue.listed:
                self.note_room(core_queue)
            return
        del self.core_queues[core_queue.id]
        del self._core_queues_on[core_queue.host][core_queue.id]
        self._with_room[None].pop(core_queue.id, None)
        self._with_room[core_queue.host].pop(core_queue.id, None)
        self.release(core_queue.slots)

    def _place_anywhere(self, demand: Demand, reserved: set[str]) -> tuple[Slot, ...] | None:
        """Place alike ranks that are not pinned.

        Many hosts can have a free core and still no room for this demand, as when their GPUs are taken. So
        after a failure, only the hosts that could take a rank are remembered for the next try. `_reindex`
        adds a host again when it gets something back.
        """
        candidates = self._candidates.get(demand)
        hosts = self.free if candidates is None else candidates
        slots = place(demand, self._up, _Excluding(hosts, reserved))
        if slots is None:
            (need,) = demand
            # With exact ids each rank needs something else, so the first rank cannot speak for the others.
            names_ids = need.cpus or need.gpu_ids
            if candidates is None and len(self._candidates) >= _DEMANDS_REMEMBERED:
                self._candidates.clear()  # every freed core updates each of them, so they must stay few
            self._candidates[demand] = OrderedDict.fromkeys(
                name for name in hosts if names_ids or self._hosts[name].offer(need, index=0, rank=0)
            )
        elif candidates is not None:
            for slot in slots:
                candidates.move_to_end(slot.host, last=not self._packs)
        return slots

    def _take(self, slot: Slot) -> None:
        vacancy = self._hosts[slot.host]
        vacancy.take(slot)
        self.spare_cores -= slot.cores
        if slot.gpus and not vacancy.has_gpus:
            self._with_gpus.pop(slot.host, None)
        if vacancy.cores > 0:
            self.free.move_to_end(slot.host, last=not self._packs)
        else:
            self.free.pop(slot.host, None)

    def _reindex(self, name: str) -> None:
        """Bring the indexes up to date after a host got something back, went down or came up."""
        vacancy = self._up.get(name)
        if vacancy is not None and vacancy.cores > 0:
            self.free[name] = vacancy
            for candidates in self._candidates.values():
                candidates[name] = None
            if self.backed_up:
                self._freed.add(name)
        else:
            self.free.pop(name, None)
            for candidates in self._candidates.values():
                candidates.pop(name, None)
        if vacancy is not None and vacancy.has_gpus:
            self._with_gpus[name] = None
        else:
            self._with_gpus.pop(name, None)


def _has_unlike_ranks(demand: Demand) -> bool:
    """With exact ids, each rank of one need asks for something else."""
    return len(demand) > 1 or (demand[0].ranks > 1 and bool(demand[0].cpus or demand[0].gpu_ids))


class _Excluding:
    """A view of some host names that skips others. Unlike a generator, it can be read more than once."""

    def __init__(self, names: Iterable[str], left_out: set[str]) -> None:
        self._names = names
        self._left_out = left_out

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names if name not in self._left_out)
