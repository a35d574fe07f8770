"""Reading a worker's pipes: its ranks' output, and what its probe and `faulthandler` write.

Output goes through pipes that the agent owns, and not through the worker, so that it survives a crash and
includes what child processes and C libraries write.

Memory is bounded by not reading. While the application is behind, the pipes fill, and the tasks' writes
wait. Results travel by another way, and are not held up.
"""

from collections.abc import Callable, Mapping
from functools import partial

from callsheet.backends.node.agent.pause import Pause
from callsheet.backends.node.agent.shared import Shared
from callsheet.backends.system.pipes import read_available, unread_bytes


class WorkerPipes:
    def __init__(
        self,
        shared: Shared,
        readers: Mapping[int, Callable[[bytes], None]],
        catch_up: Callable[[], None],
        before_reading: Callable[[], None],
        is_serving: Callable[[], bool],
        pause: Pause,
    ) -> None:
        """`readers` takes the data of each descriptor. `catch_up` hears all that the worker has said."""
        self._shared = shared
        self._readers = readers
        self._catch_up = catch_up
        self._before_reading = before_reading
        self._is_serving = is_serving
        self._pause = pause
        self._watch()

    def drain(self) -> None:
        """Read all that the pipes hold, even if the application is behind."""
        if self._pause.is_on:
            return  # it is not known whose that is
        for fd in self._readers:
            self._read(fd)

    def stop_watching(self) -> None:
        self._shared.paused.discard(self._watch)
        for fd in self._readers:
            self._shared.reactor.unwatch(fd)

    def _watch(self) -> None:
        for fd in self._readers:
            self._shared.reactor.watch(fd, partial(self._on_readable, fd))

    def _on_readable(self, fd: int) -> None:
        shared = self._shared
        if self._pause.is_on:
            shared.reactor.unwatch(fd)
            self._pause.run_after(self._watch)
        elif shared.is_behind:
            shared.reactor.unwatch(fd)
            shared.paused.add(self._watch)
        elif unread_bytes(fd):
            # A worker does not go on to its next rank while its pipes hold anything. So what is in one
            # belongs to the rank that is current once everything that the worker has said has been heard.
            self._catch_up()
            self._read(fd)
        elif not self._is_serving():
            shared.reactor.unwatch(fd)  # the pipe has ended, and would be called readable for ever

    def _read(self, fd: int) -> None:
        self._before_reading()
        if data := read_available(fd):
            self._readers[fd](data)
