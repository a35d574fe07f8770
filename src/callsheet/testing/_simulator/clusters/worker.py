"""A worker that runs the real loop, with its tickets, journal and reports, but none of the user's code.

Its loop has a strand. That pauses wherever the agent could come in between: while it waits for a message,
before it draws a ticket, between that and the rank's start, while the rank runs, and before it exits.
"""

import os
import select
import socket
from collections.abc import Callable
from contextlib import nullcontext
from signal import SIGTERM
from typing import Any

from callsheet._model import facts
from callsheet._model.runs import Run
from callsheet._model.settings import Settings
from callsheet.backends.node.worker.descriptors import Inheritance, WorkerDescriptors
from callsheet.backends.node.worker.outcome import Outcome
from callsheet.backends.node.worker.run_log import RunLog
from callsheet.backends.node.worker.service.intake import CallIntake
from callsheet.backends.node.worker.setup import ResolvedSetup
from callsheet.backends.node.worker.tickets import TicketHolder
from callsheet.backends.node.worker.worker import Worker
from callsheet.backends.system.pipes import poller
from callsheet.backends.wire import messages as wire
from callsheet.backends.wire.frames import Receiver
from callsheet.backends.wire.payloads import Blob
from callsheet.testing._simulator.clusters import contract
from callsheet.testing._simulator.clusters.machine import ProcessTable, SimulatedProcess
from callsheet.testing._simulator.clusters.ranks import Rank
from callsheet.testing._simulator.strands import Strand, current


class _Tickets(TicketHolder):
    def claim_next(self) -> bool:
        assert current.strand is not None
        current.strand.pause()
        return super().claim_next()


class _RunLog(RunLog):
    def go_on(self, launch_id: int, done: int, value: bytes, now: Callable[[], float], until: float) -> bool:
        def look_at_the_clock() -> float:
            assert current.strand is not None
            time = now()
            current.strand.pause()
            return time

        return super().go_on(launch_id, done, value, look_at_the_clock, until)


