"""Choosing a failed job's root cause.

The first rank to fail is often a victim: it noticed that a peer had gone or was not answering. So the
kind of evidence decides, and time only breaks ties. In order:

1. A rank that failed by itself, with an error that does not point at a peer.
2. A rank that was handling such an error when the job was stopped (a suspect).
3. If a collective timed out, a rank that was still running outside it (a suspect).
4. A victim.

Being stopped never makes a rank the cause.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from callsheet._model.diagnosis.evidence import Evidence, failure_of, with_error
from callsheet._model.diagnosis.hints import Weight
from callsheet._model.failures import Failure, FailureKind
from callsheet._model.packing import PackedError

_PEER_GONE = re.compile(
    r"Connection(?:Reset|Aborted)?Error|BrokenPipeError|BrokenBarrierError|DistNetworkError|EOFError"
    r"|IncompleteReadError|ncclRemoteError|MPI_ERR_PROC_(?:FAILED|ABORTED)|communicator was aborted"
    r"|connection (?:was )?(?:reset|closed|aborted|lost)|lost (?:the )?connection|disconnected|not connected"
    r"|(?:closed|reset) by (?:remote )?peer|broken pipe|socket closed|remote process exited",
    re.I,
)
# These come from databases and web services too, so they point at a peer only around a collective.
_REFUSED = re.compile(r"connection ?refused", re.I)
_CAUSED_BY_US = re.compile(r"KeyboardInterrupt|SystemExit|SIGTERM|signal|terminat", re.I)
_TIMED_OUT = re.compile(r"timed? ?out", re.I)
_COLLECTIVE = re.compile(
    r"gloo|nccl|c10d|torch/distributed|mpi4py|collective|rendezvous|barrier|all_?(?:reduce|gather|to_?all)"
    r"|reduce_?scatter|\bbcast\b|\bbroadcast\b|(?:recv|send) operation|\bcomm\.\w+\("
    r"|waiting for (?:rank|peer)|\.(?:recv|accept)\(",
    re.I,
)
_FRAME = re.compile(r'File ".*", line \d+')
_NEVER_VICTIMS = (FailureKind.LOST, FailureKind.LAUNCH, FailureKind.SERIALIZATION)


class Verdict(NamedTuple):
    """Every rank's failure, root cause first, and the exceptions behind them by rank."""

    failures: tuple[Failure, ...]
    errors: dict[int | None, PackedError]

    @classmethod
    def of(cls, failure: Failure, error: PackedError | None = None) -> "Verdict":
        return cls((failure,), {} if error is None else {failure.rank: error})


class Deadline(NamedTuple):
    """The limit that an attempt ran into."""

    kind: FailureKind
    message: str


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
    if failure.kind in _NEVER_VICTIMS or not trouble.search(messages := _messages(failure)):
        return False
    return bool(_COLLECTIVE.search(f"{messages}\n{_innermost(failure.traceback)}"))


def _messages(failure: Failure) -> str:
    return "\n".join([str(failure), *re.findall(r"^\S.*", failure.traceback, re.M)])


def _innermost(stack: str) -> str:
    """Return the last frame of the first thread, where a waiting rank waits."""
    return stack.split("\nThread ")[0].rpartition('  File "')[2]


def judge(ranks: Sequence[Evidence], deadline: Deadline | None = None) -> Verdict | None:
    """Return the verdict on ranks listed in the order their ends were heard of; None if all went well."""
    failures = {each.rank: failure for each in ranks if (failure := failure_of(each))}
    errors: dict[int | None, PackedError] = {each.rank: each.error for each in ranks if each.error}
    stopped = [each for each in ranks if (f := failures.get(each.rank)) and f.kind is FailureKind.STOPPED]
    failed = [each for each in ranks if each.rank in failures and each not in stopped]

    if deadline is not None:
        cause = _blame_deadline(ranks, stopped, failures, deadline)
    elif not failures:
        return None
    elif culprits := [each for each in failed if len(ranks) == 1 or not is_victim(failures[each.rank])]:
        cause = _earliest(culprits, failures)
    elif failed and (handlers := _handlers(stopped, failures)):
        cause = handlers[0][0]
        errors.update(handlers)
    elif (waits := [f for each in failed if timed_out_waiting(f := failures[each.rank])]) and (
        hung := _hung(stopped, waits)
    ):
        cause = hung[0].rank
        for each in hung:
            message = "still running while other ranks timed out waiting for it"
            failures[each.rank] = _blamed(failures[each.rank], FailureKind.STALLED, message, suspect=True)
    else:
        cause = _earliest(failed or stopped, failures)
        failures[cause] = replace(failures[cause], suspect=len(ranks) > 1)

    rest = sorted(failures.keys() - {cause}, key=lambda r: (failures[r].kind is FailureKind.STOPPED, r))
    return Verdict(tuple(failures[rank] for rank in (cause, *rest)), errors)


