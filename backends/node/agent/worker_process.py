"""A worker as its agent sees it: the runs it was given, its pipes, and its end."""

from __future__ import annotations

import array
import fcntl
import os
import signal
import termios
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from resource import struct_rusage
from typing import TYPE_CHECKING, Any

from callsheet._model.facts import Exited, Inspected, Output, Problem, Progressed, Started, StreamName, Usage
from callsheet._model.failures import FailureKind
from callsheet._model.lines import decode
from callsheet._model.settings import KIB
from callsheet.backends.node.agent.fork import fork_worker
from callsheet.backends.node.agent.probe_reader import ProbeReader
from callsheet.backends.node.agent.worker_channel import WorkerChannel
from callsheet.backends.node.worker.descriptors import TICKET
from callsheet.backends.node.worker.meter import cpu_seconds
from callsheet.backends.node.worker.setup import Profile
from callsheet.backends.system import processes
from callsheet.backends.system.reactor import Timer
from callsheet.backends.wire.frames import WireError
from callsheet.backends.wire.messages import CLAIMED, DRAIN, DRAINED, STARTED, Finished, ModuleTexts, Run

if TYPE_CHECKING:
    import psutil

    from callsheet.backends.node.agent.core_queue import CoreQueue
    from callsheet.backends.node.agent.pool import Pool

_MOST_TICKETS = 4096 // TICKET.size  # what even the smallest pipe takes in one write
_IN_PAYLOAD = Problem(FailureKind.RAISED)


