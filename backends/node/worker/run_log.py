"""Where a worker keeps the values of a run (`_model/runs.py`), in memory that it shares with its agent.

If an item crashes or goes on for long, the agent finds here which one it is, and the values before it. It
may then tell the application that no later item will start, so the two must agree on that without a word:

- A run has until a deadline. The worker marks the log as *unsettled*, and only then looks at the clock. So a
  log that is settled after the deadline never changes again.
- Before the agent takes output from a pipe or sends a signal, it marks the run as *ended*. The worker looks
  for that mark after it has found its pipes empty.
"""

import mmap
import os
import struct
from collections.abc import Callable
from itertools import pairwise

from callsheet.backends.node.worker.journal import JOURNAL_BYTES
from callsheet.backends.system import linux

MOST_ITEMS = 1024
_VALUE_BYTES = 64 * 1024

# It follows the journal in their file. It begins with numbers, each of which is written in one piece.
_NUMBER = struct.Struct("q")
_ENDED, _LAUNCH, _PROGRESS, _ENDS = range(4)  # launch ids; twice the count, 1 more if unsettled; offsets
_HEAD_BYTES = (_ENDS + MOST_ITEMS) * _NUMBER.size
_START = -(-JOURNAL_BYTES // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY  # rounded up
_BYTES = _HEAD_BYTES + _VALUE_BYTES


def _has_room() -> bool:
    return linux.largest_file() >= _START + _BYTES


class RunLog:
    """The worker's side."""

    def __init__(self, fd: int) -> None:
        memory: mmap.mmap | bytearray = bytearray(_HEAD_BYTES)  # in which no value fits
        if _has_room():
            os.ftruncate(fd, _START + _BYTES)
            memory = mmap.mmap(fd, _BYTES, offset=_START)
        self._numbers = memoryview(memory)[:_HEAD_BYTES].cast("q")
        self._memory, self._size = memory, len(memory)

    def go_on(self, launch_id: int, done: int, value: bytes, now: Callable[[], float], until: float) -> bool:
        """Keep the value of the item after `done` others, and return whether the next may start."""
        numbers = self._numbers
        start = numbers[_ENDS + done - 1] if done else _HEAD_BYTES
        end = start + len(value)
        if end > self._size or numbers[_ENDED] == launch_id:
            return False
        numbers[_PROGRESS] = 2 * done + 1
        numbers[_LAUNCH] = launch_id
        if now() >= until:
            numbers[_PROGRESS] = 2 * done
            return False
        self._memory[start:end] = value
        numbers[_ENDS + done] = end
        numbers[_PROGRESS] = 2 * done + 2
        return True


class RunLogReader:
    """The agent's side."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def end(self, launch_id: int) -> None:
        if _has_room():
            os.pwrite(self._fd, _NUMBER.pack(launch_id), _START + _ENDED * _NUMBER.size)

    def read(self, launch_id: int) -> tuple[list[bytes], bool]:
        """Return the run's values, and whether the log is settled."""
        head = memoryview(os.pread(self._fd, _ENDS * _NUMBER.size, _START).ljust(_ENDS * _NUMBER.size, b"\0"))
        numbers = head.cast("q")
        if numbers[_LAUNCH] != launch_id:
            return [], True
        count, is_unsettled = divmod(numbers[_PROGRESS], 2)
        data = os.pread(self._fd, _BYTES, _START)  # only now, so that it has all that was counted
        ends = memoryview(data)[:_HEAD_BYTES].cast("q")[_ENDS : _ENDS + count]
        return [data[start:end] for start, end in pairwise([_HEAD_BYTES, *ends])], not is_unsettled
