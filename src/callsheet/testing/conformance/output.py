"""Output is complete, live, bounded, and on the right task."""

import ctypes
import os
import sys

import pytest

from callsheet import Command, Runtime, Settings, Task
from callsheet.testing.conformance.support import Checks, Gate, failed, lines, needs, python


class OutputChecks(Checks):
    @needs("functions")
    async def test_output_without_a_newline_is_on_the_right_task(self) -> None:
        def chatter(number: int) -> None:
            if number % 3:
                print(f"python {number}", end="")
                ctypes.CDLL(None).printf(b" c %d", number)
                os.write(2, b"raw %d" % number)

        async with self.runtime(cores=2) as rt:
            handles = [rt.spawn(Task(chatter, (number,))) for number in range(self._many(600))]
            for number, handle in enumerate(handles):
                await handle
                expected = (f"python {number} c {number}", f"raw {number}") if number % 3 else ("", "")
                assert (handle.stdout, handle.stderr) == expected

    @needs("functions")
    async def test_output_survives_a_hard_exit(self, rt: Runtime) -> None:
        def print_and_exit() -> None:
            print("python", end="")
            ctypes.CDLL(None).printf(b" and c")
            os._exit(1)

        await failed(handle := rt.spawn(Task(print_and_exit)))
        assert handle.stdout == "python and c"

    @needs("functions")
    async def test_output_in_a_buffer_of_the_tasks_own_is_not_lost(self, rt: Runtime) -> None:
        def buffered() -> None:
            sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
            print("in a buffer", end="")

        await (handle := rt.spawn(Task(buffered)))
        assert handle.stdout == "in a buffer"

    @needs("functions", "commands", "stacks")
    async def test_signal_during_a_long_write_loses_nothing(self, rt: Runtime) -> None:
        # A timer that fires every millisecond interrupts a write that is far larger than the pipe.
        source = (
            "import signal; signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(0, 1e-3, 1e-3);"
            "print('x' * 2_000_000); signal.alarm(0)"
        )
        for handle in (rt.spawn(Task(exec, (source, {}))), rt.spawn(Command(python(source)))):
            await handle
            assert len(handle.stdout) == 2_000_001

    @needs("commands")
    async def test_logs_are_live_and_replay_from_the_start(self, rt: Runtime, gate: Gate) -> None:
        handle = rt.spawn(Command(["sh", "-c", 'echo one; read _ <"$0"; printf two >&2', gate.path]))
        assert await lines(handle) == ["one"]
        assert [line.text async for line in handle.logs(follow=False)] == ["one"]
        gate.open()
        logged = [line async for line in handle.logs()]
        assert [(line.rank, line.stream, line.text) for line in logged] == [
            (0, "stdout", "one"),
            (0, "stderr", "two"),
        ]
        assert handle.state.terminal
        assert {line.host for line in logged} <= set(rt.hosts)

    @needs("commands")
    async def test_invalid_utf8_does_not_fail_the_task(self, rt: Runtime) -> None:
        assert (await rt.spawn(Command(["printf", r"a\377b"]))).stdout == "a\ufffdb"

    @needs("commands")
    async def test_long_output_keeps_its_head_and_tail_and_its_error(self) -> None:
        script = "{ seq 100000; echo 'FATAL: out of range'; seq 100000; } >&2; exit 1"
        async with self.runtime(settings=Settings(output_bytes=40_000)) as rt:
            error = await failed(handle := rt.spawn(Command(script, shell=True)))
        head, gap, tail = handle.stderr.partition("\n[callsheet: 1,157,810 bytes of output left out]\n")
        assert (len(head), bool(gap), len(tail)) == (10_000, True, 10_000)
        assert head.startswith("1\n2\n") and tail.endswith("100000\n")
        assert gap.strip() in [line.text async for line in handle.logs()]
        assert str(error).startswith("FATAL: out of range")

    @needs("commands", "ranks")
    async def test_each_ranks_lines_are_whole_ordered_and_labelled(
        self, capsys: pytest.CaptureFixture[str]
    ) -> None:
        async with self.runtime(echo=True) as rt:
            handle = rt.spawn(Command('seq -f "$RANK:%g" 1000', shell=True, ranks=4, name="count"))
        logged = [line async for line in handle.logs()]
        echoed = capsys.readouterr().out.splitlines()
        for rank in range(4):
            expected = [f"{rank}:{number}" for number in range(1, 1001)]
            label = f"[count rank {rank}] "
            assert [line.text for line in logged if line.rank == rank] == expected
            assert [line.removeprefix(label) for line in echoed if line.startswith(label)] == expected
            assert handle.output(rank, "stdout").split() == expected
