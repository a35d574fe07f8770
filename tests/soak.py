"""Mixed tasks, memory hogs among them, while workers are killed or stopped, and agents killed, at random.

    python tests/soak.py [TASKS] [SEED] [CORES]

The tasks run on two cores: most side by side, some one at a time or as a service's calls, as on the direct
path, and some by `map`, in runs. Then a hundredth as many run on a large node, of 256 cores unless that is
given. Under Dragon's launcher they run on Dragon, which must have one node.

Every task that starts appends its number to one file, so a second run of any cannot go unnoticed.
"""

import array
import asyncio
import ctypes
import gc
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter

import psutil

from callsheet import Command, Retry, Runtime, Service, Settings, State, Task, TaskFailed, context
from callsheet.backends.system.processes import child_ids

IN_FLIGHT = 400
HUNG_AFTER = 120
SECONDS_BETWEEN_BLOWS = 0.25
BLOWS = ["worker killed", "worker stopped", "worker paused", "agent killed"] + [
    "worker killed",
    "worker paused",
] * 3
# A large node's agent is killed less often, or it would never have all its workers.
LARGE_NODE_BLOWS = BLOWS[:3] * 12 + BLOWS[3:4]
LARGE_NODE_NAP = 0.5  # the longest; without naps few of its cores would be in use at once
PAUSE = 0.05
SETTINGS = Settings(stopped_timeout=0.2)
ALLOWED_GROWTH = 8 * 2**20  # the allocator's slack; nine bytes leaked per task would pass it in a full run
KINDS = {
    "quiet": 9000,
    "loud": 700,
    "raises": 150,
    "command": 60,
    "cancelled": 60,
    "large": 15,
    "times out": 4,
    "segfaults": 4,
    "ranks": 4,
    "fresh": 3,
    "booked": 20,
    "hog": 3,
}
KINDS_OF_ITEMS = {"quiet": 5000, "loud": 10, "segfaults": 1}
KINDS_OF_CALLS = {
    name: KINDS[name] for name in ("quiet", "loud", "raises", "cancelled", "large", "segfaults")
}
MAP_ITEMS = 2000
OPTIONS = {
    "times out": {"timeout": 0.01},
    "ranks": {"ranks": 2},
    "fresh": {"fresh": True},
    "booked": {"memory": "40MB"},
    "hog": {"memory": "40MB"},
}
BYTES_TAKEN = {"booked": 10**7, "hog": 10**8}
FAILURES = {
    "raises": ("raised", None),
    "times out": ("timeout", None),
    "segfaults": ("crashed", "SIGSEGV"),
    "hog": ("memory", "SIGKILL"),
}


def work(number, kind, bookings, nap, ballast=b""):
    if context().rank == 0:
        fd = os.open(bookings, os.O_WRONLY | os.O_APPEND)
        os.write(fd, b"%d\n" % number)
        os.close(fd)
    if kind != "quiet":
        print(number, end="")
    if kind == "raises":
        raise ValueError(number)
    if kind == "segfaults":
        ctypes.string_at(0)
    taken = b"x" * BYTES_TAKEN.get(kind, 0)
    time.sleep({"times out": 3600, "hog": 3600, "cancelled": number % 7 * 3e-4}.get(kind, nap))
    del taken
    return number + len(ballast)


def work_on(item):
    return work(*item)


def work_in_service(_, *arguments):
    return work(*arguments)


def describe(number, kind, bookings, nap, service):
    if kind == "command":
        return Command(["sh", "-c", 'echo $1 >>"$0"; printf $1', bookings, number])
    ballast = [bytes(200_000)] if kind == "large" else []
    if service is not None:
        return Task(work_in_service, (number, kind, bookings, nap, *ballast), on=service)
    return Task(work, (number, kind, bookings, nap, *ballast), **OPTIONS.get(kind, {}))


