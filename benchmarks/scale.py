"""callsheet by itself: efficiency, memory, growth, idling, and the delay that it causes the event loop."""

import asyncio
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
from workloads import noop, spin

from callsheet import Runtime, Task

CORES = 2


async def run_all(rt, fn, items):
    start = time.perf_counter()
    for handle in [rt.spawn(Task(fn, (item,))) for item in items]:
        await handle
    return time.perf_counter() - start


async def efficiency(rt):
    draw = random.Random(0)
    mix = [10 ** draw.uniform(-4, 0) for _ in range(160)]
    for name, durations in [("1 ms", [0.001] * 6000), ("0.1 ms to 1 s", mix)]:
        took = await run_all(rt, spin, durations)
        print(f"Tasks of {name}: {sum(durations) / CORES / took:.0%} of ideal")


async def growth(rt):
    small, large = [await run_all(rt, noop, range(count)) / count * 1e6 for count in (100_000, 1_000_000)]
    print(f"Cost per task: {small:.1f} µs at 100,000, {large:.1f} µs at 1,000,000 ({large / small - 1:+.0%})")


async def pending(count):
    async with Runtime("local", cores=CORES) as rt:
        rt.spawn(Task(time.sleep, (3600,), cores=CORES))
        before = psutil.Process().memory_info().rss
        handles = [rt.spawn(Task(noop, (number,))) for number in range(count)]
        await handles[-1].cancel()  # so that all have reached the queue
        size = (psutil.Process().memory_info().rss - before) / count
        start = time.perf_counter()
        await rt.aclose(cancel=True)
        each = (time.perf_counter() - start) / count * 1e6
    print(f"{count:,} pending: {size:.0f} bytes each; cancelled in {each:.1f} µs each")


def cpu_seconds(processes):
    """From the scheduler's own count, which is far finer than `cpu_times`."""
    stats = [stat for each in processes for stat in Path(f"/proc/{each.pid}/task").glob("*/schedstat")]
    return sum(int(stat.read_text().split()[0]) for stat in stats) / 1e9


async def idle(rt):
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    before = cpu_seconds(family)
    await asyncio.sleep(10)
    print(f"Idle: {(cpu_seconds(family) - before) / 10:.3%} of a core, all processes together")


async def cpu(rt):
    async def by_map(count):
        async for _ in rt.map(noop, range(count)):
            pass

    async def one_at_a_time(count):
        for number in range(count):
            await rt.spawn(Task(noop, (number,)))

    (watchdog,) = psutil.Process().children()
    (agent,) = watchdog.children()
    parties = [[psutil.Process()], [agent], agent.children()]
    print("| Tasks | Application | Agent | Worker |\n|---|---|---|---|")
    for name, run, count, own in [
        ("No-ops by `map`", by_map, 100_000, 0),
        ("Tasks of 1 ms", lambda count: run_all(rt, spin, [0.001] * count), 4000, 0.001),
        ("No-ops, one at a time", one_at_a_time, 4000, 0),
    ]:
        before = list(map(cpu_seconds, parties))
        await run(count)
        each = [(cpu_seconds(party) - was) / count for party, was in zip(parties, before, strict=True)]
        each[-1] -= own
        print(f"| {name} |", *(f"{seconds * 1e6:.0f} µs |" for seconds in each))


async def loop_delay(rt):
    delays = []

    async def tick():
        while True:
            due = time.perf_counter() + 0.001
            await asyncio.sleep(0.001)
            delays.append(time.perf_counter() - due)

    ticker = asyncio.create_task(tick())
    async for _ in rt.map(noop, range(150_000)):
        pass
    ticker.cancel()
    p99 = statistics.quantiles(delays, n=100)[98]
    print(f"Loop delay under a map of no-ops: p99 {p99 * 1e3:.1f} ms, worst {max(delays) * 1e3:.0f} ms")


async def warm(measure):
    async with Runtime("local", cores=CORES) as rt:
        await run_all(rt, noop, range(1000))
        await measure(rt)


MEASURES = {
    "efficiency": lambda: warm(efficiency),
    "pending": lambda: pending(1_000_000),
    "fewer-pending": lambda: pending(100_000),
    "growth": lambda: warm(growth),
    "idle": lambda: warm(idle),
    "cpu": lambda: warm(cpu),
    "loop": lambda: warm(loop_delay),
}

if __name__ == "__main__":
    if len(sys.argv) > 1:
        asyncio.run(MEASURES[sys.argv[1]]())
    else:  # each in a process of its own, so that none inherits another's heap
        for name in MEASURES:
            subprocess.run([sys.executable, __file__, name], check=True)
