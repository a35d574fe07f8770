"""A worker as its agent sees it: the ranks that it was given, and the facts about each.

Its states are in `statemachine/worker.py`. Two promises shape the rest.

A signal must reach only the rank that it is meant for, though a worker may be about to move on. So a rank
is stopped in this order. The core queue takes back the tickets of the ranks behind it. Then the agent
hears all that the worker has said, and does nothing if the rank has ended. Otherwise the worker retires,
so that nothing else will ever run in it. The signal is sent once the result of the rank before is safe.

When a rank's end is reported, nothing of it may still run. A worker that stays has checked that itself.
The result of one that exits is held until the pool has seen the worker and all its descendants die.
"""

import os
import signal
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

from callsheet._model.facts import Exited, Inspected, Output, Problem, Progressed, Started, StreamName, Usage
from callsheet._model.failures import FailureKind
from callsheet._model.lines import decode
from callsheet._model.packing import PackedError
from callsheet._model.requests import make
from callsheet._model.settings import KIB
from callsheet.backends.node.agent.fork import fork_worker
from callsheet.backends.node.agent.probe_reader import ProbeReader
from callsheet.backends.node.agent.shared import Shared
from callsheet.backends.node.agent.worker_channel import WorkerChannel
from callsheet.backends.node.agent.worker_pipes import WorkerPipes
from callsheet.backends.node.worker.meter import cpu_seconds
from callsheet.backends.node.worker.setup import ResolvedSetup
from callsheet.backends.node.worker.tickets import MOST_TICKETS, TicketIssuer
from callsheet.backends.system import processes
from callsheet.backends.system.processes import SHELL_SIGNAL_BASE, Death
from callsheet.backends.system.reactor import Timer
from callsheet.backends.wire.frames import WireError
from callsheet.backends.wire.messages import CLAIMED, STARTED, Finished, ModuleTexts, Returned, StartRank
from callsheet.backends.wire.results import PROBLEM_IN_PAYLOAD
from callsheet.statemachine.worker import ACTIVITY, LIFE, UNDER_WAY, Activity, ActivityEvent, Life, LifeEvent

_EVENT_OF_PHASE = {CLAIMED: ActivityEvent.CLAIM, STARTED: ActivityEvent.START}
# These are needed for every task, and reaching a member through its enum is slow.
_SERVING, _STARTING, _IDLE = Life.SERVING, Activity.STARTING, Activity.IDLE
# Waking the application for each line of output would cost more than a brief program does. So while a worker
# has this many ranks to go on with, the agent's news gathers for a part of `Settings.batch_seconds`.
_LEAST_TO_GATHER = 4
_SHARE_OF_A_BATCH = 0.5


class Owner(Protocol):
    """What a worker needs of the core queue that it serves."""

    def advance_soon(self) -> None:
        """The worker may have room for more, or nothing left to do."""

    def withdraw_from_worker(self) -> None:
        """Take back the ranks that the worker has not started."""

    def worker_gone(self, unstarted: list[StartRank], start_error: str | None) -> None:
        """The core is free. `start_error` says why, if the worker never came as far as a first rank."""


class _DelayedSignal(NamedTuple):
    number: int
    stopping: bool


