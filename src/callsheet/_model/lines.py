"""Cutting a byte stream into lines, the same way however it is chunked."""

from typing import NamedTuple

from callsheet._model.facts import StreamName


class Line(NamedTuple):
    """A line of output, without its ending."""

    rank: int
    host: str
    stream: StreamName
    time: float
    text: str


def decode(data: bytes | bytearray) -> str:
    return data.decode("utf-8", "replace")


class LineSplitter:
    """Ends a line at LF, CRLF or a progress bar's CR, and cuts one that is longer than `limit` bytes."""

    __slots__ = ("_after_cr", "_partial", "limit")

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._partial = b""
        self._after_cr = False

    def feed(self, data: bytes) -> list[str]:
        if not data:
            return []
        lines: list[bytes] = []
        for piece in data.splitlines(keepends=True):
            after_cr, self._after_cr = self._after_cr, False
            if piece == b"\n" and after_cr:
                continue
            text = piece.rstrip(b"\r\n")
            ending = piece[len(text) :]
            rest = self._cut(self._partial + text, lines)
            self._partial = b"" if ending else rest
            # A bar starts with CR, which is not an empty line; but CRLF is one.
            if ending and (rest or ending != b"\r"):
                lines.append(rest)
                self._after_cr = ending == b"\r"
        return list(map(decode, lines))

    def flush(self) -> list[str]:
        """Return the last line, if it had no ending."""
        partial, self._partial = self._partial, b""
        return [decode(partial)] if partial else []

    def _cut(self, text: bytes, lines: list[bytes]) -> bytes:
        start = 0
        while len(text) - start > self.limit:
            end = start + self.limit
            # Step back to where a UTF-8 character starts.
            starts = (at for at in range(end, max(start, end - 4), -1) if text[at] & 0xC0 != 0x80)
            end = next(starts, end)
            lines.append(text[start:end])
            start = end
        return text[start:]
