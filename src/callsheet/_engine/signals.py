"""Passing the application's signals on to its tasks, when asked to."""

import signal
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

_FORWARDABLE = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class SignalForwarder:
    """Handlers that stand in front of the application's own while a runtime is open."""

    def __init__(self, signals: object) -> None:
        given: list[Any] = (
            list(signals) if isinstance(signals, Iterable) and not isinstance(signals, str) else [signals]
        )
        by_either = {key: number for number in _FORWARDABLE for key in (number, number.name)}
        if refused := [each for each in given if not isinstance(each, int | str) or each not in by_either]:
            raise ValueError(f"forward_signals takes SIGTERM, SIGUSR1 and SIGUSR2, not {refused[0]!r}.")
        self.signals = {by_either[each] for each in given}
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
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
