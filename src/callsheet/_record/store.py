"""Writing to a record's files.

SQLite gives up the GIL for each statement and each row that it returns, and beside a busy event loop it
takes milliseconds to get it back. So a statement here writes many rows, and a query returns one.
"""

import json
import math
import os
import socket
import sqlite3
import sys
import time
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from importlib import metadata, resources
from io import BufferedReader, FileIO
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

from callsheet._model.settings import MIB
from callsheet._record import folder as files
from callsheet._record.folder import RecordError, explained, storable

Row = tuple[Any, ...]
NULL = math.nan
"""SQLite stores this as NULL, and Python binds it many times faster than None."""
_STATEMENT_ROWS = (1, 4, 16, 64, 128, 256, 384, 512, 768, 1024)
"""Few sizes, so that their statements stay compiled. The last row is repeated to fill one."""

_STORED = ", ".join(
    f"{{0}}.{column}"
    for column in ("code", "arguments", "options", "inputs", "code_table", "variables", "libraries")
)
_EARLIER = f"""
SELECT json_group_array(json_array(
    key, started IS NOT NULL, tasks.run, tasks.id, state, position, size, crc32,
    {_STORED.format("results")}, {_STORED.format("adopted")}))
FROM tasks LEFT JOIN results ON (results.run, results.task) = (tasks.run, tasks.id)
    LEFT JOIN adopted ON (adopted.run, adopted.task) = (tasks.run, tasks.id)
WHERE key IN (SELECT value FROM json_each(?)) AND tasks.run < ? AND reused_from IS NULL
"""
_FORMAT_1_VALUES = """
SELECT 1 FROM results LEFT JOIN adopted USING (run, task)
WHERE results.variables IS NULL AND adopted.task IS NULL LIMIT 1
"""
_MIGRATIONS = {1: "schema.sql", 2: "format-2.sql"}
_TABLES_KEPT = 256


class Stored(NamedTuple):
    """A fingerprint as a record has it."""

    code: str
    arguments: str
    options: str
    inputs: str
    code_table: str
    variables: str
    libraries: str


class Earlier(NamedTuple):
    """What became of a key in an earlier run."""

    run: int
    task: int
    state: str
    place: tuple[Any, ...]
    """The value's position, size and checksum."""
    stored: Stored | None
    format_1: tuple[str, ...] | None
    """Its fingerprint, if that format wrote it. With neither, there is no stored value."""


