"""A task's files are seen to on its host, and decide whether a stored value is still good."""

import os
import sys
from pathlib import Path

from callsheet import Command, CommandResult, Retry, Runtime, State, Task
from callsheet.testing.conformance.support import Checks, Gate, failed, needs


class FileChecks(Checks):
    @needs("commands", "files")
    async def test_command_gets_its_workdir_and_streams(self, rt: Runtime, tmp_path: Path) -> None:
        work = tmp_path / "runs/1"
        line = r"pwd -P; printf '\377\000' >&2; echo out"
        apart = Command(line, shell=True, workdir=work, stdout="logs/out", stderr="logs/err")
        merged = Command(line, shell=True, workdir=work, stdout="both", stderr="./both")
        for handle in [rt.spawn(apart), rt.spawn(merged)]:
            assert await handle == CommandResult(0, "", "")
        here = os.fsencode(work.resolve())
        assert (work / "logs/out").read_bytes() == here + b"\nout\n"
        assert (work / "logs/err").read_bytes() == b"\xff\0"
        assert (work / "both").read_bytes() == here + b"\n\xff\0out\n"

    @needs("functions", "files")
    async def test_function_gets_them_too_and_the_next_does_not(self, rt: Runtime, tmp_path: Path) -> None:
        def talk(word: str) -> str:
            print(word)
            print("complaint", file=sys.stderr)
            return os.getcwd()

        first = rt.spawn(Task(talk, ("first",), workdir=tmp_path / "new", stdout="log"))
        assert await first == str((tmp_path / "new").resolve())
        second = rt.spawn(Task(talk, ("second",)))
        await second
        assert (first.stdout, first.stderr, second.stdout) == ("", "complaint\n", "second\n")
        assert (tmp_path / "new/log").read_text() == "first\n"

    @needs("commands", "files")
    async def test_redirected_failure_leads_with_its_error(self, rt: Runtime, tmp_path: Path) -> None:
        line = "echo try >>tries; cat tries; echo 'ERROR: no such mesh'; seq 5000; exit 3"
        command = Command(line, shell=True, workdir=tmp_path, stdout="log", stderr="log", retry=Retry(1))
        failure = (await failed(rt.spawn(command))).failure
        assert (failure.message, failure.exit_code) == ("ERROR: no such mesh", 3)
        assert failure.stderr_tail.endswith("4999\n5000\n")
        assert (tmp_path / "log").read_text().startswith("try\ntry\nERROR")  # the last attempt's alone

    @needs("commands", "files")
    async def test_absent_input_or_output_fails_the_task(self, rt: Runtime, tmp_path: Path) -> None:
        (tmp_path / "old").write_text("from an earlier run")
        touch = ["touch", "ran"]
        no_input = await failed(rt.spawn(Command(touch, workdir=tmp_path, inputs=["old", "*.dat"])))
        assert (no_input.failure.kind, "'*.dat' matches nothing" in str(no_input)) == ("input", True)
        assert not (tmp_path / "ran").exists()
        for name, told in (("new", "'new' does not exist"), ("old", "did not write its output 'old'")):
            no_output = await failed(rt.spawn(Command(touch, workdir=tmp_path, outputs=["ran", name])))
            assert (no_output.failure.kind, told in str(no_output)) == ("output", True)

    @needs("commands", "files")
    async def test_input_waits_for_the_task_that_writes_it(
        self, rt: Runtime, tmp_path: Path, gate: Gate
    ) -> None:
        (tmp_path / "mesh").write_text("old\n")
        write = ["sh", "-c", 'read _ <"$0"; echo new >mesh', gate.path]
        rt.spawn(Command(write, workdir=tmp_path, outputs=["mesh"]))
        reader = rt.spawn(Command(["cat", tmp_path / "mesh"], inputs=[tmp_path / "mesh"]))
        await rt.spawn(Command(["true"]))
        assert reader.state is State.NEW
        gate.open()
        assert (await reader).stdout == "new\n"

    @needs("commands", "files", "ranks")
    async def test_outputs_are_checked_after_the_last_rank(self, rt: Runtime, tmp_path: Path) -> None:
        # Rank 1 reads until rank 0 has exited.
        os.mkfifo(tmp_path / "pipe")
        line = "echo $RANK; if [ $RANK = 0 ]; then exec 3>pipe; else cat pipe; echo >late; fi"
        await rt.spawn(
            Command(line, shell=True, ranks=2, workdir=tmp_path, outputs=["late"], stdout="{rank}.log")
        )
        assert [(tmp_path / f"{rank}.log").read_text() for rank in range(2)] == ["0\n", "1\n"]

    @needs("commands", "cwd")
    async def test_edited_file_runs_its_task_again(self, tmp_path: Path) -> None:
        for name in ("same", "edited", "touched"):
            (tmp_path / name).write_text("old")

        async def run() -> dict[str, str]:
            async with self.runtime(record=tmp_path / "record") as rt:
                names = ["same", "edited", "touched"]
                handles = [rt.spawn(Command(["cat", name], cwd=tmp_path, key=name)) for name in names]
                return {
                    handle.name: (await handle).stdout
                    for handle in handles
                    if await handle and handle.attempts
                }

        assert len(await run()) == 3
        (tmp_path / "edited").write_text("new")
        (tmp_path / "touched").touch()
        assert await run() == {"edited": "new"}
