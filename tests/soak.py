"""Mixed tasks, while workers and the agent are killed at random: `python tests/soak.py [TASKS] [SEED]`.

Every task that starts appends its number to one file, so a second run of any cannot go unnoticed.
"""

import array
import asyncio
import ctypes
import gc
import os
import random
import sys
import tempfile
import time
from collections import Counter

import psutil

from callsheet import Command, Runtime, State, Task, context

IN_FLIGHT = 400
HUNG_AFTER = 120
SECONDS_BETWEEN_KILLS = 0.25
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
}
OPTIONS = {"times out": {"timeout": 0.01}, "ranks": {"ranks": 2}, "fresh": {"fresh": True}}


def work(number, kind, bookings, ballast=b""):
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
    time.sleep({"times out": 3600, "cancelled": number % 7 * 3e-4}.get(kind, 0))
    return number + len(ballast)


def describe(number, kind, bookings):
    if kind == "command":
        return Command(["sh", "-c", 'echo $1 >>"$0"; printf $1', bookings, number])
    ballast = [bytes(200_000)] if kind == "large" else []
    return Task(work, (number, kind, bookings, *ballast), **OPTIONS.get(kind, {}))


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
    own = {"raises": ("raised", None), "times out": ("timeout", None), "segfaults": ("crashed", "SIGSEGV")}
    assert (failure.kind, failure.signal) in [own.get(kind), ("crashed", "SIGKILL"), ("lost", None)], failure
    assert failure.kind != "raised" or failure.message == str(number)
    return "killed" if failure.signal == "SIGKILL" else failure.kind.value


async def kill_at_random(draw, kills):
    while True:
        await asyncio.sleep(draw.expovariate(1 / SECONDS_BETWEEN_KILLS))
        try:
            agents = [agent for watchdog in psutil.Process().children() for agent in watchdog.children()]
            workers = [worker for agent in agents for worker in agent.children()]
            role, victims = ("agents", agents) if sum(kills.values()) % 10 == 3 else ("workers", workers)
            if victims:
                draw.choice(victims).kill()
                kills[role] += 1
        except psutil.NoSuchProcess:
            continue  # it ended first


def footprint(process):
    gc.collect()
    return process.memory_info().rss, process.num_fds()


async def soak(total, seed):
    draw, outcomes, kills = random.Random(seed), Counter(), Counter()
    finished, numbers, sizes = array.array("b", bytes(total)), iter(range(total)), []
    with tempfile.NamedTemporaryFile() as bookings:
        async with Runtime("local", cores=2, grace=0.2) as rt:

            async def client(until):
                for number in numbers:
                    (kind,) = draw.choices(list(KINDS), list(KINDS.values()))
                    handle = rt.spawn(describe(number, kind, bookings.name))
                    async with asyncio.timeout(HUNG_AFTER):
                        if kind == "cancelled":
                            await handle.wait(draw.random() * 0.05)
                            await handle.cancel()
                        await handle.wait()
                    outcomes[await verify(number, kind, handle)] += 1
                    finished[number] = handle.state is State.DONE
                    if number >= until:
                        return

            for until in (total // 10, total):
                killer = asyncio.create_task(kill_at_random(random.Random(seed), kills))
                await asyncio.gather(*(client(until) for _ in range(IN_FLIGHT)))
                killer.cancel()
                sizes.append(footprint(psutil.Process()))
        runs = Counter(map(int, bookings))
    print(f"seed {seed}: {dict(outcomes)}; killed {dict(kills)}")
    for share, (memory, descriptors) in zip(("a tenth", "all"), sizes, strict=True):
        print(f"after {share}: {memory / 2**20:.1f} MiB, {descriptors} descriptors")
    assert sum(outcomes.values()) == total, "tasks went missing"
    assert max(runs.values()) == 1, "a task ran twice"
    assert all(number in runs for number in range(total) if finished[number]), "a task is DONE, but never ran"
    assert sizes[1][0] - sizes[0][0] < ALLOWED_GROWTH, "memory grew"
    assert sizes[1][1] <= sizes[0][1], "descriptors grew"
    assert not psutil.Process().children(recursive=True), "processes were left"
    print(f"All {total:,} tasks ended once, each with its own result and output.")


if __name__ == "__main__":
    tasks = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
    asyncio.run(soak(tasks, int(sys.argv[2]) if len(sys.argv) > 2 else random.randrange(10**6)))
