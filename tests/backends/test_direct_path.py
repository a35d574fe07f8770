"""One brief call after another goes straight to its worker, and each is still what it would be otherwise."""

import faulthandler
import os
import signal
import subprocess
import sys
import threading
from contextlib import nullcontext

import anyio
import psutil
import pytest

from callsheet import Retry, Runtime, Service, Settings, State, Task, TaskFailed, TaskTimeout, context
from callsheet.backends.agents.direct import DirectPath
from callsheet.testing.conformance.support import lines

pytestmark = [pytest.mark.anyio, pytest.mark.heavy]


def segfault():
    faulthandler._sigsegv()


def leave_a_child():
    print(subprocess.Popen(["sleep", "1000"]).pid)
    os._exit(0)


def hang():
    signal.pause()


def stop_for_a_while():
    subprocess.Popen(
        ["sh", "-c", f"until grep -q 'State:.T' /proc/{os.getpid()}/status; do :; done; kill -CONT $PPID"]
    )
    os.kill(os.getpid(), signal.SIGSTOP)
    return "continued"


ACTS = {
    "nothing": os.getpid,
    "print": lambda: print("." * 300_000),
    "raise": lambda: 1 / 0,
    "crash": segfault,
    "leave": leave_a_child,
    "hang": hang,
    "wait": lambda: (print("up"), hang()),
    "stop": stop_for_a_while,
    "large": lambda: bytes(100_000),
    "spawn": lambda: context().spawn(Task(abs, (-7,))).result(),
    "yield": lambda: (each for each in "ab"),
    "replace": lambda: setattr(sys, "stdout", None),
}


def do(act):
    return ACTS[act]()


@pytest.fixture
def sent(monkeypatch):
    """The ids of the tasks that went directly."""
    ids, takes = set(), DirectPath._takes

    def noting(self, start, *rest):
        if is_taken := takes(self, start, *rest):
            ids.add(start.task_id)
        return is_taken

    monkeypatch.setattr(DirectPath, "_takes", noting)
    return ids


@pytest.fixture
async def rt():
    # So that calls count as brief on a busy machine too.
    async with Runtime("local", cores=2, grace=0, settings=Settings(batch_seconds=1.5)) as rt:
        yield rt


@pytest.fixture
def directly(rt, sent):
    async def spawn(act, **options):
        """Return its handle, and the id of the worker that it goes to."""
        template = Task(do, ("nothing",), **options)
        for _ in range(200):
            worker = await (handle := rt.spawn(template))
            if handle.id in sent:
                spawn.last = rt.spawn(Task(do, (act,), **options))
                return spawn.last, worker
        pytest.fail("no call went directly")

    yield spawn
    assert spawn.last.id in sent


async def test_agent_sleeps_through_the_calls(rt, directly):
    handle, worker = await directly("nothing")
    agent = psutil.Process(await handle).parent()
    before = agent.num_ctx_switches().voluntary
    assert {await rt.spawn(Task(do, ("nothing",))) for _ in range(300)} == {worker}
    assert agent.num_ctx_switches().voluntary - before < 100


