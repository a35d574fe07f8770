"""Finding `MPI_Abort` in what a PMIx client sends to its server.

Nothing else shows an abort with code 0: the rank exits as if all were well, and launchers report it in words
that differ, or not at all. Only the framing is read, which PMIx keeps the same so that its versions can talk
to each other. A stream that is not understood shows no abort, and is passed on all the same.
"""

import struct

GREETING = b"\xff"
"""How a PMIx client's first message starts. It has no index yet, and says -1."""

_HEADER_BYTES = 16
# The length of the body. The greeting has it in the host's byte order.
_GREETING_LENGTH, _LENGTH = struct.Struct("=8xI"), struct.Struct("!8xI")
# One command, which is number 1, and then one status. Before PMIx 4, integers had a fixed width.
_ABORT = b"\x02\x01\x02"
_FIXED_WIDTH_ABORT = b"\0\0\0\x01\x01\0\0\0\x01"
_FIXED_WIDTH_STATUS = struct.Struct("!i")
_BODY_BYTES_READ = len(_FIXED_WIDTH_ABORT) + _FIXED_WIDTH_STATUS.size


class AbortFinder:
    def __init__(self) -> None:
        self._length = _GREETING_LENGTH
        self._unread = b""
        self._to_skip = 0  # of the message whose start has been read

    def feed(self, data: bytes) -> int | None:
        """Take the client's next bytes, and return the code if they hold an abort."""
        unread, at, code = self._unread + data, self._to_skip, None
        while len(unread) >= at + _HEADER_BYTES:
            (length,) = self._length.unpack_from(unread, at)
            body, wanted = at + _HEADER_BYTES, min(length, _BODY_BYTES_READ)
            if len(unread) < body + wanted:
                break
            if self._length is _LENGTH and code is None:
                code = _abort_code(unread[body : body + wanted])
            self._length, at = _LENGTH, body + length
        self._unread, self._to_skip = unread[at:], max(0, at - len(unread))
        return code


def _abort_code(body: bytes) -> int | None:
    if body.startswith(_FIXED_WIDTH_ABORT) and len(body) == _BODY_BYTES_READ:
        return int(_FIXED_WIDTH_STATUS.unpack_from(body, len(_FIXED_WIDTH_ABORT))[0])
    if not body.startswith(_ABORT):
        return None
    # Seven bits in each byte, the lowest first. The lowest bit of all is the sign.
    number = 0
    for place, byte in enumerate(body[len(_ABORT) :]):
        number |= (byte & 0x7F) << 7 * place
        if not byte & 0x80:
            break
    return ~(number >> 1) if number & 1 else number >> 1
