"""Choosing a failed job's root cause.

The first rank to fail is often a *victim*: it only noticed that a peer had gone or was not answering. The
rank at fault may still be running a `finally` block, or may hang for ever. So the kind of evidence decides,
and time only breaks ties. The root cause is the first of these that exists:

1. A rank that failed by itself, with an error that does not point at a peer.
2. A rank that was handling such an error when the job was stopped.
3. If a collective timed out, a rank that was still running outside it.
4. The first victim.

All but the first are inferences, so their failure is marked as a `suspect`. Being stopped never makes a rank
the cause. If the attempt ran into a deadline, that is the cause, and the only question is which rank to name.

Errors are recognised by their text, because a program's error is known in no other form. A victim that words
its error in some way that the patterns below do not know is taken for a rank of the first kind.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from callsheet._model.diagnosis.aborts import MPI_ABORT
from callsheet._model.diagnosis.evidence import FRAME, Evidence, failure_of, first_thread, with_error
from callsheet._model.diagnosis.hints import Weight
from callsheet._model.failures import Failure, FailureKind
from callsheet._model.packing import PackedError

# What a rank reports when the other end of a connection has gone.
_PEER_GONE = re.compile(
    r"Connection(?:Reset|Aborted)?Error|BrokenPipeError|BrokenBarrierError|DistNetworkError|EOFError"
    r"|IncompleteReadError|ncclRemoteError|MPI_ERR_PROC_(?:FAILED|ABORTED)|communicator was aborted"
    r"|connection (?:was )?(?:reset|closed|aborted|lost)|lost (?:the )?connection|disconnected|not connected"
    r"|(?:closed|reset) by (?:remote )?peer|broken pipe|socket closed|remote process exited",
    re.I,
)
# These two come from databases and web services too, so they point at a peer only around a collective.
_REFUSED = re.compile(r"connection ?refused", re.I)
_TIMED_OUT = re.compile(r"timed? ?out", re.I)
# What a program prints because we stopped it.
_CAUSED_BY_US = re.compile(r"KeyboardInterrupt|SystemExit|SIGTERM|signal|terminat", re.I)
# Signs, in a message or a frame, that a rank was waiting for other ranks.
_COLLECTIVE = re.compile(
    r"gloo|nccl|c10d|torch/distributed|mpi4py|collective|rendezvous|barrier|all_?(?:reduce|gather|to_?all)"
    r"|reduce_?scatter|\bbcast\b|\bbroadcast\b|(?:recv|send) operation|\bcomm\.\w+\("
    r"|waiting for (?:rank|peer)|\.(?:recv|accept)\(",
    re.I,
)
# The runtime words these failures itself. "Timed out" in one of them is not about a peer.
_NEVER_VICTIMS = (
    FailureKind.LOST,
    FailureKind.PREEMPTED,
    FailureKind.LAUNCH,
    FailureKind.SERIALIZATION,
    FailureKind.INPUT,
    FailureKind.MEMORY,
)


class Verdict(NamedTuple):
    """Every rank's failure, root cause first, and the exceptions behind them by rank."""

    failures: tuple[Failure, ...]
    errors: dict[int | None, PackedError]

    @classmethod
    def of(cls, failure: Failure, error: PackedError | None = None) -> "Verdict":
        errors = {} if error is None else {failure.rank: error}
        return cls((failure,), errors)


class Deadline(NamedTuple):
    """The limit that an attempt ran into."""

    kind: FailureKind
    message: str
    host: str | None = None
    """The host whose time is up, if the limit was not the attempt's own."""


def timed_out_waiting(failure: Failure) -> bool:
    """Whether a rank gave up waiting for its peers."""
    return _around_a_collective(failure, _TIMED_OUT)


def is_victim(failure: Failure) -> bool:
    """Whether a failure, or an exception that it is chained to, points at a peer rather than its own rank."""
    if failure.kind in _NEVER_VICTIMS:
        return False
    if failure.signal == "SIGPIPE" or _PEER_GONE.search(_messages(failure)):
        return True
    return timed_out_waiting(failure) or _around_a_collective(failure, _REFUSED)


def _around_a_collective(failure: Failure, trouble: re.Pattern[str]) -> bool:
    if failure.kind in _NEVER_VICTIMS:
        return False
    messages = _messages(failure)
    if not trouble.search(messages):
        return False
    return bool(_COLLECTIVE.search(f"{messages}\n{_innermost(failure.traceback)}"))


def _messages(failure: Failure) -> str:
    """Return the failure's message and those of its chain, which are a traceback's unindented lines."""
    return "\n".join([str(failure), *re.findall(r"^\S.*", failure.traceback, re.M)])


