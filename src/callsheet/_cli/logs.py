"""`callsheet logs`, and the end of a log for the other commands."""

import sys
import time
from collections import defaultdict

from callsheet._model.lines import LineSplitter
from callsheet._model.settings import KIB, Settings
from callsheet._record.folder import RecordError
from callsheet._record.reader import Record, Run, TaskRow

_FOLLOW_SECONDS = 0.2
_TAIL_BYTES = 16 * KIB
_TAIL_PIECES = 1000


class Labeller:
    """Turns several ranks' output into whole lines, each with its rank in front."""

    def __init__(self) -> None:
        limit = Settings().line_bytes
        self._splitters: dict[tuple[int, str], LineSplitter] = defaultdict(lambda: LineSplitter(limit))

    def feed(self, rank: int, stream: str, data: bytes) -> list[str]:
        """Empty `data` ends the stream."""
        splitter = self._splitters[rank, stream]
        return splitter.feed(data) if data else splitter.flush()

    def flush(self) -> list[tuple[int, str]]:
        return [(rank, line) for (rank, _), each in self._splitters.items() for line in each.flush()]


def labelled(rank: int, lines: list[str], label: str = "[rank {}] ") -> bytes:
    front = label.format(rank)
    return "".join(f"{front}{line}\n" for line in lines).encode()


def tail(record: Record, task: TaskRow, rank: int | None, count: int) -> list[str]:
    """Return the last attempt's last lines: one rank's, or else everyone's, labelled."""
    chunks, room = [], _TAIL_BYTES
    for piece in record.last_pieces(task, task.attempt, rank, _TAIL_PIECES):
        if piece.position is not None and piece.size > room:
            piece = piece._replace(position=piece.position + piece.size - room, size=room)
        chunks.append((piece.rank, piece.stream, record.read(task, piece)))
        if (room := room - len(chunks[-1][2])) <= 0:
            break
    labeller = Labeller()
    found = [(chunk[0], line) for chunk in reversed(chunks) for line in labeller.feed(*chunk)]
    found += labeller.flush()
    return [f"[rank {who}] {line}" if rank is None else line for who, line in found[-count:]]


class _Printer:
    """Prints one attempt's output: labelled if it is several ranks', or else byte for byte."""

    def __init__(self, record: Record, attempt: int, rank: int | None, stream: str | None) -> None:
        self._record, self._rank, self._stream = record, rank, stream
        self.attempt = attempt
        self._labeller = Labeller()
        self._last = 0

    def catch_up(self, task: TaskRow, final: bool) -> None:
        out = sys.stdout.buffer
        size = _size(self._record, task)
        if self._rank is not None and size and self._rank >= size:
            raise RecordError(f"{task.label!r} has no rank {self._rank}. Its last is rank {size - 1}.")
        for piece in self._record.pieces(task, self.attempt, self._last):
            self._last = piece.id
            if self._rank in (None, piece.rank) and self._stream in (None, piece.stream):
                data = self._record.read(task, piece)
                if size > 1 and self._rank is None:
                    data = labelled(piece.rank, self._labeller.feed(piece.rank, piece.stream, data))
                out.write(data)
        for rank, line in self._labeller.flush() if final else ():
            out.write(labelled(rank, [line]))
        out.flush()


def _size(record: Record, task: TaskRow) -> int:
    ranks = record.description(task).options.get("ranks", 1)
    return int(ranks) if isinstance(ranks, int) else sum(group["count"] for group in ranks)


def _refreshed(record: Record, task: TaskRow) -> tuple[Run, TaskRow]:
    run = record.run(task.run)
    return record.source(run, record.task(run, task.id) or task)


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
        retried = printer.attempt < task.attempt
        final = retried or not follow or task.state not in ("NEW", "RUNNING")
        printer.catch_up(task, final)
        if retried and attempt is None:
            printer = _Printer(record, printer.attempt + 1, rank, stream)
        elif final:
            return
        else:
            time.sleep(_FOLLOW_SECONDS)  # the writer may be on another host, which sends no notice
            _, task = _refreshed(record, task)
