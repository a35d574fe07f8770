import asyncio
import contextlib
import gc
import itertools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from engine.test_shutdown import assert_all_end

import callsheet
from callsheet import Command, Observer, Service, Settings, State, Task, TaskCanceled, TaskTimeout, context
from callsheet.sync import Handle, Runtime
from callsheet.testing.conformance.support import FOREVER, Gate


@pytest.fixture(scope="module")
def shared():
    runtime = Runtime("local", cores=4)
    yield runtime
    runtime.close(cancel=True)


@pytest.fixture
def rt(shared):
    return shared


def sleeper(**options):
    return Task(lambda: (print(os.getpid(), flush=True), time.sleep(FOREVER)), **options)


def test_values_errors_ranks_and_dependencies(rt):
    first = rt.spawn(Task(pow, (2, 5)))
    assert rt.spawn(Task(lambda a, b: a + b + context().rank, (first, rt.put(10)), ranks=2)).result() == [
        42,
        43,
    ]
    assert rt.spawn(Command(["echo", "hi"], after=[first, rt.put(1)])).result().stdout == "hi\n"
    with pytest.raises(ZeroDivisionError):
        rt.spawn(Task(divmod, (1, 0))).result()
    with pytest.raises(TaskTimeout):
        rt.spawn(sleeper(timeout=0.1)).result(60)
    assert rt.put([1]).result() == [1]


def test_waiting_leaves_a_task_alone_and_cancel_ends_it(rt):
    handle = rt.spawn(sleeper())
    pid = int(next(handle.logs()).text)
    for timeout in (0, 0.01):
        with pytest.raises(TimeoutError, match="It goes on"):
            handle.result(timeout)
        assert handle.wait(timeout) is State.RUNNING
    assert rt[str(handle.id)] is handle
    assert "time.sleep(FOREVER)" in handle.stacks()[0]
    assert "1 running, 0 waiting; 4 cores" in repr(rt)
    assert handle.cancel()
    assert not psutil.pid_exists(pid)
    with pytest.raises(TaskCanceled):
        handle.result()


def test_map_reads_its_source_lazily_in_the_callers_thread(rt):
    threads = set()

    def source():
        for number in itertools.count():
            threads.add(threading.current_thread())
            yield number

    with rt.map(abs, source()) as values:
        assert list(itertools.islice(values, 5000)) == list(range(5000))
    assert threads == {threading.current_thread()}
    assert "0 running, 0 waiting" in repr(rt)
    assert sorted(rt.map(abs, rt.map(lambda n: -n, range(3000)), ordered=False)) == list(range(3000))
    assert [each.state for each in rt.each([Command(["false"]), Task(int)], handles=True)] == [
        "FAILED",
        "DONE",
    ]


def test_source_may_run_a_loop_and_a_runtime_of_its_own(rt):
    async def inner():
        async with callsheet.Runtime("local") as other:
            return await other.spawn(Task(abs, (-3,)))

    assert list(rt.map(str, (asyncio.run(inner()) for _ in range(1)))) == ["3"]


def test_async_source_is_refused(rt):
    async def source():
        yield 1

    with pytest.raises(TypeError, match="plain iterable"):
        rt.map(abs, source())


def test_settle_as_completed_and_events(rt):
    with rt.events() as events:
        handles = [rt.spawn(Task(divmod, (1, n))) for n in range(3)]
        assert set(rt.as_completed(handles)) == set(handles)
        assert {event.state for event in itertools.islice(events, 9)} == {"NEW", "RUNNING", "DONE", "FAILED"}
    settled = rt.settle(handles)
    assert [each.result() for each in settled.done] == [(1, 0), (0, 1)]
    assert repr(settled).startswith("2 done, 1 failed, 0 canceled\n\n1 x raised: ZeroDivisionError")


def test_services_and_streams(rt):
    class Counter:
        total = 0

        def add(self, n):
            self.total += n
            return self.total

        def upwards(self):
            yield from itertools.count(self.total)

    counter = rt.spawn(Service(Counter))
    counter.ready()
    assert rt.spawn(Task(lambda service: service.call("add", 2).result(), (counter,))).result() == 2
    assert counter.call(Counter.add, 3).result() == 5
    call = counter.call(Counter.upwards)
    with call.stream() as items:
        assert list(itertools.islice(items, 2000)) == list(range(5, 2005))
    assert (type(call), call.state) == (Handle, State.CANCELED)
    counter.stop()
    assert counter.state is State.DONE


