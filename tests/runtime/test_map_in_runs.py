"""A map's brief items share tasks, and each is still what it would be alone.

Every test first has enough brief items for runs to form, and then one that does something more.
"""

import contextlib
import faulthandler
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import anyio
import pytest

from callsheet import Observer, Runtime, Settings, Task, TaskCanceled, TaskFailed, context, sync
from callsheet._runtime import map_runs
from callsheet.actors import Submitter

pytestmark = [pytest.mark.anyio, pytest.mark.heavy]
MANY, ODD = 3000, 2500
# So that a busy machine still gives runs of many items.
PATIENT = Settings(batch_seconds=0.2)


@pytest.fixture
def lengths(monkeypatch):
    """Those of the runs that are spawned."""
    seen, spawn = [], map_runs.FunctionSpawning.spawn

    def counting(self, items, *others):
        seen.append(len(items))
        return spawn(self, items, *others)

    monkeypatch.setattr(map_runs.FunctionSpawning, "spawn", counting)
    return seen


@pytest.fixture
async def rt(lengths):
    async with Runtime(cores=2, settings=PATIENT) as rt:
        yield rt
    assert sum(lengths) > MANY // 3


async def until_failure(values):
    read = []
    with pytest.raises(Exception) as raised:
        async for value in values:
            read.append(value)
    return read, raised.value


def with_one_odd(act):
    return lambda number: act() if number == ODD else number


def segfault():
    faulthandler._sigsegv()


@pytest.mark.parametrize("ordered", [True, False])
async def test_each_item_runs_once_with_an_id_of_its_own(rt, tmp_path, ordered):
    def note(number):
        with open(tmp_path / "ran", "a") as file:
            file.write(f"{number}\n")
        if number % 500 == 0:
            print("which ends its run")
        return number, context().task_id

    numbers, ids = zip(*[each async for each in rt.map(note, range(MANY), ordered=ordered)], strict=True)
    assert (list(numbers) if ordered else sorted(numbers)) == list(range(MANY))
    assert sorted(map(int, (tmp_path / "ran").read_text().split())) == list(range(MANY))
    assert len(set(ids)) == MANY


@pytest.mark.parametrize(
    ("act", "told"),
    [
        (lambda: 1 / 0, "division by zero"),
        (segfault, "in segfault"),
        (lambda: os._exit(3), "code 3"),
        (threading.Lock, "could not be pickled"),
    ],
)
async def test_failure_is_that_of_its_item_and_comes_after_all_values_before_it(rt, act, told):
    read, error = await until_failure(rt.map(with_one_odd(act), range(MANY)))
    assert read == list(range(ODD))
    assert told in str(error)


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


async def test_value_that_cannot_be_loaded_fails_its_item(rt):
    read, error = await until_failure(rt.map(with_one_odd(Unloadable), range(MANY)))
    assert (read, error.failure.kind) == (list(range(ODD)), "serialization")


async def test_failure_has_the_output_of_its_own_item_alone(rt):
    def work(number):
        if number >= ODD - 1:
            print(f"from {number}", file=sys.stderr)
            time.sleep(0.01)  # in which the agent empties the pipe
        return os._exit(1) if number == ODD else number

    _, error = await until_failure(rt.map(work, range(MANY)))
    assert error.failure.stderr_tail == f"from {ODD}\n"


