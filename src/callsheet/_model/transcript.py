"""An attempt's output, bounded: the head and the tail of each stream, with the gap marked."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator
from heapq import merge

from callsheet._model.facts import StreamName
from callsheet._model.lines import Line, LineSplitter, decode
from callsheet._model.resources import Slot


def _gap(size: int) -> str:
    return f"[callsheet: {size:,} bytes of output left out]"


class _Stream:
    """Bytes addressed by their offset in everything that was written."""

    __slots__ = ("_ends", "_half", "_head", "_tail", "_times", "size")

    def __init__(self, limit: int) -> None:
        self._half = max(1, limit // 2)
        self._head = bytearray()
        self._tail = bytearray()
        self._ends = array("q")
        self._times = array("d")
        self.size = 0

    @property
    def _tail_start(self) -> int:
        return self.size - len(self._tail)

    def append(self, data: bytes, time: float) -> None:
        room = self._half - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        self.size += len(data)
        self._ends.append(self.size)
        self._times.append(time)
        if len(self._tail) > self._half:
            del self._tail[: -self._half]
            first = bisect_right(self._ends, len(self._head)) + 1
            last = bisect_right(self._ends, self._tail_start)
            if last - first > len(self._ends) // 2:  # rarely, so that appending stays cheap
                del self._ends[first:last], self._times[first:last]

    def text(self) -> str:
        if missing := self._tail_start - len(self._head):
            return f"{decode(self._head)}\n{_gap(missing)}\n{decode(self._tail)}"
        return decode(self._head + self._tail)

    def last(self, size: int) -> str:
        whole = self._tail_start == len(self._head)
        return decode(((self._head[-size:] if whole else b"") + self._tail[-size:])[-size:])

    def read(self, offset: int, most: int) -> tuple[float, int, bytes | None]:
        """Return the time, end and bytes of the piece at `offset`; the bytes are None for the gap."""
        mark = bisect_right(self._ends, offset)
        time, end = self._times[mark], min(self._ends[mark], offset + most)
        if offset < len(self._head):
            end = min(end, len(self._head))
            return time, end, bytes(self._head[offset:end])
        start = self._tail_start
        if offset < start:
            return time, start, None
        return time, end, bytes(self._tail[offset - start : end - start])


class Transcript:
    """All the streams of one attempt. Only the collector writes to it."""

    __slots__ = ("_limit", "slots", "streams")

    def __init__(self, slots: tuple[Slot, ...], limit: int) -> None:
        self.slots = slots
        self.streams: dict[tuple[int, StreamName], _Stream] = {}
        self._limit = limit // (2 * len(slots))

    def append(self, rank: int, stream: StreamName, data: bytes, time: float) -> None:
        if (rank, stream) not in self.streams:
            self.streams[rank, stream] = _Stream(self._limit)
        self.streams[rank, stream].append(data, time)

    def text(self, rank: int, stream: StreamName) -> str:
        return self.streams[rank, stream].text() if (rank, stream) in self.streams else ""

    def last(self, rank: int, stream: StreamName, size: int) -> str:
        return self.streams[rank, stream].last(size) if (rank, stream) in self.streams else ""


class Cursor:
    """A reader's place in a transcript. It holds no backlog: one that falls behind meets the gap."""

    def __init__(self, transcript: Transcript, line_bytes: int) -> None:
        self.transcript = transcript
        self._line_bytes = line_bytes
        self._offsets: dict[tuple[int, StreamName], int] = {}
        self._splitters: dict[tuple[int, StreamName], LineSplitter] = {}

    @property
    def behind(self) -> bool:
        return any(self._offsets.get(key, 0) < each.size for key, each in self.transcript.streams.items())

    def lines(self, final: bool) -> Iterator[Line]:
        """Yield what has been written so far, by time; with `final`, also lines that have no ending."""
        streams = [self._lines(key, stream, final) for key, stream in list(self.transcript.streams.items())]
        return merge(*streams, key=lambda line: line.time)

    def _lines(self, key: tuple[int, StreamName], stream: _Stream, final: bool) -> Iterator[Line]:
        rank, name = key
        host = self.transcript.slots[rank].host
        splitter = self._splitters.setdefault(key, LineSplitter(self._line_bytes))
        until = stream.size  # or a fast writer would keep the other streams from their turn
        while (offset := self._offsets.get(key, 0)) < until:
            time, self._offsets[key], data = stream.read(offset, self._line_bytes)
            gap = _gap(self._offsets[key] - offset)
            for text in [*splitter.flush(), gap] if data is None else splitter.feed(data):
                yield Line(rank, host, name, time, text)
        if final:
            for text in splitter.flush():
                yield Line(rank, host, name, stream.read(stream.size - 1, 1)[0], text)
