"""A task runs again only when it asked to, and only for the causes it named."""

import os
import time

import pytest

from callsheet import Command, Retry, Runtime, State, Task, context
from callsheet.testing.conformance.support import FOREVER, Checks, failed, lines, needs, python, states


class RetryChecks(Checks):
    @needs("functions", "ranks")
    async def test_retry_on_a_class_retries_it_and_nothing_else(self, rt: Runtime) -> None:
        class Transient(Exception):
            def __init__(self, host: str, code: int) -> None:
                super().__init__(f"{host} answered {code}")

        def job() -> None:
            if context().rank == 1:
                print(f"attempt {context().attempt}")
                raise Transient("store", 503) if context().attempt < 3 else KeyError("label")

        handle = rt.spawn(Task(job, ranks=2, retry=Retry(5, on=Transient)))
        assert [line.text async for line in handle.logs()] == ["attempt 1", "attempt 2", "attempt 3"]
        with pytest.raises(KeyError):
            await handle
        assert states(handle) == [State.NEW, State.RUNNING, State.FAILED]
        assert [(each.number, each.failures[0].type_name, each.stdout) for each in handle.attempts] == [
            (1, "Transient", "attempt 1\n"),
            (2, "Transient", "attempt 2\n"),
            (3, "KeyError", "attempt 3\n"),
        ]
        assert handle.stdout == "attempt 3\n"

    @needs("functions")
    async def test_crash_is_retried_by_default_and_a_timeout_only_by_name(self, rt: Runtime) -> None:
        def flaky(first: str) -> int:
            if context().attempt == 1 and first == "crash":
                os.abort()
            elif context().attempt == 1:
                time.sleep(FOREVER)
            return context().attempt

        crashing = rt.spawn(Task(flaky, ("crash",), retry=Retry(1)))
        hanging = rt.spawn(Task(flaky, ("hang",), timeout=1, retry=Retry(1)))
        named = rt.spawn(Task(flaky, ("hang",), timeout=self._limit(1), retry=Retry(1, on="timeout")))
        assert (await crashing, await named, crashing.failure) == (2, 2, None)
        assert (await failed(hanging)).failure.kind == "timeout"

    @needs("commands")
    async def test_retries_run_out_and_keep_their_delay(self, rt: Runtime) -> None:
        await failed(handle := rt.spawn(Command(["false"], retry=Retry(2, delay=0.1))))
        first, _, last = handle.attempts
        assert first.ended is not None and last.ended is not None
        assert last.ended - first.ended >= 0.2

    @needs("commands")
    async def test_python_commands_exception_matches_its_built_in_bases(self, rt: Runtime) -> None:
        argv = python("open('/no/such/file')")
        handles = [rt.spawn(Command(argv, retry=Retry(1, on=cls))) for cls in (OSError, KeyError)]
        assert [len(handle.attempts) for handle in (await rt.settle(handles)).failed] == [2, 1]

    @needs("commands")
    async def test_cancel_is_never_retried(self, rt: Runtime) -> None:
        handle = rt.spawn(
            Command(f"trap 'exit 1' TERM; echo up; sleep {FOREVER} & wait", shell=True, retry=Retry(3))
        )
        await lines(handle)
        assert await handle.cancel()
        assert len(handle.attempts) == 1
