"""Code without `async`: joblib beside loky, `callsheet.sync` beside the standard pool, and an idle record.

The two sides of each row take turns, and each figure is the median of its rounds.
"""

import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from functools import partial

import numpy
import psutil
from joblib import Parallel, delayed, parallel_config
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

import callsheet.integrations.joblib  # noqa: F401
from callsheet import Executor, Task
from callsheet.sync import Runtime

ROUNDS = 9
IDLE_SECONDS = 10


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def compare(title, ours, theirs):
    first = seconds(ours), seconds(theirs)
    rounds = [(seconds(ours), seconds(theirs)) for _ in range(ROUNDS)]
    mine, other = (statistics.median(each) for each in zip(*rounds, strict=True))
    print(f"{title}: {mine:.3f} s against {other:.3f} s, {other / mine:.2f} times as fast", end="")
    print(f" (the first time: {first[0]:.3f} s against {first[1]:.3f} s)")


def under(backend, work):
    def run():
        with parallel_config(backend=backend, n_jobs=-1):
            work()

    return run


def main():
    digits = load_digits(return_X_y=True)
    large = numpy.random.default_rng(0).random(10_000_000)
    grid = {"C": [0.1, 1, 10, 100], "gamma": [1e-4, 1e-3]}
    for title, work in {
        "GridSearchCV, 40 fits": lambda: GridSearchCV(SVC(), grid, refit=False).fit(*digits),
        "200 calls on one array of 80 MB": lambda: Parallel()(delayed(len)(large) for _ in range(200)),
        "50,000 no-ops by joblib": lambda: Parallel()(delayed(abs)(n) for n in range(50_000)),
    }.items():
        compare(f"{title}, beside loky", under("callsheet", work), under("loky", work))

    with ProcessPoolExecutor() as pool, Runtime("local") as rt:
        compare(
            "10,000 no-ops by map, beside ProcessPoolExecutor",
            lambda: list(rt.map(abs, range(10_000))),
            lambda: list(pool.map(abs, range(10_000))),
        )
        compare(
            "1,000 round trips, beside ProcessPoolExecutor",
            lambda: [rt.spawn(Task(abs, (n,))).result() for n in range(1000)],
            lambda: [pool.submit(abs, n).result() for n in range(1000)],
        )

    with ProcessPoolExecutor() as pool, Executor() as ours:
        for title, work in {
            "10,000 no-ops by Executor": lambda each: wait([each.submit(abs, n) for n in range(10_000)]),
            "1,000 round trips by Executor": lambda each: [each.submit(abs, n).result() for n in range(1000)],
        }.items():
            compare(f"{title}, beside ProcessPoolExecutor", partial(work, ours), partial(work, pool))

    with tempfile.TemporaryDirectory() as folder, Runtime("local", record=folder) as rt:
        agent = psutil.Process(rt.spawn(Task(lambda: psutil.Process().ppid())).result())

        def used():
            return time.process_time() + sum(agent.cpu_times()[:2])

        before = used()
        time.sleep(IDLE_SECONDS)
        print(f"An idle runtime with a record: {(used() - before) / IDLE_SECONDS:.3%} of a core")


if __name__ == "__main__":
    main()
