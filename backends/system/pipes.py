"""Reading what a pipe holds at one moment. Reading until it is empty would never end beside a fast writer."""

import array
import fcntl
import os
import select
import termios


def unread_bytes(fd: int) -> int:
    count = array.array("i", [0])
    fcntl.ioctl(fd, termios.FIONREAD, count)
    return count.pop()


def read_available(fd: int) -> bytes:
    """Read all that a non-blocking pipe holds."""
    size = unread_bytes(fd)
    if not size:
        return b""
    try:
        return os.read(fd, size)
    except BlockingIOError:
        return b""  # another reader took it in between


def poller(*fds: int) -> "select.poll":
    """Return what tells whether any of them can be read."""
    found = select.poll()
    for fd in fds:
        found.register(fd, select.POLLIN)
    return found
