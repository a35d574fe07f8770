"""Calling one function without an agent, for backends that can only start a program.

Such a backend has no channel to the process, so the call and its outcome are files in a folder. `Invocation`
writes the first and reads the rest. The function runs in a child of the process that the backend started,
which stays to kill what the function leaves, as an agent would.
"""

import atexit
import os
import pickle
import shutil
import signal
import sys
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NoReturn

from callsheet.backends.node.worker.descriptors import WorkerDescriptors
from callsheet.backends.node.worker.functions import FunctionRunner
from callsheet.backends.node.worker.setup import resolve
from callsheet.backends.system import linux, processes
from callsheet.backends.wire.payloads import Blob

CALL, OUTCOME, STATUS, DUMP = "call", "outcome", "status", "dump"
"""The files: what to call, its `Outcome`, the exit code of its process, and a crash's stacks."""


class _Saver(pickle.Pickler):
    """Puts each large value in a file of its own, which can be mapped as its shared memory was."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file)
        self._path = path

    def persistent_id(self, value: object) -> object:
        if not isinstance(value, Blob):
            return None
        copy = f"{self._path}-{value.fd}"
        shutil.copyfile(f"/proc/self/fd/{value.fd}", copy)
        return copy, value.size, value.spans


class _Loader(pickle.Unpickler):
    def persistent_load(self, saved: Any) -> Blob:
        path, size, spans = saved
        return Blob(os.open(path, os.O_RDONLY), size, spans)


def save(path: Path, value: object) -> None:
    """The file appears whole or not at all, so that a kill cannot leave half an outcome."""
    with open(partial := path.with_suffix(".partial"), "wb") as file:
        _Saver(file, path).dump(value)
    partial.rename(path)


def load(path: Path) -> Any:
    with open(path, "rb") as file:
        return _Loader(file).load()


def main(folder: str) -> NoReturn:
    """Stay above the function, to end whatever it leaves running. The backend's signals are not for us."""
    linux.adopt_orphans()
    if (worker := os.fork()) == 0:
        try:
            _call(Path(folder))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    # Only now, since a signal held back before the fork would never reach the function.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    _, status = os.waitpid(worker, 0)
    code = os.waitstatus_to_exitcode(status)
    processes.kill_descendants()
    save(Path(folder, STATUS), code)
    os._exit(code if code >= 0 else processes.SHELL_SIGNAL_BASE - code)


def _call(folder: Path) -> NoReturn:
    linux.signal_at_parent_death(signal.SIGKILL)
    sys.argv[1:] = []
    start, setup, settings, texts = load(folder / CALL)
    # The backend may have added to the environment, or chosen another directory.
    resolved = replace(resolve(setup, None), env=dict(os.environ))
    if start.files is None or not start.files.makes_directory:
        resolved = replace(resolved, cwd=os.getcwd())
    nobody = os.open(os.devnull, os.O_RDWR)
    dump = os.open(folder / DUMP, os.O_WRONLY | os.O_CREAT, 0o600)
    descriptors = WorkerDescriptors(*[nobody] * len(WorkerDescriptors._fields))._replace(faults=dump)
    runner = FunctionRunner(descriptors, resolved, settings, lambda phase: None)
    runner.add_texts(texts)
    outcome = runner.run(start, resolved)
    os.umask(0o077)  # the task may have changed it
    save(folder / OUTCOME, outcome)
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # the task may have closed or replaced it
            stream.flush()
    os._exit(0)
