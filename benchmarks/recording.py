"""What a record costs: no-ops a second with and without one, taking turns within one run.

    python benchmarks/recording.py [--tasks N] [--rounds N] [--folder DIR]

Each time runs from the first spawn until the runtime has closed, so it includes the last write. The exit
status is 1 if recording costs more than half of the rate, or SIGKILL more than 0.25 s.
"""

import argparse
import asyncio
import logging
import multiprocessing
import os
import signal
import sqlite3
import statistics
import sys
import tempfile
import time
from contextlib import closing

from callsheet import Runtime

LEAST_SHARE = 0.5
MOST_LOST = 0.25


def noop(item):
    pass


async def rate(tasks, record=None, **options):
    async with Runtime("local", record=record) as rt:
        async for _ in rt.map(noop, range(100)):  # start the workers
            pass
        began = time.perf_counter()
        async for _ in rt.map(noop, range(tasks), **options):
            pass
    return tasks / (time.perf_counter() - began)


async def one_round(tasks, folder):
    return {
        "no record": await rate(tasks, handles=True),  # which makes each item a task, as a record does
        "no record, in runs": await rate(tasks),
        "recorded": await rate(tasks, f"{folder}/plain"),
        "recorded, with keys": await rate(tasks, f"{folder}/keyed", key=str),
        "resumed, all reused": await rate(tasks, f"{folder}/keyed", key=str),
    }


def die_at_full_speed(tasks, folder, killed_at):
    async def flood():
        async with Runtime("local", record=folder) as rt:
            async for item in rt.map(abs, range(2 * tasks), key=str):
                if item == tasks:
                    killed_at.value = time.time()
                    os.kill(os.getpid(), signal.SIGKILL)

    asyncio.run(flood())


def seconds_lost(tasks, folder):
    """Return how long before a SIGKILL the last task that the record knows of had ended."""
    spawning = multiprocessing.get_context("spawn")
    killed_at = spawning.RawValue("d")
    process = spawning.Process(target=die_at_full_speed, args=(tasks, folder, killed_at))
    process.start()
    process.join()
    with closing(sqlite3.connect(f"{folder}/record.sqlite")) as database:
        return killed_at.value - database.execute("SELECT max(ended) FROM tasks").fetchone()[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tasks", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="where to keep the records meanwhile, to try another file system")
    options = parser.parse_args()
    logging.getLogger("callsheet").setLevel(logging.ERROR)  # each resumed run would say so

    rounds, losses = [], []
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            rounds.append(asyncio.run(one_round(options.tasks, folder)))
            losses.append(seconds_lost(options.tasks, f"{folder}/killed"))
    shares = {
        name: statistics.median(each[name] / each["no record"] for each in rounds) for name in rounds[0]
    }
    print(f"Medians of {options.rounds} rounds of {options.tasks:,} tasks")
    for name, share in shares.items():
        print(f"{name:20} {statistics.median(each[name] for each in rounds):9,.0f} a second {share:6.0%}")
    print(f"SIGKILL at full speed lost at most {max(losses):.3f} s")
    return shares["recorded"] < LEAST_SHARE or max(losses) > MOST_LOST


if __name__ == "__main__":
    sys.exit(main())
