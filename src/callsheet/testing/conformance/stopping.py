"""Cancellations and timeouts end the whole tree, and only that tree."""

import ctypes
import os
import signal
import subprocess
import time
from pathlib import Path

import anyio
import anyio.lowlevel
import pytest

from callsheet import Command, Runtime, State, Task, TaskCanceled, TaskTimeout, context
from callsheet.testing.conformance.support import FOREVER, Checks, alive, failed, lines, needs, python, states


class StoppingChecks(Checks):
    race_rounds = 300
    """How often to race a stop against a task's end. A subclass may ask for more."""

    @needs("commands")
    async def test_cancel_ends_a_command_and_its_children(self, rt: Runtime) -> None:
        handle = rt.spawn(Command(f"sleep {FOREVER} & echo $! $$; wait", shell=True))
        pids = (await lines(handle))[0].split()
        assert await handle.cancel()
        assert not any(map(alive, pids))
        assert states(handle) == [State.NEW, State.RUNNING, State.CANCELED]
        with pytest.raises(TaskCanceled):
            await handle

    @needs("commands")
    async def test_cancel_after_the_end_changes_nothing(self, rt: Runtime) -> None:
        await (handle := rt.spawn(Command(["true"])))
        assert not await handle.cancel()
        assert handle.state is State.DONE

    @needs("commands")
    async def test_task_that_ignores_sigterm_is_killed_after_the_grace(self, rt: Runtime) -> None:
        handle = rt.spawn(Command(f"trap '' TERM; echo $$; sleep {FOREVER}", shell=True))
        (pid,) = await lines(handle)
        assert await handle.cancel(grace=0.05)
        assert not alive(pid)

    @needs("commands")
    async def test_child_gets_the_grace_although_its_parent_dies_at_once(self, rt: Runtime) -> None:
        source = f"""
            import signal, sys, time
            def save(*_):
                time.sleep(0.2)
                print("saved", flush=True)
                sys.exit()
            signal.signal(signal.SIGTERM, save)
            print("up", flush=True)
            time.sleep({FOREVER})
        """
        handle = rt.spawn(Command(["sh", "-c", '"$@"; exit', "sh", *python(source)]))
        await lines(handle)
        assert await handle.cancel(grace=FOREVER)
        assert handle.stdout == "up\nsaved\n"

    @needs("commands")
    async def test_parent_hears_of_a_cancellation_before_its_child_dies_of_it(self, rt: Runtime) -> None:
        saver = f"(trap 'echo saved; exit' TERM; sh -c 'echo up; exec sleep {FOREVER}' & wait) & "
        handle = rt.spawn(Command(f"trap wait TERM; {saver * 20} wait", shell=True))
        await lines(handle, 20)
        assert await handle.cancel(grace=FOREVER)
        assert handle.stdout.count("saved") == 20

    @needs("commands")
    async def test_command_ends_at_its_exit_though_a_child_holds_its_pipes(self, rt: Runtime) -> None:
        assert not alive((await rt.spawn(Command(f"sleep {FOREVER} & echo $!", shell=True))).stdout)

    @needs("commands")
    async def test_cancel_around_the_start_leaves_no_unrecorded_effect(
        self, rt: Runtime, tmp_path: Path
    ) -> None:
        # Each round cancels a little later, so that some land before the start, some at it and some after.
        for turns in range(60):
            file = tmp_path / str(turns)
            handle = rt.spawn(Command(["sh", "-c", f': >"$0"; sleep {FOREVER}', file]))
            for _ in range(turns * 4):
                await anyio.lowlevel.checkpoint()
            assert await handle.cancel(grace=0.1)
            assert State.RUNNING in states(handle) or not file.exists()

    @needs("commands")
    @pytest.mark.parametrize("grace", [0, FOREVER])
    async def test_signal_that_comes_before_the_start_is_not_dropped(self, rt: Runtime, grace: int) -> None:
        # With either grace there is only one signal, so no later one can make up for it.
        for turns in range(12):
            handle = rt.spawn(Command(["sleep", FOREVER]))
            for _ in range(turns):
                await anyio.lowlevel.checkpoint()
            assert await handle.cancel(grace=grace)

    @needs("commands")
    async def test_timeout_counts_running_time_only(self) -> None:
        async with self.runtime(cores=1) as rt:
            host = rt.hosts[0]
            slow = rt.spawn(Command(["sleep", FOREVER], timeout=1.5, host=host))
            queued = rt.spawn(Command(["true"], timeout=1, host=host))
        error = await failed(slow)
        assert (type(error), error.failure.kind, queued.state) == (TaskTimeout, "timeout", State.DONE)

    @needs("functions")
    @pytest.mark.parametrize("end", ["cancel", "timeout", "kill"])
    async def test_whole_tree_is_gone_before_its_core_is_handed_on(self, end: str) -> None:
        def start_tree() -> None:
            plain = subprocess.Popen(["sleep", str(FOREVER)])
            daemon = subprocess.check_output(f"setsid sleep {FOREVER} >/dev/null 2>&1 & echo $!", shell=True)
            print(os.getpid(), plain.pid, int(daemon))
            time.sleep(FOREVER)

        async with self.runtime(cores=1) as rt:
            handle = rt.spawn(
                Task(start_tree, timeout=self._limit(1.5) if end == "timeout" else None, host=rt.hosts[0])
            )
            pids = (await lines(handle))[0].split()
            next_one = rt.spawn(
                Task(lambda: [os.path.exists(f"/proc/{pid}") for pid in pids], host=rt.hosts[0])
            )
            if end == "cancel":
                await handle.cancel()
            elif end == "kill":
                os.kill(int(pids[0]), signal.SIGKILL)
            assert await next_one == [False, False, False]
            assert await handle.wait() is (State.CANCELED if end == "cancel" else State.FAILED)

    @needs("functions")
    async def test_stopping_a_task_as_it_ends_never_harms_the_next(self) -> None:
        async with self.runtime(cores=1) as rt:
            host = rt.hosts[0]
            # A timeout and a cancellation take turns. Their moment and the task's length vary by round.
            for number in range(self._many(self.race_rounds)):
                timeout = 0.0005 if number % 2 else None
                target = rt.spawn(Task(time.sleep, (number % 10 * 1e-4,), timeout=timeout, host=host))
                other = rt.spawn(Task(abs, (-number,), host=host))
                if timeout is None:
                    for _ in range(number % 40):
                        await anyio.lowlevel.checkpoint()
                    await target.cancel()
                assert await other == number
                await target.wait()

    @needs("functions", "stacks")
    @pytest.mark.parametrize("where", ["python", "c", "c with the gil", "coroutine", "print"])
    async def test_stack_shows_where_a_task_is_and_comes_with_its_timeout(
        self, rt: Runtime, where: str
    ) -> None:
        def stuck_here() -> None:
            print("up")
            while where == "print":
                os.dup2(os.pipe()[1], 1)  # which nobody reads
                print("." * 10**7)
            while where == "python":
                pass
            library = ctypes.CDLL if where == "c" else ctypes.PyDLL
            while True:  # the signal that dumps a stack cuts a sleep short
                library(None).sleep(FOREVER)

        async def stuck_here_too() -> None:
            print("up")
            await anyio.sleep(FOREVER)

        fn = stuck_here_too if where == "coroutine" else stuck_here
        live, timed = rt.spawn(Task(fn)), rt.spawn(Task(fn, timeout=1.5))
        await lines(live)
        assert "in stuck_here" in (await live.stacks())[0]
        assert live.state is State.RUNNING
        await live.cancel()
        assert await live.stacks() == {}
        error = await failed(timed)
        assert isinstance(error, TaskTimeout)
        assert "in stuck_here" in str(error)

    @needs("functions", "stacks")
    async def test_stall_timeout_spares_a_task_while_it_shows_life(self, rt: Runtime) -> None:
        def work_then_hang() -> None:
            def beat_in_a_fork() -> None:
                if os.fork() == 0:
                    context().heartbeat()
                    os._exit(0)
                os.wait()

            for sign in (beat_in_a_fork, context().heartbeat, lambda: print(".", end="")):
                for _ in range(24):
                    sign()
                    time.sleep(0.05)
            print("hanging")
            time.sleep(FOREVER)

        error = await failed(handle := rt.spawn(Task(work_then_hang, stall_timeout=1)))
        assert (type(error), error.failure.kind) == (TaskTimeout, "stalled")
        assert handle.stdout.endswith("hanging\n")
        assert "time.sleep(FOREVER)" in error.failure.traceback
