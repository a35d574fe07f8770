"""Ranks start together, and a failed job names its true culprit.

Plain sockets take the place of torch or MPI here, so that the checks need neither. A victim raises the error
that such a library would.
"""

import ctypes
import json
import os
import signal
import socket
import time
from typing import Any

import anyio
import pytest

from callsheet import Command, Ranks, Runtime, State, Task, TaskTimeout, context
from callsheet.testing.conformance.support import (
    FOREVER,
    Checks,
    alive,
    failed,
    lines,
    needs,
    printed,
    python,
)


def _meeting() -> Any:
    """Return, as a closure that travels by value, a function that connects every rank to rank 0."""

    def meet() -> list[socket.socket]:
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        if context().rank == 0:
            server = socket.create_server(address)
            peers = [server.accept()[0] for _ in range(context().size - 1)]
            for peer in peers:
                peer.send(b"!")
            return peers
        while (peer := socket.socket()).connect_ex(address):
            time.sleep(0.01)  # a server that is not up yet gives no event
        peer.recv(1)
        return [peer]

    return meet


class RankChecks(Checks):
    blame_rounds = 8
    """How many jobs to run in the check whose ranks race to fail. A subclass may ask for more."""

    @needs("functions", "ranks")
    async def test_ranks_give_a_value_and_a_log_each(self, rt: Runtime) -> None:
        def introduce() -> tuple[int, int, str, str]:
            print(f"I am {context().rank}")
            return context().rank, context().size, os.environ["RANK"], os.environ["WORLD_SIZE"]

        handle = rt.spawn(Task(introduce, ranks=3))
        assert await handle == [(rank, 3, str(rank), "3") for rank in range(3)]
        assert [handle.output(rank, "stdout") for rank in range(3)] == ["I am 0\n", "I am 1\n", "I am 2\n"]
        assert await rt.spawn(Task(abs, (-1,), ranks=1)) == [1]

    @needs("commands", "ranks", "env", "cwd")
    async def test_groups_of_ranks_have_settings_of_their_own(self, rt: Runtime) -> None:
        groups = [Ranks(1, env={"ROLE": "ocean"}, cwd="/usr"), Ranks(2)]
        command = Command("echo $RANK $ROLE $(pwd)", shell=True, ranks=groups, env={"ROLE": "air"}, cwd="/")
        assert [each.stdout for each in await rt.spawn(command)] == [
            "0 ocean /usr\n",
            "1 air /\n",
            "2 air /\n",
        ]

    @needs("functions", "ranks")
    async def test_rank_that_raises_is_named_with_its_line_and_host(self, rt: Runtime) -> None:
        def train() -> object:
            row = {"image": 1}
            return row["label"] if context().rank == 1 else time.sleep(FOREVER)  # type: ignore[func-returns-value]

        handle = rt.spawn(Task(train, ranks=2))
        with pytest.raises(KeyError) as caught:
            await handle
        text = printed(caught.value)
        assert f'File "{__file__}", line {train.__code__.co_firstlineno + 2}, in train' in text
        assert f'Task "train" failed on rank 1 of 2, host {handle.attempts[0].hosts[1]}' in text
        assert [(failure.rank, failure.kind) for failure in handle.failures] == [
            (1, "raised"),
            (0, "stopped"),
        ]

    @needs("commands", "ranks")
    async def test_being_stopped_never_makes_a_rank_the_cause(self, tmp_path: Any) -> None:
        os.mkfifo(ready := tmp_path / "ready")
        # Rank 0 ignores SIGTERM, and rank 1 answers it with an error. Only rank 2 fails by itself.
        script = f"""
            echo $$
            case $RANK in
                0) trap '' TERM; echo >"$0/ready";;
                1) trap 'echo error: interrupted >&2; exit 9' TERM;;
                2) read _ <"$0/ready"; echo 'error: bad input' >&2; exit 1;;
            esac
            sleep {FOREVER} & wait
        """
        async with self.runtime(grace=0.2) as rt:
            error = await failed(handle := rt.spawn(Command(["sh", "-c", script, ready.parent], ranks=3)))
            assert not any(map(alive, handle.stdout.split()))
        assert str(error).startswith("error: bad input")
        kinds = [(failure.rank, failure.kind) for failure in handle.failures]
        assert kinds == [(2, "exited"), (0, "stopped"), (1, "stopped")]

    @needs("functions", "ranks", "stacks")
    async def test_rank_that_cleans_up_slowly_is_blamed_before_its_victims(self) -> None:
        meet = _meeting()

        def job() -> None:
            peers = meet()
            if context().rank == 2:
                try:
                    raise ValueError("NaN in batch 7")
                finally:
                    peers[0].close()
                    ctypes.CDLL(None).sleep(FOREVER)
            __import__("select").select(peers, [], [])
            raise ConnectionResetError("Connection reset by peer")

        async with self.runtime(cores=16) as rt:
            for handle in [rt.spawn(Task(job, ranks=4)) for _ in range(self.blame_rounds)]:
                with pytest.raises(ValueError, match="NaN in batch 7"):
                    await handle
                assert handle.failures[0].rank == 2

    @needs("functions", "ranks", "stacks")
    async def test_async_rank_that_cleans_up_slowly_is_blamed_too(self, rt: Runtime) -> None:
        meet = _meeting()

        async def job() -> None:
            (peer,) = meet()
            if context().rank == 0:
                peer.recv(1)
                raise ConnectionResetError
            try:
                raise KeyError("label")
            finally:
                peer.close()
                await anyio.sleep(FOREVER)

        with pytest.raises(KeyError, match="rank 1 of 2"):
            await rt.spawn(Task(job, ranks=2))

    @needs("commands", "ranks", "stacks")
    async def test_python_command_that_cleans_up_slowly_is_blamed_too(
        self, rt: Runtime, tmp_path: Any
    ) -> None:
        os.mkfifo(link := tmp_path / "link")
        source = f"""
            import os, time
            if os.environ["RANK"] == "0":
                open({str(link)!r}).read()
                raise ConnectionResetError("Connection reset by peer")
            try:
                raise KeyError("label")
            finally:
                open({str(link)!r}, "w").close()
                time.sleep({FOREVER})
        """
        error = await failed(rt.spawn(Command(python(source), ranks=2)))
        assert (error.failure.rank, str(error).splitlines()[0]) == (1, "KeyError: 'label'")

    @needs("functions", "ranks", "stacks")
    @pytest.mark.parametrize("library", [ctypes.CDLL, ctypes.PyDLL])  # the second holds the GIL in C
    async def test_rank_that_hangs_is_the_suspect_when_a_collective_times_out(
        self, rt: Runtime, library: Any
    ) -> None:
        meet = _meeting()

        def load_shard() -> None:
            while True:
                library(None).sleep(FOREVER)

        def job() -> None:
            meet()
            if context().rank == 1:
                load_shard()
            raise RuntimeError("Timed out waiting 2000ms for recv operation to complete")

        error = await failed(rt.spawn(Task(job, ranks=2)))
        assert isinstance(error, TaskTimeout)
        assert (error.failure.rank, error.failure.kind, error.failure.suspect) == (1, "stalled", True)
        assert "in load_shard" in error.failure.traceback
        assert isinstance(error.__cause__, RuntimeError)

    @needs("functions", "ranks")
    async def test_concurrent_jobs_meet_only_their_own_ranks(self) -> None:
        meet = _meeting()

        def job(number: int, padding: bytes) -> object:
            (peer,) = meet()
            peer.send(json.dumps(number).encode())
            return json.loads(peer.recv(100)), len(padding)

        async with self.runtime(cores=40) as rt:
            handles = [rt.spawn(Task(job, (number, bytes(10**6)), ranks=2)) for number in range(20)]
            assert [await handle for handle in handles] == [[(number, 10**6)] * 2 for number in range(20)]

    @needs("functions", "ranks")
    async def test_all_ranks_run_at_once_in_new_processes(self) -> None:
        meet = _meeting()

        def job(padding: bytes) -> int:
            meet()  # which returns only once every rank is running
            return os.getpid()

        async with self.runtime(cores=8) as rt:
            task = Task(job, (bytes(10**6),), ranks=8)
            assert len({*await rt.spawn(task), *await rt.spawn(task)}) == 16

    @needs("functions", "ranks")
    async def test_every_rank_gets_the_signal_and_the_time_to_save(self, rt: Runtime) -> None:
        def job() -> None:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            print("up")
            signal.sigwait([signal.SIGTERM])
            time.sleep(0.3 * context().rank)
            print("saved")

        handle = rt.spawn(Task(job, ranks=3))
        await lines(handle, 3)
        assert await handle.cancel(grace=FOREVER)
        assert handle.stdout == "up\nsaved\n" * 3

    @needs("commands", "ranks")
    async def test_large_job_is_not_starved_by_small_ones(self) -> None:
        async with self.runtime(cores=2) as rt:
            host = rt.hosts[0]
            before = [rt.spawn(Command(["true"], host=host)) for _ in range(3)]
            large = rt.spawn(Command(["true"], ranks=2, host=host))
            behind = [rt.spawn(Command(["true"], host=host)) for _ in range(30)]
        assert {handle.state for handle in [*before, large, *behind]} == {State.DONE}
        first_end_behind = min(dict(handle.history)[State.DONE] for handle in behind)
        assert dict(large.history)[State.DONE] <= first_end_behind
