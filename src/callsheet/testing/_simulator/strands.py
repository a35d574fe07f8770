"""Threads that run one at a time, each only when the simulator gives it a turn.

Code that blocks, such as a worker's loop or a user's backend, can then take part in a drawn order as it is
written. Wherever it would wait, it calls `pause`.
"""

import _thread
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from callsheet.testing._simulator.stage import Unsupported


class _Ended(BaseException):
    """Unwinds a strand that has been given up."""


class _Current(threading.local):
    strand: "Strand | None" = None


current = _Current()


class Strand:
    def __init__(self, work: Callable[[], object], thread: threading.Thread | None = None) -> None:
        """It is paused at first. A `thread` that is given must have been made to run `serve`, and started."""
        self._work = work
        self._thread = thread
        self._has_begun = thread is not None
        self._turn, self._turn_is_over = _held_lock(), _held_lock()
        self._answer: Any = None
        self._error: BaseException | None = None
        self._is_given_up = False
        self._id = 0
        self.is_over = False
        self.can_go_on: Callable[[], object] = lambda: True

    def resume(self, answer: object = None, patience: float = -1) -> None:
        """Let it run until it pauses or ends, and raise what it raised."""
        self._answer = answer
        if not self._has_begun:  # many never get a turn
            self._has_begun = True
            _thread.start_new_thread(self.serve, ())
        self._turn.release()
        if not self._turn_is_over.acquire(timeout=patience):
            self.is_over = self._is_given_up = True
            stack = "".join(traceback.format_stack(sys._current_frames().get(self._id), limit=3))
            raise Unsupported(f"It has blocked for {patience:g} s, in a call that is not simulated:\n{stack}")
        if self.is_over and self._thread is not None:
            self._thread.join()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def pause(self, until: Callable[[], object] = lambda: True) -> Any:
        """From inside: wait for a turn, which comes only while `until` holds. Return what came with it."""
        if not self._is_given_up:
            self.can_go_on = until
            self._turn_is_over.release()
            self._turn.acquire()
        if self._is_given_up:
            raise _Ended
        return self._answer

    def give_up(self) -> None:
        self._is_given_up = True
        if self._has_begun and not self.is_over:
            self.resume()
        self.is_over = True

    def serve(self) -> None:
        self._id = threading.get_ident()
        self._turn.acquire()
        current.strand = self
        try:
            if not self._is_given_up:
                self._work()
        except BaseException as error:
            # Cleaning up may fail in any way once the run is over, since the rest of it has gone.
            self._error = None if self._is_given_up else error
        finally:
            current.strand = None
            self.is_over = True
            self._turn_is_over.release()


def _held_lock() -> _thread.LockType:
    lock = _thread.allocate_lock()
    lock.acquire()
    return lock