class Store:
    """One run's exclusive access to a record, which it creates if need be. For one thread at a time."""

    def __init__(self, folder: Path, timeout: float) -> None:
        self.folder = folder
        self._appending: dict[Path, FileIO] = {}
        self._reading: dict[int, BufferedReader] = {}
        self._tables: dict[str, dict[str, str]] = {}
        with explained(folder, "opened"), ExitStack() as stack:
            if folder.exists() and not folder.is_dir():
                raise RecordError(f"{folder} is a file, and a record needs a folder.")
            folder.mkdir(parents=True, exist_ok=True)
            self._database = database = files.connect(folder, "rwc", timeout)
            stack.callback(database.close)
            files.is_blank(folder, database)  # so that no lock file is left beside a stranger's database
            if (lock := files.take_lock(folder)) is None:
                cure = "Close that first, with `await rt.aclose()` if it is yours, or use another folder."
                raise RecordError(f"The record in {folder} is in use by {self._writer()}. {cure}")
            stack.callback(files.drop_lock, lock)
            self._prepare()
            self.run = self._begin_run()
            self.has_keys = bool(
                database.execute("SELECT 1 FROM tasks WHERE key NOT NULL LIMIT 1").fetchall()
            )
            self.has_format_1_values = self.has_keys and bool(database.execute(_FORMAT_1_VALUES).fetchall())
            self.output_ids = count(
                database.execute("SELECT ifnull(max(id), 0) + 1 FROM output").fetchall()[0][0]
            )
            self._open = stack.pop_all()

    def close(self) -> None:
        self._open.close()

    def append(self, path: Path, data: bytes | memoryview, sync: bool) -> int:
        """Add bytes to one of the run's files, and return where they start."""
        with explained(self.folder, "written"):
            if path not in self._appending:
                self._appending[path] = self._open.enter_context(FileIO(path, "a"))
            file, rest = self._appending[path], memoryview(data)
            start = file.seek(0, os.SEEK_END)
            try:
                while rest:
                    rest = rest[file.write(rest) :]
                if sync:  # before the database points at them, for other hosts to see
                    os.fdatasync(file)
            except OSError:
                file.truncate(start)  # on a full disk, the database has more need of the room
                raise
            return start

    def commit(self, tables: Mapping[str, Sequence[Row]], run: Mapping[str, object]) -> None:
        """Write rows, and columns of the run's own row: all of them or none."""
        database = self._database
        with explained(self.folder, "written"), database:
            database.execute("BEGIN IMMEDIATE")
            for table, rows in tables.items():
                if rows:
                    self._insert(table, rows)
            columns = ", ".join(f"{column} = ?" for column in run)
            database.execute(f"UPDATE runs SET {columns} WHERE id = ?", [*map(_safe, run.values()), self.run])

    def earlier(self, keys: Sequence[str]) -> dict[str, Earlier]:
        """Return the last time that each key ran, or else the last time that it was spawned."""
        with explained(self.folder, "read"):
            [(text,)] = self._database.execute(_EARLIER, (json.dumps(keys, ensure_ascii=False), self.run))
        return {row[0]: _earlier(row) for row in sorted(json.loads(text), key=lambda row: row[1:4])}

    def table(self, digest: str) -> dict[str, str]:
        """Return a part of a fingerprint, by name."""
        if digest not in self._tables:
            if len(self._tables) >= _TABLES_KEPT:
                self._tables.clear()
            with explained(self.folder, "read"):
                rows = self._database.execute(
                    "SELECT entries FROM parts WHERE digest = ?", (digest,)
                ).fetchall()
            if digest and not rows:
                raise files.damaged(self.folder, "part of a fingerprint is missing")
            self._tables[digest] = json.loads(rows[0][0]) if rows else {}
        return self._tables[digest]

    def value(self, run: int, position: int, size: int) -> bytes:
        if run not in self._reading:
            file = FileIO(files.values_file(self.folder, run))
            self._reading[run] = self._open.enter_context(BufferedReader(file, MIB))
        self._reading[run].seek(position)
        return self._reading[run].read(size)

    def _insert(self, table: str, rows: Sequence[Row]) -> None:
        width, parameters = len(rows[0]), self._database.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER)
        sizes = [size for size in _STATEMENT_ROWS if size * width <= parameters]
        for start in range(0, len(rows), sizes[-1]):
            chunk = rows[start : start + sizes[-1]]
            size = sizes[bisect_left(sizes, len(chunk))]
            cells = [*chain.from_iterable(chunk), *chunk[-1] * (size - len(chunk))]
            try:
                self._database.execute(_insertion(table, width, size), cells)
            except UnicodeEncodeError:
                self._database.execute(_insertion(table, width, size), list(map(_safe, cells)))

    def _prepare(self) -> None:
        database = self._database
        is_blank = files.is_blank(self.folder, database)
        if not is_blank and (finding := database.execute("PRAGMA quick_check(1)").fetchall()[0][0]) != "ok":
            raise files.damaged(self.folder, finding)
        [(version,)] = database.execute("PRAGMA user_version").fetchall()
        if version < files.FORMAT:
            names = [name for number, name in _MIGRATIONS.items() if number > version]
            steps = "\n".join(
                resources.files(__package__).joinpath(name).read_text("utf-8") for name in names
            )
            database.executescript(
                f"BEGIN IMMEDIATE; {steps}; PRAGMA application_id = {files.APPLICATION_ID}; "
                f"PRAGMA user_version = {files.FORMAT}; COMMIT"
            )

    def _begin_run(self) -> int:
        now, version = time.time(), metadata.version("callsheet")
        row = now, now, socket.gethostname(), os.getpid(), json.dumps(sys.argv), os.getcwd(), version
        cursor = self._database.execute(
            "INSERT INTO runs (started, seen, host, pid, argv, cwd, callsheet, hosts) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, '{}')",
            list(map(_safe, row)),
        )
        assert cursor.lastrowid is not None
        return cursor.lastrowid

    def _writer(self) -> str:
        if not files.is_blank(self.folder, self._database):
            last = "SELECT pid, host, ended FROM runs ORDER BY id DESC LIMIT 1"
            for pid, host, ended in self._database.execute(last).fetchall():
                if ended is None:
                    return f"another runtime, in process {pid} on {host}"
        return "another runtime"


def _earlier(row: list[Any]) -> Earlier:
    own, adopted = Stored(*row[8:15]), Stored(*row[15:])
    is_format_1 = own.code is not None and own.variables is None
    stored = adopted if is_format_1 else own
    return Earlier(
        row[2],
        row[3],
        row[4],
        tuple(row[5:8]),
        stored if stored.code is not None else None,
        own[:4] if is_format_1 else None,
    )


@cache
def _insertion(table: str, width: int, size: int) -> str:
    return f"INSERT OR REPLACE INTO {table} VALUES " + ",".join([f"({','.join('?' * width)})"] * size)


def _safe(cell: object) -> object:
    return storable(cell) if isinstance(cell, str) else cell
