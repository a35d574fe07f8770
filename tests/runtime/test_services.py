"""Services with real servers and real worlds, and what they hold. The conformance suite has the basics."""

import asyncio
import itertools
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from callsheet import PORT, Command, Retry, Runtime, Service, Settings, State, Task, TaskFailed, context
from callsheet.testing.conformance.support import FOREVER, Gate, failed, lines

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def gate(tmp_path):
    yield (gate := Gate(tmp_path / "gate"))
    gate.close()


def sleeper(**options):
    return Task(lambda: (print("up"), time.sleep(FOREVER)), **options)


def redis(*words):
    """Return a function for tasks, which gives a server a command with its own client."""

    def ask(server):
        host, port = server.address
        return subprocess.check_output(["redis-cli", "-h", host, "-p", str(port), *words], text=True).strip()

    return ask


async def test_redis_holds_no_core_and_saves_its_data_as_the_runtime_closes(tmp_path):
    database = Service(
        Command(["redis-server", "--port", PORT, "--protected-mode", "no"]), cores=0, cwd=tmp_path
    )
    async with Runtime("local", cores=1) as rt:
        server = rt.spawn(database)
        counts = [rt.spawn(Task(redis("incr", "runs"), (server,))) for _ in range(5)]
    assert sorted([await count for count in counts]) == list("12345")
    assert (await server).exit_code == 0
    async with Runtime("local", cores=1) as rt:
        assert await rt.spawn(Task(redis("get", "runs"), (rt.spawn(database),))) == "5"


async def test_redis_that_cannot_start_says_why_to_the_tasks_that_need_it(rt):
    server = rt.spawn(Service(Command(["redis-server", "--port", PORT, "--maxmemory", "plenty"])))
    assert "argument must be a memory value" in str(await failed(rt.spawn(Task(redis("ping"), (server,)))))


async def test_shares_fill_one_gpu_before_the_next_and_a_whole_one_waits_for_them(caplog):
    def visible(self=None):
        return os.environ["CUDA_VISIBLE_DEVICES"]

    async with Runtime("local", cores=4, gpus=2) as rt:
        shares = [
            rt.spawn(Service(object, gpus=share, cores=0, name=str(share))) for share in (0.1, 0.2, 0.7, 0.5)
        ]
        assert [await each.call(visible) for each in shares] == ["0", "0", "0", "1"]
        whole = rt.spawn(Task(visible, gpus=1))
        assert await rt.spawn(Task(visible, gpus=0.5)) == "1"
        assert (whole.state, '"0.5"' in whole.status()["waiting"]) == (State.NEW, True)
        await shares[-1].stop()
        assert (await whole, whole.status()["waiting"]) == ("1", None)
    [warning] = caplog.records
    assert (warning.levelno, '"0.5"' in warning.message) == (logging.WARNING, True)


async def test_small_tasks_get_the_cores_that_a_waiting_job_cannot_use():
    async with Runtime("local", cores=3) as rt:
        running = rt.spawn(sleeper(cores=2))
        await lines(running)
        waiting = rt.spawn(Task(int, cores=2))
        assert await rt.spawn(Task(abs, (-1,))) == 1
        assert waiting.state is State.NEW
        await running.cancel()


async def test_call_is_refused_a_key_and_options_of_a_process(rt):
    service = rt.spawn(Service(dict))
    with pytest.raises(ValueError, match="depends on the state"):
        Task(dict.copy, on=service, key="copy")
    with pytest.raises(ValueError, match="depends on the state"):
        await anext(rt.map(dict.get, "ab", on=service, key=str))
    with pytest.raises(ValueError, match="cannot have `gpus`"):
        Task(dict.copy, on=service, gpus=1)
    with pytest.raises(AttributeError, match="predict"):
        await service.call("predict")
    with pytest.raises(AttributeError, match=r"service.call\('get'"):
        service.get("key")
    with pytest.raises(TypeError, match="returned None"):
        await rt.spawn(Service(print)).ready()
    with pytest.raises(RuntimeError, match="has no address"):
        _ = service.address


