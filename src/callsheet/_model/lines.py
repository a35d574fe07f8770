"""Cutting a byte stream into lines, the same way however it is chunked.

A pipe may break its bytes anywhere, even inside a character or between CR and LF. So a line is decoded only
once it is whole, and its length is bounded, since a program may never write a line ending at all.
"""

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
        """Return the lines that these bytes complete."""
        if not data:
            return []
        lines: list[bytes] = []
        for piece in data.splitlines(keepends=True):
            after_cr = self._after_cr
            self._after_cr = False
            if piece == b"\n" and after_cr:
                continue  # the second half of a CRLF, whose CR has already ended the line
            text = piece.rstrip(b"\r\n")
            ending = piece[len(text) :]
            rest = self._cut(self._partial + text, lines)
            self._partial = b"" if ending else rest
            # A progress bar starts with a CR, so a CR with nothing before it makes no empty line.
            if ending and (rest or ending != b"\r"):
                lines.append(rest)
                self._after_cr = ending == b"\r"
        return list(map(decode, lines))

    def flush(self) -> list[str]:
        """Return the last line, if it had no ending."""
        partial = self._partial
        self._partial = b""
        return [decode(partial)] if partial else []

    def _cut(self, text: bytes, lines: list[bytes]) -> bytes:
        """Move pieces of `text` to `lines` until it is within the limit, and return what is left."""
        start = 0
        while len(text) - start > self.limit:
            end = _character_start(text, start + self.limit, after=start)
            lines.append(text[start:end])
            start = end
        return text[start:]


def _character_start(text: bytes, position: int, after: int) -> int:
    """Step back to where the UTF-8 character at `position` starts. Stay there if that cannot be found."""
    longest_character = 4
    for candidate in range(position, max(after, position - longest_character), -1):
        is_continuation = text[candidate] & 0xC0 == 0x80
        if not is_continuation:
            return candidate
    return position
