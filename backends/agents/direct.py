"""The application's end of the direct path (`wire/direct.py`): when to take it, and when to hand over."""

import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from callsheet._model.requests import Ping, make
from callsheet._model.settings import Settings
from callsheet.backends.system.reactor import Reactor, Timer
from callsheet.backends.wire import direct
from callsheet.backends.wire.messages import (
    EndDirect,
    OpenDirect,
    RecallDirect,
    Returned,
    StartCall,
    StartRank,
)
from callsheet.backends.wire.payloads import Blob


class DirectPath:
    """It stands between a transport and the channel to its agent."""

    def __init__(
        self,
        reactor: Reactor,
        settings: Settings,
        to_agent: Callable[[object, int], None],
        on_messages: Callable[[list[Any]], None],
    ) -> None:
        self._reactor = reactor
        self._to_agent = to_agent
        self._on_messages = on_messages
        self._brief_seconds = settings.batch_seconds
        self._calls_needed = settings.calls_before_direct
        self._newest_core_queue = 0
        self._awaited = 0  # the launch id of a call that went alone, by way of the agent
        self._streak = 0  # how many such calls in a row have been alike and brief
        self._place: object = None  # their setup, or their service
        self._work: object = None  # their function, unless they are a service's

        self._socket: socket.socket | None = None
        self._unanswered: StartRank | StartCall | None = None
        self._answered = 0
        self._sent_at = 0.0
        self._timer: Timer | None = None

    def send(self, message: Any, size: int) -> None:
        if type(message) is StartRank:
            core_queue = message.core_queue
            # Only the first of a core queue is sure to have a core to itself.
            if type(core_queue) is int and core_queue > self._newest_core_queue:
                self._newest_core_queue = core_queue
                if self._takes(message, size, message.setup, message.work):
                    return
            else:
                self._streak = 0
        elif type(message) is StartCall:
            if self._takes(message, size, message.calls, None):
                return
        elif type(message) is not Ping:
            self._streak = 0  # it would have ended the path too
        if self._socket is not None and type(message) is not Ping:
            self.hand_over()
        self._to_agent(message, size)

    def hear(self, messages: list[Any]) -> None:
        """Pass on what the agent has said."""
        if self._awaited and messages:
            last = messages[-1]
            if type(last) is Returned and last.launch_id == self._awaited:
                self._awaited = 0
                is_plain = last.seconds < self._brief_seconds and last.cpu_seconds is None
                self._streak = self._streak + 1 if is_plain and len(last.payload) <= direct.MOST_BYTES else 0
        if RecallDirect in map(type, messages):
            messages = [each for each in messages if type(each) is not RecallDirect]
            self.hand_over()
        self._on_messages(messages)

    def hand_over(self) -> None:
        if (sock := self._socket) is None:
            return
        self._socket, self._streak = None, 0
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        self._reactor.unwatch(sock.fileno())
        with sock, suppress(EOFError):  # which says that no answer came
            sock.shutdown(socket.SHUT_RDWR)
            self._take_answer(sock)
        unanswered, self._unanswered = self._unanswered, None
        self._to_agent(EndDirect(self._answered, unanswered), 0)

    def _takes(self, start: StartRank | StartCall, size: int, place: object, work: object) -> bool:
        """Send a call directly, or note it as one more that went alone."""
        launch_id, arguments, inputs = start.launch_id, start.arguments, start.inputs
        is_small = type(arguments) is bytes and type(inputs) is bytes and size <= direct.MOST_BYTES
        if not is_small or start.number > 1 or (type(start) is StartRank and start.files is not None):
            self._streak = 0
            return False
        if place is not self._place or work is not self._work or self._awaited or self._unanswered:
            self._place, self._work, self._streak = place, work, 0
        if self._streak < self._calls_needed or not (self._socket or self._open(start)):
            self._awaited = launch_id
            return False
        assert self._socket is not None
        self._sent_at = now = self._reactor.now()
        method = (start.work, start.stall_timeout) if type(start) is StartCall else None
        if not direct.send(self._socket, (now, launch_id, start.task_id, arguments, inputs, method)):
            return False
        self._unanswered = start
        if self._timer is None:
            self._timer = self._reactor.after(self._brief_seconds, self._look)
        return True

    def _open(self, like: StartRank | StartCall) -> bool:
        try:
            self._socket, theirs = direct.open_pair()
        except OSError:
            self._streak = 0
            return False  # no descriptor is to spare, and the usual way needs none
        self._answered = 0
        self._reactor.watch(self._socket.fileno(), self._read)
        self._to_agent(OpenDirect(Blob(theirs, 0, ()), like._replace(arguments=b"", inputs=b"")), 0)
        return True

    def _read(self) -> None:
        assert self._socket is not None
        try:
            self._take_answer(self._socket)
        except EOFError:
            self.hand_over()

    def _take_answer(self, sock: socket.socket) -> None:
        if (row := direct.receive(sock)) is not None:
            self._unanswered = None
            self._answered += 1
            self._on_messages([make(Returned, row)])

    def _look(self) -> None:
        self._timer = None
        if self._unanswered is None:
            return
        if (left := self._sent_at + self._brief_seconds - self._reactor.now()) > 0:
            self._timer = self._reactor.after(left, self._look)
        else:
            self.hand_over()
