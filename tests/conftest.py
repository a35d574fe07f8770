import ast
import os
import signal
import subprocess
import sys
import textwrap

import pytest
from hypothesis import settings

from callsheet import Runtime

# A shell starts background jobs with SIGINT ignored, which the programs that tests interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The timeout only catches hangs, and a heavy test can take minutes beside a cluster."""
    for item in items:
        if item.get_closest_marker("heavy") and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(600))


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
async def rt():
    async with Runtime("local", cores=4) as runtime:
        yield runtime
        await runtime.aclose(cancel=True)


@pytest.fixture
def script(tmp_path):
    """Start a program of its own, in a process group of its own, that is killed if the test leaves it."""
    started = []

    def start(source, *args, **options):
        path = tmp_path / f"script{len(started)}.py"
        path.write_text(textwrap.dedent(source))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        argv = [sys.executable, "-u", path, *map(os.fspath, args)]
        started.append(subprocess.Popen(argv, text=True, cwd=tmp_path, process_group=0, **pipes, **options))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def run_script(script):
    """Run a program to its end, which must be clean, and return what it printed."""

    def run(source, *args, **options):
        process = script(source, *args, **options)
        out, err = process.communicate()
        assert (process.returncode, err) == (0, "")
        return out

    return run


PRELUDE = """
import asyncio, warnings
from callsheet import CallsheetWarning, Executor, Runtime, Task

warned = []

def _note(message, category, *_):
    warned.append(str(message) if category is CallsheetWarning else f"{category.__name__}: {message}")

warnings.showwarning = _note
warnings.simplefilter("always", CallsheetWarning)
"""


@pytest.fixture
def project(tmp_path):
    """Run a user's script, given its modules by name. It asserts for itself, and its warnings are returned.

    Its `main` is run if it has one.
    """

    def run(source, *flags, argv=(), **modules):
        for name, text in modules.items():
            (path := tmp_path / f"{name}.py").parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(text))
        ending = "\nif 'main' in globals(): asyncio.run(main())\nprint(warned)\n"
        (tmp_path / "app.py").write_text(PRELUDE + textwrap.dedent(source) + ending)
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}  # an edit within the second would go unseen
        command = [sys.executable, *flags, "app.py", *argv]
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        run.printed, run.logged = result.stdout.splitlines()[:-1], result.stderr
        return ast.literal_eval(result.stdout.splitlines()[-1])

    return run
