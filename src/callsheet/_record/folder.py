"""The files of a record, and what writers and readers both need to know of them.

A record is a folder with one database, one lock, and for each run a file of output and a file of values.
Those two only grow, and the database says which of their bytes belong to which task.

**How they stay consistent.** There is one writer at a time, which holds the lock. It appends bytes first, and
then commits the rows that point at them in one transaction. A writer that is killed can therefore leave bytes
that no row points at, which are never read, and half a transaction, which SQLite undoes. If bytes are lost
all the same, as with a host's power, a value fails its checksum and output is marked as missing.

The database stays in SQLite's default rollback mode, with full syncing. Its faster WAL mode needs memory
that all users of the file share, which a batch job and a login node do not have.
"""

import errno
import fcntl
import os
import sqlite3
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from callsheet.backends.system.linux import F_OFD_GETLK, F_OFD_SETLK

FORMAT = 2
APPLICATION_ID = int.from_bytes(b"call")
DATABASE = "record.sqlite"
LOCK = "record.lock"

_FLOCK = struct.Struct("hhqqi0q")  # C's `struct flock`: type, whence, start, length and pid


class RecordError(RuntimeError):
    """A record cannot be used. The message is one line."""


def output_file(folder: Path, run: int) -> Path:
    return folder / f"output-{run:d}.log"


def values_file(folder: Path, run: int) -> Path:
    return folder / f"values-{run:d}.bin"


def is_part_of(folder: Path, path: Path) -> bool:
    """Whether writing to a resolved path could harm the record."""
    if path.parent != folder.resolve():
        return False
    # The prefix also covers SQLite's journal beside the database.
    return path.name.startswith((DATABASE, LOCK)) or path.match("output-*.log") or path.match("values-*.bin")


def storable(text: str) -> str:
    """Escape what UTF-8 cannot hold, such as the stray bytes of a file name."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def connect(folder: Path, mode: str, timeout: float) -> sqlite3.Connection:
    """Open the database. Transactions are explicit, and another thread may take the connection over."""
    uri = f"{(folder / DATABASE).absolute().as_uri()}?mode={mode}"
    return sqlite3.connect(uri, timeout=timeout, isolation_level=None, check_same_thread=False, uri=True)


def is_blank(folder: Path, database: sqlite3.Connection) -> bool:
    """Return whether nothing has been written yet, and refuse what is not a record that we can read."""
    application, version, tables = database.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if (application, version, tables) == (0, 0, 0):
        # Other files show that it once had rows. A new first run would append to what the old one wrote.
        if output_file(folder, 1).exists() or values_file(folder, 1).exists():
            raise damaged(folder, f"{DATABASE} is empty")
        return True
    if application != APPLICATION_ID:
        raise RecordError(f"{folder / DATABASE} is another program's database, not a callsheet record.")
    if version > FORMAT:
        raise RecordError(
            f"The record in {folder} has format {version}, and this callsheet knows formats up to {FORMAT}. "
            "Use a newer callsheet."
        )
    return False


def damaged(folder: Path, how: object) -> RecordError:
    return RecordError(f"The record in {folder} is damaged ({' '.join(str(how).split())}).")


@contextmanager
def explained(folder: Path, verb: str) -> Iterator[None]:
    """Turn the errors of SQLite and of the file system into one line that names the record."""
    try:
        yield
    except OSError as error:
        raise RecordError(f"The record in {folder} cannot be {verb}: {error.strerror or error}.") from None
    except sqlite3.Error as error:
        name = getattr(error, "sqlite_errorname", "SQLITE_CORRUPT")  # absent for text that is not UTF-8
        if name == "SQLITE_NOTADB":
            raise RecordError(f"{folder / DATABASE} is damaged, or is not a callsheet record.") from None
        # Our statements are fixed, so a plain error means that a table or a column is missing.
        if name.startswith("SQLITE_CORRUPT") or name == "SQLITE_ERROR":
            raise damaged(folder, error) from None
        message = f"The record in {folder} cannot be {verb}: {error}."
        if name == "SQLITE_READONLY_ROLLBACK":  # a killed writer's half-made write has to be undone first
            message += " Read a copy of the folder that you may write to."
        raise RecordError(message) from None


# The lock is of the kind that belongs to an open file: it can be tested without being taken, it tells two
# runtimes in one process apart, and the kernel drops it when its holder dies.


def _whole_file(kind: int) -> bytes:
    return _FLOCK.pack(kind, os.SEEK_SET, 0, 0, 0)


def take_lock(folder: Path) -> int | None:
    """Become the folder's one writer, and return the lock's descriptor; None if there is a writer."""
    fd = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.fcntl(fd, F_OFD_SETLK, _whole_file(fcntl.F_WRLCK))
    except OSError as error:
        os.close(fd)
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return None
        raise RecordError(
            f"The record in {folder} cannot be locked ({error.strerror}). Use a file system that has locks."
        ) from None
    return fd


def drop_lock(fd: int) -> None:
    # Closing is not enough, since a forked child of the application has the same open file.
    fcntl.fcntl(fd, F_OFD_SETLK, _whole_file(fcntl.F_UNLCK))
    os.close(fd)


def has_writer(folder: Path) -> bool:
    try:
        with open(folder / LOCK, "rb") as file:
            answer = fcntl.fcntl(file, F_OFD_GETLK, _whole_file(fcntl.F_RDLCK))
    except FileNotFoundError:
        return False
    conflicting_lock, *_ = _FLOCK.unpack(answer)
    return bool(conflicting_lock != fcntl.F_UNLCK)
