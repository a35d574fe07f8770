"""Run by test_launches.py, under `dragon -s`."""

import gc
import hashlib
import os
import signal
import socket
import subprocess
import threading
import time

import numpy
import psutil
import pytest
from dragon.data.ddict import DDict
from dragon.globalservices import api_setup, channel, process
from dragon.native.queue import Queue

from callsheet import Command, Runtime, Settings, State, Task, context
from callsheet.backends.dragon import calls
from callsheet.backends.dragon.backend import DragonBackend
from callsheet.testing import BackendConformance
from callsheet.testing.conformance.support import FOREVER, alive, failed, lines, printed, python
from on_dragon.sharing import anyio_backend, shared_runtime  # noqa: F401

pytestmark = pytest.mark.anyio
CORES = 4


class TestConformance(BackendConformance):
    def make_backend(self):
        return DragonBackend()

    @pytest.fixture
    def rt(self, shared_runtime):
        return shared_runtime


@pytest.fixture
async def rt():
    async with Runtime(cores=CORES) as runtime:
        yield runtime
        await runtime.aclose(cancel=True)


def family():
    """Return a task that prints the ids of its worker, agent, watchdog and relay, and of a runaway child."""

    def linger():
        child = subprocess.Popen(["sleep", str(FOREVER)], start_new_session=True)
        print(os.getpid(), *[parent.pid for parent in psutil.Process().parents()[:3]], child.pid)
        time.sleep(FOREVER)

    return Task(linger)


@pytest.mark.parametrize("anyio_backend", ["trio", ("asyncio", {"use_uvloop": True})], ids=["trio", "uvloop"])
async def test_other_loops_get_values_errors_output_and_cancellation(rt):
    assert [value async for value in rt.map(abs, range(-2000, 0))] == list(range(2000, 0, -1))
    with pytest.raises(KeyError):
        await rt.spawn(Task(lambda: {}["label"], ranks=2))
    sleeper = rt.spawn(Command(f"echo up; sleep {FOREVER}", shell=True))
    assert await lines(sleeper) == ["up"]
    assert await sleeper.cancel()


async def test_bare_runtime_picks_dragon_and_hides_it_from_ordinary_tasks():
    def look():
        relay = psutil.Process().parents()[2]
        return "DRAGON_MY_PUID" in relay.environ(), [name for name in os.environ if "DRAGON_" in name]

    rt = Runtime()
    assert await rt.spawn(Task(look)) == (True, [])
    assert rt.hosts == [socket.gethostname()]
    await rt.aclose()


async def test_workers_are_forked_and_not_started_anew(rt):
    assert await rt.spawn(Task(lambda: psutil.Process().cmdline() == psutil.Process().parent().cmdline()))


async def test_dragon_task_uses_the_ddict_and_queue_it_is_given(rt):
    def double(store, news):
        store[context().rank] = store["seed"] * 2
        news.put(context().rank)
        print("stored")

    store, news = DDict(1, 1, 16 * 2**20), Queue()
    try:
        store["seed"] = 21
        with pytest.raises(ValueError, match=r"given a Dragon DDict\. Add dragon=True"):
            rt.spawn(Task(double, (store, news)))
        job = rt.spawn(Task(double, (store, news), ranks=2, dragon=True))
        await job
        assert (store[0], store[1], {news.get(), news.get()}) == (42, 42, {0, 1})
        assert job.stdout == "stored\nstored\n"
    finally:
        store.destroy()


async def test_dragon_task_gets_its_ddict_whatever_freed_memory_holds(rt):
    def litter():
        """As a freed array of True does. Dragon 0.15 takes that for a lock that is in use."""
        import ctypes

        import dragon.data.ddict  # noqa: F401  # first, since its import would use the memory up

        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        size = ctypes.CDLL("libdragon.so").dragon_lock_size(1)
        blocks = [ctypes.memset(libc.malloc(size), 1, size) for _ in range(20_000)]
        for block in blocks[::2]:
            libc.free(ctypes.c_void_p(block))

    class Litter:
        def __reduce__(self):
            return litter, ()

    store = DDict(1, 1, 16 * 2**20)
    try:
        store["seed"] = 21
        assert await rt.spawn(Task(lambda _, store: store["seed"], (Litter(), store), dragon=True)) == 21
    finally:
        store.destroy()


async def test_dragon_task_keeps_the_other_promises(rt):
    source = "import dragon; print(dragon.in_dragon())"
    command = rt.spawn(Command(python(source), dragon=True))
    raising = rt.spawn(Task(lambda: {}["label"], dragon=True))
    blocked = rt.spawn(Task(lambda news: (print("up"), news.get()), (news := Queue(),), dragon=True))
    assert await rt.spawn(Task(print, dragon=True)).cancel()
    assert (await command).stdout == "True\n"
    with pytest.raises(KeyError, match="label"):
        await raising
    await lines(blocked)
    assert await blocked.cancel()
    news.close()


