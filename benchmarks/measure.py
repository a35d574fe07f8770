"""One round of measurements of one runtime, printed as JSON. `compare.py` runs this."""

import asyncio
import json
import random
import statistics
import sys
import time

from peers import PEERS
from workloads import first_item, make_array, noop, option_price, run_true

SECONDS = 1.0
ARRAY_BYTES = 100_000_000
SWEEP_TASKS, LEAST_PATHS, BLACK_SCHOLES_PRICE = 3000, 200, 10.45
CHUNK_SIZES = (100, 1000, 10_000)


def noop_in_main(value):
    return value


async def rate(run):
    """Return items a second, from a run about SECONDS long. The runs that find its size warm it up."""
    count = 100
    while True:
        start = time.perf_counter()
        await run(count)
        took = time.perf_counter() - start
        if took > SECONDS * 0.6:
            return count / took
        count = int(count * min(8, SECONDS / took))


async def median_seconds(call, least):
    times, until = [], time.perf_counter() + SECONDS / 2
    while len(times) < least or time.perf_counter() < until:
        start = time.perf_counter()
        value = await call()
        times.append(time.perf_counter() - start)
        del value
    return statistics.median(times)


async def one_by_one(submit, fn, count):
    values = [await pending for pending in [submit(fn, number) for number in range(count)]]
    assert len(values) == count and values[-1] in (count - 1, 0)


async def by_map(submit, count, chunksize=None):
    if chunksize is None:
        values = [value async for value in submit.runtime.map(noop, range(count))]
    else:
        values = list(submit.pool.map(noop, range(count), chunksize=chunksize))
    assert values[-1] == count - 1


async def sweep_seconds(submit):
    """Tasks of 0.1 to 100 ms. Each tenfold range of lengths has about the same share of the work."""
    draw = random.Random(0)
    cases = [(seed, int(LEAST_PATHS / draw.uniform(0.001, 1))) for seed in range(SWEEP_TASKS)]
    start = time.perf_counter()
    if hasattr(submit, "runtime"):
        prices = [price async for price in submit.runtime.map(option_price, cases)]
    else:
        prices = [await pending for pending in [submit(option_price, case) for case in cases]]
    took = time.perf_counter() - start
    assert abs(statistics.mean(prices) - BLACK_SCHOLES_PRICE) < 0.1
    return took


async def commands(submit, count):
    if not hasattr(submit, "runtime"):
        return await one_by_one(submit, run_true, count)
    from callsheet import Command

    for handle in [submit.runtime.spawn(Command(["true"])) for _ in range(count)]:
        await handle
    return None


async def measure(name, only):
    figures, start = {}, time.perf_counter()
    async with PEERS[name]() as submit:
        assert await submit(noop, 1) == 1
        figures["cold"] = time.perf_counter() - start
        call = getattr(submit, "directly", submit)
        figures["spawn"] = await rate(lambda count: one_by_one(submit, noop, count))
        figures["round trip"] = await median_seconds(lambda: call(noop, 1), 50) * 1e6
        if only == "no-ops":
            return figures
        figures["main"] = await rate(lambda count: one_by_one(submit, noop_in_main, count))
        if hasattr(submit, "runtime"):
            figures["map"] = await rate(lambda count: by_map(submit, count))
        if hasattr(submit, "pool"):
            figures["map"] = max(
                [await rate(lambda count, n=n: by_map(submit, count, n)) for n in CHUNK_SIZES]
            )
        figures["sweep"] = await sweep_seconds(submit)
        figures["true"] = await rate(lambda count: commands(submit, count))
        array = make_array(ARRAY_BYTES)
        figures["array in"] = await median_seconds(lambda: call(first_item, array), 5) * 1e3
        figures["array out"] = await median_seconds(lambda: call(make_array, ARRAY_BYTES), 5) * 1e3
    return figures


if __name__ == "__main__":
    print(json.dumps(asyncio.run(measure(*sys.argv[1:]))))
