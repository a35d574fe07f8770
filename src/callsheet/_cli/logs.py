"""`callsheet logs`, and the end of a log for the other commands.

A record keeps output in the pieces in which it arrived, and those may break anywhere. One rank's pieces are
printed byte for byte, so that they can be piped on. Several ranks' are first made into whole lines, since
they would otherwise run into each other.
"""

import sys
import time
from collections import defaultdict

from callsheet._model.lines import LineSplitter
from callsheet._model.settings import KIB, Settings
from callsheet._record.folder import RecordError
from callsheet._record.reader import Record, TaskRow

_FOLLOW_SECONDS = 0.2
_TAIL_BYTES = 16 * KIB
_TAIL_PIECES = 1000


class Labeller:
    """Turns several ranks' output into whole lines, each with its rank in front."""

    def __init__(self) -> None:
        limit = Settings().line_bytes
        self._splitters: dict[tuple[int, str], LineSplitter] = defaultdict(lambda: LineSplitter(limit))

    def feed(self, rank: int, stream: str, data: bytes) -> list[str]:
        """Return the lines that `data` completes. Empty `data` ends the stream."""
        splitter = self._splitters[rank, stream]
        return splitter.feed(data) if data else splitter.flush()

    def flush(self) -> list[tuple[int, str]]:
        """End every stream, and return the lines that had no ending, each with its rank."""
        unfinished = []
        for (rank, _), splitter in self._splitters.items():
            unfinished += [(rank, line) for line in splitter.flush()]
        return unfinished


def labelled(rank: int, lines: list[str], label: str = "[rank {}] ") -> bytes:
    front = label.format(rank)
    return "".join(f"{front}{line}\n" for line in lines).encode()


def tail(record: Record, task: TaskRow, rank: int | None, count: int) -> list[str]:
    """Return the last attempt's last lines: one rank's, or else everyone's, labelled."""
    # Read backwards and only so far, since the whole log may be gigabytes.
    newest_first = []
    room = _TAIL_BYTES
    for piece in record.last_pieces(task, task.attempt, rank, _TAIL_PIECES):
        if piece.position is not None and piece.size > room:
            piece = piece._replace(position=piece.position + piece.size - room, size=room)
        data = record.read(task, piece)
        newest_first.append((piece, data))
        room -= len(data)
        if room <= 0:
            break

    labeller = Labeller()
    found = []
    for piece, data in reversed(newest_first):
        found += [(piece.rank, line) for line in labeller.feed(piece.rank, piece.stream, data)]
    found += labeller.flush()
    if rank is None:
        return [f"[rank {writer}] {line}" for writer, line in found[-count:]]
    return [line for _, line in found[-count:]]


class _Printer:
    """Prints one attempt's output: labelled if it is several ranks', or else byte for byte."""

    def __init__(self, record: Record, attempt: int, rank: int | None, stream: str | None) -> None:
        self._record = record
        self._rank = rank
        self._stream = stream
        self.attempt = attempt
        self._labeller = Labeller()
        self._last_piece = 0

    def catch_up(self, task: TaskRow, final: bool) -> None:
        """Print what has been added since the last call; with `final`, also lines that have no ending."""
        out = sys.stdout.buffer
        ranks = _rank_count(self._record, task)
        if self._rank is not None and ranks and self._rank >= ranks:
            raise RecordError(f"{task.label!r} has no rank {self._rank}. Its last is rank {ranks - 1}.")
        for piece in self._record.pieces(task, self.attempt, after=self._last_piece):
            self._last_piece = piece.id
            if self._rank in (None, piece.rank) and self._stream in (None, piece.stream):
                data = self._record.read(task, piece)
                if ranks > 1 and self._rank is None:
                    data = labelled(piece.rank, self._labeller.feed(piece.rank, piece.stream, data))
                out.write(data)
        if final:
            for rank, line in self._labeller.flush():
                out.write(labelled(rank, [line]))
        out.flush()


def _rank_count(record: Record, task: TaskRow) -> int:
    ranks = record.description(task).options.get("ranks", 1)
    return int(ranks) if isinstance(ranks, int) else sum(group["count"] for group in ranks)


def _refreshed(record: Record, task: TaskRow) -> TaskRow:
    """Read a task again. If it has been reused meanwhile, return the task that has its output."""
    run = record.run(task.run)
    _, source = record.source(run, record.task(run, task.id) or task)
    return source


def show_logs(
    record: Record,
    name: str,
    rank: int | None,
    stream: str | None,
    attempt: int | None,
    follow: bool,
    run: int | None,
) -> None:
    _, task = record.source(*record.find(name, run))
    if attempt is not None and attempt > task.attempt:
        raise RecordError(f"{task.label!r} has no attempt {attempt}. Its last is attempt {task.attempt}.")
    printer = _Printer(record, attempt or task.attempt, rank, stream)
    while True:
        # The state was read before the output is, so a task that has ended has nothing more to come.
        retried = printer.attempt < task.attempt
        final = retried or not follow or task.state not in ("NEW", "RUNNING")
        printer.catch_up(task, final)
        if retried and attempt is None:
            printer = _Printer(record, printer.attempt + 1, rank, stream)
        elif final:
            return
        else:
            time.sleep(_FOLLOW_SECONDS)  # the writer may be on another host, which sends no notice
            task = _refreshed(record, task)
