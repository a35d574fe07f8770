"""The direct path: calls and their values pass between the application and a worker, and the agent sleeps.

It serves a caller that makes one brief call after another, of one function or on one service. It carries only
calls that return a small value and do nothing else. For anything more, the application *hands over*: it shuts
the socket, reads an answer that may just have come, and tells the agent of the call that is left
(`EndDirect`). From there on that is a rank or a call like any other. The application does so

- before it sends the agent anything else but a ping,
- when a call has taken `Settings.batch_seconds`, and
- when the agent asks (`RecallDirect`), since the worker has written, spoken, stopped or died.

A service works between calls too, and must not wait for an application that is busy. So the agent also asks
the service itself, which leaves the path (`LeftDirect`) if it owes no answer.

The kernel settles both races. An answer is either read by the application, or refused to the worker, which
then gives it to the agent. And a call is read either by the worker or by the agent, which keeps that end too.
"""

import marshal
import socket
from typing import Any

MOST_BYTES = 32 * 1024
"""Of a call's arguments or its value. Any socket takes this much in one piece."""
_PACKET_BYTES = 2 * MOST_BYTES
_NO_SIGPIPE = int(socket.MSG_NOSIGNAL)


def open_pair() -> tuple[socket.socket, int]:
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    return opened(ours.detach()), theirs.detach()


def opened(fd: int) -> socket.socket:
    sock = socket.socket(fileno=fd)
    sock.setblocking(False)
    return sock


def send(sock: socket.socket, row: tuple[Any, ...]) -> bool:
    """Return whether it was sent. If not, the caller goes by way of the agent, which is always right."""
    try:
        packet = marshal.dumps(row)
        return len(packet) <= _PACKET_BYTES and sock.send(packet, _NO_SIGPIPE) > 0
    except (OSError, ValueError):  # the second is for a piece that travels as a descriptor
        return False


def receive(sock: socket.socket) -> Any:
    """Return the row that waits, or None. Raises `EOFError` once the other end has been shut."""
    try:
        return marshal.loads(sock.recv(_PACKET_BYTES))  # of no bytes, that is an EOFError too
    except BlockingIOError:
        return None
    except ConnectionError as error:
        raise EOFError from error
