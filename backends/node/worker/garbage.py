"""Freeing what tasks leave in reference cycles, before it piles up in a warm worker.

Python's collector goes by the number of objects that are made, not by their size. So it may not run in a
hundred tasks that each leave a large array behind. A collection after every task would take far longer than a
brief task does. Instead the worker's size is looked at now and then, and it collects when that has grown.
"""

import gc
import mmap
import os

from callsheet.backends.system import linux

SECONDS_BETWEEN_LOOKS = 0.005
"""Of the tasks' own running time, in which they can fill only a few tens of megabytes."""

# A collection costs about as much as the worker is large, so a large worker may grow by this share of itself.
_SHARE_OF_SIZE = 0.25
_YOUNG, _ALL = 1, 2


class Garbage:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._least = _sizes() or (0, 0)  # since the last full collection

    def collect_if_grown(self) -> None:
        # The young generations usually have it, and they leave out the modules that tasks have imported.
        for generation in (_YOUNG, _ALL):
            if not self._has_grown():
                return
            gc.collect(generation)
            linux.return_free_memory()
        self._least = _sizes() or self._least

    def _has_grown(self) -> bool:
        if (sizes := _sizes()) is None:
            return True  # the garbage may well be what holds all the descriptors
        (mapped, resident), (least_mapped, least_resident) = sizes, self._least
        self._least = min(mapped, least_mapped), min(resident, least_resident)
        # A large argument is mapped, and keeps its memory in use even if it was never read.
        growth = max(mapped - least_mapped, resident - least_resident)
        return growth > max(self._most_bytes, least_resident * _SHARE_OF_SIZE)


def _sizes() -> tuple[int, int] | None:
    """Return the bytes that are mapped and those that are resident, or None if they cannot be read."""
    try:
        fd = os.open("/proc/self/statm", os.O_RDONLY)  # a file object would double the cost
        try:
            mapped, resident, *_ = os.read(fd, mmap.PAGESIZE).split()
        finally:
            os.close(fd)
    except OSError:
        return None
    return int(mapped) * mmap.PAGESIZE, int(resident) * mmap.PAGESIZE
