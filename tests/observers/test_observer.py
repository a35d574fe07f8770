"""`Runtime(observers=[...])`."""

import asyncio
import contextvars
import gc
import sys
import threading
import weakref
from concurrent.futures import Future

import anyio
import pytest

from callsheet import Command, Observer, Retry, Runtime, Settings, State, Task, context

pytestmark = pytest.mark.anyio


class Noting(Observer):
    def __init__(self):
        self.heard = []

    def spawned(self, task):
        self.heard.append("spawned")

    def changed(self, task):
        self.heard.append((task.previous_state, task.state))

    def wrote(self, task, rank, stream, data):
        self.heard.append((rank, stream, data))

    def close(self):
        self.heard.append("closed")


async def test_observer_hears_a_tasks_whole_story_in_order():
    async with Runtime(observers=[noting := Noting()]) as rt:
        await rt.spawn(Command(["printf", "hello"]))
    assert noting.heard == [
        "spawned",
        (None, "NEW"),
        ("NEW", "RUNNING"),
        (0, "stdout", b"hello"),
        (0, "stdout", b""),
        ("RUNNING", "DONE"),
        "closed",
    ]


def fails_at_first():
    if context().attempt == 1:
        raise KeyError("cold")
    return "warm"


async def test_view_shows_each_attempt_and_agrees_with_the_handle():
    seen, views = [], set()

    class Attempts(Observer):
        def changed(self, task):
            views.add(task)
            causes = [each.failure and each.failure.type_name for each in task.attempts]
            seen.append((task.state, causes, task.failure, task.value))

    async with Runtime(observers=[Attempts()]) as rt:
        handle = rt.spawn(Task(fails_at_first, name="engine", retry=Retry(1, on=KeyError)))
    assert seen == [
        ("NEW", [], None, None),
        ("RUNNING", [None], None, None),
        ("RUNNING", ["KeyError"], None, None),
        ("RUNNING", ["KeyError", None], None, None),
        ("DONE", ["KeyError", None], None, "warm"),
    ]
    [view] = views
    assert (view.id, view.name, view.history) == (handle.id, "engine", handle.history)
    assert view.options.retry.times == 1


async def test_tasks_that_never_run_end_for_an_observer_too(tmp_path):
    ended = {}

    class Ends:  # any object with one of the methods will do
        def changed(self, task):
            if task.state.terminal:
                ended[task.name] = task.failure.kind if task.failure else task.state

    async with Runtime(record=tmp_path) as rt:
        rt.spawn(Task(abs, (-1,), key="reused"))
    async with Runtime(record=tmp_path, observers=[Ends()]) as rt:
        unpicklable = rt.spawn(Task(print, (threading.Lock(),), name="unpicklable"))
        dependent = rt.spawn(Task(print, after=[unpicklable], name="dependent"))
        await rt.spawn(Task(abs, (-1,), key="reused"))
        await rt.settle([unpicklable, dependent])
        rt.spawn(Command(["sleep", "100"]))
        await rt.aclose(cancel=True)
    assert ended == {
        "unpicklable": unpicklable.failure.kind,
        "dependent": "dependency",
        "reused": "DONE",
        "sleep": "CANCELED",
    }


async def test_spawned_runs_in_the_callers_thread_and_context():
    request = contextvars.ContextVar("request", default=None)
    places = {}

    class Placing(Observer):
        def spawned(self, task):
            places["spawned"] = threading.get_ident(), request.get()

        def changed(self, task):
            places[task.state] = threading.get_ident()

    def spawn():
        request.set("from a thread")
        return rt.spawn(Task(abs, (1,))), threading.get_ident()

    async with Runtime(observers=[Placing()]) as rt:
        _, caller = await anyio.to_thread.run_sync(spawn)
    loop = threading.get_ident()
    assert places == {"spawned": (caller, "from a thread"), "NEW": loop, "RUNNING": loop, "DONE": loop}


@pytest.mark.parametrize("error", [ZeroDivisionError, asyncio.CancelledError])
async def test_observer_that_raises_harms_no_task_and_no_other_observer(error, caplog):
    class Broken(Observer):
        def spawned(self, task):
            raise error

        def changed(self, task):
            raise error

        def wrote(self, task, rank, stream, data):
            raise error

        def close(self):
            raise error

    async with Runtime(observers=[before := Noting(), Broken(), after := Noting()]) as rt:
        for _ in range(3):
            assert (await rt.spawn(Command(["echo", "hi"]))).stdout == "hi\n"
    assert before.heard == after.heard
    assert (before.heard.count(("RUNNING", "DONE")), before.heard[-1]) == (3, "closed")
    blamed = [record.getMessage().split("Broken.")[1].split("(")[0] for record in caplog.records]
    assert blamed == ["spawned", "changed", "wrote", "close"]
    assert all(record.exc_info[0] is error for record in caplog.records)