def _innermost(stack: str) -> str:
    """Return the last frame of the first thread, where a waiting rank waits."""
    _, _, last_frame = first_thread(stack).rpartition('  File "')
    return last_frame


def judge(ranks: Sequence[Evidence], deadline: Deadline | None = None) -> Verdict | None:
    """Return the verdict on ranks listed in the order their ends were heard of; None if all went well."""
    case = _Case(ranks)
    if deadline is not None:
        return case.verdict(case.blame_deadline(deadline))
    if not case.failures:
        return None
    # The rules of this module's docstring, in their order.
    cause = case.blame_own_failure()
    if cause is None:
        cause = case.blame_handled_error()
    if cause is None:
        cause = case.blame_hang()
    if cause is None:
        cause = case.blame_first_victim()
    return case.verdict(cause)


class _Case:
    """One attempt's ranks while they are judged.

    Each `blame_` method is one rule. If it applies, it rewrites the failures of the ranks that it blames, and
    returns the rank that is the root cause. Otherwise it changes nothing and returns None.
    """

    def __init__(self, ranks: Sequence[Evidence]) -> None:
        self.ranks = ranks
        self.failures: dict[int, Failure] = {}
        self.errors: dict[int | None, PackedError] = {}
        self.failed: list[Evidence] = []
        """The ranks that ended badly by themselves."""
        self.stopped: list[Evidence] = []
        """The ranks that the runtime ended."""
        for each in ranks:
            if each.error:
                self.errors[each.rank] = each.error
            failure = failure_of(each)
            if failure is None:
                continue
            self.failures[each.rank] = failure
            if failure.kind is FailureKind.STOPPED:
                self.stopped.append(each)
            else:
                self.failed.append(each)

    def verdict(self, cause: int) -> Verdict:
        """List the root cause, then the other ranks that failed, then those that were only stopped."""
        failures = self.failures
        others = sorted(failures.keys() - {cause})
        others.sort(key=lambda rank: failures[rank].kind is FailureKind.STOPPED)
        return Verdict(tuple(failures[rank] for rank in (cause, *others)), self.errors)

    def blame_own_failure(self) -> int | None:
        has_no_peers = len(self.ranks) == 1
        culprits = [each for each in self.failed if has_no_peers or not is_victim(self.failures[each.rank])]
        culprits = _without_followers(culprits)
        return self._blame_earliest(culprits) if culprits else None

    def blame_handled_error(self) -> int | None:
        """Make the error that a stopped rank was handling its failure, unless that too points at a peer."""
        if not self.failed:
            return None  # without a victim, nothing suggests that the error did any harm
        # An exception that a rank has in hand is better evidence than one that it printed.
        candidates = sorted(self.stopped, key=lambda each: (each.handling is None, each.rank))
        suspects = []
        for each in candidates:
            error = each.handling or _printed_error(each)
            if error is None:
                continue
            failure = _blamed(self.failures[each.rank], FailureKind.RAISED, "", suspect=True)
            failure = with_error(failure, error)
            if not is_victim(failure):
                self.failures[each.rank] = replace(failure, type_name=failure.type_name or None)
                self.errors[each.rank] = error
                suspects.append(each.rank)
        return suspects[0] if suspects else None

    def blame_hang(self) -> int | None:
        failures = self.failures
        timeouts = [failures[each.rank] for each in self.failed if timed_out_waiting(failures[each.rank])]
        if not timeouts:
            return None
        hung = _hung(self.stopped, timeouts)
        message = "still running while other ranks timed out waiting for it"
        for each in hung:
            failures[each.rank] = _blamed(failures[each.rank], FailureKind.STALLED, message, suspect=True)
        return hung[0].rank if hung else None

    def blame_first_victim(self) -> int:
        cause = self._blame_earliest(self.failed or self.stopped)
        self.failures[cause] = replace(self.failures[cause], suspect=len(self.ranks) > 1)
        return cause

    def blame_deadline(self, deadline: Deadline) -> int:
        """The deadline falls on every rank that it found running. Name the likeliest to have hung."""
        # A rank that could not be stopped may still be running, which matters more than the deadline.
        for rank, failure in self.failures.items():
            if failure.kind is FailureKind.LOST:
                message = f"{deadline.message}, and then {failure.message}".replace("then Its ", "then its ")
                self.failures[rank] = replace(failure, message=message)
                return rank

        if deadline.host is not None:
            return self._blame_host(deadline)

        # If every rank ended before the stop reached it, the one that ran longest was the late one.
        late = self.stopped or [max(self.ranks, key=lambda each: each.exited.seconds)]
        likely = _hung(late) or sorted(late, key=lambda each: each.rank)
        handling_an_error = [each for each in likely if each.handling]
        cause = (handling_an_error or likely)[0].rank
        for each in late:
            failure = self.failures.get(each.rank) or Failure(deadline.kind, "", each.rank, each.host)
            suspect = each.rank == cause and len(late) > 1
            failure = _blamed(failure, deadline.kind, deadline.message, suspect)
            stack = each.stack
            if each.handling:
                stack += f"It was handling:\n{each.handling.text}"
            self.failures[each.rank] = replace(failure, type_name=None, traceback=stack)
        return cause

    def _blame_host(self, deadline: Deadline) -> int:
        """However its ranks ended, even with a value, they may have been cut short."""
        there = [each for each in self.ranks if each.host == deadline.host]
        for each in there:
            self.failures[each.rank] = Failure(
                deadline.kind, deadline.message, each.rank, each.host, stderr_tail=each.stderr_tail
            )
        return min(each.rank for each in there)

    def _blame_earliest(self, candidates: list[Evidence]) -> int:
        """Return the candidate that failed first.

        Hosts' clocks differ, so they order only the ranks of one host. Between hosts there is only the order
        in which the failures were heard of. That is a guess, so if a rank on another host failed in another
        way, the one that is chosen is only a suspect.
        """
        first = candidates[0]
        on_that_host = [each for each in candidates if each.host == first.host]
        if all(each.exited.clock is not None for each in on_that_host):
            first = min(on_that_host, key=lambda each: (each.exited.clock, each.rank))
        failure = self.failures[first.rank]
        elsewhere = [self.failures[each.rank] for each in candidates if each.host != first.host]
        if any(str(other) != str(failure) for other in elsewhere):
            self.failures[first.rank] = replace(failure, suspect=True)
        return first.rank