async def verify(number, kind, handle):
    """Check that an ended task came to something it could have come to, and return a word for it."""
    states = [state for state, _ in handle.history]
    assert states in ([State.NEW, State.RUNNING, handle.state], [State.NEW, handle.state]), handle.history
    text = "" if kind == "quiet" else str(number)
    outputs = [handle.output(rank) for rank in range(2 if kind == "ranks" and handle.attempts else 1)]
    if handle.state is State.DONE:
        value = (await handle).exit_code + number if kind == "command" else await handle
        assert value == {"ranks": [number] * 2, "large": number + 200_000}.get(kind, number), (number, value)
        assert set(outputs) == {text}, (number, outputs)
        return "done"
    assert set(outputs) <= {text, ""}, (number, outputs)
    if handle.state is State.CANCELED:
        assert kind == "cancelled", handle
        return "canceled"
    failure = handle.failure
    possible = [FAILURES.get(kind), ("crashed", "SIGKILL"), ("lost", None)]
    assert (failure.kind, failure.signal) in possible, failure
    assert failure.kind != "raised" or failure.message == str(number)
    if "stopped by SIGSTOP" in failure.message:
        return "stopped"
    return "killed" if (failure.kind, failure.signal) == ("crashed", "SIGKILL") else failure.kind.value


def children(parents):
    return [psutil.Process(pid) for parent in parents for pid in child_ids(parent.pid)]


async def agent_finder(rt):
    """Return a function that lists the agents. On Dragon each is below a relay, which is replaced with it."""
    above = psutil.Process(await rt.spawn(Task(os.getppid))).parent().parent()
    top = above if above == psutil.Process() else above.parent()

    def agents():
        candidates = children([top]) if top is above else children(children([top]))
        return children(each for each in candidates if "agent.watchdog" in " ".join(each.cmdline()))

    return agents


async def strike_at_random(agents, draw, order, blows):
    while True:
        await asyncio.sleep(draw.expovariate(1 / SECONDS_BETWEEN_BLOWS))
        blow = order[blows.total() % len(order)]
        try:
            if victims := agents() if blow == "agent killed" else children(agents()):
                victim = draw.choice(victims)
                victim.send_signal(signal.SIGKILL if "killed" in blow else signal.SIGSTOP)
                blows[blow] += 1
                if blow == "worker paused":
                    await asyncio.sleep(PAUSE)
                    victim.resume()
        except psutil.NoSuchProcess:
            continue  # it ended first


def footprint(process):
    gc.collect()
    return process.memory_info().rss, process.num_fds()


class Soak:
    def __init__(self, total, seed, bookings):
        self.draw, self.bookings = random.Random(seed), bookings
        self.outcomes = Counter()
        self.finished = array.array("b", bytes(total))
        self.next_number = 0

    async def run(self, rt, agents, until, order, blows, nap=0, in_flight=IN_FLIGHT, by_map=False, on=None):
        """Run the tasks below a number, while dealing blows in the given order."""
        kinds = KINDS if on is None else KINDS_OF_CALLS

        async def client():
            while (number := self.next_number) < until:
                self.next_number += 1
                (kind,) = self.draw.choices(list(kinds), list(kinds.values()))
                handle = rt.spawn(describe(number, kind, self.bookings, self.draw.random() * nap, on))
                async with asyncio.timeout(HUNG_AFTER):
                    if kind == "cancelled":
                        await handle.wait(self.draw.random() * 0.05)
                        await handle.cancel()
                    await handle.wait()
                self.outcomes[await verify(number, kind, handle)] += 1
                self.finished[number] = handle.state is State.DONE

        async def mapper():
            while (first := self.next_number) < until:
                self.next_number = min(first + MAP_ITEMS, until)
                await self.map(rt, range(first, self.next_number))

        async with asyncio.TaskGroup() as group:
            striker = group.create_task(
                strike_at_random(agents, random.Random(self.draw.random()), order, blows)
            )
            await asyncio.gather(*([mapper()] if by_map else (client() for _ in range(in_flight))))
            striker.cancel()

    async def map(self, rt, numbers):
        """A failure ends a map, so the items after it count as cancelled."""
        kinds = self.draw.choices(list(KINDS_OF_ITEMS), list(KINDS_OF_ITEMS.values()), k=len(numbers))
        items, read = [(*each, self.bookings, 0) for each in zip(numbers, kinds, strict=True)], 0
        try:
            async with asyncio.timeout(HUNG_AFTER):
                async for value in rt.map(work_on, items):
                    assert value == numbers[read], (numbers[read], value)
                    self.finished[value], read = True, read + 1
        except TaskFailed as error:
            failure = error.failure
            possible = [FAILURES.get(kinds[read]), ("crashed", "SIGKILL"), ("lost", None)]
            assert (failure.kind, failure.signal) in possible, (kinds[read], failure)
        self.outcomes.update({"done": read, "ended with their map": len(numbers) - read})


