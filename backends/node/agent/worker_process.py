"""A worker as its agent sees it: the ranks that it was given, and the facts about each.

Its states are in `statemachine/worker.py`. Two promises shape the rest.

A signal must reach only the rank that it is meant for, though a worker may be about to move on. So a rank
is stopped in this order. The core queue takes back the tickets of the ranks behind it. Then the agent
hears all that the worker has said, and does nothing if the rank has ended. Otherwise the worker retires,
so that nothing else will ever run in it. The signal is sent once the result of the rank before is safe.

When a rank's end is reported, nothing of it may still run. A worker that stays has checked that itself.
The result of one that exits is held until the pool has seen the worker and all its descendants die.
"""

import errno
import os
import signal
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

from callsheet._model.facts import (
    Exited,
    Inspected,
    Output,
    Problem,
    Progressed,
    Ready,
    Requested,
    Started,
    StreamName,
    Usage,
)
from callsheet._model.failures import FailureKind
from callsheet._model.lines import decode
from callsheet._model.packing import PackedError
from callsheet._model.requests import make
from callsheet._model.runs import ItemsDone, Run
from callsheet._model.serving import CallsOf
from callsheet._model.settings import KIB
from callsheet.backends.node.agent.calls import ServiceCalls
from callsheet.backends.node.agent.memory.worker import WorkerMemory
from callsheet.backends.node.agent.pause import Pause
from callsheet.backends.node.agent.probe_reader import ProbeReader
from callsheet.backends.node.agent.process_tree import ProcessTree
from callsheet.backends.node.agent.run_watch import RunWatch
from callsheet.backends.node.agent.shared import Shared
from callsheet.backends.node.agent.worker_channel import WorkerChannel
from callsheet.backends.node.agent.worker_line import Waits, WorkerLine
from callsheet.backends.node.agent.worker_pipes import WorkerPipes
from callsheet.backends.node.agent.worker_watch import WorkerWatch
from callsheet.backends.node.probe._callsheet_probe import LAST_SIGNAL
from callsheet.backends.node.worker.meter import cpu_seconds
from callsheet.backends.node.worker.setup import ResolvedSetup
from callsheet.backends.node.worker.tickets import MOST_TICKETS, TicketIssuer
from callsheet.backends.system import limits, processes
from callsheet.backends.system.processes import SHELL_SIGNAL_BASE, Death
from callsheet.backends.system.reactor import Timer
from callsheet.backends.wire.frames import WireError
from callsheet.backends.wire.messages import (
    CLAIMED,
    SERVING,
    STARTED,
    CatchUp,
    Finished,
    ModuleTexts,
    OpenLine,
    PipesDrained,
    Returned,
    Setup,
    StartCall,
    StartRank,
)
from callsheet.backends.wire.results import PROBLEM_IN_PAYLOAD
from callsheet.statemachine.worker import ACTIVITY, LIFE, UNDER_WAY, Activity, ActivityEvent, Life, LifeEvent

