"""Backends and hooks that misbehave, in real runtimes. A task's name says what its backend does with it."""

import queue
import signal
import threading

import anyio.to_thread
import pytest

from callsheet import Command, Runtime, Settings, State, Task, TaskFailed
from callsheet.actors import Collector, Monitor, Reaper, Submitter
from callsheet.backends import Alive, Backend, Exited, Host, HostLost, LaunchFailed, Lost, Output, Started
from callsheet.testing.conformance.support import FOREVER, failed, lines, printed, states

pytestmark = pytest.mark.anyio
NEW, RUNNING, DONE, FAILED, CANCELED = State
BRISK = Settings(call_timeout=0.05, kill_timeout=0.2)


class Puppet(Backend):
    """Runs nothing. "ok" succeeds at once; other tasks run until they are signalled."""

    def __init__(self, script=None, cores=2):
        self.script, self.cores = script, cores
        self.launches, self.signals = queue.SimpleQueue(), []

    def start(self):
        return [Host("here", self.cores)]

    def on_launch(self, launch):
        if launch.job.name == "ok":
            self.report(Exited(launch.attempt))
        elif launch.job.name == "scripted":
            self.script(self, launch)
        else:
            self.report(Started(launch.attempt))
            self.report(Output(launch.attempt, 0, "stdout", b"up\n"))
        self.launches.put(launch)

    def on_signal(self, request):
        self.signals.append(request.number)
        self.report(Exited(request.attempt, 0, -request.number))


def spawn(rt, name, **options):
    return rt.spawn(Command(["true"], name=name, **options))


@pytest.fixture
def never():
    """Something for a backend to block on, until the test is over."""
    event = threading.Event()
    yield event
    event.set()


async def test_launch_that_raises_fails_its_task_with_the_backends_traceback():
    def submit_to_the_queue(backend, launch):
        raise KeyError("partition")

    async with Runtime(Puppet(submit_to_the_queue, cores=1)) as rt:
        handle, innocent = spawn(rt, "scripted"), spawn(rt, "ok")
        error = await failed(handle)
    assert "the backend Puppet failed, not the task: KeyError: 'partition'" in str(error)
    assert "in submit_to_the_queue" in printed(error)
    assert (states(handle), innocent.state) == ([NEW, FAILED], DONE)


