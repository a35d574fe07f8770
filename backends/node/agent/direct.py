"""The agent's part in the direct path (`wire/direct.py`): lending a worker, and taking it back."""

import signal
from collections.abc import Callable
from typing import Any

from callsheet.backends.node.agent.core_queue import CoreQueue
from callsheet.backends.node.agent.pool import Pool
from callsheet.backends.node.agent.shared import Shared
from callsheet.backends.node.agent.worker_process import WorkerProcess
from callsheet.backends.wire import direct
from callsheet.backends.wire.messages import EndDirect, OpenDirect, RecallDirect, StartCall, StartRank
from callsheet.backends.wire.payloads import Blob

_NO_SOCKET = Blob(None, 0, ())


class Lending:
    def __init__(
        self,
        shared: Shared,
        pool: Pool,
        open_queue: Callable[[StartRank], CoreQueue],
        take_as_usual: Callable[[list[Any]], None],
    ) -> None:
        """`take_as_usual` treats messages as if the application had just sent them."""
        self._shared = shared
        self._pool = pool
        self._open_queue = open_queue
        self._take_as_usual = take_as_usual
        self.worker: WorkerProcess | None = None
        self._workers_end = _NO_SOCKET
        self._has_recalled = False

    def begin(self, message: OpenDirect) -> None:
        self._has_recalled = False
        if message.socket.fd is not None and not self._shared.is_short:
            self.worker = self._find_idle(message.like)
        if self.worker is None:
            self._recall()
        else:
            self._workers_end = message.socket
            self.worker.give([message])
            self.worker.pause.begin(self._recall, self._take_back_service)

    def end(self, message: EndDirect) -> None:
        worker, self.worker = self.worker, None
        answered, start = message
        if worker is not None and start is not None and not self._take_back_call():
            if isinstance(start, StartRank):
                self._open_queue(start).adopt(worker)
            worker.take_back(answered, start)
        else:
            if worker is not None:
                worker.take_back(answered, None)
            if worker is not None and worker.serving and not worker.busy:  # a service stays where it is
                self._pool.put_back(worker)
            if start is not None:
                self._take_as_usual([start])
        self._workers_end = _NO_SOCKET

    def abort(self) -> None:
        """The application has gone without handing over."""
        if self.worker is not None:
            self.worker.tree.signal(signal.SIGKILL)

    def _find_idle(self, like: StartRank | StartCall) -> WorkerProcess | None:
        if isinstance(like, StartRank):
            return self._pool.take_idle(like, None)
        return next((each for each in self._pool.workers if each.is_idle_service(like.calls)), None)

    def _take_back_call(self) -> bool:
        """Return whether there was one that the worker had not read."""
        assert self._workers_end.fd is not None
        sock = direct.opened(self._workers_end.fd)
        try:
            return direct.receive(sock) is not None
        except EOFError:
            return False
        finally:
            sock.detach()  # it may have yet to be passed on

    def _recall(self) -> None:
        if not self._has_recalled:
            self._has_recalled = True
            self._shared.link.send(RecallDirect())
            if self.worker is not None and self.worker.busy:  # as only a service is
                self.worker.send_on_line(RecallDirect())

    def _take_back_service(self, answered: int) -> None:
        """It has left the path, so it has read no call that `EndDirect` may yet bring."""
        worker, self.worker = self.worker, None
        assert worker is not None
        worker.take_back(answered, None)
