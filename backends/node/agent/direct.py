"""The agent's part in the direct path (`wire/direct.py`): lending a worker, and taking it back."""

import signal
from collections.abc import Callable

from callsheet.backends.node.agent.core_queue import CoreQueue
from callsheet.backends.node.agent.pool import Pool
from callsheet.backends.node.agent.shared import Shared
from callsheet.backends.node.agent.worker_process import WorkerProcess
from callsheet.backends.wire import direct
from callsheet.backends.wire.messages import EndDirect, OpenDirect, RecallDirect, StartRank
from callsheet.backends.wire.payloads import Blob

_NO_SOCKET = Blob(None, 0, ())


class Lending:
    def __init__(self, shared: Shared, pool: Pool, open_queue: Callable[[StartRank], CoreQueue]) -> None:
        self._shared = shared
        self._pool = pool
        self._open_queue = open_queue
        self.worker: WorkerProcess | None = None
        self._workers_end = _NO_SOCKET
        self._has_recalled = False

    def begin(self, message: OpenDirect) -> None:
        self._has_recalled = False
        if message.socket.fd is not None and not self._shared.is_short:
            self.worker = self._pool.take_idle(message.like, None)
        if self.worker is None:
            self._recall()
        else:
            self._workers_end = message.socket
            self.worker.lend(message, self._recall)

    def end(self, message: EndDirect) -> None:
        worker, self.worker = self.worker, None
        start = message.unanswered
        if worker is not None and start is not None and not self._take_back_call():
            self._open_queue(start).adopt(worker)
            worker.take_back(message.answered, start)
        else:
            if worker is not None:
                worker.take_back(message.answered, None)
            if worker is not None and worker.serving:
                self._pool.put_back(worker)
            if start is not None:
                self._open_queue(start).add(start)
        self._workers_end = _NO_SOCKET

    def abort(self) -> None:
        """The application has gone without handing over."""
        if self.worker is not None:
            self.worker.tree.signal(signal.SIGKILL)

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
