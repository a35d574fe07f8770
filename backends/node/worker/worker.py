"""A worker: it runs one function or program at a time, and says how each ended.

It is a plain loop that blocks, with no event loop and no thread of its own but the probe's, so that a task
finds an ordinary process. It stays for further tasks only while it can undo all that the last one changed.
Otherwise it exits, and the agent makes another.
"""

import atexit
import os
import pickle
import resource
import select
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

from callsheet._model.facts import Requested
from callsheet._model.requests import make
from callsheet._model.runs import BATCHES_PER_RUN, ItemsDone, Run
from callsheet._model.settings import Settings
from callsheet.backends.node.worker.descriptors import Inheritance, WorkerDescriptors
from callsheet.backends.node.worker.direct import DirectEnd
from callsheet.backends.node.worker.functions import FunctionRunner
from callsheet.backends.node.worker.garbage import SECONDS_BETWEEN_LOOKS, Garbage
from callsheet.backends.node.worker.inside.uplink import Uplink
from callsheet.backends.node.worker.intake import Intake
from callsheet.backends.node.worker.meter import NOT_MEASURED, Meter
from callsheet.backends.node.worker.outcome import Outcome
from callsheet.backends.node.worker.reporter import Reporter
from callsheet.backends.node.worker.run_log import RunLog
from callsheet.backends.node.worker.setup import ResolvedSetup, setup_resolver
from callsheet.backends.node.worker.tickets import TicketHolder
from callsheet.backends.system import linux, processes
from callsheet.backends.system.pipes import poller
from callsheet.backends.wire import parcels
from callsheet.backends.wire.frames import Receiver
from callsheet.backends.wire.messages import (
    STARTED,
    DrainPipes,
    ModuleTexts,
    OpenDirect,
    PipesDrained,
    StartRank,
)

if TYPE_CHECKING:
    from callsheet.backends.node.worker.programs import ProgramRunner

# The thorough clean-up costs more than a brief call does. After this many brief calls of one function in a
# row, it is put off until another function comes.
_CHECKED_STREAK = 64


def main(config: str) -> None:
    """Start in a new interpreter, for a task whose variables must be there from its start."""
    with open(int(config), "rb") as file:
        descriptors, resolved, inheritance = pickle.load(file)
    for fd in descriptors:
        os.set_inheritable(fd, False)
    serve(descriptors, resolved, inheritance)


def serve(descriptors: WorkerDescriptors, resolved: ResolvedSetup, inheritance: Inheritance) -> NoReturn:
    os.setpgid(0, 0)  # a task that signals its own group must not reach the agent
    linux.adopt_orphans()
    linux.signal_at_parent_death(signal.SIGKILL)
    if os.getppid() != inheritance.agent:
        os._exit(1)  # the agent died before that signal was asked for
    resource.setrlimit(resource.RLIMIT_NOFILE, inheritance.descriptor_limits)
    if resolved.setup.slot.cpus:
        os.sched_setaffinity(0, resolved.setup.slot.cpus)
    linux.volunteer_for_memory_kills()
    sys.argv[1:] = []
    worker = Worker(descriptors, resolved, inheritance)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # they were blocked for the fork
    worker.work()
    # An ordinary exit would wait for the task's threads, and unwind into the agent that this is a fork of.
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        # The task may have put a buffered one there, or closed it, or left something that is no file.
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
    # Status 0 spares the agent a search for orphans.
    os._exit(1 if processes.reap().others_live else 0)


def runner_for(resolved: ResolvedSetup) -> "type[FunctionRunner | ProgramRunner]":
    if not resolved.setup.is_program:
        return FunctionRunner
    # Only now, since its imports would delay the first function.
    from callsheet.backends.node.worker.programs import ProgramRunner

    return ProgramRunner


