"""A task gets what it asked for, or a refusal."""

import os
import socket
from pathlib import Path

import pytest

from callsheet import Command, Runtime, Task, context
from callsheet.testing.conformance.support import Checks, Gate, lines, needs


class ResourceChecks(Checks):
    @needs("commands")
    async def test_impossible_request_is_refused_at_spawn(self, rt: Runtime) -> None:
        with pytest.raises(ValueError, match=r"needs 100000 cores.*Runtime\(cores="):
            rt.spawn(Command(["true"], cores=100_000))
        with pytest.raises(ValueError, match=f"unknown host 'elsewhere'.*{rt.hosts[0]}"):
            rt.spawn(Command(["true"], host="elsewhere"))

    async def test_undeclared_features_are_refused(self, rt: Runtime) -> None:
        declared = self.make_backend().features
        tasks: dict[str, Task[object] | Command[object]] = {
            "functions": Task(print),
            "commands": Command(["true"]),
            "ranks": Command(["true"], ranks=2),
            "stdin": Command(["true"], stdin=""),
            "env": Command(["true"], env={"A": "1"}),
            "cwd": Command(["true"], cwd="/"),
            "gpus": Command(["true"], gpus=0),
        }
        for feature, task in tasks.items():
            kind = "functions" if isinstance(task, Task) else "commands"
            if kind in declared and feature in declared:
                await rt.spawn(task)
            else:
                with pytest.raises(ValueError, match="needs a backend that can"):
                    rt.spawn(task)

    @needs("commands")
    async def test_environment_and_directory_are_the_applications_at_spawn(
        self, rt: Runtime, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        with monkeypatch.context() as patch:
            patch.setenv("SET_LATE", "yes")
            patch.chdir(tmp_path)
            handle = rt.spawn(Command("echo $SET_LATE $(pwd -P)", shell=True))
        assert (await handle).stdout == f"yes {tmp_path.resolve()}\n"

    @needs("functions", "cpus", "env", "cwd")
    async def test_task_sees_its_host_cpus_directory_and_variables(self, rt: Runtime, tmp_path: Path) -> None:
        def look() -> object:
            variables = os.environ["DECK"], os.environ.get("PATH")
            return context().host, socket.gethostname(), os.sched_getaffinity(0), os.getcwd(), variables

        cpu, host = max(os.sched_getaffinity(0)), rt.hosts[0]
        seen = await rt.spawn(Task(look, host=host, cores=[cpu], cwd=tmp_path, env={"DECK": 3, "PATH": None}))
        assert seen == (host, socket.gethostname(), {cpu}, str(tmp_path.resolve()), ("3", None))
        with pytest.raises(ValueError, match=f"CPU 99999, outside the allocation.*{cpu}"):
            rt.spawn(Task(look, cores=[99999]))

    @needs("functions", "env")
    async def test_variables_that_are_read_at_start_take_effect(self, rt: Runtime, tmp_path: Path) -> None:
        (tmp_path / "only_here.py").write_text("")
        env = {"PYTHONHASHSEED": "0", "PYTHONPATH": str(tmp_path)}
        task = Task(
            lambda: (__import__("only_here").__name__, __import__("sys").flags.hash_randomization), env=env
        )
        assert await rt.spawn(task) == ("only_here", 0)

    @needs("commands", "gpus", "ranks")
    async def test_gpus_are_never_double_booked(self, gate: Gate) -> None:
        argv = ["sh", "-c", 'echo $CUDA_VISIBLE_DEVICES; read _ <"$0"', gate.path]
        async with self.runtime(gpus=["2", "5"]) as rt:
            host = rt.hosts[0]
            first, second, third = (rt.spawn(Command(argv, gpus=1, host=host)) for _ in range(3))
            await rt.spawn(Command(["true"], host=host))  # those waiting for a GPU do not hold it up
            seen = [*await lines(first), *await lines(second)], third.state
            gate.open()
            job = rt.spawn(
                Command("echo $CUDA_VISIBLE_DEVICES $LOCAL_RANK", shell=True, ranks=2, gpus=[5, 2], host=host)
            )
            with pytest.raises(ValueError, match=r"GPU 3, outside the allocation.*GPUs 2, 5"):
                rt.spawn(Command(argv, gpus=[3]))
        assert seen == (["2", "5"], "NEW")
        assert job.stdout == "5,2 0\n5,2 1\n"

    @needs("functions", "gpus")
    async def test_task_with_other_gpus_gets_another_process(
        self, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        (tmp_path / "reads_gpus.py").write_text("import os; SEEN = os.environ['CUDA_VISIBLE_DEVICES']")
        monkeypatch.syspath_prepend(tmp_path)

        def look() -> object:
            return __import__("reads_gpus").SEEN, context().gpus

        async with self.runtime(cores=1, gpus=["2", "5"]) as rt:
            seen = [await rt.spawn(Task(look, gpus=[gpu])) for gpu in (2, 5, 2)]
        assert seen == [("2", ("2",)), ("5", ("5",)), ("2", ("2",))]

    @needs("commands", "env")
    async def test_threads_default_to_the_tasks_share(
        self, rt: Runtime, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
            monkeypatch.delenv(name, raising=False)
        script = "echo $OMP_NUM_THREADS $OPENBLAS_NUM_THREADS"
        assert (await rt.spawn(Command(script, shell=True, cores=3))).stdout == "3 3\n"
        assert (await rt.spawn(Command(script, shell=True, env={"OMP_NUM_THREADS": 7}))).stdout == "7\n"