@pytest.mark.parametrize(
    ("act", "value"),
    [
        ("large", bytes(100_000)),
        ("spawn", 7),
        ("yield", ["a", "b"]),
        ("replace", None),
        ("stop", "continued"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
async def test_call_may_do_all_that_a_task_may(rt, directly, act, value):
    handle, _ = await directly(act)
    assert await handle == value
    assert await rt.spawn(Task(do, ("nothing",)))


async def test_output_is_complete_and_its_own(rt, directly):
    handle, _ = await directly("print")
    await handle
    await (following := rt.spawn(Task(do, ("nothing",))))
    assert (handle.stdout, following.stdout) == ("." * 300_000 + "\n", "")


async def test_exception_arrives(directly):
    handle, _ = await directly("raise")
    with pytest.raises(ZeroDivisionError):
        await handle


async def test_crash_says_where(directly):
    handle, _ = await directly("crash")
    with pytest.raises(TaskFailed, match=r"(?s)SIGSEGV.*in segfault"):
        await handle


async def test_nothing_of_a_call_outlives_it(directly):
    handle, _ = await directly("leave")
    await handle.wait()
    assert not psutil.pid_exists(int(handle.stdout))


async def test_call_that_hangs_is_timed_out(directly):
    handle, worker = await directly("hang", timeout=1)
    with pytest.raises(TaskTimeout, match="in hang"):
        await handle
    assert not psutil.pid_exists(worker)


async def test_call_is_cancelled_and_others_run_meanwhile(rt, directly, sent):
    handle, _ = await directly("hang")
    assert await rt.spawn(Task(abs, (-1,))) == 1
    assert await handle.cancel()


async def test_call_goes_elsewhere_if_its_worker_has_died_before_reading_it(rt, sent):
    while (handle := rt.spawn(Task(do, ("nothing",)))) and (worker := await handle) and handle.id not in sent:
        pass
    os.kill(worker, signal.SIGKILL)
    while psutil.pid_exists(worker):  # without a turn of the loop, in which the application would hear of it
        os.sched_yield()
    handle = rt.spawn(Task(do, ("nothing",)))
    assert await handle != worker
    assert [state for state, _ in handle.history] == [State.NEW, State.RUNNING, State.DONE]


@pytest.mark.parametrize(("end", "farewell"), [("pass", "in peace"), ("os.kill(os.getpid(), 9)", "")])
def test_lent_worker_ends_with_the_application(script, tmp_path, end, farewell):
    os.mkfifo(tmp_path / "held")
    app = script(f"""
        import atexit, os
        from callsheet import Task, sync
        def work(number):
            if number == 0:
                atexit.register(os.write, os.open("held", os.O_WRONLY), b"in peace")
        with sync.Runtime("local", cores=1) as rt:
            for number in range(100):
                rt.spawn(Task(work, (number,))).result()
            {end}
    """)
    assert (tmp_path / "held").read_text() in (farewell, "in peace")  # which ends when the worker has
    app.communicate()


async def test_call_gets_the_value_of_the_one_before(rt, sent):
    handle = rt.spawn(Task(int, (0,)))
    for _ in range(50):
        await (handle := rt.spawn(Task(sum, ([handle, 1],))))
    assert (await handle, handle.id in sent) == (50, True)


class Plain:
    calls = 0

    def do(self, act):
        self.calls += 1
        return do(act)

    def count(self):
        return self.calls

    def grow_when_told(self, fifo):
        def grow():
            with open(fifo) as told:
                told.read()
            self.hoard = b"x" * 300_000_000

        threading.Thread(target=grow, daemon=True).start()

    def print_when_told(self, folder):
        def talk():
            (folder / "told").read_text()
            print("." * 300_000)
            (folder / "done").write_text("")

        threading.Thread(target=talk, daemon=True).start()


class OnALoop(Plain):
    async def do(self, act):
        if act == "wait":
            print("up")
            await anyio.sleep_forever()
        return super().do(act)


@pytest.fixture(params=[Plain, OnALoop])
def kind(request):
    return request.param


@pytest.fixture(params=[1, 2])
async def service(request, rt, kind):
    return rt.spawn(Service(kind, concurrency=request.param, retry=Retry(1)))


async def call_directly(service, sent, act):
    """Return its handle, and how many calls came before it."""
    for count in range(1, 200):
        await (handle := service.call("do", "nothing"))
        if handle.id in sent:
            return service.call("do", act), count
    pytest.fail("no call went directly")


async def test_agent_sleeps_through_calls_of_a_services_methods(service, sent):
    handle, count = await call_directly(service, sent, "nothing")
    agent = psutil.Process(await handle).parent()
    before = agent.num_ctx_switches().voluntary
    for number in range(count + 2, count + 152):
        await service.call("do", "nothing")
        assert await service.call("count") == number
    assert agent.num_ctx_switches().voluntary - before < 100


async def test_services_call_may_do_all_that_another_may_and_runs_once(rt, service, kind, sent):
    values = {"large": bytes(100_000), "yield": ["a", "b"], "stop": "continued", "print": None, "raise": None}
    if kind is OnALoop:
        del values["yield"]  # a coroutine's generator is a value, which cannot travel
    calls = 0
    for act, value in values.items():
        handle, count = await call_directly(service, sent, act)
        calls += count + 1
        with pytest.raises(ZeroDivisionError) if act == "raise" else nullcontext():
            assert await handle == value
        assert handle.id in sent
        assert handle.stdout == ("." * 300_000 + "\n" if act == "print" else "")
        await rt.spawn(Task(int))  # or the agent might ask for the service back only during the next act
    assert await service.call("count") == calls


async def test_services_call_that_crashes_says_where_and_is_not_made_again(service, sent):
    handle, _ = await call_directly(service, sent, "crash")
    with pytest.raises(TaskFailed, match=r"(?s)SIGSEGV.*in segfault"):
        await handle
    assert (handle.id in sent, await service.call("count")) == (True, 0)


async def test_services_call_is_interrupted_and_the_service_lives(sent, kind):
    async with Runtime("local", settings=Settings(batch_seconds=1.5)) as rt:
        service = rt.spawn(Service(kind))
        handle, count = await call_directly(service, sent, "wait")
        await lines(handle)
        assert await handle.cancel()
        assert handle.id in sent
        assert await service.call("count") == count + (kind is Plain)


async def test_lent_services_memory_is_watched(rt, sent, tmp_path):
    os.mkfifo(tmp_path / "told")
    service = rt.spawn(Service(Plain, memory="150M"))
    await service.call("grow_when_told", tmp_path / "told")
    handle, _ = await call_directly(service, sent, "nothing")
    await handle
    (tmp_path / "told").write_text("")
    await service.wait()
    assert service.failure.kind == "memory"


async def test_lent_service_goes_on_writing_while_the_loop_is_blocked(service, sent, tmp_path):
    for name in ("told", "done"):
        os.mkfifo(tmp_path / name)
    await service.call("print_when_told", tmp_path)
    handle, _ = await call_directly(service, sent, "nothing")
    await handle
    (tmp_path / "told").write_text("")
    (tmp_path / "done").read_text()
    await service.stop()
    assert service.stdout == "." * 300_000 + "\n"
