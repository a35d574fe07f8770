"""callsheet by itself: efficiency, memory, growth, idling, and the delay that it causes the event loop."""

import asyncio
import os
import random
import statistics
import subprocess
import sys
import threading
import time
from contextlib import aclosing
from pathlib import Path

import psutil
from workloads import noop, spin

from callsheet import Command, Runtime, Task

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
        start = time.perf_counter()
        async for _ in rt.map(spin, durations):
            pass
        print(f"The same by map: {sum(durations) / CORES / (time.perf_counter() - start):.0%}")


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
        ("No-ops by `spawn`", lambda count: run_all(rt, noop, range(count)), 50_000, 0),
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
    async for _ in rt.map(noop, range(400_000)):
        pass
    ticker.cancel()
    p99 = statistics.quantiles(delays, n=100)[98]
    print(f"Loop delay under a map of no-ops: p99 {p99 * 1e3:.1f} ms, worst {max(delays) * 1e3:.0f} ms")


async def large_node(count):
    """Return each step's CPU time, in the application's loop and the agent, and how long it took."""
    seconds = {}
    async with Runtime("local", cores=count) as rt:
        agent = AgentTime(await rt.spawn(Task(os.getppid, fresh=True)))

        async def start():
            # Half are functions, and half are commands with a child, whose trees have to be searched.
            tasks = [Task(sleep_aloud), Command("sleep 3600 & echo up; wait", shell=True)] * (count // 2)
            handles = [rt.spawn(task) for task in tasks]
            await until_all_are_up(handles)
            return handles

        async def timed(name, step):
            cpu_before, began = time.thread_time() + agent.read(), time.perf_counter()
            result = await step
            seconds[name] = time.thread_time() + agent.read() - cpu_before, time.perf_counter() - began
            return result

        handles = await timed("Start", start())
        await timed("Cancel", asyncio.gather(*(handle.cancel() for handle in handles)))
        await start()
        threading.Thread(target=agent.follow).start()
        await timed("Close", rt.aclose(cancel=True))
    return seconds


def sleep_aloud():
    print("up")
    time.sleep(3600)


async def watching_memory():
    print("| Tasks running | Each with `memory` | With none |\n|---|---|---|")
    for count in (1, 256):
        print(
            f"| {count} |", *[f"{await watching(count, limit):.2%} of a core |" for limit in ("50MB", None)]
        )


async def watching(count, limit, seconds=10):
    """Return the share of a core that the agent takes while the tasks sleep."""
    async with Runtime("local", cores=count, memory="64GB") as rt:
        agent = AgentTime(await rt.spawn(Task(os.getppid, fresh=True)))
        await until_all_are_up([rt.spawn(Task(sleep_aloud, memory=limit)) for _ in range(count)])
        await asyncio.sleep(1)  # the first looks at new processes cost more
        before = agent.read()
        await asyncio.sleep(seconds)
        share = (agent.read() - before) / seconds
        await rt.aclose(cancel=True)
    return share


async def until_all_are_up(handles):
    for handle in handles:
        async with aclosing(handle.logs()) as lines:
            await anext(lines)


class AgentTime:
    """An agent's CPU time, which cannot be read once it has exited. So `follow` keeps the last reading."""

    def __init__(self, pid):
        self._path, self._seconds, self._lives = Path(f"/proc/{pid}/schedstat"), 0.0, True

    def read(self):
        try:
            self._seconds = int(self._path.read_text().split()[0]) / 1e9
        except (FileNotFoundError, ProcessLookupError):
            self._lives = False
        return self._seconds

    def follow(self):
        while self._lives:
            self.read()
            time.sleep(0.002)


async def large_nodes():
    small, large = await large_node(32), await large_node(256)
    print("| Step | CPU per task, of 32 | Of 256 | Time for all 256 |\n|---|---|---|---|")
    for step, (cpu, wall) in large.items():
        print(f"| {step} | {small[step][0] / 32 * 1e3:.2f} ms | {cpu / 256 * 1e3:.2f} ms | {wall:.2f} s |")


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
    "large-nodes": large_nodes,
    "memory": watching_memory,
}

if __name__ == "__main__":
    if len(sys.argv) > 1:
        asyncio.run(MEASURES[sys.argv[1]]())
    else:  # each in a process of its own, so that none inherits another's heap
        for name in MEASURES:
            subprocess.run([sys.executable, __file__, name], check=True)