class Worker:
    """The race explorer runs this loop too, with a clock and a runner of its own."""

    _now: Callable[[], float] = staticmethod(time.monotonic)

    def __init__(
        self, descriptors: WorkerDescriptors, resolved: ResolvedSetup, inheritance: Inheritance
    ) -> None:
        settings = inheritance.settings
        sock = self._socket = socket.socket(fileno=descriptors.channel)
        sock.setblocking(True)
        self._receiver = Receiver(sock, settings.frame_bytes)
        self._from_agent = poller(descriptors.channel)
        self._unread = poller(
            descriptors.unread_stdout,
            descriptors.unread_stderr,
            descriptors.unread_answers,
            descriptors.unread_faults,
        )
        self._tickets = TicketHolder(descriptors.tickets)
        self._queue: deque[Any] = deque()
        self._reporter = Reporter(sock, descriptors.journal, settings.batch_seconds, self._queue, self._now)
        self._direct = DirectEnd(self._reporter)
        self._run_log = RunLog(descriptors.journal)
        self._meter = Meter()

        self._resolve = setup_resolver(inheritance.host_env)
        self._pickled_setup = b""
        self._resolved = resolved
        self._measuring = False

        self._runs_programs = resolved.setup.is_program
        self._brief_seconds = settings.batch_seconds
        self._sweep_milliseconds = min(settings.shared_sweep_seconds * 1000, 2**31 - 1)
        self._brief_work: object = None  # what the last rank ran, if it was brief
        self._streak = 0  # how many ranks in a row have run that

        self._runner = self._make_runner(descriptors, resolved, settings)
        stays = not (self._runs_programs or resolved.setup.fresh)
        self._garbage = Garbage(settings.garbage_bytes) if stays else None
        self._until_look = 0.0  # at its size, in seconds of running time

    def _make_runner(
        self, descriptors: WorkerDescriptors, resolved: ResolvedSetup, settings: Settings
    ) -> "FunctionRunner | ProgramRunner":
        runner = runner_for(resolved)(descriptors, resolved, settings, self._reporter.enter)
        if isinstance(runner, FunctionRunner):
            runner.connect(Uplink(self._reporter, settings, resolved.env), self._intake(descriptors))
        return runner

    def _intake(self, descriptors: WorkerDescriptors) -> Intake:
        tickets = descriptors.tickets
        return Intake(self._queue, self._listen, tickets, self._unread, self._direct, self._wait_for)

    def work(self) -> None:
        try:
            while True:
                while not self._queue:
                    self._reporter.send()
                    self._listen()
                start = self._queue.popleft()
                if type(start) is OpenDirect:
                    fit = self._serve_directly(start)
                else:
                    fit = not self._tickets.claim_next() or self._run(start)
                if not fit:
                    self._reporter.send()
                    return
                del start  # a large argument is not kept while waiting for the next
        except (EOFError, ConnectionError):
            return  # the agent has no more use for this worker

    def _serve_directly(self, opening: OpenDirect) -> bool:
        """Take calls from the application (`wire/direct.py`) for as long as it can be given their ends."""
        reporter, path, fit = self._reporter, self._direct, True
        path.open(opening)
        like, frames = opening.like, reporter.frames_sent
        assert isinstance(like, StartRank)
        _, core_queue, setup, work, _, _, _, number, files = like
        while fit and path.incoming is not None and reporter.frames_sent == frames:
            self._wait_for(path.incoming)
            if (row := path.take()) is not None:
                _, launch_id, task_id, arguments, inputs, _ = row
                start = (launch_id, core_queue, setup, work, arguments, inputs, task_id, number, files)
                fit = self._run(make(StartRank, start))
                reporter.flush()
        path.close()
        return fit

    def _run(self, start: StartRank) -> bool:
        """Run one rank, and return whether the worker is fit for another."""
        runner, reporter, work = self._runner, self._reporter, start.work
        if start.setup is not self._pickled_setup:
            self._pickled_setup = start.setup
            self._resolved = self._resolve(start.setup)
            self._measuring = self._resolved.setup.measure
        if self._measuring:
            self._meter.start()
        # One brief program makes it likely that the next is brief too, whatever its arguments.
        like_the_last = self._brief_work is not None if self._runs_programs else work == self._brief_work
        is_run = type(start.arguments) is Run
        repeated, reporter.expects_brief = like_the_last, like_the_last and not is_run
        if not repeated and not self._begin_streak(start):
            return False  # the agent gives this rank, which has not started, to another worker

        began = self._now()
        if is_run:
            (ended, exit_code, payload, failed), fit = self._run_items(start, began, repeated)
        else:
            ended, exit_code, payload, failed = runner.run(start, self._resolved)
            fit = self._clean_up(start, ended - began, repeated)
        seconds = ended - began
        reading = NOT_MEASURED
        if self._measuring:
            reading = self._meter.read()
            fit = fit and not self._meter.hides_peaks
        if fit and self._unread.poll(0):
            self._wait_until_drained()
        if self._direct.in_hand and fit and not failed and self._direct.answer(seconds, payload):
            return True
        finished = (
            seconds,
            ended,
            exit_code,
            payload,
            failed,
            reporter.phase == STARTED,
            not fit,
            reading.cpu_seconds,
            reading.peak_memory,
            reading.worker_cpu_seconds,
        )
        reporter.finish(finished)
        return fit

    def _run_items(self, start: StartRank, began: float, repeated: bool) -> tuple[Outcome, bool]:
        """Return the outcome of a run's last item, and whether the worker is still fit."""
        launch_id, core_queue, setup, work, run, inputs, first_id, number, files = start
        reporter, resolved, now = self._reporter, self._resolved, self._now
        call, has_output, go_on = self._runner.run, self._unread.poll, self._run_log.go_on
        until, last = began + BATCHES_PER_RUN * self._brief_seconds, len(run.items) - 1
        values: list[bytes] = []
        frames, since = reporter.frames_sent + 1, began  # the one is for its start
        for done, arguments in enumerate(run.items):
            item = (launch_id, core_queue, setup, work, arguments, inputs, first_id + done, number, files)
            ended, _, payload, failed = outcome = call(make(StartRank, item), resolved)
            fit = self._clean_up(start, ended - since, repeated)
            if done == last or failed or not fit or type(payload) is not bytes:
                break
            if (
                reporter.frames_sent != frames
                or has_output(0)
                or not go_on(launch_id, done, payload, now, until)
            ):
                break
            values.append(payload)
            since = ended
        news = ItemsDone(values, ended - began)
        reporter.say_before_end(Requested(launch_id, 0, news, sum(map(len, values))))
        return outcome, fit

    def _clean_up(self, start: StartRank, seconds: float, repeated: bool) -> bool:
        """Return whether the worker is fit for more, after a call that took so long."""
        runner = self._runner
        brief = seconds < self._brief_seconds and (repeated or runner.is_small(start))
        self._brief_work = start.work if brief else None
        self._streak += 1
        self._until_look -= seconds
        if self._until_look < 0 and self._garbage is not None:
            self._until_look = SECONDS_BETWEEN_LOOKS
            self._garbage.collect_if_grown()  # before the clean-up, since finalizers are the task's code
        if not runner.restore():
            return False
        return (brief and self._streak > _CHECKED_STREAK) or runner.restore_thoroughly()

    def _begin_streak(self, start: StartRank) -> bool:
        """Do the clean-up that the last streak put off, and return whether this rank can run here."""
        put_off, self._streak = self._streak > _CHECKED_STREAK, 0
        if put_off and not self._runner.restore_thoroughly():
            return False
        return self._runner.suits(start)

    def _wait_until_drained(self) -> None:
        """Nothing in a pipe says which rank wrote it, so the agent must empty them before the next."""
        self._reporter.send(DrainPipes())
        while not self._listen():
            pass

    def _listen(self) -> bool:
        """Queue the ranks that arrive next, and return whether `PipesDrained` came."""
        drained = False
        self._wait_for(self._from_agent)
        for message in self._receiver.receive():
            if type(message) is StartRank:
                self._queue.append(message)
            elif type(message) is PipesDrained:
                drained = True
            elif type(message) is ModuleTexts:
                self._runner.add_texts(message.texts)
                self._brief_work = None  # so that the next rank is asked whether it suits
            else:  # it opens the direct path, or is for a service, which has taken over the queue
                self._queue.append(message)
        return drained

    def _wait_for(self, incoming: "select.poll") -> None:
        if parcels.unswept and not incoming.poll(self._sweep_milliseconds):
            parcels.sweep()
        # Asleep in `recv`, it would also be woken, for nothing, when the agent reads what it last sent.
        incoming.poll()
