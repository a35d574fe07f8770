"""Measuring one rank's CPU time and peak memory in a worker that outlives it.

The kernel counts both for the whole life of a process. So CPU time is a difference, and the peak is reset
before each rank.
"""

import os
import resource
from dataclasses import dataclass

from callsheet._model.settings import KIB

_RESET_PEAK = b"5"  # see /proc/pid/clear_refs in proc(5)
# Up to this many times the worker's own peak, a child's is about that of a fork, and hides little.
_HARMLESS_CHILD_PEAK = 2


@dataclass(slots=True)
class Reading:
    """The fields of the same names in `Finished`."""

    cpu_seconds: float | None
    peak_memory: int
    worker_cpu_seconds: float


NOT_MEASURED = Reading(None, 0, 0.0)


class Meter:
    def __init__(self) -> None:
        self._clear_refs: int | None = None
        self.hides_peaks = False
        """Whether a child was so large that later, smaller ones could not be measured in this worker."""

    def start(self) -> None:
        if self._clear_refs is None:
            self._clear_refs = os.open("/proc/self/clear_refs", os.O_WRONLY)
        os.write(self._clear_refs, _RESET_PEAK)
        self._own = resource.getrusage(resource.RUSAGE_SELF)
        self._children = resource.getrusage(resource.RUSAGE_CHILDREN)

    def read(self) -> Reading:
        own = resource.getrusage(resource.RUSAGE_SELF)
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        total = cpu_seconds(own) + cpu_seconds(children)
        before = cpu_seconds(self._own) + cpu_seconds(self._children)
        peak = own.ru_maxrss
        if children.ru_maxrss > self._children.ru_maxrss:  # it cannot be reset, so only a rise is this rank's
            peak = max(peak, children.ru_maxrss)
        self.hides_peaks = children.ru_maxrss > _HARMLESS_CHILD_PEAK * own.ru_maxrss
        return Reading(total - before, peak * KIB, total)


def cpu_seconds(usage: resource.struct_rusage) -> float:
    return usage.ru_utime + usage.ru_stime