async def test_dragon_processes_that_a_task_started_end_with_it_and_dragon_lives(rt, tmp_path):
    def supervise():
        from dragon.native.process import Process

        child = Process("/bin/sh", ["-c", f'echo $$ >"$0"; exec sleep {FOREVER}', str(tmp_path / "pid")])
        os.mkfifo(tmp_path / "pid")
        child.start()
        threading.Timer(0.5, print, [(tmp_path / "pid").read_text().strip()]).start()
        child.join()

    parent = rt.spawn(Task(supervise, dragon=True))
    (pid,) = await lines(parent)
    assert await parent.cancel()
    assert not alive(pid)
    assert await rt.spawn(Task(abs, (-1,), dragon=True)) == 1


async def test_mpi_ranks_form_a_world_and_the_culprit_is_named():
    def total(culprit):
        from mpi4py import MPI

        if MPI.COMM_WORLD.rank == culprit:
            raise KeyError("mesh")
        return MPI.COMM_WORLD.rank, MPI.COMM_WORLD.allreduce(context().rank + 1)

    async with Runtime(cores=8) as rt:
        failing, unwanted, sound = (
            rt.spawn(Task(total, (culprit,), ranks=ranks, mpi=True))
            for culprit, ranks in [(1, 2), (None, 2), (None, 3)]
        )
        await rt.spawn(Task(abs, (1,)))
        assert await unwanted.cancel()
        with pytest.raises(KeyError, match="mesh") as caught:
            await failing
    assert "rank 1 of 2" in printed(caught.value)
    assert await sound == [(0, 6), (1, 6), (2, 6)]


async def test_value_of_many_windows_arrives_intact_at_every_rank_and_back():
    data = os.urandom(5 * 2**20)
    async with Runtime(cores=2, settings=Settings(inline_bytes=2**20, link_backlog_bytes=2**18)) as rt:
        for size in (2**19, len(data)):
            both = await rt.spawn(Task(lambda got: got[::-1], (data[:size],), ranks=2))
            assert {hashlib.sha1(each[::-1]).digest() for each in both} == {
                hashlib.sha1(data[:size]).digest()
            }


@pytest.mark.heavy
@pytest.mark.timeout(600)
async def test_value_too_large_for_dragons_pool_makes_the_round_trip(rt):
    data = numpy.arange(2_500_000_000 // 8)
    assert numpy.array_equal(await rt.spawn(Task(lambda got: got, (data,))), data)


@pytest.mark.parametrize(
    ("victim", "blow", "reason"),
    [
        (1, signal.SIGKILL, "its agent died: killed by SIGKILL"),
        pytest.param(1, signal.SIGSTOP, "no sign of life", marks=pytest.mark.heavy),
        pytest.param(3, signal.SIGKILL, "no sign of life", marks=pytest.mark.heavy),
    ],
    ids=["agent killed", "agent frozen", "relay killed"],
)
async def test_broken_agent_is_replaced_and_leaves_nothing(victim, blow, reason):
    async with Runtime(cores=1, settings=Settings(host_timeout=3, call_timeout=3)) as rt:
        running, queued = rt.spawn(family()), rt.spawn(Task(abs, (-1,), host=rt.hosts[0]))
        pids = (await lines(running))[0].split()
        os.kill(int(pids[victim]), blow)
        failure = (await failed(running)).failure
        assert (failure.kind, failure.host) == ("lost", rt.hosts[0])
        assert reason in failure.message
        assert await queued == 1
        assert not any(map(alive, pids))


async def test_closing_gives_back_threads_descriptors_processes_and_queues():
    def census():
        gc.collect()
        for thread in threading.enumerate():
            if thread.name.startswith("callsheet"):
                thread.join(30)
        queues = [channel.query(each) for each in channel.get_list()]
        mine = [each for each in queues if each.state == each.State.ACTIVE]
        return threading.active_count(), psutil.Process().num_fds(), len(mine)

    before = census()
    async with Runtime() as rt:
        running = rt.spawn(family())
        pids = (await lines(running))[0].split()
        await rt.aclose(cancel=True)
    assert running.state is State.CANCELED
    psutil.wait_procs([psutil.Process(int(pid)) for pid in pids[3:4] if alive(pid)], 30)
    assert not any(map(alive, pids))
    assert all(now <= then for now, then in zip(census(), before, strict=True))
    assert gc.isenabled()


def test_call_is_answered_though_dragon_loses_its_wake_up(monkeypatch):
    """The reader of Dragon's answers is made slow to let go of its lock, as it is on a busy machine."""
    real, reading = api_setup._GS_RECV_LOCK, threading.Event()

    class SlowLock:
        def acquire(self, blocking):
            reading.set()
            return real.acquire(blocking)

        def release(self):
            time.sleep(0.1)
            real.release()

    node = calls.survey().own_node
    first, second = (calls.start_process(["sleep", seconds], node) for seconds in ("0.5", "1"))
    monkeypatch.setattr(api_setup, "_GS_RECV_LOCK", SlowLock())
    reader = threading.Thread(target=process.join, args=(first,))
    reader.start()
    reading.wait()
    assert calls.within(30, "join it", lambda: process.join(second)) == 0
    reader.join()
