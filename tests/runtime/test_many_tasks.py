"""map, as_completed, settle and events."""

import gc
import itertools
import os
import time
import weakref

import anyio
import pytest

from callsheet import Runtime, Settings, State, Task
from callsheet.testing.conformance.support import FOREVER, Gate, alive, lines

pytestmark = pytest.mark.anyio


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.close()


async def test_map_reads_an_endless_source_only_as_far_as_its_window():
    source = itertools.count()
    async with Runtime("local", cores=2, settings=Settings(map_window=50)) as rt:
        values = rt.map(abs, source)
        assert [await anext(values) for _ in range(1000)] == list(range(1000))
        await values.aclose()
    assert next(source) <= 1050


async def test_unordered_map_does_not_wait_for_a_slow_item(rt, gate):
    wait, seen = gate.wait, []
    async for value in rt.map(lambda n: n or (wait() and 0), range(200), ordered=False):
        seen.append(value)
        if len(seen) == 199:
            gate.open()
    assert (sorted(seen), seen[-1]) == (list(range(200)), 0)


async def test_map_yields_results_while_an_async_source_is_waiting(rt):
    consumed = anyio.Event()

    async def source():
        yield -1
        await consumed.wait()
        yield -2

    values = []
    async for value in rt.map(abs, source()):
        values.append(value)
        consumed.set()
    assert values == [1, 2]


@pytest.mark.parametrize("is_async", [False, True])
async def test_error_of_the_source_comes_after_the_items_before_it(rt, is_async):
    def source():
        yield from range(3)
        raise OSError("the list is unreadable")

    async def async_source():
        for item in source():
            yield item

    values = []
    with pytest.raises(OSError, match="unreadable"):
        async for value in rt.map(abs, async_source() if is_async else source()):
            values.append(value)
    assert values == [0, 1, 2]


async def test_failure_in_map_cancels_the_rest(rt, gate):
    path = gate.path

    def member(number):
        if number:
            with open(path, "w") as pipe:
                print(os.getpid(), file=pipe)
            time.sleep(FOREVER)
        with open(path) as pipe:
            raise ValueError(pipe.readline().strip())

    with pytest.raises(ValueError) as caught:
        await anext(rt.map(member, range(2)))
    assert not alive(str(caught.value))


async def test_map_that_is_let_go_cancels_the_rest():
    async with Runtime("local", cores=2) as rt:
        async for _ in rt.map(time.sleep, [0, FOREVER, FOREVER]):
            events = rt.events()
            break
    assert [event.state async for event in events if event.state.terminal] == ["CANCELED", "CANCELED"]


async def test_map_with_handles_goes_on_after_failures(rt):
    handles = [h async for h in rt.map(lambda n: 1 / n, [1, 0, 2], handles=True, name=lambda n: f"over {n}")]
    assert [(h.name, h.state) for h in handles] == [
        ("over 1", "DONE"),
        ("over 0", "FAILED"),
        ("over 2", "DONE"),
    ]
    assert handles[1].failure.type_name == "ZeroDivisionError"


async def test_as_completed_yields_in_order_of_ending(rt, gate):
    slow, quick = rt.spawn(Task(gate.wait)), rt.spawn(Task(abs, (1,)))
    order = []
    async for handle in rt.as_completed([slow, quick]):
        order.append(handle)
        gate.open()
    assert order == [quick, slow]


async def test_settle_groups_failures_by_cause(rt):
    def member(number):
        if number % 10 == 0:
            raise ValueError(f"negative density in cell {number}")
        return 1 / (number - 7)

    sleeper = rt.spawn(Task(time.sleep, (FOREVER,)))
    await sleeper.cancel()
    outcome = await rt.settle([sleeper, *(rt.spawn(Task(member, (n,), name=f"m{n}")) for n in range(100))])
    text = str(outcome)
    assert (len(outcome.done), len(outcome.failed), outcome.canceled) == (89, 11, [sleeper])
    assert text.startswith("89 done, 11 failed, 1 canceled\n\n10 x raised: ValueError: negative density")
    assert "1 x raised: ZeroDivisionError" in text
    assert text.count("Traceback") == 2


async def test_events_tell_each_change_and_end_with_the_runtime():
    async with Runtime("local") as rt:
        events = rt.events()
        handle = rt.spawn(Task(abs, (1,)))
    seen = [event async for event in events]
    assert [(event.state, event.time) for event in seen] == list(handle.history)
    assert {(event.task_id, event.name, event.missed) for event in seen} == {(handle.id, "abs", 0)}


async def test_slow_reader_of_events_is_told_what_it_missed():
    async with Runtime("local", settings=Settings(event_backlog=10)) as rt:
        events = rt.events()
        await rt.settle([rt.spawn(Task(abs, (n,))) for n in range(100)])
    assert [event.missed async for event in events] == [290] + [0] * 9


async def test_live_task_can_be_looked_up_by_its_id(rt):
    handle = rt.spawn(Task(lambda: (print("up"), time.sleep(FOREVER))))
    await lines(handle)
    assert rt[handle.id] is rt[str(handle.id)] is handle
    await handle.cancel()
    with pytest.raises(KeyError, match="no unfinished task"):
        rt[handle.id]


async def test_spawn_past_the_limit_is_refused_and_room_can_be_awaited(gate):
    async with Runtime("local", settings=Settings(pending_tasks=2)) as rt:
        first = [rt.spawn(Task(gate.wait)) for _ in range(2)]
        with pytest.raises(RuntimeError, match=r"2 unfinished tasks.*rt.room"):
            rt.spawn(Task(print))
        gate.open()
        await rt.room()
        assert State.DONE in {handle.state for handle in first}
        assert await rt.spawn(Task(abs, (-1,))) == 1
        assert [value async for value in rt.map(abs, range(50))] == list(range(50))


async def test_several_readers_can_share_one_map(rt):
    values, seen = rt.map(lambda n: time.sleep(0.01) or n, range(20)), []

    async def read():
        async for value in values:
            seen.append(value)

    async with anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(read)
    assert seen == list(range(20))


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_map_ends_when_its_source_is_cancelled(rt):
    async def source():
        yield 1
        raise anyio.get_cancelled_exc_class()

    with pytest.raises(RuntimeError, match="source of the items was cancelled"):
        async for _ in rt.map(abs, source()):
            pass


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_tasks_start_during_a_tight_loop_of_spawns(rt):
    first = rt.spawn(Task(abs, (-1,)))
    while not first.state.terminal:  # the event loop gets no turn
        rt.spawn(Task(abs, (0,)))
    assert await first == 1


async def test_no_task_starts_during_a_loop_that_works_between_its_spawns():
    async with Runtime("local", settings=Settings(turn_seconds=1e-6)) as rt:  # by which any work is long
        handles = [rt.spawn(Task(abs, (number,))) for number in range(5000)]
        assert {handle.state for handle in handles} == {State.NEW}
        await rt.aclose(cancel=True)


async def test_map_that_is_let_go_frees_its_results_without_the_garbage_collector(rt):
    gc.disable()
    try:
        values = rt.map(lambda number: {number}, range(3), handles=True)
        await anext(values)
        await rt.aclose()
        unread = [weakref.ref(handle) for handle in values._window.held.values()]
        del values
        assert [each() for each in unread] == [None, None]
    finally:
        gc.enable()
