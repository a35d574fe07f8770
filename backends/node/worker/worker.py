"""A worker: it runs one function or program at a time, and says how each ended."""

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
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

from callsheet.backends.node.worker.descriptors import TICKET, Inheritance, WorkerEnds
from callsheet.backends.node.worker.functions import FunctionRunner
from callsheet.backends.node.worker.journal import Journal
from callsheet.backends.node.worker.meter import Meter
from callsheet.backends.node.worker.setup import Profile, profile_reader
from callsheet.backends.system import linux, processes
from callsheet.backends.wire.frames import Receiver, send_blocking
from callsheet.backends.wire.messages import DRAIN, DRAINED, ModuleTexts, Run
from callsheet.backends.wire.payloads import Blob

if TYPE_CHECKING:
    from callsheet.backends.node.worker.programs import ProgramRunner

_CHECKED_STREAK = 64
_LEAST_BATCH = 256


def main(config: str) -> None:
    """Start in a new interpreter, for a task whose variables must be there from its start."""
    with open(int(config), "rb") as file:
        ends, profile, inheritance = pickle.load(file)
    for fd in ends:
        os.set_inheritable(fd, False)
    serve(ends, profile, inheritance)


def serve(ends: WorkerEnds, profile: Profile, inheritance: Inheritance) -> NoReturn:
    os.setpgid(0, 0)
    linux.adopt_orphans()
    linux.signal_at_parent_death(signal.SIGKILL)
    if os.getppid() != inheritance.agent:
        os._exit(1)
    resource.setrlimit(resource.RLIMIT_NOFILE, inheritance.descriptor_limits)
    if profile.setup.slot.cpus:
        os.sched_setaffinity(0, profile.setup.slot.cpus)
    sys.argv[1:] = []
    _Worker(ends, profile, inheritance).work()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        # The task may have put a buffered one there, or closed it, or left something that is no file.
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
    os._exit(processes.reap()[1])


def runner_for(profile: Profile) -> "type[FunctionRunner | ProgramRunner]":
    if not profile.setup.is_program:
        return FunctionRunner
    from callsheet.backends.node.worker.programs import (
        ProgramRunner,
    )  # its imports would delay the first function

    return ProgramRunner


class _Worker:
    def __init__(self, ends: WorkerEnds, profile: Profile, inheritance: Inheritance) -> None:
        self._socket = socket.socket(fileno=ends.channel)
        self._socket.setblocking(True)
        self._receiver = Receiver(self._socket, inheritance.settings.frame_bytes)
        self._incoming = select.poll()
        self._incoming.register(ends.channel, select.POLLIN)
        self._tickets = ends.tickets
        self._read_profile = profile_reader(inheritance.host_env)
        self._queue: deque[tuple[int, Run]] = deque()
        self._journal = Journal(ends.journal)
        self._batch_seconds = inheritance.settings.batch_seconds
        self._unsent: list[Any] = []
        self._sent = self._noted = self._streak = 0
        self._send_by = self._began = 0.0
        self._brief_work: object = None
        self._looks_brief = self._measuring = False
        self._meter = Meter()
        self._setup, self._profile = b"", profile
        self._pipes = select.poll()
        for fd in (ends.unread_stdout, ends.unread_stderr, ends.unread_answers, ends.unread_faults):
            self._pipes.register(fd, select.POLLIN)
        self._runner = runner_for(profile)(ends, profile, inheritance.settings, self._say)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def work(self) -> None:
        try:
            ticket = -1
            while True:
                while not self._queue:
                    self._send()
                    self._listen()
                number, run = self._queue.popleft()
                if ticket < number:
                    try:
                        (ticket,) = TICKET.unpack(os.read(self._tickets, TICKET.size))
                    except BlockingIOError:
                        continue  # the agent took it back
                if ticket == number and not self._run(run):
                    return
                del run  # a large argument is not kept while waiting for the next
        except (EOFError, ConnectionError):
            return  # the agent has no more use for this worker

    def _run(self, run: Run) -> bool:
        """Run one task, and return whether the worker is fit for another."""
        if run[2] is not self._setup:
            self._setup, self._profile = run[2], self._read_profile(run[2])
            self._measuring = self._profile.setup.measure
        if self._measuring:
            self._meter.start()
        work = run[3]
        self._looks_brief = work == self._brief_work
        if not self._looks_brief:
            unchecked = self._streak > _CHECKED_STREAK
            if (unchecked and not self._runner.restore_thoroughly()) or not self._runner.suits(run):
                self._send()
                return False  # the agent gives this run, which has not started, to another worker
            self._streak = 0
        self._streak += 1
        began = self._began = time.monotonic()
        ended, code, payload, failed = self._runner.run(run, self._profile)
        seconds = ended - began
        brief = seconds < self._batch_seconds and not (type(work) is tuple and type(work[0]) is Blob)
        self._brief_work = work if brief else None
        fit = self._runner.restore()
        # Within a long stream of brief calls of one function, this dearest check waits for the stream's end.
        fit = fit and ((brief and self._streak > _CHECKED_STREAK) or self._runner.restore_thoroughly())
        reading = None
        if self._measuring:
            reading = self._meter.read()
            fit = fit and not self._meter.hides_peaks  # one child's peak would hide later, smaller ones
        if fit and self._pipes.poll(0):
            self._unsent.append(DRAIN)
            self._send()
            while not self._listen():
                pass
        self._unsent.append((seconds, ended, code, payload, failed, not fit, reading))
        if not fit:
            self._send()
        return fit

    def _say(self, message: int) -> None:
        """Make the last result and this message safe, before any code of the next run can crash or block."""
        if not self._looks_brief:
            self._unsent.append(message)
            self._send()
            return
        # When half of a long line is done, it is time to ask for more. This message stays behind, since
        # the run's end is likely to overtake it, and the application then has one fact less to deal with.
        if self._noted > max(_LEAST_BATCH, len(self._queue)) or self._began >= self._send_by:
            self._send()
        unsent, noted = self._unsent, self._noted
        unsent.append(message)
        # The agent looks in the journal once, soon after `_send_by`, so the time is checked after writing.
        if self._journal.note(self._sent + noted, unsent[noted:]) and time.monotonic() < self._send_by:
            self._noted = len(unsent)
        else:
            self._send()

    def _send(self) -> None:
        if self._unsent:
            self._send_by = time.monotonic() + self._batch_seconds
            send_blocking(self._socket, [(self._sent, self._unsent)])
            self._sent += len(self._unsent)
            self._unsent, self._noted, self._journal.end = [], 0, 0

    def _listen(self) -> bool:
        """Queue the runs that arrive next, and return whether DRAINED came."""
        drained = False
        # Asleep in `recv`, it would also be woken, for nothing, when the agent reads what it last sent.
        self._incoming.poll()
        for message in self._receiver.receive():
            if message == DRAINED:
                drained = True
            elif type(message) is ModuleTexts:
                self._runner.add_texts(message.texts)
                self._brief_work = None  # so that the next run is asked whether it suits
            else:
                self._queue.extend(enumerate(message[1], message[0]))
        return drained