async def test_override_applies_and_a_call_keeps_its_turn_while_it_waits_for_a_value(rt, gate):
    class Log(list):
        def add(self, entry):
            self.append(entry)

    class LoudLog(Log):
        def add(self, entry):
            self.append(entry.upper())

    log, wait = rt.spawn(Service(LoudLog)), gate.wait
    await log.ready()
    log.call(Log.add, rt.spawn(Task(lambda: wait() and "first")))
    log.call(Log.add, "second")
    await rt.spawn(Task(int))
    gate.open()
    assert await log.call(list.copy) == ["FIRST", "SECOND"]


async def test_object_that_fails_to_close_fails_its_service(rt):
    class Writer:
        def close(self):
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        await rt.spawn(Service(Writer)).stop()
    async with Runtime("local", grace=0, settings=Settings(stop_timeout=0.2)) as impatient:
        stuck = impatient.spawn(Service(type("Stuck", (), {"close": lambda self: time.sleep(FOREVER)})))
    assert (await failed(stuck)).failure.kind == "timeout"


async def test_sub_task_that_needs_its_parents_gpu_fails_naming_it():
    def parent():
        return context().spawn(Task(int, gpus=1)).result()

    async with Runtime("local", cores=2, gpus=1) as rt:
        with pytest.raises(TaskFailed, match=r'can never start.*"trainer"'):
            await rt.spawn(Task(parent, gpus=1, name="trainer"))


async def test_sweep_of_waiting_tasks_does_not_start_all_at_once():
    class Meeting:
        def __init__(self):
            self.callers = set()

        def note(self, pid):
            self.callers.add(pid)

    async with Runtime("local", cores=1, settings=Settings(waiting_tasks_per_core=2)) as rt:
        meeting = rt.spawn(Service(Meeting, cores=0))
        caller = Task(lambda meeting: meeting.call("note", os.getpid()).result(), (meeting,))
        handles = [rt.spawn(caller) for _ in range(30)]
        await rt.settle(handles)
    changes = sorted((time, state.terminal) for each in handles for state, time in each.history[1:])
    running = [sum(-1 if ended else 1 for _, ended in changes[:count]) for count in range(len(changes))]
    assert ({each.state for each in handles}, max(running) <= 3) == ({State.DONE}, True)


def test_sub_task_sees_what_a_plain_call_from_its_parent_would(project):
    source = """
        import os, config
        from callsheet import context

        def child():
            return config.SCALE, config.SEEN, os.environ.get("STAGE"), os.getcwd()

        def parent(folder):
            config.SEEN.append("parent")
            os.environ["STAGE"] = "two"
            os.chdir(folder)
            first = context().spawn(Task(child)).result()
            config.SCALE = 5
            return first, context().spawn(Task(child)).result()

        async def main():
            config.SCALE = 3
            async with Runtime(cores=2) as rt:
                assert await rt.spawn(Task(parent, ("/usr",))) == (
                    (3, ["parent"], "two", "/usr"), (5, ["parent"], "two", "/usr")
                )
    """
    assert project(source, config="SCALE = 1\nSEEN = []") == []


@pytest.mark.heavy
async def test_torch_world_stays_warm_names_the_culprit_and_is_built_again():
    class World:
        def __init__(self):
            import torch.distributed

            torch.distributed.init_process_group("gloo")
            self.total = torch.zeros(1)

        def step(self, culprit=None):
            import torch.distributed

            if context().rank == culprit:
                raise KeyError("label")
            torch.distributed.all_reduce(part := torch.tensor([context().rank + 1.0]))
            self.total += part
            return self.total.item()

    async with Runtime("local", cores=2, grace=0.5) as rt:
        world = rt.spawn(Service(World, ranks=2, retry=Retry(1)))
        assert [await world.call(World.step) for _ in range(3)] == [[3, 3], [6, 6], [9, 9]]
        with pytest.raises(KeyError, match="label"):
            await (call := world.call(World.step, culprit=1))
        assert call.failure.rank == 1
        assert (await world.call(World.step), len(world.attempts)) == ([3, 3], 2)
        await world.call(lambda self: 1 / context().rank).wait()  # no rank blocks, but one has gone further
        assert "out of step" in str(await failed(world.call(World.step)))


