"""The way to one agent that a subclass of `AgentBackend` provides: a command to run, and bytes to carry.

All of this blocks, and so is done in threads. Once the agent has answered, `linked.py` takes the link over.
"""

import os
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from socket import MSG_NOSIGNAL, SHUT_RDWR, SHUT_WR, socketpair
from socket import socket as Socket
from typing import IO

from callsheet._model.lines import decode
from callsheet._model.settings import Settings
from callsheet.backends.system import linux
from callsheet.backends.system.detached import Detached
from callsheet.backends.system.python import python_argv
from callsheet.backends.wire import introduction
from callsheet.backends.wire.frames import READ_BYTES
from callsheet.backends.wire.introduction import Introduction, Invitation, Refused

RELAY = "callsheet.backends.node.stream_relay"
# The runtime's own deadlines cannot name the host that is late, so ours come a little before them.
SHARE_OF_DEADLINE = 0.9

_links: "weakref.WeakSet[AgentLink]" = weakref.WeakSet()


class AgentLink:
    """What `AgentBackend.start_agent` gets. Give `run` a command, or carry the bytes of `socket` yourself."""

    host: str
    """As it was given to `add_host`, or by `find_hosts`."""
    argv: list[str]
    """The command that starts the agent, with this interpreter and import path."""
    socket: Socket
    """What is read here is the agent's standard input, and its standard output is to be written here.

    Pass the end on in both directions, and close the socket when the agent has exited.
    """

    def __init__(self, host: str, settings: Settings, label: str = "callsheet") -> None:
        self.host = host
        self.argv = python_argv(RELAY, label)
        self._settings = settings
        self._socket, self.socket = socketpair()
        for end in (self._socket, self.socket):
            end.setblocking(True)  # whatever the application has given `socket.setdefaulttimeout`
        self._lock = threading.Lock()
        self._process: Detached | None = None
        self._errors: IO[bytes] | None = None
        self._reason = ""
        self._has_ended = self._is_closed = False
        self._early = b""
        """What the agent has said after its introduction."""
        _links.add(self)

    def run(self, command: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        """Start a program here whose standard streams lead to the agent, such as `ssh` with `argv`.

        What it writes to stderr becomes the reason if the agent does not start, or is lost.
        """
        if isinstance(command, str):
            raise TypeError("run() takes a list of words, such as ['ssh', link.host, shlex.join(link.argv)].")
        with self._lock, self.socket:
            if self._is_closed:
                raise RuntimeError("the runtime is closing")
            # A file, since nobody reads it until the end, and a full pipe would stop the program.
            self._errors = open(linux.open_memory_file("callsheet-link"), "w+b")  # noqa: SIM115
            fd, in_job = self.socket.fileno(), "SLURM_JOB_ID" in os.environ
            self._process = Detached(command, fd, fd, self._errors, env, orphan=in_job)

    def fail(self, reason: str) -> None:
        """Say, from any thread, that the agent cannot be reached or has ended, and why."""
        self._reason = self._reason or reason
        self._hang_up(SHUT_RDWR)

    def _invite(self, invitation: Invitation, until: float) -> Introduction:
        received, text = b"", None
        try:
            with suppress(ConnectionError):  # reading finds the end
                self._socket.sendall(introduction.line(invitation), MSG_NOSIGNAL)
            while text is None:
                if not (more := self._receive(until)):
                    raise Refused(self._why_ended() or decode(received).strip() or "its link was closed")
                # Whatever a login script prints is not kept beyond what a message could show.
                before, mark, rest = (received + more).partition(introduction.MARK)
                received = before[-self._settings.stderr_tail_bytes :] + mark + rest
                _, text, self._early = introduction.split(received)
        except TimeoutError:
            limit = self._settings.start_timeout * SHARE_OF_DEADLINE
            said = self._why_ended()
            raise Refused(f"it was silent for {limit:g} s (Settings.start_timeout). {said}".strip()) from None
        return Introduction(*introduction.fields(text))

    def _receive(self, until: float) -> bytes:
        self._socket.settimeout(min(max(until - time.monotonic(), 1e-6), threading.TIMEOUT_MAX))
        try:
            data = self._socket.recv(READ_BYTES)
        except ConnectionError:
            data = b""
        self._has_ended = not data
        return data

    def _why_ended(self) -> str:
        with self._lock:
            if self._reason or self._errors is None or self._errors.closed:
                return self._reason
            fd, most = self._errors.fileno(), self._settings.stderr_tail_bytes
            return decode(os.pread(fd, most, max(0, os.fstat(fd).st_size - most))).strip()

    def _hang_up(self, how: int = SHUT_WR) -> None:
        """The agent answers the end of its input by ending all that it started, and then its output."""
        with suppress(OSError):  # it is closed already
            self._socket.shutdown(how)

    def _await_end(self, until: float) -> bool:
        try:
            while not self._has_ended and time.monotonic() < until:
                self._receive(until)
        except OSError:  # it is late, or has been closed meanwhile
            return self._is_closed
        return self._has_ended

    def _close(self) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            if self._process is not None:
                self._process.finish(self._has_ended and not self._reason)
            if self._errors is not None:
                self._errors.close()
        self._hang_up(SHUT_RDWR)  # which wakes a thread that reads it
        self._socket.close()


def _disown_links() -> None:
    """A fork of the application must not keep its agents alive."""
    for link in _links:
        link._socket.close()
        link.socket.close()


os.register_at_fork(after_in_child=_disown_links)
