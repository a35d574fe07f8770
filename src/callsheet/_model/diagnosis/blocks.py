"""Cutting a stream into blocks of whole lines, at places that depend on its bytes alone.

Whatever reads the blocks therefore gives the same result however the stream arrived. It can also search many
lines in one call, even if the program writes a few bytes at a time.
"""

import re
from collections.abc import Iterator

_COLOUR = rb"\x1b\[[0-9;?]*[A-Za-z]"
_RANK_LABEL = rb"\[rank\d+\]: ?"  # torch puts this before each line of a traceback


class BlockSplitter:
    """Gives blocks without colours, in which each line ends in LF. A line over `limit` bytes is cut."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._waiting = bytearray()
        self._after_cr = False

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yield the blocks that these bytes complete."""
        waiting = self._waiting
        waiting += data
        reach = self._limit + 1  # the longest line, and its ending
        while len(waiting) >= reach:
            last_lf = waiting.rfind(b"\n", 0, reach)
            last_ending = max(last_lf, waiting.rfind(b"\r", last_lf + 1, reach))
            yield self._take(last_ending + 1 or self._limit)

    def flush(self) -> bytes:
        """Return the last block, which may be empty."""
        return self._take(len(self._waiting))

    def _take(self, size: int) -> bytes:
        block = bytes(self._waiting[:size])
        del self._waiting[:size]
        if self._after_cr:
            block = block.removeprefix(b"\n")
        self._after_cr = block.endswith(b"\r")
        if b"\r" in block:
            block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if b"\x1b" in block:
            block = re.sub(_COLOUR, b"", block)
        if b"[" in block and b"k" in block:  # single bytes are found many times faster than a word
            block = re.sub(_RANK_LABEL, b"", block)
        return block if not block or block.endswith(b"\n") else block + b"\n"