class WorkerProcess:
    def __init__(self, shared: Shared, resolved: ResolvedSetup) -> None:
        settings, reactor = shared.settings, shared.reactor
        self._shared = shared
        self._link = shared.link
        self._resolved = resolved  # of the rank that it was made for
        self.pid, sock, self._descriptors = fork_worker(resolved, shared.inheritance)
        self.fresh = resolved.setup.fresh
        self._runs_functions = not resolved.setup.is_program
        self.owner: Owner | None = None
        self._life = Life.SERVING
        self._activity = Activity.STARTING

        # What it has been given
        self._ranks: deque[StartRank] = deque()  # those whose end is not reported, the current one first
        self._ranks_left = 1 if self.fresh else settings.tasks_per_worker  # None for no limit
        self._suited_setup = b""
        self._texts_sent = 0
        self._tickets = TicketIssuer(self._descriptors.tickets_in, self._descriptors.tickets_out)

        # What is known of the current rank
        self._began = 0.0
        self._start_reported = False
        self._held_result: Finished | None = None
        self._delayed_signals: list[_DelayedSignal] = []
        self._stopped = False  # whether a signal to stop reached it before it ended

        # What is known of the worker's end
        self._death: Death | None = None
        self._died_at = 0.0
        self._kill_reason = ""
        self._startup_output = b""
        self._cpu_reported = 0.0
        self.remains: set[processes.Process] = set()
        """Descendants that must be dead before it is released."""
        self.spared: set[processes.Process] = set()
        """Those of them that were asked to stop and may take their time."""

        fds = self._descriptors
        self._probe = ProbeReader(reactor, settings, fds.questions, self.pid, resolved.setup.is_program)
        readers: dict[int, Callable[[bytes], None]] = {
            fds.stdout: partial(self._on_output, "stdout"),
            fds.stderr: partial(self._on_output, "stderr"),
            fds.answers: self._on_answers,
            fds.faults: self._probe.add_dump,
        }
        self._channel = WorkerChannel(reactor, settings, sock, fds.journal, self, lambda: self._pipes.drain())
        self._pipes: WorkerPipes = WorkerPipes(shared, readers, self._channel.catch_up, lambda: self.serving)
        self._deadline: Timer | None = reactor.after(settings.start_timeout, self._on_late_start)

    # For its core queue

    @property
    def serving(self) -> bool:
        return self._life is _SERVING

    @property
    def busy(self) -> bool:
        return bool(self._ranks)

    def has(self, launch_id: int) -> bool:
        return any(start.launch_id == launch_id for start in self._ranks)

    def suits(self, start: StartRank) -> bool:
        if self._life is not _SERVING or self._ranks_left == 0:
            return False
        if start.setup != self._suited_setup:
            wanted = self._shared.resolve(start.setup)
            if wanted.worker_kind != self._resolved.worker_kind or wanted.setup.fresh != self.fresh:
                return False
        self._suited_setup = start.setup
        return True

    def feed(self, waiting: deque[StartRank]) -> None:
        """Take as many ranks from the front of the queue as suit it."""
        given: list[StartRank] = []
        most = min(len(waiting), MOST_TICKETS - len(self._ranks))
        for _ in range(most if self._ranks_left is None else min(most, self._ranks_left)):
            # Ranks that arrived together share one setup, so only the first of them needs a close look.
            if not ((given and waiting[0].setup is self._suited_setup) or self.suits(waiting[0])):
                break
            given.append(waiting.popleft())
        if self._ranks_left is not None:
            self._ranks_left -= len(given)
        if given:
            self._ranks += given
            self._send_texts()
            self._tickets.issue(len(given))  # first, or the worker would take the ranks for withdrawn
            self._channel.send_all(given)

    def withdraw(self) -> list[StartRank]:
        """Take back the ranks whose tickets the worker has not drawn, and return them in order."""
        withdrawn = [self._ranks.pop() for _ in range(self._tickets.withdraw())]
        if self._ranks_left is not None:
            self._ranks_left += len(withdrawn)
        withdrawn.reverse()
        return withdrawn

    def signal(self, launch_id: int, number: int, stopping: bool) -> None:
        """Signal a rank. Call `withdraw` first, so that only the last of the ranks can be unfinished."""
        self._channel.catch_up()
        if self._ranks and self._ranks[-1].launch_id == launch_id:
            self._step_life(LifeEvent.RETIRE)
            self._delayed_signals.append(_DelayedSignal(number, stopping))
            self._send_signals()

    def signal_now(self, number: int) -> None:
        """Signal the worker and all below it, whichever rank that hits."""
        alive = self._death is None
        # Parents first, or one could see its child die and carry on as if nothing had been asked of it.
        below = dict.fromkeys([*(processes.descendants(self.pid) if alive else ()), *self.remains])
        self.remains.update(below)
        self.spared = set() if number == signal.SIGKILL else set(below)
        # A command's worker must outlive the command, to say how it ended.
        if alive and (number == signal.SIGKILL or not self._resolved.setup.is_program):
            os.kill(self.pid, number)
        processes.send_signal(below, number)

    def inspect(self, launch_id: int) -> bool:
        """Have the rank's stack reported, and return whether it will be."""
        self._channel.catch_up()
        if self._activity is not Activity.RUNNING or self._current.launch_id != launch_id:
            return False
        self._pipes.drain()  # a program's probe may only just have said that it is there
        rank = self._shared.rank_of(self._current)

        def reply(stack: str, handling: PackedError | None) -> None:
            self._link.send(Inspected(launch_id, rank, stack, handling))

        self._probe.ask(reply)
        return True

    # For the pool

    @property
    def left_nothing(self) -> bool:
        """Whether it surely has no orphans. One that exits of its own accord says so with status 0."""
        by_itself = self._activity is Activity.FINISHED or not self._ranks
        return by_itself and self._death is not None and self._death.exit_code == 0

    def retire(self) -> None:
        """Ask the worker to exit, by ending what it reads, and kill it if that takes too long."""
        self._step_life(LifeEvent.RETIRE)
        self._channel.stop_sending()
        self._set_deadline(self._shared.reactor.after(self._shared.settings.exit_timeout, self._kill))

    def died(self, death: Death) -> None:
        self._step_life(LifeEvent.DIE)
        self._death, self._died_at = death, time.monotonic()
        self._channel.catch_up()
        self._set_deadline(None)

    def release(self) -> None:
        """Report the current rank's end and give the core back, now that nothing of the worker is left."""
        self._step_life(LifeEvent.RELEASE)
        self._pipes.drain()
        start_error = self._start_error() if self._activity is Activity.STARTING else None
        if self._activity in UNDER_WAY:
            self._report_end(self._held_result)
        elif self._ranks and any(delayed.stopping for delayed in self._delayed_signals):
            start = self._ranks.popleft()  # it was stopped between drawing its ticket and starting
            rank = self._shared.rank_of(start)
            self._link.send(Exited(start.launch_id, rank, None, started=False, stopped=True))
        self._channel.close()
        self._pipes.stop_watching()
        for fd in self._descriptors:
            os.close(fd)
        if self.owner is not None:
            self.owner.worker_gone(list(self._ranks), start_error)

    # For its channel

    def on_news(self, messages: list[Any], phase: int) -> None:
        if self._activity is _STARTING:
            self._set_deadline(None)
        ranks, send = self._ranks, self._link.send
        for finished in messages:
            seconds, _, _, payload, failed, _, last, cpu_seconds, peak_memory, worker_cpu_seconds = finished
            # A retiring worker may have drawn one more ticket. Then that rank is the one that is being
            # stopped, which is no reason to hold this result.
            serving = self._life is _SERVING
            if last or ((not serving or self._ranks_left == 0) and len(ranks) == 1):
                self._hold_result(finished)
            elif failed or payload is None or not (serving and self._runs_functions):
                self._report_end(finished)
            else:  # as most tasks end; a function with ranks has a fresh worker, and so does not come here
                send(
                    make(Returned, (ranks[0].launch_id, seconds, payload, cpu_seconds, peak_memory)),
                    len(payload),
                )
                ranks.popleft()
                if cpu_seconds is not None:
                    self._cpu_reported = worker_cpu_seconds
                if self._activity is not _IDLE or self._probe.in_use:
                    self._forget_rank()
        if phase in _EVENT_OF_PHASE and self._step_activity(_EVENT_OF_PHASE[phase]):
            self._began = time.monotonic()
            self._shared.reactor.defer(self._report_start)  # unless its end, which implies it, comes first
        if self._delayed_signals:
            self._send_signals()
        if self.owner is not None:
            self.owner.advance_soon()

    def on_closed(self, error: WireError | None) -> None:
        if error is not None:
            self._kill(f"it wrote to its worker's own socket ({error})")
        elif self._activity in UNDER_WAY:
            self._step_life(LifeEvent.RETIRE)  # the task closed the socket or called exec, and may run on
        elif self._death is None:
            self.retire()

    # Its states

    def _step_life(self, event: LifeEvent) -> None:
        self._life = LIFE[self._life].get(event, self._life)

    def _step_activity(self, event: ActivityEvent) -> bool:
        """Return whether the event was allowed."""
        moves = ACTIVITY[self._activity]
        self._activity = moves.get(event, self._activity)
        return event in moves

    @property
    def _current(self) -> StartRank:
        return self._ranks[0]

    @property
    def _has_started(self) -> bool:
        """Whether the current rank runs, or has run."""
        if self._held_result is not None:
            return self._held_result.started
        return self._activity is Activity.RUNNING

    def _hold_result(self, finished: Finished) -> None:
        self._step_activity(ActivityEvent.HOLD_RESULT)
        self._held_result = finished
        self._shared.reactor.defer(self._report_start)
        if self.owner is not None:
            self.owner.withdraw_from_worker()
        self.retire()

    # Signals and deadlines

    def _send_signals(self) -> None:
        """Signal once the result before this rank is safe, and there is a process to take the signal."""
        killing = any(delayed.number == signal.SIGKILL for delayed in self._delayed_signals)
        if len(self._ranks) != 1 or not (self._has_started or killing):
            return
        has_ended = self._activity is Activity.FINISHED or self._death is not None
        for delayed in self._delayed_signals:
            if delayed.stopping and not has_ended:
                self._stopped = True
            self.signal_now(delayed.number)
        if self._activity in UNDER_WAY:  # else `release` needs them, to know that the rank is not wanted
            self._delayed_signals.clear()

    def _on_late_start(self) -> None:
        self._kill(f"it was not ready within {self._shared.settings.start_timeout:g} s")

    def _kill(self, reason: str = "") -> None:
        self._step_life(LifeEvent.RETIRE)
        self._kill_reason = reason or self._kill_reason
        if self._death is None:
            os.kill(self.pid, signal.SIGKILL)

    def _set_deadline(self, timer: Timer | None) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
        self._deadline = timer

    # What it is sent, and what the application is told

    def _send_texts(self) -> None:
        edition = self._resolved.setup.edition
        texts = self._shared.texts.get(edition, ())
        if len(texts) > self._texts_sent:
            self._channel.send(ModuleTexts(edition, tuple(texts[self._texts_sent :])))
            self._texts_sent = len(texts)

    def _on_output(self, stream: StreamName, data: bytes) -> None:
        if self._activity in UNDER_WAY:
            if len(self._ranks) > _LEAST_TO_GATHER:
                self._link.gather(self._shared.settings.batch_seconds * _SHARE_OF_A_BATCH)
            self._report_start()
            start = self._current
            self._link.send(Output(start.launch_id, self._shared.rank_of(start), stream, data), len(data))
        else:  # it is no task's, but may say why the worker cannot start
            kept = self._shared.settings.stderr_tail_bytes
            self._startup_output = (self._startup_output + data)[-kept:]

    def _on_answers(self, data: bytes) -> None:
        had_heartbeat = self._probe.add_answers(data)
        if had_heartbeat and self._activity in UNDER_WAY:
            self._link.send(Progressed(self._current.launch_id))

    def _report_start(self) -> None:
        if self._has_started and not self._start_reported:
            self._start_reported = True
            self._link.send(Started(self._current.launch_id, self._shared.rank_of(self._current)))

    def _report_end(self, finished: Finished | None) -> None:
        """Report the current rank's result, or without one, the worker's death."""
        if finished is None:
            self._link.send(self._describe_death())
        else:
            self._link.send(self._describe_result(finished), len(finished.payload or b""))
            if finished.cpu_seconds is not None:
                self._cpu_reported = finished.worker_cpu_seconds
        self._ranks.popleft()
        self._forget_rank()

    def _forget_rank(self) -> None:
        self._step_activity(ActivityEvent.REPORT_END)
        self._held_result = None
        self._start_reported = False
        if self._probe.in_use:
            self._probe.reset()

    def _describe_result(self, finished: Finished) -> Exited:
        exited = Exited(
            self._current.launch_id,
            self._shared.rank_of(self._current),
            finished.exit_code,
            finished.payload,
            finished.seconds,
            started=finished.started,
            stopped=self._stopped,
            clock=finished.clock,
            usage=None if finished.cpu_seconds is None else Usage(finished.cpu_seconds, finished.peak_memory),
        )
        if finished.failed:
            return exited._replace(problem=PROBLEM_IN_PAYLOAD)
        return self._with_cause(exited) if finished.exit_code else exited

    def _describe_death(self) -> Exited:
        assert self._death is not None
        setup = self._shared.resolve(self._current.setup).setup
        lifetime, usage = self._death.usage, None
        if setup.measure and not setup.is_program:
            usage = Usage(cpu_seconds(lifetime) - self._cpu_reported, lifetime.ru_maxrss * KIB)
        exited = Exited(
            self._current.launch_id,
            setup.slot.rank,
            self._death.exit_code,
            seconds=self._died_at - self._began,
            stopped=self._stopped,
            clock=self._died_at,
            usage=usage,
        )
        return self._with_cause(exited)

    def _with_cause(self, exited: Exited) -> Exited:
        """Add what the agent knows of why a process ended that could not say so itself."""
        code, remark = exited.exit_code, self._kill_reason
        killed = code in (-signal.SIGKILL, SHELL_SIGNAL_BASE + signal.SIGKILL)
        if killed and not self._stopped and not remark and self._shared.killed_for_memory():
            remark = "the kernel found it out of memory"
        problem = Problem(FailureKind.EXITED, remark, self._probe.uncaught, self._probe.incidental)
        # If no signal ended it, a dump is that of some child which it outlived.
        by_signal = code is not None and not 0 <= code <= SHELL_SIGNAL_BASE
        return exited._replace(problem=problem, stack=self._probe.dump() if by_signal else "")

    def _start_error(self) -> str:
        assert self._death is not None
        said = decode(self._startup_output).strip()
        return self._kill_reason or said or f"exit status {self._death.exit_code}"
