"""Every road out ends every handle and leaves no process."""

import gc
import os
import signal
import threading
import time

import anyio
import psutil
import pytest

from callsheet import Command, Runtime, Settings, State, Task, TaskFailed
from callsheet.testing.conformance.support import FOREVER, alive, failed, lines
from engine.test_scripts_and_notebooks import every_loop

SLEEPER = Command(f"echo $$; exec sleep {FOREVER}", shell=True)
TREE = f"setsid sleep {FOREVER} & echo up; wait"


def assert_all_end(processes):
    _, left = psutil.wait_procs(processes, timeout=3)
    assert [process for process in left if alive(process.pid)] == []


@pytest.mark.anyio
async def test_leaving_the_block_waits_for_the_tasks():
    async with Runtime("local", cores=1) as rt:
        handles = [rt.spawn(Task(abs, (-n,))) for n in range(5)]
    assert [await handle for handle in handles] == list(range(5))
    await rt.aclose()
    with pytest.raises(RuntimeError, match="closed"):
        rt.spawn(Task(print))


@pytest.mark.anyio
@pytest.mark.parametrize("road", ["exception", "cancelled inside", "cancelled while leaving", "aclose"])
async def test_other_roads_cancel_the_tasks_and_wake_the_waiters(road):
    woken = []

    async def waiter(handle):
        woken.append(await handle.wait())

    async with anyio.create_task_group() as group:
        with (
            anyio.CancelScope() as scope,
            pytest.raises(KeyError) if road == "exception" else anyio.CancelScope(),
        ):
            async with Runtime("local", cores=1) as rt:
                running, queued = rt.spawn(SLEEPER), rt.spawn(SLEEPER)
                group.start_soon(waiter, queued)
                (pid,) = await lines(running)
                if road == "exception":
                    raise KeyError
                if road == "aclose":
                    await rt.aclose(cancel=True)
                else:
                    scope.cancel()
                if road == "cancelled inside":
                    await anyio.sleep_forever()
    assert (running.state, woken, len(queued.history)) == (State.CANCELED, [State.CANCELED], 2)
    assert not alive(pid)


@every_loop
def test_loop_that_ends_under_the_bare_form_cancels_with_grace(run_script, runner):
    out = run_script(f"""
        {runner}
        from callsheet import Command, Runtime
        async def main():
            rt = Runtime(cores=1)
            saver = Command("trap 'echo saved; exit' TERM; echo up; sleep {FOREVER} & wait", shell=True)
            handles = [rt.spawn(saver), rt.spawn(saver)]
            await anext(logs := handles[0].logs())
            await logs.aclose()
            return handles
        for handle in run(main):
            print(handle.state, handle.stdout.split())
    """)
    assert out == "CANCELED ['up', 'saved']\nCANCELED []\n"


def test_interpreter_that_exits_without_ending_its_loop_leaves_nothing(script):
    app = script(f"""
        import asyncio
        from callsheet import Command, Runtime
        async def main():
            await anext(Runtime().spawn(Command({TREE!r}, shell=True)).logs())
        asyncio.new_event_loop().run_until_complete(main())
        print("up"); input()
    """)
    app.stdout.readline()
    family = psutil.Process(app.pid).children(recursive=True)
    app.communicate("\n")
    assert [process for process in family if alive(process.pid)] == []


def twenty_long_tasks(runner, trap, ending="", grace=5):
    return f"""
        {runner}
        from callsheet import Command, Runtime
        handles = []
        async def main():
            async with Runtime(cores=2, grace={grace}, echo=True) as rt:
                script = "trap {trap} TERM; echo up; while :; do sleep {FOREVER} & wait; done"
                task = Command(script, shell=True)
                handles.extend(rt.spawn(task) for _ in range(20))
                {ending}
        try:
            run(main)
        finally:
            print(*{{handle.state for handle in handles}}, sum(len(each.history) == 3 for each in handles))
    """


@every_loop
@pytest.mark.parametrize("ending", ["", "await handles[-1]"], ids=["leaving", "inside"])
def test_one_ctrl_c_cancels_everything_and_starts_nothing(script, runner, ending):
    app = script(twenty_long_tasks(runner, "exit", ending))
    assert [app.stdout.readline(), app.stdout.readline()] == ["up\n", "up\n"]
    family = psutil.Process(app.pid).children(recursive=True)
    os.killpg(app.pid, signal.SIGINT)
    out, err = app.communicate()
    assert out == "CANCELED 2\n"
    assert [line for line in err.splitlines() if line.startswith("KeyboardInterrupt")] == [
        "KeyboardInterrupt"
    ]
    assert [process for process in family if alive(process.pid)] == []


