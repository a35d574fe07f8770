"""Passing the application's signals on to its tasks, when asked to.

A batch system warns of preemption by signalling the application. Tasks are in process groups of their own,
and would not hear it. Handlers are global to a process, so none is installed unless the user asks.
"""

import signal
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

_FORWARDABLE = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class SignalForwarder:
    """Handlers that stand in front of the application's own while a runtime is open."""

    def __init__(self, signals: object) -> None:
        given = signals if isinstance(signals, Iterable) and not isinstance(signals, str) else [signals]
        self.signals = {_forwardable(each) for each in given}
        self._earlier: dict[int, Any] = {}

    def install(self, forward: Callable[[int], None]) -> None:
        def handle(number: int, frame: FrameType | None) -> None:
            forward(number)
            if callable(earlier := self._earlier.get(number)):
                earlier(number, frame)

        if self.signals and threading.current_thread() is not threading.main_thread():
            raise RuntimeError("forward_signals works only in the main thread, where Python handles signals.")
        for number in self.signals:
            self._earlier[number] = signal.signal(number, handle)

    def remove(self) -> None:
        while self._earlier and threading.current_thread() is threading.main_thread():
            number, earlier = self._earlier.popitem()
            # None stands for a handler that was not installed from Python, and cannot be put back.
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


def _forwardable(given: object) -> signal.Signals:
    for number in _FORWARDABLE:
        if isinstance(given, int | str) and given in (number, number.name):
            return number
    raise ValueError(f"forward_signals takes SIGTERM, SIGUSR1 and SIGUSR2, not {given!r}.")
