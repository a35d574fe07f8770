"""Opening and closing the runtime behind `callsheet.sync`, from threads that are not its own."""

import atexit
import logging
import os
import sys
import weakref
from typing import Any

from callsheet._engine.blocking import refuse_runtimes_thread
from callsheet._engine.engine import Engine
from callsheet._engine.signals import SignalForwarder
from callsheet._runtime.engines import free_record
from callsheet._runtime.runtime import Runtime
from callsheet._runtime.spawner import Spawner
from callsheet._sync.handles import BLOCKING_HANDLES, ItemHandle
from callsheet._sync.loop_thread import Ending, LoopThread, wait_interruptibly

_started: weakref.WeakSet["ThreadedRuntime"] = weakref.WeakSet()


class ThreadedRuntime(Runtime):
    """Its thread keeps it inside `async with`, even where the user's runtime is bare."""

    _handle_classes = BLOCKING_HANDLES
    _item_handle = ItemHandle

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Handlers can be installed only in the main thread, so they are not left to the runtime's.
        self._users_forwarder, self._forwarder = self._forwarder, SignalForwarder(())
        self.loop = LoopThread(self, "callsheet-runtime", self._on_open, self._on_end)
        self._is_open = self._in_block = self._lost_record = False

    def opened(self) -> Runtime:
        if self._is_open or self._closed or self._pid != os.getpid():  # the last two are refused on use
            return self
        if self._users_forwarder.signals and not self._in_block:
            raise RuntimeError("forward_signals needs `with`, which says when the handlers come off.")
        free_record(self._observing.folder)  # already here, since its holder may be on this thread's loop
        _started.add(self)
        self.loop.start()
        self.loop.opened.result()
        self._is_open = True
        return self

    def enter(self) -> None:
        if self._in_block:
            raise RuntimeError("This runtime has been entered before. Make a new Runtime().")
        self._in_block = True
        try:
            self.opened()._ready()
            self._users_forwarder.install(self._forward)
        except BaseException:
            self.close(cancel=True)
            raise

    def close(self, cancel: bool) -> None:
        refuse_runtimes_thread()
        self._closed = True
        try:
            if self._pid == os.getpid():  # in a fork, everything is the parent's
                self._end_loop(cancel)
        finally:
            self._users_forwarder.remove()

    def _end_loop(self, cancel: bool) -> None:
        """The first Ctrl-C cancels the tasks, or kills them if that had begun. The second kills them."""
        loop = self.loop
        try:
            # In here, since the tasks may have been signalled, and the user seen that, before it returns.
            loop.cancel() if cancel else loop.end(Ending.FINISH)
            self._wait_for_end()
        except KeyboardInterrupt:
            try:
                loop.interrupt()
                self._wait_for_end()
            except KeyboardInterrupt:
                loop.interrupt()
                self._wait_for_end()
            raise

    def _wait_for_end(self) -> None:
        wait_interruptibly(self.loop.ended) if self.loop.is_running else self._observing.close()

    def _start_engine(self) -> Engine:
        if self._lost_record:
            raise RuntimeError(
                "This runtime was idle, and was closed when a newer one took its record. Use that."
            )
        if (
            self._engine is not None
            and not self._closed
            and self._pid == os.getpid()
            and self._engine.stopped
        ):
            raise RuntimeError("This runtime has failed. Make a new Runtime().")  # its thread drives no other
        return super()._start_engine()

    def _on_open(self, spawner: Spawner) -> None:
        spawner.engine.give_up_record = self._give_up_record

    def _on_end(self) -> None:
        if self._engine is not None:  # which handles keep alive
            self._engine.give_up_record = None

    def _give_up_record(self) -> None:
        if self._engine is not None and self._engine.idle() and not self._in_block:
            self._lost_record = not self._closed
            self._closed = True
            self.loop.end(Ending.FINISH)
            self.loop.ended.wait(self._settings.close_timeout)


@atexit.register  # later than `engines` does, and so it runs before that
def _close_at_exit() -> None:
    """Cancel what bare runtimes have left, as the end of its event loop does in the async form."""
    for runtime in list(_started):
        if runtime.loop.is_running:
            engine = runtime._engine
            left = 0 if engine is None else engine.unfinished - len(engine.table.services)
            if left and not hasattr(sys, "last_value"):  # else a traceback has said why the script ends
                logging.getLogger("callsheet").warning(
                    "The program is ending, so its unfinished tasks (%d) are cancelled. "
                    "To wait for them, use `with Runtime() as rt`, or call rt.close().",
                    left,
                )
            runtime.close(cancel=True)