@every_loop
def test_second_ctrl_c_skips_the_grace(script, runner):
    app = script(twenty_long_tasks(runner, "'echo asked'", grace=FOREVER))
    for expected in ("up\n", "asked\n"):
        assert [app.stdout.readline(), app.stdout.readline()] == [expected] * 2
        family = psutil.Process(app.pid).children(recursive=True)
        os.killpg(app.pid, signal.SIGINT)
    assert app.communicate()[0] == "CANCELED 2\n"
    assert [process for process in family if alive(process.pid)] == []


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_killed_application_leaves_nothing(script, kill):
    app = script(f"""
        import asyncio, os, subprocess, sys
        from callsheet import Command, Runtime, Task
        async def main():
            async with Runtime(cores=3, echo=True) as rt:
                await rt.spawn(Task(abs, (1,)))
                if (fork := os.fork()) == 0:  # holds the link to the agent open
                    sys.stdin.read()
                    os._exit(0)
                print(fork)
                rt.spawn(Command({TREE!r}, shell=True))
                rt.spawn(Task(subprocess.run, ({TREE!r},), {{"shell": True}}, fresh=True))
        asyncio.run(main())
    """)
    fork = int(app.stdout.readline())
    assert [app.stdout.readline(), app.stdout.readline()] == ["up\n", "up\n"]
    family = [process for process in psutil.Process(app.pid).children(recursive=True) if process.pid != fork]
    assert len(family) >= 9
    kill(app.pid, signal.SIGKILL)
    assert_all_end(family)


def test_killed_application_leaves_no_service_or_sub_task(script):
    app = script(f"""
        import asyncio, subprocess
        from callsheet import Command, Runtime, Service, Task, context
        def parent(*_):
            context().spawn(Task(subprocess.run, ({TREE!r},), {{"shell": True}})).result()
        async def main():
            async with Runtime(cores=2, echo=True) as rt:
                rt.spawn(Service(Command({TREE!r}, shell=True), cores=0))
                rt.spawn(Service(object, cores=0)).call(parent)
                rt.spawn(Task(parent))
        asyncio.run(main())
    """)
    assert [app.stdout.readline() for _ in range(3)] == ["up\n"] * 3
    family = psutil.Process(app.pid).children(recursive=True)
    assert len(family) >= 13
    app.kill()
    assert_all_end(family)


@pytest.mark.anyio
@pytest.mark.parametrize("victim", ["agent", "watchdog"])
async def test_killed_agent_is_replaced_and_its_workers_do_not_survive(victim):
    async with Runtime("local", cores=1) as rt:
        agent = psutil.Process(await rt.spawn(Task(os.getppid)))
        await lines(running := rt.spawn(Command(TREE, shell=True)))
        queued = rt.spawn(Task(abs, (-1,), fresh=True))
        family = agent.children(recursive=True)
        (agent if victim == "agent" else agent.parent()).kill()
        failure = (await failed(running)).failure
        assert (failure.kind, failure.host) == ("lost", rt.hosts[0])
        assert [process for process in family if alive(process.pid)] == []
        assert await queued == 1


@pytest.mark.anyio
async def test_frozen_agent_is_noticed_and_replaced():
    async with Runtime("local", settings=Settings(host_timeout=2)) as rt:
        agent = psutil.Process(await rt.spawn(Task(os.getppid)))
        (pid,) = await lines(running := rt.spawn(SLEEPER))
        agent.suspend()
        assert "no sign of life for 2 s" in str(await failed(running))
        assert await rt.spawn(Task(os.path.exists, (f"/proc/{pid}",))) is False


@pytest.mark.anyio
async def test_agent_that_cannot_start_fails_tasks_with_its_own_error(monkeypatch):
    monkeypatch.setenv("PYTHONHOME", "/no/such/python")
    async with Runtime("local", cores=2) as rt:
        for task in (Task(print), Task(print, ranks=2), Command(["true"])):
            with pytest.raises(TaskFailed, match=r"(?s)agent failed to start 3 times.*encodings"):
                await rt.spawn(task)


