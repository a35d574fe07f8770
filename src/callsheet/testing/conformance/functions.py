"""Functions of every sort run, and their values come back."""

import functools
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import anyio
import pytest

from callsheet import Runtime, Settings, State, Task, TaskFailed, context
from callsheet.testing.conformance.support import Checks, Gate, failed, lines, needs, states


class FunctionChecks(Checks):
    @needs("functions")
    async def test_functions_lambdas_closures_and_coroutines_give_their_values(self, rt: Runtime) -> None:
        offset = 10

        async def later(number: int) -> int:
            await anyio.sleep(0)
            return number + offset

        assert await rt.spawn(Task(pow, args=(2, 5))) == 32
        assert await rt.spawn(Task(lambda a, b: a - b + offset, (5,), {"b": 1})) == 14
        assert await rt.spawn(Task(later, args=[1])) == 11
        assert await rt.spawn(Task(functools.partial(later, 2))) == 12

    @needs("functions")
    async def test_function_runs_exactly_once(self, tmp_path: Path) -> None:
        def note_run() -> None:
            with open(tmp_path / "runs", "a") as file:
                file.write("ran\n")

        async with self.runtime() as rt:
            await rt.spawn(Task(note_run))
        assert (tmp_path / "runs").read_text() == "ran\n"

    @needs("functions")
    async def test_arguments_and_captures_are_copied_at_spawn(self, rt: Runtime) -> None:
        data, scale = [1], 2

        def total(values: list[int]) -> int:
            return sum(values) * scale

        first = rt.spawn(Task(total, (data,)))
        data.append(2)
        scale = 10
        second = rt.spawn(Task(total, (data,)))
        assert (await first, await second) == (2, 30)

    @needs("functions")
    async def test_instance_of_a_local_class_comes_back_as_that_class(self, rt: Runtime) -> None:
        @dataclass
        class Point:
            x: int

        method = Point.__eq__
        assert await rt.spawn(Task(lambda: Point(3))) == Point(3)
        assert Point.__eq__ is method

    @needs("functions")
    async def test_instant_tasks_each_go_new_running_done(self, rt: Runtime) -> None:
        handles = [rt.spawn(Task(abs, (-number,))) for number in range(self._many(600))]
        assert [await handle for handle in handles] == list(range(len(handles)))
        for handle in handles:
            assert states(handle) == [State.NEW, State.RUNNING, State.DONE]
            times = [time for _, time in handle.history]
            assert times == sorted(times)

    @needs("functions")
    async def test_context_describes_the_task(self, rt: Runtime) -> None:
        handle = rt.spawn(Task(context))
        seen = await handle
        assert (seen.rank, seen.size, seen.attempt, seen.task_id, seen.gpus) == (0, 1, 1, handle.id, ())
        assert seen.host in rt.hosts

    @needs("functions")
    async def test_cancelling_a_waiter_leaves_the_task_alone(self, rt: Runtime, gate: Gate) -> None:
        wait = gate.wait

        def wait_at_the_gate() -> str:
            print("up")
            wait()
            return "value"

        handle = rt.spawn(Task(wait_at_the_gate))
        await lines(handle)
        with anyio.move_on_after(0):
            await handle
        assert await handle.wait(timeout=0) is State.RUNNING
        gate.open()
        assert (await handle, await handle) == ("value", "value")

    @needs("functions", "fresh")
    async def test_workers_are_reused_unless_a_task_is_fresh(self) -> None:
        async with self.runtime(cores=1) as rt:
            host = rt.hosts[0]
            warm, fresh, fresh_again, warm_again = [
                await rt.spawn(Task(os.getpid, fresh=is_fresh, host=host))
                for is_fresh in (False, True, True, False)
            ]
        assert warm == warm_again or not self._has_warm_workers
        assert fresh != fresh_again
        assert {fresh, fresh_again}.isdisjoint({warm, warm_again})

    @needs("functions")
    async def test_large_values_go_both_ways(self) -> None:
        data = os.urandom(3 * 2**20)
        async with self.runtime(settings=Settings(inline_bytes=2**20)) as rt:
            back = await rt.spawn(Task(lambda a, b: (a[::-1], b), (data, bytearray(data))))
        assert back == (data[::-1], data)

    @needs("functions")
    async def test_map_yields_in_order_and_raises_in_turn(self, rt: Runtime) -> None:
        count = self._many(3000)
        assert [value async for value in rt.map(abs, range(-count, 0))] == list(range(count, 0, -1))
        values = []
        with pytest.raises(ZeroDivisionError):
            async for value in rt.map(lambda number: 6 // number, [3, 2, 0, 1]):
                values.append(value)
        assert values == [2, 3]

    @needs("functions")
    async def test_handle_in_the_arguments_stands_for_its_value(self, rt: Runtime) -> None:
        parts = [rt.spawn(Task(pow, (2, power))) for power in range(3)]
        assert await rt.spawn(Task(lambda found: sum(found["parts"]), ({"parts": parts},))) == 7

    @needs("functions")
    async def test_failed_dependency_is_named_with_its_root_cause(self, rt: Runtime) -> None:
        load = rt.spawn(Task(int, ("abc",), name="load"))
        clean = rt.spawn(Task(abs, (load,), name="clean"))
        plot = rt.spawn(Task(print, name="plot", after=[clean]))
        error = await failed(plot)
        assert error.failure.kind == "dependency"
        assert all(word in str(error) for word in ('"clean"', '"load"', "ValueError: invalid literal"))
        assert isinstance(error.__cause__, ValueError)
        assert states(plot) == [State.NEW, State.FAILED]

    @needs("functions")
    @pytest.mark.parametrize("way", ["one at a time", "by map"])
    async def test_crash_amid_many_brief_calls_is_that_of_its_own_call(self, rt: Runtime, way: str) -> None:
        """A backend with agents has a faster path for each of these ways."""
        count = (1000 if way == "by map" else 30) if self._has_warm_workers else 3

        def work(number: int) -> int:
            if number >= count - 1:
                print(f"from {number}", file=sys.stderr, flush=True)
            return os._exit(3) if number == count else number

        values = []

        async def read() -> None:
            if way == "by map":
                async for value in rt.map(work, range(count + 2)):
                    values.append(value)
            for number in range(len(values), count + 1):
                values.append(await rt.spawn(Task(work, (number,))))

        with pytest.raises(TaskFailed) as raised:
            await read()
        assert values == list(range(count))
        assert (raised.value.failure.exit_code, raised.value.failure.stderr_tail) == (3, f"from {count}\n")
