"""Where a worker keeps what it has not sent yet, so that its agent can read it after a crash or a silence.

A system call for each result would cost more than a brief task does. So a worker with more work queued
only notes each result here, in shared memory, and sends them together. Messages are numbered, since the
agent may get one by both ways.
"""

import mmap
import os
import pickle
import struct
from collections.abc import Iterator
from typing import Any
from zlib import crc32

from callsheet._pickling.picklers import PROTOCOL
from callsheet.backends.system import linux
from callsheet.backends.wire.payloads import NeedsDescriptor

_SIZE = 32 * 1024
_HEAD = struct.Struct("<II")


def create_journal() -> int:
    return linux.open_memory_file("callsheet-journal")


class Journal:
    def __init__(self, fd: int) -> None:
        self._size = min(_SIZE, linux.largest_file())
        os.ftruncate(fd, self._size)
        self._memory = mmap.mmap(fd, self._size) if self._size else bytearray()
        self.end = 0
        """Set this to 0 when all that was noted has been sent."""

    def note(self, first: int, messages: list[Any]) -> bool:
        """Add messages, numbered from `first`, and return whether they fitted."""
        try:
            body = pickle.dumps((first, messages), PROTOCOL)
        except NeedsDescriptor:
            return False
        start = self.end
        if (end := start + _HEAD.size + len(body)) > self._size:
            return False
        self._memory[start:end] = _HEAD.pack(len(body), crc32(body)) + body
        self.end = end
        return True


def read_journal(fd: int) -> Iterator[tuple[int, list[Any]]]:
    """Yield the entries that are whole. Those at the end may be left from before the last sending."""
    data, start = os.pread(fd, _SIZE, 0), _HEAD.size
    while start < len(data):
        length, checksum = _HEAD.unpack_from(data, start - _HEAD.size)
        body = data[start : start + length]
        if not length or crc32(body) != checksum:
            return
        yield pickle.loads(body)
        start += length + _HEAD.size