async def test_mpi_world_stays_warm_unless_a_call_may_have_left_it_out_of_step(rt):
    def world():
        from mpi4py import MPI

        return MPI.COMM_WORLD

    def share(comm, word, culprits=()):
        if comm.rank in culprits:
            raise KeyError(word)
        return comm.bcast(word), os.getpid()

    service = rt.spawn(Service(world, ranks=2, mpi=True, retry=Retry(1)))
    warm = await service.call(share, "a")
    with pytest.raises(KeyError):
        await service.call(share, "b", culprits=(0, 1))
    assert await service.call(share, "a") == warm
    with pytest.raises(KeyError):
        await service.call(share, "sent, and never taken", culprits=(1,))
    assert [word for word, _ in await service.call(share, "c")] == ["c", "c"]
    assert 'Its call "share" failed on rank 1' in service.attempts[0].failure.message
    await service.stop()
    assert service.state is State.DONE


async def test_server_has_the_stop_timeout_to_end_and_fails_if_it_is_killed_or_leaves(gate):
    def server(script):
        return rt.spawn(Service(Command(f"{script}; echo up; read _ < {gate.path}", shell=True), ready="up"))

    async with Runtime("local", cores=3, grace=0, settings=Settings(stop_timeout=1)) as rt:
        saving, deaf, leaving = server("trap 'echo saved; exit' TERM"), server("trap '' TERM"), server("true")
        for each in (saving, deaf, leaving):
            await each.ready()
        await saving.stop()
        assert saving.stdout == "up\nsaved\n"
        with pytest.raises(TaskFailed, match="did not end after SIGTERM within 1 s"):
            await deaf.stop()
        gate.open()
        assert "without being asked to stop" in str(await failed(leaving))


async def test_server_does_not_take_another_on_its_port_for_itself(rt):
    with socket.create_server(("127.0.0.1", 0)) as other:
        command = Command(["sleep", FOREVER], env={"PORT": other.getsockname()[1]})
        with pytest.raises(TaskFailed, match="in use by another server"):
            await rt.spawn(Service(command, ready=PORT)).ready()


async def test_warning_names_the_task_that_is_held_up_and_not_its_holder(caplog):
    async with Runtime("local", cores=1) as rt:
        model, _ = rt.spawn(Service(object, name="model")), rt.spawn(Task(int, name="train"))
        call = rt.spawn(Service(object)).call(repr)
        await model.ready()
        assert call.status()["waiting"].startswith('Its service cannot start while the service "model"')
        await model.stop()
    assert caplog.messages[0].startswith('Task "train" cannot start while the service "model"')


@pytest.fixture
async def warning():
    """Return a function that waits for the next warning on the library's logger."""
    messages, handler = asyncio.Queue(), logging.Handler()
    handler.emit = lambda record: messages.put_nowait(record.getMessage())
    # A failure that an earlier test did not look at is logged as an error, whenever its handle is collected.
    handler.addFilter(lambda record: record.levelno == logging.WARNING)
    logging.getLogger("callsheet").addHandler(handler)
    yield messages.get
    logging.getLogger("callsheet").removeHandler(handler)


async def test_waits_that_would_never_end_are_refused_or_warned_of(warning):
    class Looping:
        async def outer(self, me):
            return me.call("outer", me).result()

    def through_a_thread(self, me):
        return ThreadPoolExecutor().submit(lambda: me.call(repr).result()).result()

    settings = Settings(notice_seconds=0.05, stream_idle_seconds=0.05)
    async with Runtime("local", cores=4, grace=0, settings=settings) as rt:
        looping = rt.spawn(Service(Looping, concurrency=4))
        with pytest.raises(RuntimeError, match="Use `await`"):
            await looping.call("outer", looping)
        service = rt.spawn(Service(object))
        awaiting = asyncio.ensure_future(service)
        assert "Leave out `await`" in await warning()
        service.call(through_a_thread, service)
        assert "on that same service" in await warning()
        async with (handle := rt.spawn(Task(lambda: (yield from itertools.count())))).stream():
            waiting = asyncio.ensure_future(handle.wait())
            assert "its stream is open and is not read" in await warning()
        await waiting
        awaiting.cancel()
        await rt.aclose(cancel=True)
    # With no grace, cancelling the inner call kills the service if that call has started.
    assert looping.failure is None or "did not end when it was interrupted" in looping.failure.message