def _blamed(failure: Failure, kind: FailureKind, message: str, suspect: bool) -> Failure:
    # The exit code and signal say how we ended the process, which is not how it failed.
    return replace(failure, kind=kind, message=message, suspect=suspect, exit_code=None, signal=None)


def _without_followers(failed: list[Evidence]) -> list[Evidence]:
    """Leave out the ranks that only went along with another's end, and may have ended before it.

    Many MPI programs abort or exit on every rank, and print the reason on one. And on a communicator other
    than the world, MPICH has all the members exit with the code, of which only the caller says so.
    """
    aborted = [each for each in failed if each.exited.problem == MPI_ABORT or each.announced_abort]
    codes = {each.exited.exit_code for each in aborted}
    explained_codes = {each.exited.exit_code for each in aborted if each.own_hint}
    codes.update(each.exited.exit_code for each in failed if each.is_mpi and each.own_hint and not each.error)
    aborted_ranks = {each.rank for each in aborted}

    def followed(each: Evidence) -> bool:
        if each.error or each.own_hint:
            return False
        return each.exited.exit_code in (explained_codes if each.rank in aborted_ranks else codes)

    return [each for each in failed if not followed(each)]


def _printed_error(program: Evidence) -> PackedError | None:
    """Return the grave error that a program printed. Once it is cleaning up, that is the only trace."""
    hint = program.hint
    if hint is None or hint.weight < Weight.TRACEBACK:
        return None
    if _CAUSED_BY_US.search(f"{hint.type_name} {hint.message}"):
        return None
    return PackedError.of_text(hint.type_name or "", hint.message, hint.traceback)


def _hung(stopped: list[Evidence], timeouts: Sequence[Failure] = ()) -> list[Evidence]:
    """Return the ranks that were not waiting with the others. `timeouts` are those that gave up waiting.

    Healthy ranks gather at one place, so the ranks in the rarest place come first.
    """
    places = {each.rank: _innermost(each.stack) for each in stopped}
    ranks_at = Counter(places.values())
    candidates = [each for each in stopped if not _was_handling_a_peers_fault(each)]
    hung = [each for each in candidates if not _COLLECTIVE.search(places[each.rank])]
    if timeouts and not hung:
        # All are in a collective, but one may be in another collective than the one that timed out.
        hung = [each for each in candidates if not any(_waits_with(each, other) for other in timeouts)]
    return sorted(hung, key=lambda each: (ranks_at[places[each.rank]], each.rank))


def _was_handling_a_peers_fault(stopped: Evidence) -> bool:
    if stopped.handling is None:
        return False
    return is_victim(with_error(Failure(FailureKind.RAISED, ""), stopped.handling))


def _waits_with(stopped: Evidence, timeout: Failure) -> bool:
    """Whether a rank's whole stack is part of the traceback of one that gave up waiting."""
    return set(FRAME.findall(first_thread(stopped.stack))) <= set(FRAME.findall(timeout.traceback))
