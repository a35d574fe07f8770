"""Nothing that one task does fails, delays or reruns another.

Most of these checks use one core of one host, so that each task runs in the worker that the one before it
left, or waits behind it in the same core queue.
"""

import ctypes
import faulthandler
import io
import os
import resource
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable

import pytest

from callsheet import Runtime, Settings, State, Task
from callsheet.testing.conformance.support import FOREVER, Checks, Gate, alive, failed, lines, needs

# What a task may do to its process. The worker must undo each of these, or be replaced.
_CHANGES: dict[str, Callable[[], object]] = {
    "directory": lambda: os.chdir("/"),
    "variable": lambda: os.environ.update(LEFT_BEHIND="1"),
    "path": lambda: sys.path.insert(0, "/left/behind"),
    "umask": lambda: os.umask(0o777),
    "stdout replaced": lambda: setattr(sys, "stdout", io.StringIO()),
    "stdout closed": lambda: sys.stdout.close(),
    "descriptor redirected": lambda: os.dup2(os.open(os.devnull, os.O_WRONLY), 1),
    "alarm": lambda: signal.alarm(FOREVER),
    "handler": lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN),
    "mask": lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]),
    "thread": lambda: threading.Thread(target=time.sleep, args=(FOREVER,)).start(),
    "fork": os.fork,
    "memory limit": lambda: resource.setrlimit(resource.RLIMIT_AS, (2**36, 2**36)),
    "recursion limit": lambda: sys.setrecursionlimit(60),
    "warnings": lambda: warnings.simplefilter("error"),
    "affinity": lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]),
    "stdin closed": lambda: sys.stdin.close(),
    "stdin redirected": lambda: os.dup2(os.open(sys.executable, os.O_RDONLY), 0),
    "stdout non-blocking": lambda: os.set_blocking(1, False),
    "stdout encoding": lambda: sys.stdout.reconfigure(encoding="ascii", errors="strict"),  # type: ignore[union-attr]
    "sigpipe": lambda: signal.signal(signal.SIGPIPE, signal.SIG_DFL),
    "faulthandler": faulthandler.disable,
    "argv": lambda: sys.argv.append("--left-behind"),
    "niceness": lambda: os.nice(1),
}