async def test_slow_item_holds_up_neither_the_values_before_it_nor_the_items_after_it(rt, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")

    def work(number):
        if number == ODD:
            return gate.read_text()
        return gate.write_text("opened") if number == ODD + 1 else number

    values = [value async for value in rt.map(work, range(MANY))]
    assert values == [*range(ODD), "opened", len("opened"), *range(ODD + 2, MANY)]


async def test_item_that_hangs_is_found_by_its_id_and_cancelled(rt, tmp_path):
    os.mkfifo(ids := tmp_path / "ids")

    def hang():
        ids.write_text(str(context().task_id))
        signal.pause()

    async with anyio.create_task_group() as group:

        @group.start_soon
        async def cancel():
            handle = rt[await anyio.to_thread.run_sync(ids.read_text)]
            assert "in hang" in (await handle.stacks())[0]
            await handle.cancel()

        read, error = await until_failure(rt.map(with_one_odd(hang), range(MANY)))
    assert (read, type(error)) == (list(range(ODD)), TaskCanceled)


def yield_two():
    yield from "ab"


def yield_none():
    yield from ()


@pytest.mark.parametrize(
    ("act", "value"),
    [
        (yield_two, ["a", "b"]),
        (yield_none, []),
        (lambda: context().spawn(Task(abs, (-7,))).result(), 7),
        (lambda: bytes(100_000), bytes(100_000)),
        (lambda: bytes(20_000_000), bytes(20_000_000)),
        (lambda: anyio.sleep(0), None),
    ],
    ids=["generator", "empty generator", "sub-task", "large", "shared", "coroutine"],
)
async def test_item_may_do_all_that_a_task_may(rt, act, value):
    values = [each async for each in rt.map(with_one_odd(act), range(MANY))]
    assert values == [*range(ODD), value, *range(ODD + 1, MANY)]


TRACES = {
    "variable": (lambda: os.environ.update(TRACE="1"), lambda: "TRACE" in os.environ),
    "directory": (lambda: os.chdir("/"), lambda: os.getcwd() == "/"),
    "umask": (lambda: os.umask(0o777), lambda: os.umask(0o022) == 0o777),
    "alarm": (lambda: signal.alarm(1000), lambda: bool(signal.alarm(0))),
    "mask": (
        lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP]),
        lambda: bool(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    ),
    "handler": (
        lambda: signal.signal(signal.SIGTERM, print),
        lambda: signal.getsignal(signal.SIGTERM) is print,
    ),
    "redirection": (lambda: os.dup2(0, 1), lambda: os.path.sameopenfile(0, 1)),
    "child": (
        lambda: setattr(sys, "child", subprocess.Popen(["sleep", "1000"])),
        lambda: hasattr(sys, "child"),
    ),
}


@pytest.mark.parametrize("trace", TRACES)
async def test_item_finds_no_trace_of_the_one_before(rt, trace):
    leave, find = TRACES[trace]

    def work(number):
        is_there = find()
        if number == ODD:
            leave()
        return is_there

    assert not any([each async for each in rt.map(work, range(MANY))])


@dataclass
class Point:
    x: int


async def test_items_may_be_objects_and_handles_and_need_not_travel(rt):
    items = [*map(Point, range(ODD)), rt.spawn(Task(Point, (ODD,))), threading.Lock()]
    read, error = await until_failure(rt.map(lambda point: Point(-point.x), items))
    assert read == [Point(-number) for number in range(ODD + 1)]
    assert isinstance(error, TaskFailed)


async def test_error_of_the_source_comes_after_all_its_items(rt):
    def source():
        yield from range(ODD)
        raise KeyError

    read, error = await until_failure(rt.map(abs, source()))
    assert (read, type(error)) == (list(range(ODD)), KeyError)


async def test_source_is_read_no_further_than_the_window(lengths):
    taken = []
    async with Runtime(cores=2, settings=Settings(map_window=400, batch_seconds=0.2)) as rt:
        async for number in rt.map(abs, (taken.append(each) or each for each in range(MANY))):
            assert len(taken) - number <= 400
    assert sum(lengths) > MANY // 3


async def test_rest_of_a_run_is_not_refused_for_the_pending_tasks(lengths):
    async with Runtime(cores=2, settings=Settings(pending_tasks=3, batch_seconds=0.2)) as rt:
        assert [each async for each in rt.map(with_one_odd(print), range(MANY))][ODD - 1 :][:3] == [
            ODD - 1,
            None,
            ODD + 1,
        ]
    assert sum(lengths) > MANY // 3


class Counting(Observer):
    def spawned(self, task):
        pass


class Own(Submitter):
    pass


@pytest.mark.parametrize(
    ("runtime", "options"),
    [
        ({}, {"handles": True}),
        ({}, {"timeout": 100}),
        ({}, {"name": str}),
        ({"observers": [Counting()]}, {}),
        ({"submitter": Own()}, {}),
        ({"settings": Settings(send_ahead=1)}, {}),
        ({"settings": Settings(tasks_per_worker=1000)}, {}),
    ],
)
async def test_whatever_applies_to_each_item_keeps_it_a_task_of_its_own(lengths, runtime, options):
    async with Runtime(cores=2, **runtime) as rt:
        assert len([each async for each in rt.map(abs, range(300), **options)]) == 300
    assert lengths == []


def test_runs_need_no_event_loop(lengths):
    with sync.Runtime(cores=2, settings=PATIENT) as rt:
        assert list(rt.map(with_one_odd(print), range(MANY))) == [*range(ODD), None, *range(ODD + 1, MANY)]
    assert sum(lengths) > MANY // 3