def test_workers_survive_the_thread_that_started_the_runtime(anyio_backend):
    rt, pids = Runtime("local", cores=1), []

    async def note_worker():
        pids.append(await rt.spawn(Task(os.getpid)))

    thread = threading.Thread(target=anyio.run, args=(note_worker,), kwargs={"backend": anyio_backend})
    thread.start()
    thread.join()
    anyio.run(note_worker, backend=anyio_backend)
    anyio.run(rt.aclose, backend=anyio_backend)
    assert pids[0] == pids[1]


def holdings():
    gc.collect()
    for thread in threading.enumerate():
        if thread.name.startswith("callsheet"):
            thread.join()
    me = psutil.Process()
    memory = [name for name in os.listdir("/proc/self/map_files") if "callsheet-" in _target(name)]
    # anyio's test runner hosts trio as a guest, which waits for I/O in threads that come and go.
    threads = [each.name for each in threading.enumerate() if not each.name.startswith(("Trio", "Dummy"))]
    return me.num_fds(), threads, me.children(recursive=True), memory


def _target(name):
    return os.path.realpath(f"/proc/self/map_files/{name}")


@pytest.mark.anyio
@pytest.mark.parametrize("rounds", [15, pytest.param(200, marks=pytest.mark.heavy)])
async def test_opening_and_closing_returns_everything(rounds):
    settings = Settings(inline_bytes=1000)
    before = holdings()
    for number in range(rounds):
        if number % 5 == 0:
            await Runtime("local").spawn(Task(abs, (1,)))
            continue
        with anyio.move_on_after(None if number % 5 == 1 else number % 17 * 0.01):
            async with Runtime("local", settings=settings) as rt:
                rt.spawn(Task(bytes, (bytes(5000),)))
                rt.spawn(Task(time.sleep, (0 if number % 5 == 1 else FOREVER,)))
    del rt
    await anyio.wait_all_tasks_blocked()
    assert holdings() == before


@every_loop
def test_forwarded_signals_reach_running_tasks_and_sigterm_cancels(script, runner):
    app = script(f"""
        {runner}
        import signal
        from callsheet import Command, Runtime
        TRAPS = "trap 'echo checkpoint' USR1; trap 'echo saved; exit' TERM"
        async def main():
            async with Runtime(cores=1, echo=True, forward_signals=[signal.SIGTERM, "SIGUSR1"]) as rt:
                task = Command(TRAPS + "; echo up; while :; do sleep {FOREVER} & wait; done", shell=True)
                handles = [rt.spawn(task), rt.spawn(task)]
            print([len(handle.history) for handle in handles], signal.getsignal(signal.SIGTERM).name)
        run(main)
    """)
    for expected, number in [("up\n", signal.SIGUSR1), ("checkpoint\n", signal.SIGTERM)]:
        assert app.stdout.readline() == expected
        app.send_signal(number)
    assert (app.communicate()[0], app.returncode) == ("saved\n[3, 2] SIG_DFL\n", 0)


@pytest.mark.anyio
async def test_runtime_that_cannot_get_a_thread_leaves_no_agent():
    before, usual = holdings(), threading.stack_size(2**60)
    try:
        with pytest.raises(RuntimeError, match="thread"):
            async with Runtime("local"):
                pass
    finally:
        threading.stack_size(usual)
    assert holdings() == before


def test_what_a_task_leaves_after_a_forwarded_signal_gets_its_grace_and_no_more(script):
    app = script(f"""
        import asyncio
        from callsheet import Command, Runtime
        HELPER = "trap 'sleep 0.2; echo saved' USR1; echo up; while :; do sleep {FOREVER} & wait; done"
        async def main():
            async with Runtime(cores=1, echo=True, grace=2, forward_signals=["SIGUSR1"]) as rt:
                handle = rt.spawn(Command(f"trap 'exit 0' USR1; ({{HELPER}}) & wait", shell=True))
            print(handle.state)
        asyncio.run(main())
    """)
    assert app.stdout.readline() == "up\n"
    app.send_signal(signal.SIGUSR1)
    assert (app.communicate()[0], app.returncode) == ("saved\nDONE\n", 0)