async def test_observer_cannot_spoil_the_value_that_a_record_keeps(tmp_path):
    class Meddling(Observer):
        def changed(self, task):
            if task.state is State.DONE:
                task.value.clear()

    async with Runtime(record=tmp_path, observers=[Meddling()]) as rt:
        rt.spawn(Task(list, ("ab",), key="letters"))
    async with Runtime(record=tmp_path) as rt:
        handle = rt.spawn(Task(list, ("ab",), key="letters"))
    assert (await handle, handle.attempts) == (["a", "b"], ())


async def test_observer_may_spawn():
    class Following(Observer):
        def changed(self, task):
            if task.name == "first" and task.state is State.DONE:
                self.second = rt.spawn(Task(abs, (task.value,), name="second"))

    async with Runtime(observers=[following := Following()]) as rt:
        await rt.spawn(Task(int, ("-3",), name="first"))
        assert await following.second == 3


async def test_observers_close_last_first_each_after_the_future_of_the_one_before():
    order, loop_is_free = [], threading.Event()

    class Quick(Observer):
        def close(self):
            order.append("quick")

    class Slow(Observer):
        def close(self):
            def flush():
                loop_is_free.wait()
                order.append("slow")
                flushed.set_result(None)

            flushed = Future()
            threading.Thread(target=flush).start()
            closing.set()
            return flushed

    async def prove_that_the_loop_runs():
        await closing.wait()
        loop_is_free.set()

    closing = anyio.Event()
    async with anyio.create_task_group() as group:
        group.start_soon(prove_that_the_loop_runs)
        async with Runtime(observers=[Quick(), Slow()]) as rt:
            pass
        await rt.aclose()
    assert order == ["slow", "quick"]


def failed_future():
    future = Future()
    future.set_exception(OSError("disk full"))
    return future


@pytest.mark.parametrize(
    ("close", "told"),
    [
        (Future, "has not finished closing"),
        (failed_future, "disk full"),
        (lambda: True, "Future, not True"),
    ],
)
async def test_close_that_goes_wrong_is_logged_and_the_others_close(close, told, caplog):
    troubled = Observer()
    troubled.close = close
    async with Runtime(observers=[noting := Noting(), troubled], settings=Settings(record_timeout=0.01)):
        pass
    assert (noting.heard, caplog.text.count(told)) == (["closed"], 1)


async def test_closed_runtime_and_its_handles_do_not_keep_an_observer():
    async with Runtime(observers=[noting := Noting()]) as rt:
        handle = rt.spawn(Task(abs, (-1,)))
    gone = weakref.ref(noting)
    del noting
    gc.collect()
    assert (gone(), await handle) == (None, 1)


def test_bare_runtimes_observer_lasts_through_several_loops_and_closes_once():
    async def run(rt, wait):
        handle = rt.spawn(Task(abs, (1,)) if wait else Command(["sleep", "100"]))
        if wait:
            await handle

    rt = Runtime(observers=[noting := Noting()])
    asyncio.run(run(rt, wait=False))
    asyncio.run(run(rt, wait=True))
    assert [each[1] for each in noting.heard if each[1] in ("CANCELED", "DONE")] == ["CANCELED", "DONE"]
    assert "closed" not in noting.heard
    del rt
    gc.collect()
    assert (noting.heard[-1], noting.heard.count("closed")) == ("closed", 1)


@pytest.mark.parametrize("runtime", ["kept", "Runtime(observers=[Printing()])"])
def test_runtime_that_is_never_closed_closes_its_observer_after_the_last_task(runtime, run_script):
    printed = run_script(f"""
        import asyncio, os, sys, warnings
        from callsheet import Observer, Runtime, Task

        class Printing(Observer):
            def changed(self, task): print(task.state)
            def close(self): print("closed")

        kept = Runtime(observers=[Printing()] if {runtime == "kept"} else [])
        async def main():
            await {runtime}.spawn(Task(abs, (1,)))
        asyncio.run(main())
        warnings.simplefilter("ignore", DeprecationWarning)
        if os.fork():  # the copy exits in the ordinary way, and must close nothing
            os.wait()
    """)
    assert printed.split() == ["NEW", "RUNNING", "DONE", "closed"]


def test_spawn_without_a_loop_is_refused_before_an_observer_hears_of_it():
    rt = Runtime(observers=[noting := Noting()])
    with pytest.raises(RuntimeError, match="needs a running event loop"):
        rt.spawn(Task(print))
    asyncio.run(rt.aclose())
    assert noting.heard == ["closed"]


class Awaiting(Observer):
    async def changed(self, task):
        pass


class Counting(Observer):
    changed = 0


@pytest.mark.parametrize(
    ("observers", "told"),
    [
        (Noting(), r"must be a list, such as observers=\[MyObserver\(\)\]"),
        ([Noting], r"instances, not classes. Give Noting\(\)"),
        ([print], "is no observer: it has none of the methods spawned, changed, wrote, close"),
        ([sys], "is no observer"),
        ([Awaiting()], r"Awaiting.changed\(\) cannot be async"),
        ([Counting()], "Counting.changed must be a method, not 0"),
        ([Noting()] * 2, "given twice"),
    ],
)
def test_what_would_never_be_called_as_meant_is_refused(observers, told):
    with pytest.raises((TypeError, ValueError), match=told):
        Runtime(observers=observers)