class IsolationChecks(Checks):
    async def _warm_up(self, rt: Runtime) -> None:
        """Run enough brief tasks for the next ones to be sent ahead."""
        await rt.settle([rt.spawn(Task(abs, (number,))) for number in range(self._many(300))])

    @needs("functions")
    async def test_task_finds_no_trace_of_the_one_before(self) -> None:
        def look() -> object:
            print("seen")
            warnings.warn("only a warning", stacklevel=1)
            umask = os.umask(0)  # it can be read only by setting it
            os.umask(umask)
            return {
                "directory": os.getcwd(),
                "variables": dict(os.environ),
                "path": sys.path,
                "argv": sys.argv,
                "umask": umask,
                "memory limit": resource.getrlimit(resource.RLIMIT_AS),
                "recursion limit": sys.getrecursionlimit(),
                "affinity": os.sched_getaffinity(0),
                "niceness": os.nice(0),
                "stdin": sys.stdin.read(),
                "stdout blocks": os.get_blocking(1),
                "stdout encoding": sys.stdout.encoding,
                "faulthandler": faulthandler.is_enabled(),
                "handlers": (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGPIPE)),
                "mask": signal.pthread_sigmask(signal.SIG_BLOCK, []),
                "alarm": signal.alarm(0),
                "threads": threading.active_count(),
            }

        async with self.runtime(cores=1) as rt:
            host = rt.hosts[0]
            clean = await rt.spawn(Task(look, host=host))
            for name, change in _CHANGES.items():
                await rt.spawn(Task(change, host=host))
                after = rt.spawn(Task(look, host=host))
                assert (name, await after, after.stdout) == (name, clean, "seen\n")

    @needs("functions")
    async def test_limit_lowered_within_a_stream_of_calls_does_not_reach_another_function(self) -> None:
        async with self.runtime(cores=1) as rt:
            host = rt.hosts[0]
            usual = await rt.spawn(Task(lambda: os.nice(0), host=host))
            # Only the last call changes anything. By then a worker has stopped checking after each one.
            steps = [0] * self._many(99) + [1]
            stream = [rt.spawn(Task(os.nice, (step,), host=host)) for step in steps]
            assert await rt.spawn(Task(lambda: os.nice(0), host=host)) == usual
            assert len((await rt.settle(stream)).done) == len(steps)

    @needs("functions")
    async def test_task_does_not_see_what_an_earlier_call_did_to_its_captures(self) -> None:
        count, seen = 0, []

        def bump() -> int:
            nonlocal count
            count += 1
            return count

        def remember() -> int:
            seen.append(1)
            return len(seen)

        async with self.runtime(cores=1) as rt:
            assert [await rt.spawn(Task(fn)) for fn in (bump, bump, remember, remember)] == [1, 1, 1, 1]

    @needs("functions")
    async def test_child_that_a_function_leaves_behind_is_gone_with_it(self, rt: Runtime) -> None:
        def start() -> int:
            return subprocess.Popen(["sleep", str(FOREVER)], start_new_session=True).pid

        assert not alive(await rt.spawn(Task(start)))

    @needs("functions")
    async def test_forked_child_of_a_task_exits_with_its_own_code(self, rt: Runtime) -> None:
        def fork() -> int:
            if os.fork() == 0:
                sys.exit(4)
            return os.waitstatus_to_exitcode(os.wait()[1])

        assert await rt.spawn(Task(fork)) == 4

    @needs("functions")
    async def test_closing_every_descriptor_fails_only_that_task(self, rt: Runtime) -> None:
        closer = rt.spawn(Task(os.closerange, (0, 4096)))
        assert await closer.wait() is State.FAILED or not self._has_warm_workers
        assert await rt.spawn(Task(abs, (-1,))) == 1

    @needs("functions")
    async def test_no_task_waits_behind_a_long_one_while_a_core_is_free(self, gate: Gate) -> None:
        async with self.runtime(cores=2) as rt:
            await self._warm_up(rt)
            long = rt.spawn(Task(gate.wait))
            try:
                numbers = range(self._many(400))
                brief = [rt.spawn(Task(abs, (number,))) for number in numbers]
                assert [await handle for handle in brief] == list(numbers)
                assert not long.state.terminal
            finally:
                gate.open()

    @needs("functions")
    @pytest.mark.parametrize("crashes", [False, True])
    async def test_finished_result_does_not_depend_on_the_next_task(self, crashes: bool) -> None:
        def member(number: int) -> int:
            if number == 8 and crashes:
                ctypes.string_at(0)
            elif number == 8:
                time.sleep(FOREVER)
            return number

        async with self.runtime(cores=1) as rt:
            await self._warm_up(rt)
            host = rt.hosts[0]
            *before, last = [rt.spawn(Task(member, (number,), host=host)) for number in range(9)]
            behind = [rt.spawn(Task(member, (0,), host=host)) for _ in range(self._many(20))]
            assert [await handle for handle in before] == list(range(8))
            if crashes:
                await failed(last)
            else:
                await last.cancel()
            assert [await handle for handle in behind] == [0] * len(behind)

    @needs("functions")
    async def test_task_cancelled_while_sent_ahead_never_starts(self, gate: Gate) -> None:
        wait = gate.wait
        async with self.runtime(cores=1) as rt:
            await self._warm_up(rt)
            host = rt.hosts[0]
            long = rt.spawn(Task(lambda: (print("up"), wait()), host=host))
            target, other = (rt.spawn(Task(os.mkdir, (gate.path + end,), host=host)) for end in "ab")
            await lines(long)
            canceled = await target.cancel()
            gate.open()
        assert canceled
        assert (long.state, other.state) == (State.DONE, State.DONE)
        assert not os.path.exists(gate.path + "a")

    @needs("functions")
    async def test_worker_is_replaced_after_its_quota(self) -> None:
        async with self.runtime(cores=1, settings=Settings(tasks_per_worker=3)) as rt:
            handles = [rt.spawn(Task(os.getpid, host=rt.hosts[0])) for _ in range(12)]
        pids = [await handle for handle in handles]
        tasks_per_process = 3 if self._has_warm_workers else 1
        assert {pids.count(pid) for pid in pids} == {tasks_per_process}