def _blamed(failure: Failure, kind: FailureKind, message: str, suspect: bool) -> Failure:
    # How we ended the process is not how it failed.
    return replace(failure, kind=kind, message=message, suspect=suspect, exit_code=None, signal=None)


def _earliest(candidates: list[Evidence], failures: dict[int, Failure]) -> int:
    """Clocks order the ranks of one host. Between hosts there is only the order of hearing, a guess."""
    neighbours = [each for each in candidates if each.host == candidates[0].host]
    first = neighbours[0]
    if all(each.exited.clock is not None for each in neighbours):
        first = min(neighbours, key=lambda each: (each.exited.clock, each.rank))
    cause = failures[first.rank]
    if any(each.host != first.host and str(failures[each.rank]) != str(cause) for each in candidates):
        failures[first.rank] = replace(cause, suspect=True)
    return first.rank


def _handlers(stopped: list[Evidence], failures: dict[int, Failure]) -> list[tuple[int, PackedError]]:
    """Return the ranks that were handling an error of their own, and make it their failure."""
    found = []
    for each in sorted(stopped, key=lambda each: (each.handling is None, each.rank)):
        if (error := each.handling or _printed_error(each)) is not None:
            blamed = _blamed(failures[each.rank], FailureKind.RAISED, "", suspect=True)
            if not is_victim(failure := with_error(blamed, error)):
                failures[each.rank] = replace(failure, type_name=failure.type_name or None)
                found.append((each.rank, error))
    return found


def _printed_error(program: Evidence) -> PackedError | None:
    """A program that reports a grave error and then cleans up has no exception in hand any more."""
    hint = program.hint
    if (
        hint is None
        or hint.weight < Weight.TRACEBACK
        or _CAUSED_BY_US.search(f"{hint.type_name} {hint.message}")
    ):
        return None
    return PackedError.of_text(hint.type_name or "", hint.message, hint.traceback)


def _hung(stopped: list[Evidence], waits: Sequence[Failure] = ()) -> list[Evidence]:
    """Return the ranks that were not waiting with the others, those in the rarest place first."""
    places = {each.rank: _innermost(each.stack) for each in stopped}
    crowd = Counter(places.values())
    unharmed = [
        each
        for each in stopped
        if not (each.handling and is_victim(with_error(Failure(FailureKind.RAISED, ""), each.handling)))
    ]
    hung = [each for each in unharmed if not _COLLECTIVE.search(places[each.rank])]
    if waits and not hung:  # then perhaps one is in another collective than those that gave up
        frames = {each.rank: set(_FRAME.findall(each.stack.split("\nThread ")[0])) for each in unharmed}
        waited_in = [set(_FRAME.findall(wait.traceback)) for wait in waits]
        hung = [each for each in unharmed if not any(frames[each.rank] <= there for there in waited_in)]
    return sorted(hung, key=lambda each: (crowd[places[each.rank]], each.rank))


def _blame_deadline(
    ranks: Sequence[Evidence], stopped: list[Evidence], failures: dict[int, Failure], deadline: Deadline
) -> int:
    """The deadline is the cause. It falls on the ranks that it found running."""
    if lost := [rank for rank, failure in failures.items() if failure.kind is FailureKind.LOST]:
        failure = failures[lost[0]]
        failures[lost[0]] = replace(failure, message=f"{deadline.message}, and then {failure.message}")
        return lost[0]
    late = stopped or [max(ranks, key=lambda each: each.exited.seconds)]
    likely = _hung(late) or sorted(late, key=lambda each: each.rank)
    cause = next((each for each in likely if each.handling), likely[0]).rank
    for each in late:
        failure = failures.get(each.rank) or Failure(deadline.kind, "", each.rank, each.host)
        stack = each.stack + (f"It was handling:\n{each.handling.text}" if each.handling else "")
        suspect = each.rank == cause and len(late) > 1
        failures[each.rank] = replace(_blamed(failure, *deadline, suspect), type_name=None, traceback=stack)
    return cause
