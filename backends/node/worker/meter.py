"""Measuring one run's CPU time and peak memory in a worker that outlives it."""

import os
import resource

from callsheet._model.settings import KIB


class Meter:
    def __init__(self) -> None:
        self._peak_reset: int | None = None
        self.hides_peaks = False

    def start(self) -> None:
        if self._peak_reset is None:
            self._peak_reset = os.open("/proc/self/clear_refs", os.O_WRONLY)
        os.write(self._peak_reset, b"5")
        self._own = resource.getrusage(resource.RUSAGE_SELF)
        self._children = resource.getrusage(resource.RUSAGE_CHILDREN)

    def read(self) -> tuple[float, int, float]:
        """Return the run's CPU seconds and peak bytes, and the worker's CPU seconds in all."""
        own, children = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
        total = cpu_seconds(own) + cpu_seconds(children)
        # The children's peak cannot be reset, so it is this run's only if it has risen.
        peak = max(own.ru_maxrss, children.ru_maxrss if children.ru_maxrss > self._children.ru_maxrss else 0)
        self.hides_peaks = children.ru_maxrss > 2 * own.ru_maxrss
        return total - cpu_seconds(self._own) - cpu_seconds(self._children), peak * KIB, total


def cpu_seconds(usage: resource.struct_rusage) -> float:
    return usage.ru_utime + usage.ru_stime
