"""The journal: where a worker keeps the news that it has not sent yet, so that a crash cannot lose it.

Waking the agent for each result would cost more than a brief task does, so a worker with more ranks queued
sends many results together. But the next task may crash the worker, or never end. The results before it
must survive that, and the agent must know which task to blame.

So before each such task the worker writes a `Report` here, in memory that the agent shares, which takes no
system call. The agent reads the journal when the worker dies or falls silent, and before it acts on a rank.
There is no lock, since a worker may die holding it. Each entry has a checksum instead, and the agent stops
at one that is half written.
"""

import marshal
import mmap
import os
import struct
from zlib import crc32

from callsheet.backends.system import linux
from callsheet.backends.wire.messages import Report
from callsheet.backends.wire.rows import Row, report_of

# Room for a few hundred small results. A worker whose journal is full simply sends them.
JOURNAL_BYTES = 32 * 1024
_LENGTH_AND_CHECKSUM = struct.Struct("<II")
_HEAD_BYTES = _LENGTH_AND_CHECKSUM.size


def create_journal() -> int:
    return linux.open_memory_file("callsheet-journal")


class Journal:
    """The worker's side."""

    def __init__(self, fd: int) -> None:
        self._size = min(JOURNAL_BYTES, linux.largest_file())
        os.ftruncate(fd, self._size)  # `RunLog` makes it longer
        self._memory = mmap.mmap(fd, self._size) if self._size else bytearray()
        self.end = 0
        """Where the next entry goes. Set this to 0 when all that was noted has been sent."""

    def note(self, first: int, rows: list[Row], phase: int) -> bool:
        """Add a `Report`, and return whether it fitted."""
        try:
            body = marshal.dumps((first, rows, phase))  # twice as quick as pickle, for plain tuples
        except ValueError:
            return False  # such as a large value, which only the socket can carry
        start = self.end
        end = start + _HEAD_BYTES + len(body)
        if end > self._size:
            return False
        self._memory[start:end] = _LENGTH_AND_CHECKSUM.pack(len(body), crc32(body)) + body
        self.end = end
        return True


class JournalReader:
    """The agent's side."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._read = b""  # the entries that the last look found

    def new_reports(self) -> list[Report]:
        """Return the entries that are whole. Those left from before the last sending are no news."""
        data = os.pread(self._fd, JOURNAL_BYTES, 0)
        # The agent looks for each piece of output, and must not load the same entries every time.
        end = len(self._read) if data.startswith(self._read) else 0
        reports = []
        while end + _HEAD_BYTES < len(data):
            length, checksum = _LENGTH_AND_CHECKSUM.unpack_from(data, end)
            body = data[end + _HEAD_BYTES : end + _HEAD_BYTES + length]
            if not length or crc32(body) != checksum:
                break
            reports.append(report_of(marshal.loads(body)))
            end += _HEAD_BYTES + length
        self._read = data[:end]
        return reports