_EVENT_OF_PHASE = {CLAIMED: ActivityEvent.CLAIM, STARTED: ActivityEvent.START}
# These are needed for every task, and reaching a member through its enum is slow.
_SERVING, _IDLE = Life.SERVING, Activity.IDLE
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
        self.pid, sock, self._descriptors = shared.machine.start_worker(resolved, shared.inheritance)
        self.tree = ProcessTree(shared.machine.processes, self.pid, resolved.setup.is_program)
        self.watch = WorkerWatch(reactor, settings, self)
        self.fresh = resolved.setup.fresh
        self.memory = WorkerMemory(shared.memory, self.pid, resolved.setup)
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
        self._is_unwanted = False  # whether it is to be stopped, and so must not go to another worker
        self._stopped = False  # whether a signal to stop reached it before it ended
        self.has_had_sigterm = False
        """Whether the end of the job has sent one. Another might cut its handler short."""

        self._line: WorkerLine | None = None
        self._calls: ServiceCalls | None = None  # set once its rank is a service that is ready

        # What is known of the worker's end
        self._death: Death | None = None
        self._died_at = 0.0
        self._kill_reason = ""
        self._startup_output = b""
        self.cpu_reported = 0.0
        self._exit_deadline: Timer | None = None

        fds = self._descriptors
        self._probe = ProbeReader(reactor, settings, fds.questions, self.tree)
        readers: dict[int, Callable[[bytes], None]] = {
            fds.stdout: partial(self._on_output, "stdout"),
            fds.stderr: partial(self._on_output, "stderr"),
            fds.answers: self._on_answers,
            fds.faults: self._probe.add_dump,
        }
        self.pause = Pause()
        self._channel = WorkerChannel(
            reactor, settings, sock, fds.journal, self, lambda: self._pipes.drain(), self.pause
        )
        self._run = RunWatch(shared, fds.journal, self._channel.catch_up)
        self._pipes: WorkerPipes = WorkerPipes(
            shared,
            readers,
            self._channel.catch_up,
            self._run.end_with_this_item,
            self._keeps_pipes,
            self.pause,
        )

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
            if not self._ranks:
                self._shared.on_work(self.memory.is_measured)
                if self.memory.is_measured:
                    self.memory.begin(given[0], self._shared.resolve(given[0].setup).setup.memory)
            self._ranks += given
            self._send_texts()
            self._tickets.issue(len(given))  # first, or the worker would take the ranks for withdrawn
            self._channel.send_all(given)
            if self.watch.next_look is None:
                self.watch.expect_start()

    def withdraw(self) -> list[StartRank]:
        """Take back the ranks whose tickets the worker has not drawn, and return them in order."""
        if self._calls is not None:
            return []  # the tickets are those of its calls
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
            if self._calls is not None and stopping:
                self._calls.pause()
            self._is_unwanted |= stopping
            self._delayed_signals.append(_DelayedSignal(number, stopping))
            self._send_signals()

    def signal_last_rank(self) -> None:
        self.signal(self._ranks[-1].launch_id, signal.SIGTERM, stopping=True)
        self.has_had_sigterm |= self._stopped

    def inspect(self, launch_id: int) -> bool:
        """Have the rank's stack reported, and return whether it will be."""
        self._channel.catch_up()
        if self._activity is not Activity.RUNNING or self._current.launch_id != launch_id:
            return False
        self._pipes.drain()  # a program's probe may only just have said that it is there
        self.ask_probe(launch_id)
        return True

    def send_on_line(self, message: object) -> None:
        if self._line is not None:
            self._line.send(message)

    # For the direct path

    def is_idle_service(self, key: CallsOf) -> bool:
        return self.serving and self._calls is not None and self._calls.key == key and self._calls.is_idle

    def take_back(self, answered: int, start: StartRank | StartCall | None) -> None:
        """It has read `start`, and not answered it."""
        if isinstance(start, StartCall):
            assert self._calls is not None
            self._calls.adopt(start)
        elif start is not None:
            self._ranks.append(start)
            self._shared.on_work(False)
            if self.watch.next_look is None and self._death is None:
                self.watch.expect_start()
        self._channel.skip(answered)
        self.pause.end()
        self._channel.catch_up()

    # For a service's calls

    def catch_up(self) -> None:
        self._channel.catch_up()

    def give(self, messages: list[Any]) -> None:
        self._send_texts()
        self._channel.send_all(messages)

    def ask_probe(self, launch_id: int) -> None:
        rank = self._shared.rank_of(self._current)

        def reply(stack: str, handling: PackedError | None) -> None:
            self._link.send(Inspected(launch_id, rank, stack, handling))

        self._probe.ask(reply)

    def kill(self, reason: str = "") -> None:
        self._step_life(LifeEvent.RETIRE)
        self._kill_reason = reason or self._kill_reason
        self.tree.signal_worker(signal.SIGKILL)

    # For its watch, and for finding a standstill

    @property
    def is_new(self) -> bool:
        return self._activity is Activity.STARTING

    @property
    def is_under_way(self) -> bool:
        return self._activity in UNDER_WAY

    @property
    def first_launch(self) -> int:
        return self._current.launch_id

    @property
    def setup(self) -> Setup:
        return self._shared.resolve(self._current.setup).setup

    def waits(self) -> list[Waits | None]:
        """Return what its rank waits for, or each running call if it is a service. None is for no wait."""
        launch_ids = [self.first_launch] if self._calls is None else self._calls.running
        return [self._line.waits_of(each) if self._line and not self._death else None for each in launch_ids]

    # For the end of a job

    @property
    def is_being_stopped(self) -> bool:
        return self._is_unwanted

    @property
    def was_terminated(self) -> bool:
        """Whether SIGTERM has ended its rank."""
        end = self._held_result or self._death
        return end is not None and end.exit_code in processes.TERMINATED

    # For the watch on memory

    def running_launch(self) -> int | None:
        if self._death is not None or self.memory.reason:
            return None
        self._channel.catch_up()
        return self._current.launch_id if self._activity is Activity.RUNNING else None

    def stop_for_memory(self, launch_id: int, reason: str) -> None:
        """End a rank at once, since it may grow by gigabytes a second. Python still writes its stack."""
        if self.owner is not None:
            self.owner.withdraw_from_worker()  # first, so that the worker cannot go on to another rank
        if self.running_launch() != launch_id or len(self._ranks) > 1:
            return
        self._step_life(LifeEvent.RETIRE)
        self.memory.reason, self.memory.has_news = reason, True
        if self._calls is not None:
            self._calls.pause()
        if self._runs_functions:
            self.tree.signal_worker(LAST_SIGNAL)  # the pool kills what it leaves
        self._pipes.drain()  # a program's probe may only just have said that it is there
        self.tree.end_below(self._probe.pid, LAST_SIGNAL)
        if self._exit_deadline is not None:
            self._exit_deadline.cancel()
        kill_all = partial(self.tree.signal, signal.SIGKILL)
        self._exit_deadline = self._shared.reactor.after(self._shared.settings.gil_timeout, kill_all)

    # For the pool

    @property
    def left_nothing(self) -> bool:
        """Whether it surely has no orphans. One that exits of its own accord says so with status 0."""
        by_itself = self._activity is Activity.FINISHED or not (self._ranks or self.pause.is_on)
        return by_itself and self._death is not None and self._death.exit_code == 0

    def retire(self) -> None:
        """Ask the worker to exit, by ending what it reads, and kill it if that takes too long."""
        self._step_life(LifeEvent.RETIRE)
        self._channel.stop_sending()
        if self._exit_deadline is None and self._death is None:
            self._exit_deadline = self._shared.reactor.after(self._shared.settings.exit_timeout, self.kill)

    def died(self, death: Death) -> None:
        self._step_life(LifeEvent.DIE)
        self._death, self._died_at = death, self._shared.reactor.now()
        self.tree.has_worker = False
        self._channel.catch_up()
        self._run.note_death()
        self.watch.close()
        if self._exit_deadline is not None:
            self._exit_deadline.cancel()
        if self.tree.spared and not (self._is_unwanted or self.tree.spares_strangers):
            # They may be at work on a signal that was only forwarded, and which no SIGKILL will follow.
            self._exit_deadline = self._shared.reactor.after(self._shared.grace, self.tree.stop_sparing)

    def release(self) -> None:
        """Report the current rank's end and give the core back, now that nothing of the worker is left."""
        self._step_life(LifeEvent.RELEASE)
        if self._exit_deadline is not None:
            self._exit_deadline.cancel()
        self._pipes.drain()
        start_error = self._start_error() if self._activity is Activity.STARTING else None
        if self._held_result is not None and self._held_result.lacked_process:
            self._forget_rank()
            start_error = f"the host is short of {limits.describe_shortage(errno.EAGAIN)}"
        if self._activity in UNDER_WAY:
            self._report_end(self._held_result)
        elif self._ranks and self._is_unwanted:
            start = self._ranks.popleft()  # it was stopped between drawing its ticket and starting
            rank = self._shared.rank_of(start)
            self._link.send(Exited(start.launch_id, rank, None, started=False, stopped=True))
        if self._calls is not None:
            self._shared.calls.pop(self._calls.key).end(self._died_at)
        self.memory.close()
        self.close_descriptors()
        if self.owner is not None:
            self.owner.worker_gone(list(self._ranks), start_error)

    def close_descriptors(self) -> None:
        if self._line is not None:
            self._line.close()
        self._channel.close()
        self._pipes.stop_watching()
        for fd in self._descriptors:
            os.close(fd)

    # For its channel

    def on_news(self, messages: list[Any], phase: int) -> None:
        if phase == SERVING:
            assert self._calls is not None
            self._calls.on_news(messages)
            return
        ranks, send = self._ranks, self._link.send
        for finished in messages:
            seconds, _, _, payload, failed, _, last, cpu_seconds, peak_memory, worker_cpu_seconds = finished
            # A retiring worker may have drawn one more ticket. Then that rank is the one that is being
            # stopped, which is no reason to hold this result.
            serving = self._life is _SERVING
            if last or ((not serving or self._ranks_left == 0) and len(ranks) == 1):
                self._hold_result(finished)
            elif failed or payload is None or not (serving and self._runs_functions) or self.memory.has_news:
                self._report_end(finished)
            else:  # as most tasks end; a function with ranks has a fresh worker, and so does not come here
                send(
                    make(Returned, (ranks[0].launch_id, seconds, payload, cpu_seconds, peak_memory)),
                    len(payload),
                )
                ranks.popleft()
                if cpu_seconds is not None:
                    self.cpu_reported = worker_cpu_seconds
                if self._activity is not _IDLE or self._probe.in_use:
                    self._forget_rank()
        if phase in _EVENT_OF_PHASE and self._step_activity(_EVENT_OF_PHASE[phase]):
            self._began = self._shared.reactor.now()
            self._shared.reactor.defer(self._report_start)  # unless its end, which implies it, comes first
            if phase == STARTED and type(ranks[0].arguments) is Run:
                self._run.begin(ranks[0].launch_id)
        if self._delayed_signals:
            self._send_signals()
        if self.owner is not None:
            self.owner.advance_soon()

    def on_request(self, message: Any) -> None:
        shared = self._shared
        if type(message) is OpenLine:
            self._open_line(message)
        elif type(message) is Requested and type(message.request) is ItemsDone:
            self._run.pass_on(message)
        elif type(message) is CatchUp:
            self._pipes.drain()
            confirm = partial(self.send_on_line, PipesDrained())
            # Not at once: the agent may be about to read the pipes, in the name of the call that is ending.
            shared.paused.add(confirm) if shared.is_behind else shared.reactor.defer(confirm)
        else:
            self._report_start()
            if type(message) is Ready:
                self._open_calls(message)
            elif self._line is not None:
                self._line.overhear(message)
            self._link.send(message, getattr(message, "size", 0) or len(getattr(message, "data", b"")))

    def _open_line(self, message: OpenLine) -> None:
        if (fd := message.socket.give_up_descriptor()) is None:
            self.kill("its agent had no file descriptor to spare. Raise `ulimit -Hn`")
            return
        self._line = WorkerLine(self._shared, fd, self._is_running)

    def _is_running(self, launch_id: int) -> bool:
        return self.has(launch_id) or (self._calls is not None and launch_id in self._calls.running)

    def _open_calls(self, ready: Ready) -> None:
        shared, fds, spec = self._shared, self._descriptors, self._resolved.setup.service
        assert spec is not None
        key = CallsOf(self._current.task_id, ready.attempt, ready.rank)
        tickets = TicketIssuer(fds.tickets_in, fds.tickets_out)  # calls are numbered from 0 again
        self._calls = shared.calls[key] = ServiceCalls(
            key, spec.concurrency, self, tickets, self._link, shared.reactor
        )
        if self._stopped:
            self._calls.pause()

    def on_file(self) -> None:
        self.memory.note_value_handed_over()

    def on_closed(self, error: WireError | None) -> None:
        if error is not None:
            self.kill(f"it wrote to its worker's own socket ({error})")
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

    def _keeps_pipes(self) -> bool:
        """Whether its pipes are sure to be open. A service goes on after a signal has made it retire."""
        return self.serving or (self._calls is not None and self._channel.is_open)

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

    # Signals

    def _send_signals(self) -> None:
        """Signal once the result before this rank is safe, and there is a process to take the signal."""
        if len(self._ranks) != 1:
            return
        if self._is_unwanted and self._is_preparing_files():
            self._delayed_signals = [_DelayedSignal(signal.SIGKILL, stopping=True)]
        if not (self._has_started or any(each.number == signal.SIGKILL for each in self._delayed_signals)):
            return
        has_ended = self._activity is Activity.FINISHED or self._death is not None
        self._run.end_with_this_item()
        for delayed in self._delayed_signals:
            if delayed.stopping and not has_ended:
                self._stopped = True
            is_repeat = delayed.number == signal.SIGTERM and self.has_had_sigterm
            self.tree.spare() if is_repeat else self.tree.signal(delayed.number)
        self._delayed_signals.clear()
        if self._is_unwanted and self.watch.is_stopped:
            self.tree.signal(signal.SIGCONT)  # or it could not use its grace period

    def _is_preparing_files(self) -> bool:
        """Hashing its inputs may take minutes, and until then nothing of the rank needs a grace period."""
        if self._activity is not Activity.CLAIMED or self._current.files is None or self._death is not None:
            return False
        return self._runs_functions or not self._shared.machine.processes.child_ids(self.pid)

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
            call = None if self._calls is None else self._calls.owner_of_output()
            self._link.send(
                Output(call or start.launch_id, self._shared.rank_of(start), stream, data), len(data)
            )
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
            if self._shared.servers and (server := self._shared.servers.get(self._current.core_queue)):
                server.on_started()

    def _report_end(self, finished: Finished | None) -> None:
        """Report the current rank's result, or without one, the worker's death."""
        exited = self._describe_death() if finished is None else self._describe_result(finished)
        if exited.exit_code or self.memory.has_news:
            exited = self.memory.amended(exited, self._began, self._stopped or bool(self._kill_reason))
            if exited.problem and exited.problem.kind is FailureKind.MEMORY:
                exited = exited._replace(stack=self._probe.dump())
        self._link.send(exited, len((finished and finished.payload) or b""))
        if finished is not None and finished.cpu_seconds is not None:
            self.cpu_reported = finished.worker_cpu_seconds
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
        setup = self.setup
        lifetime, usage = self._death.usage, None
        if setup.measure and not setup.is_program:
            peak = self.memory.part_of_rank(self._current.launch_id, lifetime.ru_maxrss * KIB)
            usage = Usage(cpu_seconds(lifetime) - self.cpu_reported, peak)
        exited = Exited(
            self._current.launch_id,
            setup.slot.rank,
            self._death.exit_code,
            seconds=max(self._died_at - self._began, 0.0),  # its start may have been heard only afterwards
            # Its program may have been started just before the worker could say so.
            started=not (self._stopped and self._activity is Activity.CLAIMED) or bool(self.tree.remains),
            stopped=self._stopped,
            clock=self._died_at,
            usage=usage,
        )
        return self._with_cause(exited)

    def _with_cause(self, exited: Exited) -> Exited:
        """Add what the agent knows of why a process ended that could not say so itself."""
        code = exited.exit_code
        problem = Problem(FailureKind.EXITED, self._kill_reason, self._probe.uncaught, self._probe.incidental)
        # If no signal ended it, a dump is that of some child which it outlived.
        by_signal = code is not None and not 0 <= code <= SHELL_SIGNAL_BASE
        return exited._replace(problem=problem, stack=self._probe.dump() if by_signal else "")

    def _start_error(self) -> str:
        assert self._death is not None
        said = decode(self._startup_output).strip()
        return self._kill_reason or said or f"exit status {self._death.exit_code}"
