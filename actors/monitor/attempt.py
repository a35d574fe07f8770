"""What the monitor knows about one attempt, and what that comes to."""

from collections.abc import Callable
from dataclasses import dataclass, field

from callsheet._model.diagnosis.blame import Deadline, Verdict, judge
from callsheet._model.diagnosis.evidence import Evidence, succeeded
from callsheet._model.diagnosis.hints import Hint
from callsheet._model.facts import Exited, Inspected, Usage
from callsheet._model.failures import FailureKind
from callsheet._model.requests import Launch
from callsheet._model.tasks import CommandResult
from callsheet._model.transcript import Transcript
from callsheet.actors.actor import Timer


@dataclass(slots=True)
class AttemptState:
    launch: Launch
    began: float | None = None
    started: set[int] = field(default_factory=set)
    exits: dict[int, Exited] = field(default_factory=dict)
    unconfirmed: set[int] = field(default_factory=set)
    """Ranks that count as lost, but may still be running."""
    inspected: dict[int, Inspected] = field(default_factory=dict)
    unanswered: set[int] | None = None
    """While ranks are being asked for their stacks, those that have not said."""
    surveys: list[Callable[[dict[int, str]], None]] = field(default_factory=list)
    deadline: Deadline | None = None
    timers: dict[type, Timer] = field(default_factory=dict)
    signs_of_life: int = 0
    sweeps: int = 0
    has_output: bool = False
    stopping: bool = False
    signalled: bool = False
    kill_overdue: bool = False
    reported: bool = False

    @property
    def live_ranks(self) -> list[int]:
        return [rank for rank in range(len(self.launch.slots)) if rank not in self.exits]

    @property
    def over(self) -> bool:
        return len(self.exits) == len(self.launch.slots)

    def cancel_timers(self) -> None:
        while self.timers:
            self.timers.popitem()[1].cancel()

    def answer_surveys(self) -> None:
        surveys, self.surveys = self.surveys, []
        live = {rank: seen.stack for rank, seen in self.inspected.items() if rank not in self.exits}
        for reply in surveys:
            reply({rank: stack for rank, stack in sorted(live.items()) if stack})

    def seconds(self, now: float) -> float | None:
        ran = [exited.seconds for exited in self.exits.values() if exited.started]
        if self.began is None:
            return max(ran, default=None)
        return max(ran, default=0.0) or now - self.began

    def verdict(
        self, transcript: Transcript | None, hints: dict[int, Hint], tail_bytes: int
    ) -> Verdict | None:
        deadline = self._deadline_met()
        if deadline is None and all(map(succeeded, self.exits.values())):
            return None
        ranks = [
            Evidence(
                host=self.launch.slots[rank].host,
                exited=exited,
                inspected=self.inspected.get(rank),
                hint=hints.get(rank),
                stderr_tail=transcript.last(rank, "stderr", tail_bytes) if transcript else "",
                is_program=self.launch.reports_by_output,
            )
            for rank, exited in self.exits.items()
        ]
        return judge(ranks, deadline)

    def usage(self) -> Usage | None:
        known = [exited.usage for exited in self.exits.values() if exited.usage]
        return Usage(sum(cpu for cpu, _ in known), sum(peak for _, peak in known)) if known else None

    def value(self, transcript: Transcript | None) -> object:
        ranks = range(len(self.launch.slots))
        if self.launch.program is None:
            values = [self.exits[rank].value for rank in ranks]
        elif transcript is None:
            values = [CommandResult(0, "", "") for _ in ranks]
        else:
            text = transcript.text
            values = [CommandResult(0, text(rank, "stdout"), text(rank, "stderr")) for rank in ranks]
        return values[0] if self.launch.size is None else values

    def _deadline_met(self) -> Deadline | None:
        """A timer can fire just after the work ended in time, as when the application's loop was busy."""
        if self.deadline is None or self.unconfirmed or any(each.stopped for each in self.exits.values()):
            return self.deadline
        timeout = self.launch.job.options.timeout
        overran = timeout is not None and any(each.seconds > timeout for each in self.exits.values())
        return self.deadline if overran and self.deadline.kind is FailureKind.TIMEOUT else None
