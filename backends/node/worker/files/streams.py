"""Sending a rank's output to files.

The rank gets the files' own descriptors, as under a shell's `>`, so no byte passes through callsheet. What
the collector would have learnt from the output is made up for here: the error line of a program that fails,
and the signs of life for `stall_timeout`.
"""

import os
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from callsheet._model.diagnosis.hints import Hint, HintFinder, Redirected
from callsheet._model.files import RANK, Files
from callsheet._model.lines import decode
from callsheet._model.settings import Settings

STDOUT, STDERR = 1, 2
_LOOKS_PER_STALL = 10
# Not blocking, or a named pipe that nobody reads would hold the task before any timeout has begun.
_FOR_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NONBLOCK


def open_streams(files: Files, rank: int, stack: ExitStack) -> dict[int, int]:
    """Return the descriptors that are to take the place of `STDOUT` and `STDERR`."""
    streams: dict[int, int] = {}
    for number, given in ((STDOUT, files.stdout), (STDERR, files.stderr)):
        if given is None:
            continue
        path = files.path_of(files.name_of(given.replace(RANK, str(rank))))
        os.makedirs(os.path.dirname(path), exist_ok=True)
        fd = os.open(path, _FOR_WRITING, 0o666)
        stack.callback(os.close, fd)
        os.set_blocking(fd, True)
        # Merged streams must share one position, or each would write over the other.
        is_merged = STDOUT in streams and os.path.sameopenfile(fd, streams[STDOUT])
        streams[number] = streams[STDOUT] if is_merged else fd
    return streams


@contextmanager
def beating_as_they_grow(
    streams: dict[int, int], stall_timeout: float, beat: Callable[[], None]
) -> Iterator[None]:
    """A network file system gives no event for a write, so the sizes are polled."""

    def watch() -> None:
        last = [0] * len(streams)
        while not over.wait(stall_timeout / _LOOKS_PER_STALL):
            if (sizes := [os.fstat(fd).st_size for fd in streams.values()]) != last:
                last = sizes
                beat()

    over = threading.Event()
    thread = threading.Thread(target=watch, name="callsheet-streams", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def search(streams: dict[int, int], settings: Settings) -> Redirected:
    """Find the likeliest errors in what a failed program wrote."""
    found = {fd: _search_file(fd, settings) for fd in set(streams.values())}
    of_stdout, _ = found[streams[STDOUT]] if STDOUT in streams else (None, "")
    of_stderr, stderr_tail = found[streams[STDERR]] if STDERR in streams else (None, None)
    return Redirected(of_stdout, of_stderr, stderr_tail)


def _search_file(fd: int, settings: Settings) -> tuple[Hint | None, str]:
    """Only the head and the tail of a huge file are read, so that the failure is not held up."""
    status = os.fstat(fd)
    if not (stat.S_ISREG(status.st_mode) and os.access(path := f"/proc/self/fd/{fd}", os.R_OK)):
        return None, ""
    finder, most = HintFinder(settings.line_bytes), settings.output_bytes
    with open(path, "rb") as file:
        finder.feed(file.read(most))
        if status.st_size > 2 * most:
            file.seek(status.st_size - most)
            finder.feed(b"\n")
        finder.feed(file.read(most))
        file.seek(max(0, status.st_size - settings.stderr_tail_bytes))
        return finder.finish(), decode(file.read(settings.stderr_tail_bytes))