async def fill_and_cancel(rt, cores):
    """Have a task running on every core, and cancel them all at once."""
    async with asyncio.timeout(HUNG_AFTER):
        handles = [rt.spawn(Task(lambda: print(os.getpid()) or time.sleep(3600))) for _ in range(cores)]
        pids = {int((await anext(handle.logs())).text) for handle in handles}
        assert all(await asyncio.gather(*(handle.cancel() for handle in handles)))
    assert len(pids) == cores and not any(map(psutil.pid_exists, pids)), "a cancelled task still runs"


async def soak(small_total, seed, cores):
    total, sizes, blows, large_blows = small_total + small_total // 100, [], Counter(), Counter()
    with tempfile.NamedTemporaryFile() as bookings:
        tasks = Soak(total, seed, bookings.name)
        async with Runtime(cores=2, grace=0.2, settings=SETTINGS) as rt:
            agents = await agent_finder(rt)
            for until in (small_total // 10, small_total):
                left = until - tasks.next_number
                await tasks.run(rt, agents, until - left // 4, BLOWS, blows)
                await tasks.run(rt, agents, until - left // 5, BLOWS, blows, in_flight=1)
                service = rt.spawn(Service(object, retry=Retry(total, on=["crashed", "lost"])))
                await tasks.run(rt, agents, until - left // 6, BLOWS, blows, in_flight=1, on=service)
                await service.cancel()
                await tasks.run(rt, agents, until, BLOWS, blows, by_map=True)
                sizes.append(footprint(psutil.Process()))
        async with Runtime(cores=cores, grace=0.2, settings=SETTINGS) as rt:
            agents = await agent_finder(rt)
            await fill_and_cancel(rt, cores)
            await tasks.run(rt, agents, total, LARGE_NODE_BLOWS, large_blows, LARGE_NODE_NAP)
        runs = Counter(map(int, bookings))
    print(f"seed {seed}: {dict(tasks.outcomes)}; {dict(blows)}; on {cores} cores {dict(large_blows)}")
    for share, (memory, descriptors) in zip(("a tenth", "all"), sizes, strict=True):
        print(f"after {share}: {memory / 2**20:.1f} MiB, {descriptors} descriptors")
    assert tasks.outcomes.total() == total, "tasks went missing"
    assert max(runs.values()) == 1, "a task ran twice"
    assert all(number in runs for number in range(total) if tasks.finished[number]), "a DONE task never ran"
    assert sizes[1][0] - sizes[0][0] < ALLOWED_GROWTH, "memory grew"
    assert sizes[1][1] <= sizes[0][1], "descriptors grew"
    assert not (psutil.Process().children(recursive=True) or agents()), "processes were left"
    print(f"All {total:,} tasks ended once, each with its own result and output.")


if __name__ == "__main__":
    given = list(map(int, sys.argv[1:]))
    asyncio.run(soak(*given, *[1_000_000, random.randrange(10**6), 256][len(given) :]))
