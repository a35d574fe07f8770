"""Programs run as asked, and a failed one says why."""

import json
import sys
from pathlib import Path

import pytest

from callsheet import Command, CommandResult, Runtime, State
from callsheet.testing.conformance.support import Checks, Gate, failed, lines, needs, python, states

# The real error follows a progress bar on the same line. Then a child prints 400 warnings and a traceback.
_NOISY_DEATH = r"""
import subprocess, sys

WORKER = '''
import sys
sys.stdin.read()
for number in range(400):
    print(f"distributed.worker - WARNING - Heartbeat {number} failed: connection error", file=sys.stderr)
raise RuntimeError("cannot schedule new futures after shutdown")
'''
worker = subprocess.Popen([sys.executable, "-c", WORKER], stdin=subprocess.PIPE)
import atexit; atexit.register(worker.communicate)
for percent in range(0, 100, 10):
    sys.stderr.write(f"\r[{'#' * (percent // 10):10}] | {percent}% Completed")
raise OSError("expected 4096 bytes of events.root, got 12")
"""


class CommandChecks(Checks):
    @needs("commands")
    async def test_command_gives_its_exit_code_and_output(self, rt: Runtime) -> None:
        handle = rt.spawn(Command("echo out; echo err >&2", shell=True))
        assert await handle == CommandResult(0, "out\n", "err\n")
        assert states(handle) == [State.NEW, State.RUNNING, State.DONE]

    @needs("commands")
    @pytest.mark.parametrize("exit_code", [0, 1])
    async def test_command_runs_exactly_once(self, tmp_path: Path, exit_code: int) -> None:
        async with self.runtime() as rt:  # closed before the count, so that a late second run shows too
            await rt.spawn(
                Command(["sh", "-c", 'echo ran >>"$0"; exit "$1"', tmp_path / "runs", exit_code])
            ).wait()
        assert (tmp_path / "runs").read_text() == "ran\n"

    @needs("commands", "env", "cwd")
    async def test_command_gets_its_variables_and_its_directory(self, rt: Runtime, tmp_path: Path) -> None:
        result = await rt.spawn(
            Command('echo "$MESH"; pwd -P', shell=True, env={"MESH": "fine"}, cwd=tmp_path)
        )
        assert result.stdout.splitlines() == ["fine", str(tmp_path.resolve())]

    @needs("commands")
    async def test_output_is_complete_at_the_exit(self, rt: Runtime) -> None:
        for handle in [rt.spawn(Command(["seq", 100_000])) for _ in range(4)]:
            assert len((await handle).stdout.split()) == 100_000

    @needs("commands")
    async def test_arguments_stay_text(self, rt: Runtime) -> None:
        words = ["a b", "$HOME", "; exit 1", "*", "naïve"]
        for shell in (False, True):
            result = await rt.spawn(Command(["printf", "%s\\n", *words, Path("/x"), 7], shell=shell))
            assert result.stdout.splitlines() == [*words, "/x", "7"]

    @needs("commands")
    async def test_running_means_started_not_queued(self, gate: Gate) -> None:
        async with self.runtime(cores=1) as rt:
            host = rt.hosts[0]
            first = rt.spawn(Command(["sh", "-c", 'echo up; read _ <"$0"', gate.path], host=host))
            second = rt.spawn(Command(["true"], host=host))
            await lines(first)
            seen = first.state, second.state
            gate.open()
        assert seen == (State.RUNNING, State.NEW)
        assert dict(second.history)[State.RUNNING] >= dict(first.history)[State.RUNNING]

    @needs("commands", "stdin")
    async def test_stdin_is_text_bytes_or_a_file(self, rt: Runtime, tmp_path: Path) -> None:
        (file := tmp_path / "in.dat").write_text("from a file")
        given = [await rt.spawn(Command(["cat"], stdin=each)) for each in ("é" * 10**5, b"bytes", file, None)]
        assert [result.stdout for result in given] == ["é" * 10**5, "bytes", "from a file", ""]

    @needs("commands")
    async def test_failed_command_leads_with_its_likeliest_error_line(self, rt: Runtime) -> None:
        script = "echo 'error: mesh is not closed' >&2; seq 3000 | sed 's/^/warning: step /' >&2; exit 7"
        error = await failed(rt.spawn(Command(script, shell=True)))
        assert str(error).startswith("error: mesh is not closed\n")
        assert (error.failure.kind, error.failure.exit_code) == ("exited", 7)
        assert error.failure.stderr_tail.endswith("warning: step 3000\n")

    @needs("commands")
    async def test_chatter_on_stdout_does_not_outrank_stderr(self, rt: Runtime) -> None:
        script = "echo 'the error is shrinking; 2 trials failed'; echo 'Disk quota exceeded' >&2; exit 1"
        assert (await failed(rt.spawn(Command(script, shell=True)))).failure.message == "Disk quota exceeded"

    @needs("commands")
    async def test_uncaught_exception_is_not_hidden_by_later_noise(self, rt: Runtime) -> None:
        # -I shuts out everything but the text of the output.
        for flags in ([], ["-I"]):
            handle = rt.spawn(Command([sys.executable, *flags, "-c", _NOISY_DEATH]))
            error = await failed(handle)
            assert str(error).startswith("OSError: expected 4096 bytes of events.root, got 12\n")
            assert "90% CompletedTraceback" in handle.stderr
            assert handle.stderr.count("WARNING") == 400
            assert "cannot schedule new futures" in handle.stderr

    @needs("commands")
    async def test_killed_command_names_the_signal(self, rt: Runtime) -> None:
        error = await failed(rt.spawn(Command("kill -ABRT $$", shell=True)))
        failure = error.failure
        assert (failure.kind, failure.signal, failure.exit_code) == ("crashed", "SIGABRT", None)

    @needs("commands")
    async def test_missing_executable_fails_at_launch(self, rt: Runtime) -> None:
        handle = rt.spawn(Command(["./no-such-solver"]))
        error = await failed(handle)
        assert error.failure.kind == "launch"
        assert "no-such-solver" in str(error)
        assert states(handle) == [State.NEW, State.FAILED]

    @needs("commands", "cwd")
    async def test_missing_directory_fails_at_launch(self, rt: Runtime, tmp_path: Path) -> None:
        error = await failed(rt.spawn(Command(["true"], cwd=tmp_path / "nowhere")))
        assert error.failure.kind == "launch"
        assert "nowhere" in str(error)

    @needs("commands", "stacks")
    async def test_crashed_python_command_brings_its_stack(self, rt: Runtime) -> None:
        source = "import ctypes\ndef read_mesh(): ctypes.string_at(0)\nread_mesh()"
        error = await failed(rt.spawn(Command(python(source))))
        assert error.failure.signal == "SIGSEGV"
        assert "line 2, in read_mesh" in error.failure.traceback

    @needs("commands", "stacks")
    async def test_handled_traceback_is_not_taken_for_the_uncaught_one(self, rt: Runtime) -> None:
        source = """
            import traceback
            try: import no_such_accelerator
            except ImportError: traceback.print_exc()
            raise ValueError("negative density")
        """
        assert str(await failed(rt.spawn(Command(python(source))))).startswith("ValueError: negative density")

    @needs("commands", "stacks")
    async def test_helper_that_a_script_expects_to_fail_is_not_the_cause(self, rt: Runtime) -> None:
        for ending, lead in [
            ("echo 'Error: real' >&2; exit 1", "Error: real"),
            ("exit 1", "ModuleNotFoundError"),
        ]:
            script = f'"$0" -c "import nope" 2>/dev/null; {ending}'
            assert str(await failed(rt.spawn(Command(["sh", "-c", script, sys.executable])))).startswith(lead)

    @needs("commands", "env")
    async def test_python_command_finds_its_interpreter_untouched(self, rt: Runtime, tmp_path: Path) -> None:
        (tmp_path / "sitecustomize.py").write_text("MINE = True")
        source = """
            import json, os, sitecustomize, sys, threading
            ours = [entry for entry in [*sys.path, *os.environ] if "probe" in entry or "WITNESS" in entry]
            print(json.dumps([os.environ["PYTHONPATH"], sitecustomize.MINE, threading.active_count(), ours]))
        """
        result = await rt.spawn(Command(python(source), env={"PYTHONPATH": tmp_path}))
        assert (json.loads(result.stdout), result.stderr) == ([str(tmp_path), True, 1, []], "")

    @needs("commands")
    async def test_status_is_plain_data(self, rt: Runtime) -> None:
        handle = rt.spawn(Command(["false"], name="check"))
        await handle.wait()
        status = json.loads(json.dumps(handle.status()))
        assert (status["name"], status["state"], status["failure"]["exit_code"]) == ("check", "FAILED", 1)
