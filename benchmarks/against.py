"""CPU per task beside another checkout's: `python benchmarks/against.py OTHER [ROUNDS] [CASE...]`.

The two take turns of a fraction of a second, so that a busy machine slows both alike, and the medians of the
turns are compared. Each round has new processes. CPU is that of the application, the agent and the workers
together. Make OTHER with `git worktree add OTHER COMMIT`.
"""

import asyncio
import contextlib
import itertools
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

KEYS = itertools.count()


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
    await rt.settle([rt.spawn(Task(calls_a_helper, (n,), key=str(next(KEYS)))) for n in range(count)])


TURNS = 10
# What to run, and how many tasks make a turn.
CASES = {
    "spawn": (lambda rt, count: run_all(rt, workloads.noop, range(count)), 5000),
    "spawn-main": (lambda rt, count: run_all(rt, calls_a_helper, range(count)), 5000),
    "spawn-list": (lambda rt, count: run_all(rt, len, [[1, 2]] * count), 4000),
    "closures": (closures, 800),
    "map": (by_map, 6000),
    "round-trip": (one_at_a_time, 400),
    "keyed": (keyed, 1500),
}


async def take_turns(case):
    """Print the microseconds for each task of one turn, for every line that is read."""
    run, count = CASES[case]
    with tempfile.TemporaryDirectory() as folder:
        async with Runtime("local", cores=CORES, record=folder if case == "keyed" else None) as rt:
            await run(rt, count)
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            print("ready", flush=True)
            while await asyncio.to_thread(sys.stdin.readline):
                before = cpu_seconds(family)
                await run(rt, count)
                print((cpu_seconds(family) - before) / count * 1e6, flush=True)


@contextlib.contextmanager
def started(checkout, case):
    env = os.environ | {"PYTHONPATH": str(checkout.absolute() / "src")}
    argv = [sys.executable, __file__, "--take-turns", case]
    with subprocess.Popen(argv, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        yield process


def compare(other, rounds, cases):
    print("| Case | Other | This | Ratio |\n|---|---|---|---|")
    for case in cases:
        theirs, ours = [], []
        for _ in range(rounds):
            with started(Path(other), case) as old, started(Path(__file__).parent.parent, case) as new:
                for process, costs in [(old, theirs), (new, ours)] * TURNS:
                    print(file=process.stdin, flush=True)
                    costs.append(float(process.stdout.readline()))
        before, after = statistics.median(theirs), statistics.median(ours)
        print(f"| {case} | {before:.1f} µs | {after:.1f} µs | {after / before:.2f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "--take-turns":
        asyncio.run(take_turns(sys.argv[2]))
    else:
        compare(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 7, sys.argv[3:] or CASES)
