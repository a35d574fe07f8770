"""The contents of files, each hashed once for as long as its stamp stays the same.

Workers, hosts and runs share their digests through one file in the record's folder: a hash table of fixed
size, from a file's path and stamp to its digest. Whoever hashes a file holds a lock on its bucket, so a
thousand tasks that start on one large input read it once. The table only saves time. A host that cannot open
it, or an entry that has been pushed out, costs another reading and never a wrong result.

A stamp vouches for contents only once the file system's clock has moved on from it, since a second write
within the same tick would leave it unchanged. Until then the stamp is *unsettled*, and is not kept.
"""

import fcntl
import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from callsheet._model.files import Stamp
from callsheet.backends.node.worker.files.listing import stamp_of

TABLE = "digests.bin"

_KEY_BYTES = _DIGEST_BYTES = 16
_BUCKET_BYTES = 512  # one sector, so that a crash cannot pair a key with another's digest
_BUCKETS = 2**14
_REMEMBERED = 2**16
_NANOSECONDS = 10**9
# The kernel's clock for files ticks at least every 10 ms. Lustre counts whole seconds, and FAT pairs of them.
_FINE_TICK, _COARSE_TICK = 0.02, 2.0
_BYTES_A_SECOND = 500e6  # about what hashing does

_remembered: dict[tuple[str, Stamp], str] = {}


class TooMuchToHash(Exception):
    """The allowance of a `Digests` is spent."""


def seconds_to_settle(stamp: Stamp) -> float:
    tick = _FINE_TICK if stamp.changed % _NANOSECONDS else _COARSE_TICK
    return min(tick, max(0.0, tick - (time.time_ns() - stamp.changed) / _NANOSECONDS))


def stamp_text(stamp: Stamp) -> str:
    return ":".join(map(str, stamp))


class Digests:
    def __init__(self, record: str, allowance: int | None = None) -> None:
        """With an `allowance`, raise `TooMuchToHash` rather than read more bytes, or wait for another."""
        self._table = os.path.join(record, TABLE)
        self._allowance = allowance

    def version(self, path: str, stamp: Stamp) -> str:
        """Return a file's entry for `Seen.versions`.

        It has no digest if the file cannot be read or no longer has this stamp. Then only the stamp can
        show it to be unchanged.
        """
        if (digest := _remembered.get((path, stamp))) is not None:
            return f"{digest} {stamp_text(stamp)}"
        if unsettled := seconds_to_settle(stamp):
            if stamp.size / _BYTES_A_SECOND < unsettled:  # a second reading, in the next run, costs less
                return f"{self._hash(path, stamp)} "
            self._spend(stamp.size)
            time.sleep(unsettled)
        if digest := self._shared(path, stamp):
            if len(_remembered) >= _REMEMBERED:
                _remembered.clear()
            _remembered[path, stamp] = digest
        return f"{digest} {stamp_text(stamp)}"

    def _shared(self, path: str, stamp: Stamp) -> str:
        key = hashlib.blake2b(
            os.fsencode(f"{os.path.normpath(path)} {stamp}"), digest_size=_KEY_BYTES
        ).digest()
        position = int.from_bytes(key) % _BUCKETS * _BUCKET_BYTES
        with self._bucket(position) as (fd, bucket):
            entries = range(0, len(bucket), _KEY_BYTES + _DIGEST_BYTES)
            for at in (at + _KEY_BYTES for at in entries if bucket.startswith(key, at)):
                return bucket[at : at + _DIGEST_BYTES].hex()
            digest = self._hash(path, stamp)
            if digest and fd is not None:
                with suppress(OSError):  # as on a full disk; the file is then hashed again
                    os.pwrite(fd, (key + bytes.fromhex(digest) + bucket)[:_BUCKET_BYTES], position)
            return digest

    @contextmanager
    def _bucket(self, position: int) -> Iterator[tuple[int | None, bytes]]:
        """Lock a bucket, and give the table and the bucket's bytes. Without a table, give None."""
        try:
            fd = os.open(self._table, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError:  # this host does not see the record
            yield None, b""
            return
        try:
            try:
                patience = 0 if self._allowance is None else fcntl.LOCK_NB
                fcntl.lockf(fd, fcntl.LOCK_EX | patience, _BUCKET_BYTES, position)
                locked: tuple[int | None, bytes] = fd, os.pread(fd, _BUCKET_BYTES, position)
            except (BlockingIOError, PermissionError):  # POSIX allows either for a lock that is held
                raise TooMuchToHash from None
            except OSError:  # this host has mounted it without locks
                locked = None, b""
            yield locked
        finally:
            os.close(fd)

    def _hash(self, path: str, stamp: Stamp) -> str:
        self._spend(stamp.size)
        try:
            # Not blocking, in case a named pipe has taken the file's place.
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
                if stamp_of(os.fstat(file.fileno())) != stamp:
                    return ""
                digest = hashlib.file_digest(file, "sha256").digest()[:_DIGEST_BYTES]
                return digest.hex() if stamp_of(os.fstat(file.fileno())) == stamp else ""
        except OSError:
            return ""

    def _spend(self, size: int) -> None:
        if self._allowance is not None:
            self._allowance -= size
            if self._allowance < 0:
                raise TooMuchToHash
