"""A worker's end of the direct path (`wire/direct.py`), for a function's calls or a service's."""

import select
import socket
from typing import Any

from callsheet.backends.node.worker.reporter import Reporter
from callsheet.backends.system.pipes import poller
from callsheet.backends.wire import direct
from callsheet.backends.wire.messages import LeftDirect, OpenDirect


class DirectEnd:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._socket: socket.socket | None = None
        self.incoming: select.poll | None = None
        """Tells when to `take`. It is None while the path is closed."""
        self.like: Any = None
        """As in `OpenDirect`."""
        self.in_hand = 0
        """The launch id of the call that has been taken, for as long as it might be answered here."""
        self._frames = 0  # how many the agent had been sent by then
        self._taken = self._answered = 0
        self._is_recalled = self._has_left = False

    def open(self, opening: OpenDirect) -> None:
        # If no descriptor was to spare, the application will hand its call to the agent.
        if (fd := opening.socket.give_up_descriptor()) is not None:
            self._reporter.flush()  # so that all that is unsent from now on is of the call in hand
            self._socket, self.incoming, self.like = direct.opened(fd), poller(fd), opening.like
            self._taken = self._answered = 0
            self._is_recalled = self._has_left = False

    def take(self) -> tuple[Any, ...] | None:
        """Return the row of the call that waits, if any. Close the path if either side has left it."""
        assert self._socket is not None
        if self._has_left:
            self.close()
            return None
        try:
            row: tuple[Any, ...] | None = direct.receive(self._socket)
        except EOFError:
            self.close()
            return None
        if row is not None:
            self._taken += 1
            self.in_hand, self._frames = row[1], self._reporter.frames_sent
            self._reporter.begin_directly(sent_at=row[0])
        return row

    def answer(self, seconds: float, payload: object) -> bool:
        """Give the application the value of the call in hand. If this returns False, tell the agent."""
        assert self._socket is not None
        launch_id, self.in_hand = self.in_hand, 0
        is_small = type(payload) is bytes and len(payload) <= direct.MOST_BYTES
        # Once the agent has heard anything of a call, it must hear the end too.
        if not is_small or self._reporter.frames_sent != self._frames:
            return False
        is_sent = direct.send(self._socket, (launch_id, seconds, payload, None, 0))
        if is_sent:
            self._answered += 1
            self._reporter.finish_directly()
            if self._is_recalled:
                self.leave()
        return is_sent

    def leave(self) -> None:
        """Go back to the agent once no answer is owed. Only the application can tell it of a call in hand."""
        self._is_recalled = True
        if self._socket is not None and self._taken == self._answered and not self._has_left:
            self._has_left = True
            self._socket.shutdown(socket.SHUT_RD)  # which wakes the thread that waits to `take`
            self._reporter.send(LeftDirect(self._answered))

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
        self._socket = self.incoming = self.like = None
        self.in_hand = 0
