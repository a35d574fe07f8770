import ast
import importlib
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from callsheet import Command, Runtime, Task, context
from callsheet.testing import BackendConformance

EXAMPLES = Path(__file__).parents[2] / "examples"
SubprocessBackend = runpy.run_path(str(EXAMPLES / "subprocess_backend.py"))["SubprocessBackend"]


@pytest.mark.heavy
class TestSubprocessBackend(BackendConformance):
    def make_backend(self):
        return SubprocessBackend()


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("subprocess_backend.py", "HELLO 1024"),
        ("priority_submitter.py", "urgent-plot urgent-check sweep-1 sweep-2 sweep-3"),
        ("policies.py", "a/fit/1 b/fit/1 a/fit/2 b/fit/2 a/fit/3 a/fetch/2"),
    ],
)
def test_example_runs_on_public_names_alone(name, printed):
    source = EXAMPLES / name
    assert subprocess.check_output([sys.executable, source], text=True).split() == printed.split()
    for node in ast.walk(ast.parse(source.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("callsheet"):
            assert {each.name for each in node.names} <= set(importlib.import_module(node.module).__all__)
        assert not (isinstance(node, ast.Attribute) and node.attr.startswith("_"))


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("backend", ["local", SubprocessBackend])
async def test_script_without_an_interpreter_line_runs_but_a_foreign_binary_does_not(backend, tmp_path):
    for name, contents in [("script", b'echo "$1"; cat'), ("binary", b"\xcf\xfa\0\0\necho ran")]:
        (tmp_path / name).write_bytes(contents)
        (tmp_path / name).chmod(0o755)
    async with Runtime(backend) as rt:
        options = {"cwd": tmp_path, "env": {"PATH": f"{tmp_path}:/usr/bin:/bin"}, "stdin": "input"}
        for name in ("./script", "script"):
            assert (await rt.spawn(Command([name, "two words"], **options))).stdout == "two words\ninput"
        await (binary := rt.spawn(Command(["./binary"], **options))).wait()
    assert binary.failure.kind == "launch"
    assert "Exec format error" in str(binary.failure)


@pytest.mark.anyio
async def test_prepared_ranks_know_their_context_and_leave_no_files(tmp_path):
    class InFolder(SubprocessBackend):
        def prepare(self, launch):
            return super().prepare(launch, folder=tmp_path)

    async with Runtime(InFolder) as rt:
        function = rt.spawn(Task(lambda: (context().task_id, len(list(tmp_path.iterdir())) > 0)))
        command = rt.spawn(
            Command([sys.executable, "-c", "import callsheet; print(callsheet.context().task_id)"])
        )
        missing = rt.spawn(Command(["./no-such-solver"]))
    assert await function == (function.id, True)
    assert command.stdout == f"{command.id}\n"
    assert missing.failure.kind == "launch"
    assert not list(tmp_path.iterdir())
