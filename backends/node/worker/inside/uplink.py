"""How a running function speaks to its agent, and hears the answers.

It speaks on the worker's own socket, so that what it says comes after its start and before its end. Answers
cannot come that way, since the main thread reads that socket only between tasks. They come on a second one,
the *line*, which has a thread of its own. Both are made when a task first needs them.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import os
import socket
import traceback
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from callsheet._model.inside import MayYield
from callsheet._model.settings import Settings
from callsheet.backends.node.worker import current
from callsheet.backends.node.worker.cleanup import Cleanup
from callsheet.backends.node.worker.inside.scope import Scope, has_ended
from callsheet.backends.node.worker.reporter import Reporter
from callsheet.backends.wire.frames import Receiver
from callsheet.backends.wire.messages import OpenLine, ToRank
from callsheet.backends.wire.payloads import Blob


class Uplink:
    of_this_process: ClassVar["Uplink | None"] = None

    def __init__(self, reporter: Reporter, settings: Settings, env: Mapping[str, str]) -> None:
        Uplink.of_this_process = self
        self.reporter = reporter
        self.settings = settings
        self.env = env
        """The variables that each of this worker's tasks is given."""
        self.pid = os.getpid()
        self.lock = _thread.RLock()
        """Held to use the reporter while a task runs, and to interrupt a call, so no frame is cut short."""
        # The thread that holds it does not exist in a fork, which must still get as far as its exit.
        os.register_at_fork(after_in_child=self.lock._at_fork_reinit)  # type: ignore[attr-defined]
        self.scopes: dict[int, Scope] = {}
        """By launch id."""
        self.handlers: dict[type, Callable[[Any], None]] = {ToRank: self._pass_on}
        """For what comes on the line. They run in its thread."""
        self._has_line = False

    def scope(self, task_id: int | None = None) -> Scope:
        """Return the scope of the calling code, or that of a given task or call."""
        scope: Scope | None = current.call.get()
        # Background work that outlives the call which began it goes on in the service's name.
        if scope is not None and (task_id == scope.task_id or (task_id is None and not scope.closed)):
            return scope
        assert current.rank is not None
        setup, own_task_id, number, launch_id = current.rank
        with self.lock:
            if task_id in (None, own_task_id) and launch_id not in self.scopes:
                self.scopes[launch_id] = Scope(launch_id, own_task_id, number, setup.stall_timeout)
            wanted = own_task_id if task_id is None else task_id
            if (
                scope := next((each for each in self.scopes.values() if each.task_id == wanted), None)
            ) is None:
                raise has_ended()
        return scope

    def send(self, scope: Scope | None, *messages: object) -> None:
        with self.lock:
            if scope is not None and scope.closed:
                raise has_ended()
            if not self._has_line:
                self._open_line()
            self.reporter.send(*messages)

    def close(self, scope: Scope) -> None:
        """From now on nothing more is said in its name."""
        with self.lock:
            scope.closed = True
            del self.scopes[scope.launch_id]
        if scope.sleepers is not None:
            scope.sleepers.announce()

    def close_all(self) -> None:
        for scope in list(self.scopes.values()):
            self.close(scope)

    def _open_line(self) -> None:
        ours, theirs = socket.socketpair()
        ours.setblocking(True)  # whatever the task has given `socket.setdefaulttimeout`
        self.reporter.send(OpenLine(Blob(theirs.detach(), 0, ())))
        self._has_line = True
        Cleanup.current.allow_thread()
        # The thread is born with every signal blocked, so that they all still reach the task's own.
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        _thread.start_new_thread(self._read_line, (Receiver(ours, self.settings.frame_bytes),))
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    def _read_line(self, receiver: Receiver) -> None:
        try:
            while True:
                for message in receiver.receive():
                    self.handlers[type(message)](message)
                message = None  # it may hold a large value
        except EOFError:
            return  # the agent has gone, and this process is about to
        except BaseException:
            # Whoever waits for an answer would wait for ever. This way the task fails, and shows why.
            traceback.print_exc()
            os._exit(1)

    def _pass_on(self, message: ToRank) -> None:
        scope = self.scopes.get(message.launch_id)
        if scope is not None and scope.listeners is not None:  # else the answer has crossed the scope's end
            scope.listeners["items" if type(message.answer) is MayYield else "children"].take(message.answer)


def uplink() -> Uplink | None:
    """Return None outside a node agent's worker, and in a fork of one, which may not use its socket."""
    found = Uplink.of_this_process
    return found if found is not None and found.pid == os.getpid() and current.rank is not None else None
