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

_MOST_TIMES_ENDED = 100  # enough for all the `finally` blocks of a thread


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
        self._turn, self._turn_is_over = _held_lock(), _held_lock()
        self._answer: Any = None
        self._error: BaseException | None = None
        self.is_given_up = False
        self._id = self._times_ended = 0
        self.is_over = False
        self.is_stuck = False
        """Whether it would not end when it was given up."""
        self.can_go_on: Callable[[], object] = lambda: True

    def resume(self, answer: object = None, patience: float = -1) -> None:
        """Let it run until it pauses or ends, and raise what it raised."""
        self._answer = answer
        if self._thread is None:  # only now, since many never get a turn
            # No bare thread: `current_thread()` would then take locks, or not, as its id was used before.
            self._thread = threading.Thread(target=self.serve, daemon=True)
            self._thread.start()
        self._turn.release()
        if not self._turn_is_over.acquire(timeout=patience):
            self.is_over = self.is_given_up = True
            stack = "".join(traceback.format_stack(sys._current_frames().get(self._id), limit=3))
            raise Unsupported(f"It has blocked for {patience:g} s, in a call that is not simulated:\n{stack}")
        if self.is_over:
            self._thread.join()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def pause(self, until: Callable[[], object] = lambda: True) -> Any:
        """From inside: wait for a turn, which comes only while `until` holds. Return what came with it."""
        if not self.is_given_up:
            self.can_go_on = until
            self._turn_is_over.release()
            self._turn.acquire()
        if self.is_given_up:
            self._times_ended += 1
            if self._times_ended > _MOST_TIMES_ENDED:
                self._turn_is_over.release()
                self._turn.acquire()  # for good, since there is no other way to stop a thread
            raise _Ended
        return self._answer

    def give_up(self) -> None:
        self.is_given_up = True
        if self._thread is not None and not self.is_over:
            self.resume()
            self.is_stuck = not self.is_over
        self.is_over = True

    def serve(self) -> None:
        self._id = threading.get_ident()
        self._turn.acquire()
        current.strand = self
        try:
            if not self.is_given_up:
                self._work()
        except BaseException as error:
            # Cleaning up may fail in any way once the run is over, since the rest of it has gone.
            self._error = None if self.is_given_up else error
        finally:
            current.strand = None
            self.is_over = True
            self._turn_is_over.release()


def _held_lock() -> _thread.LockType:
    lock = _thread.allocate_lock()
    lock.acquire()
    return lock