class SimulatedWorker(Worker):
    """It is its own runner."""

    def __init__(
        self,
        descriptors: WorkerDescriptors,
        resolved: ResolvedSetup,
        inheritance: Inheritance,
        process: SimulatedProcess,
        table: ProcessTable,
        find_rank: Callable[[int, int], Rank],
        now: Callable[[], float],
        items_started: set[str],
    ) -> None:
        self._now = now
        self._fds = descriptors = WorkerDescriptors(*map(os.dup, descriptors))  # as a fork would have them
        super().__init__(descriptors, resolved, inheritance)
        self._garbage = None
        self._tickets, self._run_log = _Tickets(descriptors.tickets), _RunLog(descriptors.journal)
        self._items_started = items_started
        self.process, self._table, self._find_rank = process, table, find_rank
        self._settings = inheritance.settings
        self.strand = Strand(self.work)
        self.is_new = True
        self.is_changed = False
        """Whether a rank has left it unfit for another."""
        self.is_outdated = False
        """Whether it has older modules than its next rank needs."""
        self.claimed: Rank | None = None
        """The rank or call whose ticket it has drawn, until that starts."""
        self.rank: Rank | None = None
        self.unsafe: Rank | None = None
        """The last rank that it has claimed. Its death may be taken for that one's, and for no earlier's."""
        self.program: SimulatedProcess | None = None
        self.programs_payload: bytes | None = None
        """What it has seen of its program's files."""
        self._line: socket.socket | None = None
        self._calls = CallIntake(
            self._intake(descriptors), self._reporter, nullcontext(), self._settings.batch_seconds
        )

    # As the loop's runner

    def _make_runner(
        self, descriptors: WorkerDescriptors, resolved: ResolvedSetup, settings: Settings
    ) -> Any:
        return self

    def add_texts(self, texts: object) -> None:
        pass

    def suits(self, start: wire.StartRank) -> bool:
        return not self.is_outdated

    def is_small(self, start: wire.StartRank) -> bool:
        return True

    def restore(self) -> bool:
        is_fresh = self._resolved.setup.fresh
        return not (is_fresh or self.is_changed or self._table.child_ids(self.process.pid))

    def restore_thoroughly(self) -> bool:
        return True

    def run(self, start: wire.StartRank, resolved: ResolvedSetup) -> Outcome:
        self.is_new = False
        if resolved.setup.is_program:
            self._reporter.enter(wire.CLAIMED)
        rank = self._find_rank(start.launch_id, resolved.setup.slot.rank)
        if rank.item:
            self._start_item(rank, start.arguments.decode())
            rank.alive, rank.exit_code = True, None
            self.rank = self.process.rank = rank
        else:
            self.claimed = rank
        if resolved.setup.is_program:
            self.unsafe = self.claimed
        outcome: Outcome = self.strand.pause(until=lambda: False)
        self.strand.pause()  # it has ended, and nobody has been told
        return outcome

    def _start_item(self, rank: Rank, name: str) -> None:
        contract.check_item(rank, name, self._items_started)
        self._items_started.add(name)
        rank.item = name

    def _wait_for(self, incoming: "select.poll") -> None:
        if current.strand is self.strand:
            self.strand.pause(until=lambda: bool(incoming.poll(0)))

    # What the cluster has it do

    @property
    def can_go_on(self) -> bool:
        if self.process.signal and (self.process.is_doomed or self.process.signal != SIGTERM):
            return False
        if self.program is not None:
            return self._reporter.phase != wire.STARTED or self.program.exit_code is not None
        return (
            self.strand.is_over or self._has_answers or self._can_take_call or bool(self.strand.can_go_on())
        )

    @property
    def has_drawn_ahead(self) -> bool:
        """Whether it holds the ticket of a rank that it has yet to come to."""
        return any(each._ticket > each._number for each in (self._tickets, self._calls.tickets))

    def go_on(self) -> bool:
        """Return False once it has come to its exit."""
        if self.program is not None:
            self._follow_program(self.program)
        elif self._has_answers:
            self._read_line()
        elif self._can_take_call:
            self._take_call()
        elif self.strand.is_over:
            return False
        else:
            self.strand.resume()
        return True

    def start(self, rank: Rank) -> None:
        self.claimed = None
        if rank.home is not None:
            rank.home.calls.append(rank)
            self._calls.begin(rank.launch.attempt)
            return
        self.rank = self.unsafe = rank
        if type(rank.launch.job.arguments) is Run:
            self._start_item(rank, rank.launch.job.name)
        if rank.launch.program is None:
            self._reporter.enter(wire.STARTED)
            self.process.rank = rank
        else:
            self.program = self._table.add(self.process.pid, str(rank))
            self.program.rank = rank

    def get_ready(self, rank: Rank) -> None:
        self.speak(facts.Ready(rank.launch.attempt, rank.slot.rank))
        self._reporter.phase = wire.SERVING

    def write(self, rank: Rank, stream: facts.StreamName, data: bytes) -> None:
        if rank.home is not None or rank.is_service:  # as with `concurrency`, which routes it by call
            self.speak(facts.Output(rank.launch.attempt, rank.slot.rank, stream, data))
        else:
            os.write(getattr(self._fds, stream), data)

    def speak(self, fact: object) -> None:
        if self._line is None:
            self._line, theirs = socket.socketpair()
            self._answers = Receiver(self._line, self._settings.frame_bytes)
            self._reporter.send(wire.OpenLine(Blob(theirs.detach(), 0, ())))
        self._reporter.send(fact)

    def finish(self, rank: Rank, exit_code: int | None, payload: bytes | None, failed: bool) -> None:
        """A function or a call has returned or raised, or a program could not be started."""
        if rank.home is not None:
            rank.home.calls.remove(rank)
            outcome = Outcome(self._now(), exit_code, payload, failed)
            self._calls.end(rank.launch.attempt, 0.0, outcome, flush=True)
            return
        if rank.ready:
            self._calls.close()
        self.claimed = self.rank = self.process.rank = None
        self.strand.resume(Outcome(self._now(), exit_code, payload, failed))

    def close(self) -> None:
        self.strand.give_up()
        self._direct.close()
        for sock in filter(None, (self._socket, self._line)):
            sock.close()
        for fd in self._fds[1:]:  # the first is the socket's
            os.close(fd)

    def _follow_program(self, program: SimulatedProcess) -> None:
        if self._reporter.phase != wire.STARTED:
            self._reporter.enter(wire.STARTED)
            return
        assert self.rank is not None
        del self._table.by_id[program.pid]
        self.program = None
        self.finish(self.rank, program.exit_code, self.programs_payload, False)

    @property
    def _has_answers(self) -> bool:
        return self._line is not None and self.rank is not None and bool(poller(self._line.fileno()).poll(0))

    def _read_line(self) -> None:
        assert self.rank is not None
        for message in self._answers.receive():
            if type(message) is wire.RecallDirect:
                self._calls.on_recall(message)
                continue
            rank = self._find_rank(message.launch_id, self.rank.slot.rank)
            if type(message) is wire.ToRank and rank.script is not None and rank.alive:
                rank.script.take(message.answer)
            elif type(message) is wire.InterruptCall and rank.alive:
                rank.signal = SIGTERM
            elif type(message) is wire.ShowCall:
                self._reporter.send(facts.Inspected(message.launch_id, rank.slot.rank, rank.stack))

    @property
    def _can_take_call(self) -> bool:
        service = self.rank
        if service is None or service.dismissed or self.claimed or not service.ready:
            return False
        assert service.launch.job.plan.service is not None
        has_room = len(service.calls) < service.launch.job.plan.service.concurrency
        if self._direct.incoming is not None:
            return has_room and bool(self._direct.incoming.poll(0))
        return has_room and bool(self._queue or self._from_agent.poll(0))

    def _take_call(self) -> None:
        assert self.rank is not None
        message = self._calls.take()
        if isinstance(message, wire.CloseService):
            contract.check_dismissal(self.rank)
            self.rank.dismissed = True
        elif message is not None:
            self.claimed = self._find_rank(message.launch_id, self.rank.slot.rank)
