"""Running a command below a worker, which adopts its orphans and waits for it."""

import json
import os
import shutil
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from callsheet._model.failures import FailureKind
from callsheet._model.requests import Program
from callsheet._model.settings import Settings
from callsheet.backends.node import probe
from callsheet.backends.node.worker import context
from callsheet.backends.node.worker.descriptors import WorkerEnds
from callsheet.backends.node.worker.outcome import Outcome, cannot_enter, failed
from callsheet.backends.node.worker.setup import Profile
from callsheet.backends.system import linux, processes
from callsheet.backends.wire.messages import CLAIMED, STARTED, Run

_PROBE_FOLDER = os.path.dirname(os.path.abspath(probe.__file__))
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


class _CannotStart(Exception):
    pass


class ProgramRunner:
    def __init__(
        self, ends: WorkerEnds, profile: Profile, settings: Settings, say: Callable[[int], None]
    ) -> None:
        self._settings = settings
        self._say = say
        self._contact = f"{os.getpid()},{ends.ask},{ends.answers},{ends.faults}"
        self._profile: Profile | None = None
        self._env: dict[bytes, bytes] = {}
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def add_texts(self, texts: object) -> None:
        """A command imports nothing here."""

    def suits(self, run: Run) -> bool:
        return True

    def restore(self) -> bool:
        """Return whether the worker is fit for another run."""
        return not processes.reap()[1]

    def restore_thoroughly(self) -> bool:
        return True  # a command changes only its own state

    def run(self, run: Run, profile: Profile) -> Outcome:
        self._say(CLAIMED)
        for fd in (1, 2):
            os.set_blocking(fd, True)  # the mode is shared with the last command, which may have changed it
        if profile is not self._profile:
            self._profile, self._env = profile, self._environment(profile.env)
        self._env[context.VARIABLE.encode()] = json.dumps(context.describe(profile.setup, *run[6:])).encode()
        try:
            pid = self._start(run[3], profile)
        except _CannotStart as error:
            return failed(self._settings, FailureKind.LAUNCH, str(error))
        self._say(STARTED)
        while (ended := os.wait())[0] != pid:
            pass  # an orphan
        return time.monotonic(), os.waitstatus_to_exitcode(ended[1]), None, False

    def _environment(self, env: dict[str, str]) -> dict[bytes, bytes]:
        path = os.pathsep.join([_PROBE_FOLDER, *([env["PYTHONPATH"]] if "PYTHONPATH" in env else [])])
        full = {"PYTHONUNBUFFERED": "1", **env, "PYTHONPATH": path, "CALLSHEET_WITNESS": self._contact}
        return {os.fsencode(name): os.fsencode(value) for name, value in full.items()}

    def _start(self, program: Program, profile: Profile) -> int:
        if program.stdin_path is not None and _is_named_pipe(program.stdin_path):
            # Opening a named pipe waits for a writer. A shell does that, so the wait can be timed out.
            program = Program(("/bin/sh", "-c", 'exec "$@" <"$0"', program.stdin_path, *program.argv))
        name = program.argv[0]
        with ExitStack() as stack:
            actions = (
                [(os.POSIX_SPAWN_DUP2, fd, 0)] if (fd := _open_stdin(program, stack)) is not None else []
            )
            try:
                os.chdir(profile.cwd)
            except OSError as error:
                raise _CannotStart(cannot_enter(profile.cwd, error)) from error
            search = profile.env.get("PATH", os.defpath)
            path = name if os.sep in name else shutil.which(name, path=search)
            if path is None:
                raise _CannotStart(
                    f"No such file or directory: {name!r} is not on PATH. {_cure(name, search)}"
                )
            try:
                return os.posix_spawn(
                    path,
                    program.argv,
                    self._env,
                    file_actions=actions,
                    setpgroup=0,
                    setsigdef=_IGNORED_BY_PYTHON,
                )
            except OSError as error:
                raise _CannotStart(_explain(path, profile.cwd, error)) from error


def _is_named_pipe(path: str) -> bool:
    return os.path.exists(real := os.path.realpath(path)) and Path(real).is_fifo()


def _open_stdin(program: Program, stack: ExitStack) -> int | None:
    try:
        if program.stdin_path is not None:
            return stack.enter_context(open(program.stdin_path, "rb")).fileno()
        if program.stdin is None:
            return None
        if len(program.stdin) > linux.largest_file():
            return _pipe_of(program.stdin, stack)
        file = stack.enter_context(open(linux.open_memory_file("callsheet-stdin"), "w+b"))  # noqa: SIM115
        file.write(program.stdin)
        file.seek(0)
    except OSError as error:
        raise _CannotStart(f"Its stdin cannot be opened: {error}") from error
    return file.fileno()


def _pipe_of(data: bytes, stack: ExitStack) -> int:
    """Feed a program through a pipe, since `ulimit -f` allows no file of this size."""

    def feed() -> None:
        with suppress(BrokenPipeError), open(writing, "wb") as pipe:  # the program need not read it all
            pipe.write(data)

    reading, writing = os.pipe()
    stack.callback(os.close, reading)
    threading.Thread(target=feed, daemon=True).start()
    return reading


def _cure(name: str, search: str) -> str:
    if os.path.isfile(name):
        return f"To run the one in the working directory, write ./{name}."
    if " " in name:
        return "Give each word by itself, or have a shell read it: shell=True, or sh -c."
    return f"PATH is {search}"


def _explain(path: str, cwd: str, error: OSError) -> str:
    told = f"{error.strerror}: {path!r} cannot be run" + ("" if os.path.isabs(path) else f" from {cwd}")
    if isinstance(error, FileNotFoundError) and os.path.exists(path):
        return f"{told}. The file is there, so its #! line names a missing interpreter, or ends in CRLF."
    if isinstance(error, PermissionError) and os.path.isfile(path):
        return f"{told}. Make it executable with chmod +x."
    return told