@pytest.mark.parametrize("needs", [{"memory": "60MB"}, {"resources": {"licence": 1}}], ids=str)
async def test_task_that_needs_what_a_paused_generator_holds_says_so(warning, needs):
    size = {"memory": "100MB", "resources": {"licence": 1}}
    async with Runtime("local", grace=0, settings=Settings(stream_idle_seconds=0.05), **size) as rt:
        async with rt.spawn(Task(lambda: (yield from itertools.count()), name="feed", **needs)).stream():
            waiting = rt.spawn(Task(int, **needs))
            assert 'while the paused generator "feed" holds what it needs' in await warning()
            assert 'the paused generator "feed"' in waiting.status()["waiting"]
        assert await waiting == 0


class ExitsOnSigterm:
    def __init__(self):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    def pid(self):
        return os.getpid()

    def work(self):
        print("up")
        time.sleep(FOREVER)

    def work_beside(self):
        """Do nothing on the main thread, where the handler will run."""
        if threading.current_thread() is not threading.main_thread():
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(FOREVER)


async def test_call_that_a_handler_for_sigterm_cuts_short_is_not_done():
    async with Runtime("local", grace=1) as rt:
        service = rt.spawn(Service(ExitsOnSigterm))
        await lines(call := service.call("work"))
        await service.cancel()
        assert await call.wait() is State.FAILED


@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGTERM, "SystemExit"), (signal.SIGINT, "KeyboardInterrupt")]
)
async def test_service_that_a_signal_ends_between_calls_says_so(rt, number, cause):
    service = rt.spawn(Service(ExitsOnSigterm))
    os.kill(await service.call("pid"), number)
    await service.call("pid").wait()  # Python runs a handler only once it is awake
    await service.wait()
    assert service.failure.type_name == cause


async def test_service_that_ends_beside_a_direct_call_takes_nothing_else_with_it():
    async with Runtime("local", cores=2, settings=Settings(batch_seconds=1.5)) as rt:
        other = rt.spawn(sleeper())
        await lines(other)
        service = rt.spawn(Service(ExitsOnSigterm, concurrency=2))
        for _ in range(20):
            await service.call("pid")
        with pytest.raises(TaskFailed, match="SystemExit"):
            while True:
                await service.call("work_beside")
        assert await other.cancel()


async def test_default_timeout_of_sockets_is_not_for_a_workers_own(rt):
    def wait_for_a_child():
        socket.setdefaulttimeout(0.001)
        try:
            return context().spawn(Task(time.sleep, (0.1,))).result()
        finally:
            socket.setdefaulttimeout(None)

    assert await rt.spawn(Task(wait_for_a_child)) is None


async def test_fork_of_a_call_exits_though_another_thread_was_reporting(rt):
    def fork(_):
        from callsheet.backends.node.worker.inside.uplink import uplink

        # Python 3.12 warns of this fork, and writing that would wait for the lock.
        warnings.simplefilter("ignore", DeprecationWarning)
        is_held, has_forked = threading.Event(), threading.Event()

        def report():
            with uplink().lock:
                is_held.set()
                has_forked.wait()

        threading.Thread(target=report).start()
        is_held.wait()
        child = os.fork()
        has_forked.set()
        return child and os.waitpid(child, 0)[1]

    service = rt.spawn(Service(object, concurrency=2))
    assert await service.call(fork) == 0
    await service.stop()


async def test_background_work_goes_on_after_the_call_that_began_it(rt):
    class Reporter:
        async def start(self, log):
            self.may_go = asyncio.Event()
            self.work = asyncio.create_task(self.report(log))

        async def report(self, log):
            await self.may_go.wait()
            await log.call(list.append, await context().spawn(Task(abs, (-1,))))

        async def finish(self):
            self.may_go.set()
            await self.work

    log, reporter = rt.spawn(Service(list)), rt.spawn(Service(Reporter))
    await reporter.call("start", log)
    await reporter.call("finish")
    assert await log.call(list.copy) == [1]


def test_no_call_overwrites_what_the_service_has_of_a_module(project):
    model = """
        CONFIG, COUNTS, OTHER = {"rate": 0.1}, {}, None
        class Request:
            def __init__(self): COUNTS["made"] = True
        class Model:
            def rate(self): return CONFIG["rate"]
            def count(self, request=None):
                COUNTS["calls"] = COUNTS.get("calls", 0) + 1
                return COUNTS["calls"]
        def make(): return Model()
    """
    source = """
        import model
        from callsheet import Service

        async def main():
            async with Runtime() as rt:
                service = rt.spawn(Service(model.make))
                assert [await service.call("count") for _ in range(2)] == [1, 2]
                assert await service.call("count", model.Request()) == 3
                model.CONFIG["rate"], model.OTHER = 8.0, "new"
                assert await service.call(model.Model.rate) == 0.1
                assert await service.call(lambda self: model.OTHER) == "new"
    """
    assert project(source, model=model) == []