def test_many_threads_share_one_runtime(rt):
    def work(n):
        singles = [rt.spawn(Task(abs, (-each,))).result() for each in range(50)]
        return sum(singles) + sum(rt.map(abs, range(n), ordered=bool(n % 2)))

    with ThreadPoolExecutor(8) as threads:
        sizes = range(500, 516)
        assert list(threads.map(work, sizes)) == [1225 + n * (n - 1) // 2 for n in sizes]


def test_it_works_inside_a_running_loop(rt):
    async def main():
        return (
            rt.spawn(Task(abs, (-1,))).result(),
            list(rt.map(abs, range(200))),
            rt.spawn(sleeper()).cancel(),
        )

    assert asyncio.run(main()) == (1, list(range(200)), True)


def test_tasks_go_on_while_the_caller_computes(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with Runtime("local", cores=1) as rt:
        stuck = rt.spawn(sleeper(timeout=0.1))
        rt.spawn(Task(pipe.write_text, ("next",)))
        assert pipe.read_text() == "next"
        assert stuck.failure.kind == "timeout"


def test_room_holds_a_producer_back():
    with Runtime("local", cores=1, settings=Settings(pending_tasks=5)) as rt:
        handles = [rt.room() or rt.spawn(Task(abs, (n,))) for n in range(500)]
        assert [each.result() for each in handles] == list(range(500))
        waiting = [rt.spawn(sleeper()) for _ in range(5)]
        with pytest.raises(RuntimeError, match=r"rt\.room\(\)"):
            rt.spawn(Task(int))
        rt.close(cancel=True)
    assert {each.state for each in waiting} == {State.CANCELED}


def test_block_waits_or_after_an_error_cancels():
    with Runtime("local") as rt:
        late = rt.spawn(Command(["sleep", "0.1"]))
        service = rt.spawn(Service(list, cores=0))
    assert (late.state, service.state, repr(rt)) == (State.DONE, State.DONE, "<Runtime: closed>")
    with pytest.raises(RuntimeError, match="closed"):
        rt.spawn(Task(int))
    with contextlib.suppress(KeyError), Runtime("local") as rt:
        endless = rt.spawn(sleeper())
        raise KeyError
    assert endless.state is State.CANCELED


def test_bare_runtime_lasts_as_long_as_its_work_and_no_longer():
    service = Runtime("local").spawn(Service(list))
    values = Runtime("local").map(abs, range(100))
    gc.collect()
    worker = psutil.Process(service.call(lambda _: os.getpid()).result())
    agent = worker.parent()
    assert sum(values) == 4950
    service.stop()
    assert_all_end([worker, agent])


def test_backend_that_does_not_start_raises_in_the_caller():
    class Broken(callsheet.backends.Backend):
        def start(self):
            raise OSError("no cluster")

    with pytest.raises(OSError, match="no cluster"):
        Runtime(Broken).spawn(Task(int))
    with pytest.raises(OSError, match="no cluster"), Runtime(Broken):
        pass


def test_observer_that_waits_is_refused_and_does_not_hang(caplog):
    class Waiting(Observer):
        def changed(self, task):
            if task.state is State.RUNNING:
                rt[task.id].result()

    with Runtime("local", observers=[Waiting()]) as rt:
        assert rt.spawn(Task(int)).result() == 0
    assert "the runtime's own thread" in caplog.text


@pytest.mark.parametrize("earlier", ["sync", "async"])
@pytest.mark.parametrize("later", ["sync", "async"])
def test_idle_runtime_that_was_never_closed_gives_up_its_record(folder, cli, earlier, later):
    kept = []

    async def cell(form):
        rt = (Runtime if form == "sync" else callsheet.Runtime)("local", record=folder)
        kept.append(rt)
        handle = rt.spawn(Task(os.getpid, key="pid"))
        return handle.result() if form == "sync" else await handle

    async def notebook():
        assert await cell(earlier) == await cell(later)
        kept[1].close() if later == "sync" else await kept[1].aclose()

    asyncio.run(notebook())
    status = cli.status(folder)
    assert (status["runs"], status["reused"], cli.status(folder, "--run", 1)["run"]["state"]) == (
        2,
        1,
        "finished",
    )
    if earlier == "sync":
        with pytest.raises(RuntimeError, match="a newer one took its record"):
            kept[0].spawn(Task(int))


def test_runtime_that_is_busy_or_in_its_block_keeps_its_record(folder, tmp_path):
    with Runtime("local", record=folder), pytest.raises(RuntimeError, match="in use"):
        Runtime("local", record=folder).spawn(Task(int))
    with (
        contextlib.closing(Gate(tmp_path / "gate")) as gate,
        contextlib.closing(Runtime(record=folder)) as rt,
    ):
        busy = rt.spawn(Task(gate.wait))
        with pytest.raises(RuntimeError, match="in use"):
            Runtime("local", record=folder).spawn(Task(int))
        assert busy.cancel()


STUBBORN = """
    import os, signal, sys, time
    from callsheet import Task
    from callsheet.sync import Runtime

    def stubborn():
        signal.signal(signal.SIGTERM, lambda *_: os.write(1, b"asked to stop\\n"))
        print(os.getpid(), flush=True)
        time.sleep(3600)
"""


def test_ctrl_c_in_result_ends_only_the_wait(script):
    process = script(f"""{STUBBORN}
    with Runtime(echo=True, grace=0) as rt:
        try:
            handle = rt.spawn(Task(stubborn))
            handle.result()
        except KeyboardInterrupt:
            print(handle.wait(0.1), rt.spawn(Task(abs, (-1,))).result(), handle.cancel())
    """)
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    out, err = process.communicate()
    assert (out.splitlines()[-1], err, process.returncode) == ("RUNNING 1 True", "", 0)


@pytest.mark.parametrize(
    "body",
    [
        "with Runtime(echo=True, grace=3600) as rt: rt.spawn(Task(stubborn)).result()",
        "with Runtime(echo=True, grace=3600) as rt: rt.spawn(Task(stubborn))",
        "Runtime(echo=True, grace=3600).spawn(Task(stubborn)).result()",
    ],
    ids=["in result", "in closing", "bare"],
)
def test_ctrl_c_cancels_with_grace_and_a_second_one_kills(script, body):
    process = script(f"{STUBBORN}\n    {body}")
    worker = psutil.Process(int(process.stdout.readline()))
    process.send_signal(signal.SIGINT)
    assert process.stdout.readline() == "asked to stop\n"
    process.send_signal(signal.SIGINT)
    _, err = process.communicate()
    assert process.returncode == -signal.SIGINT, err
    assert_all_end([worker])


def test_second_ctrl_c_kills_though_it_comes_before_the_wait_for_the_end(script):
    process = script(f"""{STUBBORN}
    from callsheet._sync.loop_thread import LoopThread

    def cancel_and_linger(loop, cancel=LoopThread.cancel):
        LoopThread.cancel = cancel
        cancel(loop)
        while True:
            time.sleep(0.01)

    LoopThread.cancel = cancel_and_linger
    with Runtime(echo=True, grace=3600) as rt:
        next(rt.spawn(Task(stubborn)).logs())
        raise KeyboardInterrupt
    """)
    worker = psutil.Process(int(process.stdout.readline()))
    assert process.stdout.readline() == "asked to stop\n"
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert_all_end([worker])


def test_script_that_ends_with_tasks_left_says_so_and_completes_its_record(script, folder, cli):
    process = script(
        f"{STUBBORN}\n    next(Runtime(record=sys.argv[1], grace=0).spawn(Task(stubborn)).logs())", folder
    )
    _, err = process.communicate()
    assert (process.returncode, err.count("\n")) == (0, 1), err
    assert "unfinished tasks (1) are cancelled" in err
    assert (cli.counts(folder), cli.status(folder)["run"]["state"]) == ({"CANCELED": 1}, "finished")


def test_signals_are_forwarded_inside_the_block(script):
    process = script(f"""{STUBBORN}
    with Runtime(echo=True, grace=0.2, forward_signals=["SIGTERM"]) as rt:
        print(rt.spawn(Task(stubborn)).wait())
    print(signal.getsignal(signal.SIGTERM) is signal.SIG_DFL)
    """)
    process.stdout.readline()
    process.terminate()
    assert process.stdout.read().splitlines()[-2:] == ["CANCELED", "True"]
    with pytest.raises(RuntimeError, match="needs `with`"):
        Runtime(forward_signals=["SIGUSR1"]).spawn(Task(int))


def test_map_that_was_interrupted_amid_its_work_does_not_end_as_if_complete(rt):
    def source():
        yield 1
        raise KeyboardInterrupt

    with rt.map(abs, source()) as values:
        with pytest.raises(KeyboardInterrupt):
            list(values)
        with pytest.raises(RuntimeError, match="may have lost an item"):
            list(values)


@pytest.mark.parametrize("options", [{}, {"ordered": False}, {"name": str}], ids=str)
def test_threads_that_share_a_map_get_each_value_once(rt, options):
    values = rt.map(abs, (number for number in range(3000)), **options)
    with ThreadPoolExecutor(4) as threads:
        shares = list(threads.map(list, [values] * 4))
    assert sorted(itertools.chain(*shares)) == list(range(3000))
