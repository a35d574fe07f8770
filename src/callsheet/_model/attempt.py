"""One try at a task, as its user sees it."""

from dataclasses import dataclass, field

from callsheet._model.facts import StreamName
from callsheet._model.failures import Failure
from callsheet._model.transcript import Transcript


@dataclass(frozen=True, slots=True)
class Attempt:
    """One try at a task. `hosts` is by rank; times are None for what has not happened."""

    number: int
    hosts: tuple[str, ...]
    started: float | None
    ended: float | None
    failures: tuple[Failure, ...]
    _transcript: Transcript | None = field(repr=False, compare=False)

    @property
    def failure(self) -> Failure | None:
        """The root cause."""
        return self.failures[0] if self.failures else None

    @property
    def stdout(self) -> str:
        """Every rank's standard output, in rank order."""
        return "".join(self.output(rank, "stdout") for rank in range(len(self.hosts) or 1))

    @property
    def stderr(self) -> str:
        """Every rank's standard error, in rank order."""
        return "".join(self.output(rank, "stderr") for rank in range(len(self.hosts) or 1))

    def output(self, rank: int = 0, stream: StreamName = "stdout") -> str:
        """Return what one rank wrote to one stream."""
        if stream not in ("stdout", "stderr"):
            raise ValueError(f"stream must be 'stdout' or 'stderr', not {stream!r}.")
        if self.hosts and rank not in range(len(self.hosts)):
            raise ValueError(f"There is no rank {rank!r}. The ranks are 0 to {len(self.hosts) - 1}.")
        return self._transcript.text(rank, stream) if self._transcript else ""