class WorkerProcess:
    def __init__(self, pool: Pool, profile: Profile) -> None:
        self._pool = pool
        self._link = pool.link
        self._settings = pool.settings
        self._profile = profile
        self._ends = ends = fork_worker(profile, pool.inheritance)
        self.pid = ends.pid
        self.fresh = profile.setup.fresh
        self.core_queue: CoreQueue | None = None
        self.leaving = False
        """It takes no more runs."""

        self._runs: deque[Run] = deque()  # given and not reported, the current one first
        self._suited = b""
        self._next_ticket = self._texts_sent = 0
        self._runs_left = 1 if self.fresh else self._settings.tasks_per_worker
        self._phase = 0  # of the current run: 0, CLAIMED or STARTED
        self._began = 0.0
        self._start_reported = False
        self._last_words: Finished | None = None
        self._delayed_signals: list[tuple[int, bool]] = []
        self._stopped = False
        self._complaint = ""
        self._startup_output = b""

        self._exit_code: int | None = None
        self._ended = self._cpu_reported = 0.0
        self.remains: set[psutil.Process] = set()
        """Descendants that must be dead before its end is reported."""
        self.spared: set[psutil.Process] = set()
        """Those of them that were asked to stop and may take their time."""

        self._testimony = ProbeReader(
            pool.reactor, self._settings, ends.ask, self.pid, profile.setup.is_program
        )
        self._readers: dict[int, Callable[[bytes], None]] = {
            ends.stdout: partial(self._on_output, "stdout"),
            ends.stderr: partial(self._on_output, "stderr"),
            ends.answers: self._on_answers,
            ends.faults: self._testimony.add_dump,
        }
        self._hearing = WorkerChannel(
            pool.reactor, self._settings, ends.channel, ends.journal, self._on_news, self._on_closed
        )
        self._channel = self._hearing.channel
        self._deadline: Timer | None = pool.reactor.after(self._settings.start_timeout, self._on_late_start)
        self.watch_pipes()

    @property
    def busy(self) -> bool:
        return bool(self._runs)

    @property
    def left_nothing(self) -> bool:
        """A worker that leaves of its own accord exits with 0 only if it has no children."""
        return self._exit_code == 0 and (self._last_words is not None or not self._runs)

    def has(self, attempt: int) -> bool:
        return any(run[0] == attempt for run in self._runs)

    def suits(self, run: Run) -> bool:
        if self.leaving or self._runs_left == 0:
            return False
        if run[2] != self._suited:
            profile = self._pool.read_profile(run[2])
            if profile.kind != self._profile.kind or profile.setup.fresh != self.fresh:
                return False
            self._suited = run[2]
        return True

    def feed(self, waiting: deque[Run]) -> None:
        """Take the runs at the front of the line that suit it."""
        first, given = self._next_ticket, []
        while waiting and len(self._runs) < _MOST_TICKETS and self.suits(waiting[0]):
            given.append(waiting.popleft())
            self._runs.append(given[-1])
            if self._runs_left is not None:
                self._runs_left -= 1
        if given:
            edition = self._profile.setup.edition
            if len(texts := self._pool.texts.get(edition, ())) > self._texts_sent:
                self._channel.send(ModuleTexts(edition, tuple(texts[self._texts_sent :])))
                self._texts_sent = len(texts)
            self._next_ticket += len(given)
            os.write(self._ends.tickets_out, array.array(TICKET.format, range(first, self._next_ticket)))
            self._channel.send((first, given))

    def revoke(self) -> list[Run]:
        """Take back the runs whose tickets the worker has not drawn."""
        count = len(_read_all(self._ends.tickets_in)) // TICKET.size
        if self._runs_left is not None:
            self._runs_left += count
        return [self._runs.pop() for _ in range(count)][::-1]

    def signal(self, attempt: int, number: int, stopping: bool) -> None:
        """Signal a run. The undrawn tickets have been revoked, so only the last run can be under way."""
        self._hearing.catch_up()
        if self._runs and self._runs[-1][0] == attempt:
            self.leaving = True
            self._delayed_signals.append((number, stopping))
            self._send_signals()

    def signal_now(self, number: int) -> None:
        alive = self._exit_code is None
        # Parents first, or one could see its child die and carry on as if nothing had been asked of it.
        below = dict.fromkeys([*(processes.descendants(self.pid) if alive else ()), *self.remains])
        self.remains.update(below)
        self.spared = set() if number == signal.SIGKILL else set(below)
        # A command's worker must outlive the command, to say how it ended.
        if alive and (number == signal.SIGKILL or not self._profile.setup.is_program):
            os.kill(self.pid, number)
        processes.send_signal(below, number)

    def inspect(self, attempt: int) -> bool:
        self._hearing.catch_up()
        if not self._runs or self._runs[0][0] != attempt or self._phase != STARTED or self._last_words:
            return False
        self._drain()
        rank = self._profile_now().setup.slot.rank
        self._testimony.ask(
            lambda stack, handling: self._link.send(Inspected(attempt, rank, stack, handling))
        )
        return True

    def retire(self) -> None:
        self.leaving = True
        self._channel.stop_sending()
        self._set_deadline(self._pool.reactor.after(self._settings.exit_timeout, self._kill))

    def died(self, exit_code: int, usage: struct_rusage) -> None:
        self._lifetime = usage
        self.leaving, self._exit_code, self._ended = True, exit_code, time.monotonic()
        self._hearing.catch_up()
        self._set_deadline(None)

    def bury(self) -> None:
        """Report the end, now that nothing of it is left."""
        self._drain()
        if self._phase:
            self._report(self._last_words)
        elif self._runs and any(stopping for _, stopping in self._delayed_signals):
            rank = self._profile_now().setup.slot.rank
            self._link.send(Exited(self._runs.popleft()[0], rank, None, started=False, stopped=True))
        self._channel.close()
        self._pool.paused.discard(self)
        for fd in self._ends[2:]:
            self._pool.reactor.unwatch(fd)
            os.close(fd)
        if self.core_queue is not None:
            said = self._complaint or decode(self._startup_output).strip() or f"exit status {self._exit_code}"
            self.core_queue.worker_gone(list(self._runs), None if self._hearing.count else said)

    def watch_pipes(self) -> None:
        for fd in self._readers:
            self._pool.reactor.watch(fd, partial(self._on_readable, fd))

    def _profile_now(self) -> Profile:
        return self._pool.read_profile(self._runs[0][2])

    def _on_news(self, news: list[Any]) -> None:
        if self._hearing.count == len(news):  # its first words
            self._set_deadline(None)
        for message in news:
            if type(message) is tuple:
                self._on_finished(message)
            elif message == DRAIN:
                self._drain()
                self._channel.send(DRAINED)
            else:
                self._phase, self._began = message, 0.0
        if self._phase and not self._began:
            self._began = time.monotonic()
            self._pool.reactor.defer(self._report_start)  # unless its end, which implies it, comes first
        if self._delayed_signals:
            self._send_signals()
        if self.core_queue is not None:
            self.core_queue.advance_soon()

    def _on_finished(self, finished: Finished) -> None:
        # A signal for the next run, which has been drawn already, is no reason to hold this one back.
        if finished[5] or ((self.leaving or self._runs_left == 0) and len(self._runs) == 1):
            self._last_words = finished
            if self.core_queue is not None:
                self.core_queue.take_back()
            self.retire()
        else:
            self._report(finished)

    def _on_closed(self, error: WireError | None) -> None:
        self.leaving = True
        if error is not None:
            self._complaint = f"it wrote to its worker's own socket ({error})"
            self._kill()
        elif not self._phase and self._exit_code is None:
            self.retire()

    def _on_late_start(self) -> None:
        self._complaint = f"it was not ready within {self._settings.start_timeout:g} s"
        self._kill()

    def _kill(self) -> None:
        self.leaving = True
        if self._exit_code is None:
            os.kill(self.pid, signal.SIGKILL)

    def _set_deadline(self, timer: Timer | None) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
        self._deadline = timer

    def _send_signals(self) -> None:
        """Signal once the result before this run is safe, and there is a process to take the signal."""
        killing = any(number == signal.SIGKILL for number, _ in self._delayed_signals)
        if len(self._runs) == 1 and (self._phase == STARTED or killing):
            for number, stopping in self._delayed_signals:
                self._stopped |= stopping and self._last_words is None and self._exit_code is None
                self.signal_now(number)
            if self._phase:
                self._delayed_signals.clear()

    def _on_readable(self, fd: int) -> None:
        if self._link.backlog > self._settings.link_backlog_bytes and self._link.open:
            self._pool.reactor.unwatch(fd)
            self._pool.paused.add(self)
            return
        # A worker does not go on to its next run while its pipes hold anything. So what is in one now
        # belongs to the run that is current once everything the worker has said has been heard.
        if _unread(fd):
            self._hearing.catch_up()
            self._read(fd)
        elif self._exit_code is not None or self.leaving:
            self._pool.reactor.unwatch(fd)  # its end, which would be reported for ever

    def _drain(self) -> None:
        for fd in self._readers:
            self._read(fd)

    def _read(self, fd: int) -> None:
        if data := _read_all(fd):
            self._readers[fd](data)

    def _on_output(self, stream: StreamName, data: bytes) -> None:
        if self._phase:
            self._report_start()
            rank = self._profile_now().setup.slot.rank
            self._link.send(Output(self._runs[0][0], rank, stream, data), len(data))
        else:
            self._startup_output = (self._startup_output + data)[-self._settings.stderr_tail_bytes :]

    def _on_answers(self, data: bytes) -> None:
        if self._testimony.add_answers(data) and self._phase:
            self._link.send(Progressed(self._runs[0][0]))

    def _report_start(self) -> None:
        if self._phase == STARTED and not self._start_reported:
            self._start_reported = True
            self._link.send(Started(self._runs[0][0], self._profile_now().setup.slot.rank))

    def _report(self, finished: Finished | None) -> None:
        if finished is not None and finished[3] is not None and not (finished[4] or self.leaving):
            seconds, _, _, payload, _, _, reading = finished
            self._link.send(
                (self._runs.popleft()[0], seconds, payload, reading and reading[:2]), len(payload)
            )
        else:
            exited = self._describe(finished)
            self._link.send(exited, len(finished[3] or b"") if finished else 0)
            self._runs.popleft()
        self._phase, self._start_reported = 0, False
        if finished is not None and finished[6]:
            self._cpu_reported = finished[6][2]
        if self._testimony.in_use:
            self._testimony.close_case()

    def _describe(self, finished: Finished | None) -> Exited:
        death = (self._ended - self._began, self._ended, self._exit_code, None, False, True, None)
        seconds, clock, code, payload, failed, _, reading = finished or death
        setup = self._profile_now().setup
        usage = Usage(*reading[:2]) if reading else None
        if finished is None and setup.measure and not setup.is_program:
            usage = Usage(cpu_seconds(self._lifetime) - self._cpu_reported, self._lifetime.ru_maxrss * KIB)
        problem, stack = _IN_PAYLOAD if failed else None, ""
        if not failed and (code or finished is None):
            remark = self._complaint
            if code in (-signal.SIGKILL, 128 + signal.SIGKILL) and not self._stopped and not remark:
                remark = "the kernel found it out of memory" if self._pool.killed_for_memory() else ""
            problem = Problem(
                FailureKind.EXITED, remark, self._testimony.uncaught, self._testimony.incidental
            )
            if code and not 0 < code <= 128:  # else the dump is that of a child which it outlived
                stack = self._testimony.dump()
        started = self._phase == STARTED or (finished is None and self._phase == CLAIMED)
        attempt, rank = self._runs[0][0], setup.slot.rank
        return Exited(
            attempt, rank, code, payload, seconds, problem, started, self._stopped, stack, clock, usage
        )


def _unread(fd: int) -> int:
    count = array.array("i", [0])
    fcntl.ioctl(fd, termios.FIONREAD, count)
    return count[0]


def _read_all(fd: int) -> bytes:
    """Read what a pipe holds now, however fast someone still writes to it."""
    try:
        return os.read(fd, size) if (size := _unread(fd)) else b""
    except BlockingIOError:
        return b""  # the worker drew the last ticket in between
