"""Running one program that has files without an agent, for backends that can only start a program.

Its files must be seen to on its own host, before and after it. So the backend starts this, with the program
as its child. The folder is used as in `once.py`.
"""

import os
import signal
import subprocess
import time
from pathlib import Path
from typing import NoReturn

from callsheet._model.requests import Program
from callsheet.backends.node.worker import once
from callsheet.backends.node.worker.files.rank import RankFiles
from callsheet.backends.node.worker.files.streams import STDERR, STDOUT
from callsheet.backends.node.worker.outcome import CannotStart, Outcome, failed
from callsheet.backends.node.worker.setup import resolve
from callsheet.backends.system import processes


def main(folder: str) -> NoReturn:
    start, setup, settings, _ = once.load(Path(folder, once.CALL))
    cwd = resolve(setup, None).cwd if start.files.makes_directory else None
    try:
        with RankFiles(start.files, setup, settings, beat=lambda: None) as files:
            outcome = files.with_evidence(_run(start.work, cwd, files.streams))
    except CannotStart as error:
        outcome = failed(settings, error.kind, str(error))
    once.save(Path(folder, once.OUTCOME), outcome)
    code = 1 if outcome.exit_code is None else outcome.exit_code
    os._exit(code if code >= 0 else processes.SHELL_SIGNAL_BASE - code)


def _run(program: Program, cwd: str | None, streams: dict[int, int]) -> Outcome:
    try:
        child = subprocess.Popen(
            program.argv, cwd=cwd, stdout=streams.get(STDOUT), stderr=streams.get(STDERR)
        )
    except OSError as error:
        raise CannotStart(f"It could not be started: {error}") from error
    # The backend's signals are for the program, which this must outlive to say how it ended.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    code = child.wait()
    return Outcome(time.monotonic(), code, None, failed=False)
