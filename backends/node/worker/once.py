"""Calling one function without an agent. The call and its outcome are files in a folder."""

import atexit
import os
import pickle
import shutil
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NoReturn

from callsheet.backends.node.worker.descriptors import WorkerEnds
from callsheet.backends.node.worker.functions import FunctionRunner
from callsheet.backends.node.worker.setup import profile_reader
from callsheet.backends.system import linux, processes
from callsheet.backends.wire.payloads import Blob

CALL, OUTCOME, STATUS, DUMP = "call", "outcome", "status", "dump"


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
        return Blob(os.open(saved[0], os.O_RDONLY), *saved[1:])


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
    code = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    processes.kill_descendants()
    save(Path(folder, STATUS), code)
    os._exit(code if code >= 0 else 128 - code)


def _call(folder: Path) -> NoReturn:
    linux.signal_at_parent_death(signal.SIGKILL)
    sys.argv[1:] = []
    run, setup, settings, texts = load(folder / CALL)
    # The backend may have added to the environment, or chosen another directory.
    profile = profile_reader(None)(pickle.dumps(setup))._replace(env=dict(os.environ), cwd=os.getcwd())
    nobody, dump = os.open(os.devnull, os.O_RDWR), os.open(folder / DUMP, os.O_WRONLY | os.O_CREAT, 0o600)
    ends = WorkerEnds(*[nobody] * len(WorkerEnds._fields))._replace(faults=dump)
    runner = FunctionRunner(ends, profile, settings, lambda phase: None)
    runner.add_texts(texts)
    outcome = runner.run(run, profile)
    os.umask(0o077)
    save(folder / OUTCOME, outcome)
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # the task may have closed or replaced it
            stream.flush()
    os._exit(0)