def test_function_of_the_object_sees_the_scripts_globals_as_its_methods_do(project):
    source = """
        from callsheet import Service, TaskFailed
        MODEL, HISTORY, STEP = None, [], 1

        class Trainer:
            def __init__(self):
                global MODEL
                MODEL = "loaded"
            def step(self):
                HISTORY.append(STEP)
                return HISTORY

        def unload(self):
            global MODEL
            MODEL = None

        async def main():
            global STEP
            async with Runtime() as rt:
                service = rt.spawn(Service(Trainer))
                await service.call(lambda self: HISTORY.append(0))
                assert await service.call(Trainer.step) == [0, 1]
                STEP = 2
                assert await service.call(lambda self: (MODEL, HISTORY, STEP)) == ("loaded", [0, 1], 2)
                await (refused := service.call(unload)).wait()
                assert "Make it a method" in refused.failure.message
    """
    assert project(source) == []


def test_every_thread_and_coroutine_of_a_service_has_the_numeric_modes(project):
    source = """
        import decimal, threading
        from callsheet import Service

        def third():
            import decimal
            return str(decimal.Decimal(1) / 3)

        class Coarse:
            def __init__(self): decimal.getcontext().prec = 2
            async def later(self): return third()
            def now(self): return third()

        async def main():
            decimal.getcontext().prec = 4
            async with Runtime(cores=2) as rt:
                meeting = rt.spawn(Service(threading.Barrier, (3,), concurrency=3))
                calls = [meeting.call(lambda self: (self.wait(), third())[1]) for _ in range(3)]
                assert [await each for each in calls] == ["0.3333"] * 3
                coarse = rt.spawn(Service(Coarse, concurrency=2))
                assert [await coarse.call(name) for name in ("later", "now")] == ["0.33"] * 2
    """
    assert project(source) == []


@pytest.mark.heavy
def test_calls_are_typed(tmp_path):
    (tmp_path / "user.py").write_text("""
from collections.abc import Iterator
from typing import assert_type
from callsheet import Runtime, Service, ServiceReference, Task, TaskFailed, context

class Model:
    def predict(self, image: bytes) -> str: return ""
    async def size(self) -> int: return 0
    def scores(self) -> Iterator[float]: yield 0.0

def inside(model: ServiceReference[Model]) -> None:
    assert_type(model.call(Model.predict, b"").result(), str)
    assert_type(context().spawn(Task(Model)).result(), Model)

async def main(rt: Runtime) -> None:
    model = rt.spawn(Service(Model))
    assert_type(await model.call(Model.predict, b""), str)
    assert_type(await model.call(Model.size), int)
    assert_type(await rt.spawn(Service(Model, ranks=2)).call(Model.predict, b""), list[str])
    assert_type(await anext(model.call(Model.scores).stream()), float)
    assert_type(await anext(rt.spawn(Task(Model().scores)).stream()), float)
    model.call(Model.predict, 3)  # type: ignore[call-overload]
""")
    check = [sys.executable, "-m", "mypy", "--strict", "user.py"]
    result = subprocess.run(check, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("concurrency", [1, 2])
async def test_async_method_that_blocks_its_loop_shows_where(concurrency):
    def read_slowly():
        print("up")
        time.sleep(FOREVER)

    class Blocking:
        async def fetch(self):
            read_slowly()

    async with Runtime("local", cores=1, grace=0) as rt:
        call = rt.spawn(Service(Blocking, concurrency=concurrency)).call(Blocking.fetch)
        await lines(call)
        async with asyncio.timeout(60):
            while "time.sleep" not in (stack := (await call.stacks())[0]):  # it may still be in `print`
                assert "in fetch" in stack
        assert stack.index("in fetch") < stack.index("in read_slowly")
        await rt.aclose(cancel=True)


async def test_server_that_is_never_ready_names_the_file_that_has_its_output(rt, tmp_path):
    log = tmp_path / "server.log"
    server = rt.spawn(Service(Command(["echo", "starting"], stdout=log), ready=PORT))
    await server.wait()
    assert server.failure.message.endswith(f"Its output is in {log}.")