@pytest.mark.parametrize("error", [OSError("no thread"), SystemExit(3), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("in_thread", [False, True])
async def test_backend_that_raises_after_the_start_has_its_process_killed_and_its_core_back(error, in_thread):
    def watch_process():
        raise error

    def script(backend, launch):
        backend.report(Started(launch.attempt))
        backend.follow(launch, watch_process) if in_thread else watch_process()

    async with Runtime(backend := Puppet(script, cores=1)) as rt:
        handle, innocent = spawn(rt, "scripted"), spawn(rt, "ok")
        caught = await failed(handle)
    assert str(caught).startswith(f"The backend failed, not the task: {type(error).__name__}")
    assert "in watch_process" in printed(caught)
    assert (handle.failure.kind, backend.signals, innocent.state) == ("lost", [signal.SIGKILL], DONE)


async def test_signal_that_raises_ends_the_task_as_lost():
    class Clumsy(Puppet):
        def on_signal(self, request):
            raise PermissionError("not our process")

    async with Runtime(Clumsy()) as rt:
        await lines(handle := spawn(rt, "long"))
        assert not await handle.cancel()
        assert await spawn(rt, "ok").wait() is DONE
    assert (handle.failure.kind, handle.failure.type_name) == ("lost", "PermissionError")


@pytest.mark.parametrize("features", [{"commands"}, {"commands", "ping"}])
async def test_launch_that_blocks_for_ever_meets_a_deadline_while_results_flow(never, features):
    class Stuck(Puppet):
        def on_ping(self, ping):
            self.report(Alive(ping.host))

    backend = Stuck(lambda *_: never.wait())
    backend.features = features
    settings = Settings(call_timeout=0.02, start_timeout=1, host_timeout=2)
    async with Runtime(backend, settings=settings) as rt:
        stuck = spawn(rt, "scripted")
        assert await spawn(rt, "ok").wait() is DONE
        assert str(await failed(stuck)).startswith("The backend did not start it within 1 s")
        assert await spawn(rt, "ok").wait() is DONE


async def test_signal_never_overtakes_a_launch_that_is_slow(never):
    order, entered = [], threading.Event()

    def script(backend, launch):
        entered.set()
        never.wait()
        order.extend(["launched", *backend.signals])
        backend.report(Started(launch.attempt))

    settings = Settings(call_timeout=0.02)
    async with Runtime(Puppet(script), settings=settings) as rt, anyio.create_task_group() as group:
        slow = spawn(rt, "scripted")
        await anyio.to_thread.run_sync(entered.wait)
        group.start_soon(slow.cancel)
        for _ in range(3):  # by the last of these, the signal has had its turn
            await spawn(rt, "ok")
        never.set()
    assert (order, slow.state) == (["launched"], CANCELED)


@pytest.mark.parametrize("blocks", [False, True])
async def test_kill_that_is_never_confirmed_meets_a_deadline_and_keeps_its_core(never, blocks):
    class Deaf(Puppet):
        def on_signal(self, request):
            if blocks:
                never.wait()

    async with Runtime(backend := Deaf(), settings=BRISK) as rt:
        await lines(handle := spawn(rt, "long"))
        assert not await handle.cancel(grace=0)
        assert "SIGKILL was not confirmed within 0.2 s" in handle.failure.message
        assert await spawn(rt, "ok").wait() is DONE
        assert "never confirmed dead" in str(await failed(spawn(rt, "ok", cores=2)))
        backend.report(Exited(backend.launches.get().attempt, 0, -signal.SIGKILL))
        await spawn(rt, "ok")
        assert await spawn(rt, "ok", cores=2).wait() is DONE
    assert states(handle) == [NEW, RUNNING, FAILED]


async def test_facts_that_are_repeated_late_or_about_unknown_tasks_change_nothing():
    def script(backend, launch):
        for attempt in (launch.attempt + 1000, launch.attempt, -1):
            for fact in (Exited(attempt), Started(attempt), Exited(attempt, 0, 1), Lost(attempt, "again")):
                backend.report(fact)
            backend.report(Output(attempt, 0, "stdout", b"late"))
        backend.report(HostLost("elsewhere", "unknown"))

    async with Runtime(Puppet(script)) as rt:
        handles = [spawn(rt, "scripted") for _ in range(50)]
    assert [(states(each), each.stdout) for each in handles] == [([NEW, RUNNING, DONE], "")] * 50


async def test_task_that_completes_as_the_backend_is_lost_stays_done():
    async with Runtime(backend := Puppet(cores=50)) as rt:
        handles = [spawn(rt, "long") for _ in range(50)]
        for handle in handles:
            await lines(handle)
        backend.report(Exited(backend.launches.get().attempt))
        backend.report(HostLost("here", "the allocation ended"))
        backend.report(Exited(backend.launches.get().attempt))
    assert handles[0].state is DONE
    assert {(each.failure.kind, each.failure.message) for each in handles[1:]} == {
        ("lost", "Host here was lost: the allocation ended")
    }


@pytest.mark.parametrize(
    ("fact", "told"),
    [
        (
            lambda attempt: Output(attempt, 0, "stdout", "text"),
            "Output with data='text', but that must be bytes",
        ),
        (lambda attempt: Output(attempt, 0, "out", b""), "stream='out', but that must be Literal['stdout'"),
        (lambda attempt: Exited(attempt, 0, "0"), "Exited with exit_code='0'"),
        (lambda attempt: Exited(attempt, seconds=None), "seconds=None, but that must be float"),
        (lambda attempt: Exited(str(attempt)), "Exited with attempt='1'"),
        (lambda attempt: Exited(attempt, 3), "it reported on rank 3 of a task with ranks 0 to 0"),
        (lambda attempt: Exited(attempt, 0, None), "Exited without an exit code"),
        (lambda attempt: "DONE", "'DONE', which is not a fact"),
        (lambda attempt: Exited, "which is not a fact"),
    ],
)
async def test_malformed_fact_fails_its_task_and_says_what_is_wrong(fact, told):
    def script(backend, launch):
        backend.report(Started(launch.attempt))
        threading.Thread(target=backend.report, args=[fact(launch.attempt)]).start()

    async with Runtime(Puppet(script, cores=1)) as rt:
        handle, innocent = spawn(rt, "scripted"), spawn(rt, "ok")
        error = await failed(handle)
    assert str(error).startswith("The backend failed, not the task")
    assert told in str(error)
    assert innocent.state is DONE


async def test_backend_that_cannot_start_says_why(never):
    class Unreachable(Puppet):
        def start(self):
            return self.script()

    for start, error, told in [
        (lambda: 1 / 0, ZeroDivisionError, "division"),
        (lambda: ["here"], TypeError, r"Unreachable.start\(\) must return a list such as"),
        (lambda: None, TypeError, "not None"),
        (lambda: [Host("twin", 1)] * 2, ValueError, "two hosts with one name"),
        (never.wait, TimeoutError, "Unreachable did not start within 0.5 s"),
    ]:
        with pytest.raises(error, match=told):
            async with Runtime(Unreachable(start), settings=Settings(start_timeout=0.5, close_timeout=0.05)):
                pass


def test_backend_with_a_beginners_mistake_is_refused_at_once():
    async def awaitable(self, *_):
        pass

    for members, told in [
        ({"on_launch": awaitable}, "cannot be async"),
        ({"start": awaitable}, "cannot be async"),
        ({"features": "commands"}, "must be a set, such as {'commands'}"),
    ]:
        with pytest.raises(TypeError, match=told):
            Runtime(type("Mistaken", (Puppet,), members))


async def test_what_a_backend_does_not_declare_is_refused():
    async with Runtime(Puppet()) as rt:
        with pytest.raises(
            ValueError, match=r"needs a backend that can run a Task\. Puppet can: run a Command"
        ):
            rt.spawn(Task(print))


def test_backend_is_found_by_the_name_of_its_entry_point(tmp_path, run_script):
    (tmp_path / "farm.py").write_text(
        "from callsheet.backends import Backend, Host\n"
        "class Farm(Backend):\n"
        "    def start(self): return [Host('barn', 1)]\n"
    )
    (info := tmp_path / "farm-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: farm\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[callsheet.backends]\nfarm = farm:Farm\n")
    source = """
        from callsheet import Runtime
        print(Runtime("farm").hosts)
        try: Runtime("fram")
        except ValueError as error: print(error)
    """
    found, refused = run_script(source).splitlines()
    assert found == "['barn']"
    assert "farm, local" in refused


async def test_hooks_choose_the_order_the_cause_the_signal_and_the_output():
    class LastFirst(Submitter):
        def priority(self, job):
            return job.id

    class BlameTheLast(Monitor):
        def blame(self, job, failures):
            return max(failures, key=lambda failure: failure.rank)

    class Hangup(Reaper):
        def stop_signal(self, job):
            return signal.SIGUSR2

    class Redacting(Collector):
        def keep(self, job, rank, stream, data):
            return data.replace(b"hunter2", b"***")

    hooks = {"submitter": LastFirst, "monitor": BlameTheLast, "reaper": Hangup, "collector": Redacting}
    async with Runtime("local", cores=2, **hooks) as rt:
        wide = [rt.spawn(Command(["true"], cores=2)) for _ in range(3)]
        assert [each async for each in rt.as_completed(wide)] == wide[::-1]
        assert (await failed(rt.spawn(Command("exit $((RANK+1))", shell=True, ranks=2)))).failure.rank == 1
        script = f"trap 'echo asked; exit' USR2; sleep {FOREVER} & echo key hunter2; wait"
        await lines(handle := rt.spawn(Command(script, shell=True)))
        assert await handle.cancel(grace=0.5)
    assert handle.stdout == "key ***\nasked\n"


def raising(*_):
    raise LookupError("a bug in the hook")


@pytest.mark.parametrize("hook", [raising, lambda: None, lambda: "high", lambda: float("nan")])
async def test_broken_priority_fails_only_its_own_task(hook):
    class Broken(Submitter):
        def priority(self, job):
            return hook() if job.name == "odd" else 0

    async with Runtime(Puppet(), submitter=Broken) as rt:
        odd, innocent = spawn(rt, "odd"), spawn(rt, "ok")
    assert str(await failed(odd)).startswith("Broken.priority() failed, not the task")
    assert innocent.state is DONE


@pytest.mark.parametrize("hook", [raising, lambda *_: None, lambda *_: "text", lambda *_: 1000])
async def test_other_broken_hooks_are_logged_once_and_change_no_outcome(hook, caplog):
    broken = {
        role: type("Broken", (base,), {name: hook})
        for role, base, name in [
            ("monitor", Monitor, "blame"),
            ("reaper", Reaper, "stop_signal"),
            ("collector", Collector, "keep"),
        ]
    }
    async with Runtime(backend := Puppet(), **broken) as rt:
        for _ in range(2):
            assert await lines(handle := spawn(rt, "long")) == [
                "[callsheet: 3 bytes left out, since keep() failed]"
            ]
            assert await handle.cancel()
    assert backend.signals == [signal.SIGTERM] * 2
    assert [record.getMessage().split()[0] for record in caplog.records] == [
        "Broken.keep()",
        "Broken.stop_signal()",
        "Broken.blame()",
    ]


async def test_bug_in_a_handler_fails_the_tasks_and_not_the_next_ones():
    class Buggy(Monitor):
        def on_started(self, fact):
            raise LookupError("a bug in an actor")

    async with Runtime(Puppet(), monitor=Buggy) as rt:
        with pytest.raises(TaskFailed, match="The runtime failed, not the task: LookupError"):
            await spawn(rt, "long")
        assert await spawn(rt, "ok").wait() is DONE


async def test_launch_that_fails_after_its_task_was_given_up_frees_the_core():
    def script(backend, launch):
        backend.report(Lost(launch.attempt, "no answer"))
        backend.report(LaunchFailed(launch.attempt, None, "it never started"))

    class Deaf(Puppet):
        def on_signal(self, request):
            pass

    async with Runtime(Deaf(script, cores=1), settings=Settings(kill_timeout=0.5)) as rt:
        lost, after = spawn(rt, "scripted"), spawn(rt, "ok")
        assert (await failed(lost)).failure.kind == "lost"
    assert after.state is DONE