async def read_until_exhausted(rt, work):
    """Return the values so far and the map, once that has taken its last item."""
    reading, read = anyio.CancelScope(), []

    def source():
        yield from range(MANY)
        reading.cancel()

    values = rt.map(work, source())
    with reading:
        async for value in values:
            read.append(value)
    return read, values


def waiting_at_the_end(gate, act):
    """The third item from the end waits for the gate, and then does what leaves the last two over."""
    os.mkfifo(gate)
    return lambda number: (gate.read_text(), act())[1] if number == MANY - 3 else number


@pytest.mark.parametrize("act", [yield_none, Unloadable])
async def test_closing_waits_for_every_item_that_was_taken(lengths, tmp_path, act):
    async with (
        anyio.create_task_group() as group,
        Runtime(cores=2, settings=Settings(batch_seconds=100)) as rt,
    ):
        read, values = await read_until_exhausted(rt, waiting_at_the_end(tmp_path / "gate", act))
        group.start_soon(anyio.to_thread.run_sync, (tmp_path / "gate").write_text, "")
    if act is yield_none:
        assert read + [each async for each in values] == [*range(MANY - 3), [], MANY - 2, MANY - 1]
    else:
        rest, error = await until_failure(values)
        assert (read + rest, error.failure.kind) == (list(range(MANY - 3)), "serialization")
    assert lengths


async def test_closing_with_cancel_is_raised_in_its_turn(lengths, tmp_path):
    rt = Runtime(cores=2, settings=Settings(batch_seconds=100))
    read, values = await read_until_exhausted(rt, waiting_at_the_end(tmp_path / "gate", print))
    await rt.aclose(cancel=True)
    rest, error = await until_failure(values)
    assert (read + rest, type(error)) == (list(range(len(read + rest))), TaskCanceled)
    assert lengths


@pytest.mark.parametrize("after", range(ODD, ODD + 5))
async def test_map_that_another_coroutine_closes_yields_no_item_out_of_turn(rt, after):
    values, read = rt.map(lambda number: time.sleep(0.0001) or number, itertools.count()), []
    async with anyio.create_task_group() as group:
        with contextlib.suppress(TaskCanceled):
            async for value in values:
                read.append(value)
                if value == after:
                    group.start_soon(values.aclose)
    assert read == list(range(len(read)))


async def test_handle_by_id_never_gives_another_items_outcome(lengths, tmp_path):
    os.mkfifo(ids := tmp_path / "ids")
    os.mkfifo(gate := tmp_path / "gate")

    def wait():
        ids.write_text(str(context().task_id))
        yield gate.read_text()  # which ends its run

    async def read(values):
        assert len([each async for each in values]) == MANY

    async with (
        Runtime(cores=2, settings=Settings(batch_seconds=100)) as rt,
        anyio.create_task_group() as group,
    ):
        group.start_soon(read, rt.map(with_one_odd(wait), range(MANY)))
        waiting = int(await anyio.to_thread.run_sync(ids.read_text))
        neighbours = []
        for other in (waiting - 1, waiting + 1):
            with contextlib.suppress(KeyError):  # it is in another run, which has ended
                neighbours.append(rt[other])
        handle = rt[waiting]
        with pytest.raises(ValueError, match="handles=True"):
            rt.spawn(Task(print, (handle,)))
        await anyio.to_thread.run_sync(gate.write_text, "opened")
        assert (handle.id, await handle) == (waiting, ["opened"])
        assert neighbours
        for neighbour in neighbours:
            with contextlib.suppress(LookupError):
                assert await neighbour == ODD + neighbour.id - waiting


def test_item_is_found_by_its_id_without_an_event_loop(lengths, tmp_path):
    os.mkfifo(ids := tmp_path / "ids")

    def hang():
        ids.write_text(str(context().task_id))
        signal.pause()

    with sync.Runtime(cores=2, settings=PATIENT) as rt, ThreadPoolExecutor() as threads:
        reading = threads.submit(list, rt.map(with_one_odd(hang), range(MANY)))
        assert rt[ids.read_text()].cancel() is True
        assert isinstance(reading.exception(), TaskCanceled)
    assert lengths


async def test_host_answers_pings_while_it_gathers_its_news():
    async with Runtime(cores=1, settings=Settings(batch_seconds=100, host_timeout=6)) as rt:
        await rt.spawn(Task(print, (0,)))  # which shows that it is brief
        handles = [rt.spawn(Task(print, (number,))) for number in range(20)]
        assert [await handle for handle in handles] == [None] * 20
