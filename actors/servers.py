"""What the end of a service that is a program means, where it differs from that of any other program."""

from collections.abc import Iterator
from dataclasses import replace

from callsheet._model.diagnosis.blame import Verdict
from callsheet._model.failures import Failure, FailureKind
from callsheet._model.requests import Launch
from callsheet._model.transcript import Transcript

_LINES_QUOTED = 10
_NO_DAEMON = "A server must stay in the foreground, and not become a daemon"
_ORDINARY_ENDS = (0, -15, 143)  # of a program that was sent SIGTERM


def never_ready(
    launch: Launch, verdict: Verdict | None, transcript: Transcript | None, tail_bytes: int
) -> Verdict | None:
    """A program that ends before it is ready has failed, and its output is the only guide to why."""
    if verdict is None:
        reason = f"It exited before it was ready. {_NO_DAEMON}"
        verdict = Verdict.of(Failure(FailureKind.EXITED, reason, 0, launch.slots[0].host, exit_code=0))
    elif verdict.failures[0].kind is not FailureKind.TIMEOUT:
        return verdict
    cause, *others = verdict.failures
    quoted = []
    for stream in ("stdout", "stderr"):
        text = transcript.last(cause.rank or 0, stream, tail_bytes) if transcript else ""
        if lines := text.strip().splitlines()[-_LINES_QUOTED:]:
            quoted += [f"Its {stream} ended with:", *(f"  {line}" for line in lines)]
    options = launch.job.options
    quoted += [
        f"Its output is in {path}." for path in dict.fromkeys([options.stdout, options.stderr]) if path
    ]
    message = "\n".join([f"{cause.message}.", *quoted]) if quoted else f"{cause.message}. It wrote nothing."
    return verdict._replace(failures=(replace(cause, message=message), *others))


def left_unasked(launch: Launch) -> Verdict:
    """Its exit code says that all is well, but those who depend on it would find nobody there."""
    reason = f"It exited without being asked to stop. {_NO_DAEMON}"
    return Verdict.of(Failure(FailureKind.EXITED, reason, 0, launch.slots[0].host, exit_code=0))


def unclean_stops(name: str, value: object) -> Iterator[str]:
    """Yield a warning for each rank that was asked to stop, and ended in some other way than is usual."""
    results = getattr(value, "value", value)  # it may come with its files
    for result in results if isinstance(results, list) else [results]:
        if (code := getattr(result, "exit_code", 0)) not in _ORDINARY_ENDS:
            how = f"exited with code {code}" if code > 0 else f"was ended by signal {-code}"
            yield f'Service "{name}" {how} after it was asked to stop, so it may have left work undone.'
