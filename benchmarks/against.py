"""CPU per task beside another checkout's: `python benchmarks/against.py OTHER [ROUNDS] [CASE...]`.

The two take turns, each time in a new process, and the medians are compared. CPU is that of the application,
the agent and the workers together. Make OTHER with `git worktree add OTHER COMMIT`.
"""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import workloads
from scale import CORES, cpu_seconds, run_all

from callsheet import Runtime, Task


def calls_a_helper(value):
    return workloads.scaled(value)


async def by_map(rt, count):
    async for _ in rt.map(workloads.noop, range(count)):
        pass


async def one_at_a_time(rt, count):
    for number in range(count):
        await rt.spawn(Task(workloads.noop, (number,)))


async def closures(rt, count):
    await rt.settle(
        [rt.spawn(Task(lambda number=number: workloads.scaled(number))) for number in range(count)]
    )


async def keyed(rt, count):
    await rt.settle([rt.spawn(Task(calls_a_helper, (n,), key=f"{count}/{n}")) for n in range(count)])


CASES = {
    "spawn": (lambda rt, count: run_all(rt, workloads.noop, range(count)), 30_000),
    "spawn-main": (lambda rt, count: run_all(rt, calls_a_helper, range(count)), 30_000),
    "spawn-list": (lambda rt, count: run_all(rt, len, [[1, 2]] * count), 20_000),
    "closures": (closures, 4000),
    "map": (by_map, 40_000),
    "round-trip": (one_at_a_time, 2000),
    "keyed": (keyed, 8000),
}


async def measure(case):
    run, count = CASES[case]
    with tempfile.TemporaryDirectory() as folder:
        async with Runtime("local", cores=CORES, record=folder if case == "keyed" else None) as rt:
            await run(rt, 1000)
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            before = cpu_seconds(family)
            await run(rt, count)
            print((cpu_seconds(family) - before) / count * 1e6)


def compare(other, rounds, cases):
    print("| Case | Other | This | Ratio |\n|---|---|---|---|")
    for case in cases:
        costs = {Path(other): [], Path(__file__).parent.parent: []}
        for number in range(rounds):
            for checkout in list(costs)[:: -1 if number % 2 else 1]:
                env = os.environ | {"PYTHONPATH": str(checkout.absolute() / "src")}
                argv = [sys.executable, __file__, "--measure", case]
                costs[checkout].append(float(subprocess.check_output(argv, env=env)))
        theirs, ours = map(statistics.median, costs.values())
        print(f"| {case} | {theirs:.1f} µs | {ours:.1f} µs | {ours / theirs:.2f} |")


if __name__ == "__main__":
    if sys.argv[1] == "--measure":
        asyncio.run(measure(sys.argv[2]))
    else:
        compare(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 9, sys.argv[3:] or CASES)
