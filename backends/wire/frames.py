"""Frames on a Unix socket: each is a length and a pickled list of messages.

A blob's descriptor travels just before its frame, on an empty frame of its own.
"""

import array
import io
import pickle
import socket
import struct
from collections import deque
from collections.abc import Callable
from typing import Any

from callsheet._pickling.picklers import PROTOCOL
from callsheet.backends.system.reactor import Reactor
from callsheet.backends.wire.payloads import Blob, NeedsDescriptor

_LENGTH = struct.Struct("<Q")
_EMPTY_FRAME = _LENGTH.pack(0)
_READ_BYTES = 256 * 1024
_ROOM_FOR_DESCRIPTOR = socket.CMSG_LEN(4)
_NO_WAIT = int(socket.MSG_DONTWAIT)
_NO_SIGPIPE = int(socket.MSG_NOSIGNAL)
_CLOSE_ON_EXEC = int(socket.MSG_CMSG_CLOEXEC)
_TRUNCATED = int(socket.MSG_CTRUNC)


class WireError(Exception):
    """The other side sent something that is not a frame."""


def frame(body: bytes) -> bytes:
    return _LENGTH.pack(len(body)) + body


class FrameSplitter:
    """Cuts bytes into the bodies of frames, the same way however they are chunked."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._partial = bytearray()
        self._needed = 0

    def feed(self, data: bytes | memoryview) -> list[bytes]:
        if self._partial:
            self._partial += data
            if len(self._partial) < self._needed:
                return []
            data, self._partial = memoryview(self._partial), bytearray()
        bodies = []
        start, size = 0, len(data)
        self._needed = _LENGTH.size
        while size - start >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(data, start)
            if length > self._limit:
                raise WireError(f"a frame of {length:,} bytes is over Settings.frame_bytes ({self._limit:,})")
            end = start + _LENGTH.size + length
            if end > size:
                self._needed += length
                break
            if length:
                bodies.append(bytes(data[start + _LENGTH.size : end]))
            start = end
        if start < size:
            self._partial += data[start:]
        return bodies


class _BlobPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, PROTOCOL)
        self.blobs: list[Blob] = []

    def persistent_id(self, obj: object) -> object:
        if not isinstance(obj, Blob):
            return None
        if obj.fd is not None:
            self.blobs.append(obj)
        return obj.fd is not None, obj.size, obj.spans


def encode(messages: list[Any]) -> list[bytes | Blob]:
    """Return what to send, in order."""
    try:
        return [frame(pickle.dumps(messages, PROTOCOL))]
    except NeedsDescriptor:
        file = io.BytesIO()
        pickler = _BlobPickler(file)
        pickler.dump(messages)
        return [*pickler.blobs, frame(file.getvalue())]


def send_piece(sock: socket.socket, piece: bytes | memoryview | Blob, flags: int = 0) -> int:
    if isinstance(piece, Blob):
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [piece.fd or 0]))
        sock.sendmsg([_EMPTY_FRAME], [rights], flags | _NO_SIGPIPE)
        return len(piece)
    return sock.send(piece, flags | _NO_SIGPIPE)


def send_blocking(sock: socket.socket, messages: list[Any]) -> None:
    try:
        body = pickle.dumps(messages, PROTOCOL)
    except NeedsDescriptor:
        *blobs, last = encode(messages)
        for blob in blobs:
            send_piece(sock, blob)
        sock.sendall(last, _NO_SIGPIPE)  # type: ignore[arg-type]
    else:
        sock.sendall(_LENGTH.pack(len(body)) + body, _NO_SIGPIPE)


class Receiver:
    def __init__(self, sock: socket.socket, frame_limit: int) -> None:
        self._sock = sock
        self._splitter = FrameSplitter(frame_limit)
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._descriptors: deque[Blob] = deque()
        self.drained = True
        """Whether the last read surely took all that there was."""

    def receive(self, flags: int = 0) -> list[Any]:
        """Read once and return the messages that this completed. Raises EOFError at the end."""
        try:
            size, extras, seen, _ = self._sock.recvmsg_into(
                [self._buffer], _ROOM_FOR_DESCRIPTOR, flags | _CLOSE_ON_EXEC
            )
        except ConnectionResetError as error:
            raise EOFError from error
        if not size:
            raise EOFError
        self.drained = size < _READ_BYTES
        if extras or seen & _TRUNCATED:
            fd = array.array("i", extras[0][2]) if extras else None
            self._descriptors.append(Blob(fd[0] if fd else None, 0, ()))
            self.drained = False
        messages = []
        for body in self._splitter.feed(self._buffer[:size]):
            try:
                messages += self._load_with_blobs(body)
            except Exception as error:
                raise WireError(f"a frame could not be read: {error!r}") from error
        return messages

    def _load_with_blobs(self, body: bytes) -> Any:
        if not self._descriptors:
            try:
                return pickle.loads(body)
            except pickle.UnpicklingError:
                pass  # it names a blob whose descriptor was lost on an earlier hop; try again below
        return _BlobUnpickler(body, self._descriptors).load()


class _BlobUnpickler(pickle.Unpickler):
    def __init__(self, body: bytes, descriptors: deque[Blob]) -> None:
        super().__init__(io.BytesIO(body))
        self._descriptors = descriptors

    def persistent_load(self, pid: Any) -> Blob:
        attached, size, spans = pid
        blob = self._descriptors.popleft() if attached else Blob(None, 0, ())
        blob.size, blob.spans = size, spans
        return blob


class Channel:
    """A socket in a reactor. Messages sent in one turn share a frame, and sending never blocks."""

    def __init__(
        self,
        reactor: Reactor,
        sock: socket.socket,
        frame_limit: int,
        on_messages: Callable[[list[Any]], None],
        on_closed: Callable[[WireError | None], None],
    ) -> None:
        self._reactor = reactor
        self._sock = sock
        self._receiver = Receiver(sock, frame_limit)
        self._on_messages = on_messages
        self._on_closed = on_closed
        self._batch: list[Any] = []
        self._batch_bytes = 0
        self._unsent: deque[bytes | memoryview | Blob] = deque()
        self._waiting_to_write = False
        self.open = True
        self.backlog = 0
        """Bytes that the other side has not taken yet."""
        self.on_caught_up: Callable[[], None] | None = None
        sock.setblocking(False)
        reactor.watch(sock.fileno(), self.read)

    def send(self, message: object, size: int = 0) -> None:
        """`size` is that of the message's payloads, so that large ones get a frame of their own."""
        if not self._batch:
            self._reactor.defer(self.flush)
        self._batch.append(message)
        self._batch_bytes += size
        if self._batch_bytes > _READ_BYTES:
            self.flush()

    def flush(self) -> None:
        batch, self._batch, self._batch_bytes = self._batch, [], 0
        if batch and self.open:
            for piece in encode(batch):
                self._unsent.append(piece)
                self.backlog += len(piece)
            if not self._waiting_to_write:
                self._write()

    def read(self) -> bool:
        """Read once, and return whether there may be more."""
        try:
            messages = self._receiver.receive(_NO_WAIT)
        except BlockingIOError:
            return False
        except (EOFError, WireError) as error:
            self.close()
            self._on_closed(error if isinstance(error, WireError) else None)
            return False
        self._on_messages(messages)
        return not self._receiver.drained

    def read_all(self) -> None:
        while self.open and self.read():
            pass

    def stop_sending(self) -> None:
        """Let the other side see the end, even if a fork of this process holds the socket too."""
        if self.open:
            self._sock.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        if self.open:
            self.open = False
            self._reactor.unwatch(self._sock.fileno())
            self._sock.close()
            self._unsent.clear()

    def _write(self) -> None:
        unsent = self._unsent
        while unsent:
            try:
                sent = send_piece(self._sock, unsent[0])
            except BlockingIOError:
                break
            except ConnectionError:
                unsent.clear()  # reading finds the end, after whatever the other side last said
                self.backlog = 0
                break
            self.backlog -= sent
            piece = unsent.popleft()
            if sent < len(piece) and not isinstance(piece, Blob):
                unsent.appendleft(memoryview(piece)[sent:])
        if self._waiting_to_write != bool(unsent):
            self._waiting_to_write = bool(unsent)
            self._reactor.watch(self._sock.fileno(), self.read, self._write if unsent else None)
            if not unsent and self.on_caught_up:
                self.on_caught_up()
