"""Running a batch: checking its rows, feeding them to a runtime, and saying how it went."""

import asyncio
import errno
import os
import queue
import shlex
import signal
import sys
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing, closing
from pathlib import Path
from typing import Any, NamedTuple

import click

from callsheet._cli.batch import commands
from callsheet._cli.batch.commands import Counts, Lines, Row, Rows
from callsheet._cli.batch.printing import Printer, Tally
from callsheet._cli.batch.reading import open_text
from callsheet._cli.harmless import harmless, one_line
from callsheet._cli.statuses import BY_SIGNAL, RETRIED, STOPPING
from callsheet._engine.loops import finished
from callsheet._model.options import Retry
from callsheet._model.settings import MIB, Settings
from callsheet._model.tasks import Command
from callsheet._runtime.runtime import Runtime
from callsheet.backends.system.threads import in_thread
from callsheet.statemachine.lifecycle import State

_ROWS_READ_AHEAD = 1024
_OUTPUT_BYTES = 4 * MIB  # for failures' messages; `Printer` keeps its own copy of all the output


class Request(NamedTuple):
    words: tuple[str, ...]
    table: str | None
    encoding: str | None
    jobs: int | None
    record: Path | None
    dry_run: bool
    halt: bool
    progress: bool
    grace: float
    pipefail: bool | None
    # The options of each task
    ranks: int | None
    mpi: bool
    cores: int
    gpus: int | None
    host: str | None
    env: dict[str, str]
    timeout: float | None
    stall_timeout: float | None
    retries: int
    version: str | None
    workdir: str | None
    stdout: str | None
    stderr: str | None
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def options(self) -> dict[str, Any]:
        """Return those that are the same for all rows. What is left out is not checked for each."""
        options = {
            name: getattr(self, name)
            for name in ("ranks", "gpus", "host", "timeout", "stall_timeout", "version")
        }
        options["cores"] = self.cores if self.cores > 1 else None
        options["mpi"] = self.mpi or None
        options["env"] = self.env or None
        options["retry"] = Retry(self.retries, on=RETRIED) if self.retries else None
        options["pipefail"] = (self.table is None and self.pipefail is not False) or None
        return {name: value for name, value in options.items() if value is not None}

    def paths(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in ("workdir", "stdout", "stderr", "inputs", "outputs")}
        return {name: value for name, value in given.items() if value not in (None, ())}


class _BatchRuntime(Runtime):
    _logs_unseen_failures = False
    _remembers_keys = False  # they are unique by construction, and there may be millions


class _Batch:
    """It is the source of the commands for `Runtime.each`."""

    def __init__(self, request: Request, rows: Iterable[Row], count: int | None) -> None:
        """`count` is None for lines from a pipe, which run as they come."""
        self._request = request
        self._rows = rows
        self._count = count
        self._tally = Tally()
        self._places: asyncio.Semaphore | None = None
        self._running: asyncio.Task[Any] | None = None
        self._stopped_by: int | None = None
        self._trouble = ""

    def __len__(self) -> int:
        return self._count or 0

    async def __aiter__(self) -> AsyncIterator[Command[Any]]:
        options = self._request.options()
        with closing(Counts()) as counts:
            async for row in self._next_rows():
                key = None if self._request.record is None else commands.key_for(row, counts)
                if self._places is not None:
                    await self._places.acquire()
                yield commands.command_for(row, options, key)

    async def run(self) -> int:
        self._running = asyncio.create_task(self._run())
        for number in STOPPING:
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, self._stop, number)
        await asyncio.wait([self._running])
        for line in self._tally.failures():
            _say(harmless(line))
        if not self._running.cancelled():
            self._running.result()
        return self._conclude()

    async def _run(self) -> None:
        request = self._request
        cores_each = request.cores * (request.ranks or 1)
        runtime = _BatchRuntime(
            cores=request.jobs and request.jobs * cores_each,
            grace=request.grace,
            record=request.record,
            progress=request.progress,
            settings=Settings(output_bytes=_OUTPUT_BYTES),
            observers=[Printer(self._on_unwritable), self._tally],
        )
        async with runtime:
            if request.halt:
                # A command that is queued could start before a failure is heard of. So none is queued.
                self._places = asyncio.Semaphore(_at_once(runtime, request))
            async with aclosing(runtime.each(self, ordered=False, handles=True)) as ended:
                async for handle in ended:
                    if self._places is not None:
                        if handle.state is not State.DONE:
                            self._trouble = "halted at the first failure"
                            return
                        self._places.release()

    async def _next_rows(self) -> AsyncIterator[Row]:
        if self._count is not None:
            for row in self._rows:
                yield row
            return
        # A pipe may stay silent for any time, so a thread waits for it.
        arrived: queue.Queue[Row | None] = queue.Queue(_ROWS_READ_AHEAD)
        reading = in_thread("batch", lambda: _pass_on(self._rows, arrived))
        while True:
            if arrived.empty():
                await finished(waiting := in_thread("batch", arrived.get))
                next_row = waiting.result()
            else:
                next_row = arrived.get()
            if next_row is None:
                break
            yield next_row
        await finished(reading)
        reading.result()

    def _stop(self, number: int) -> None:
        """The first cancellation gives the commands their grace, and a second takes it away."""
        self._stopped_by = self._stopped_by or number
        assert self._running is not None
        self._running.cancel()

    def _on_unwritable(self, what: str, error: OSError) -> None:
        if self._stopped_by is None:
            if error.errno != errno.EPIPE:  # else it is as after `| head`, and there is nothing to say
                self._trouble = f"{what} cannot be written: {error.strerror}"
            self._stop(signal.SIGPIPE)

    def _conclude(self) -> int:
        record, ended = self._request.record, self._tally.ended
        if record is not None and ended[State.FAILED]:
            _say(f"For more: callsheet why {one_line(shlex.quote(str(record)))}")
        if self._trouble:
            _say(f"callsheet: {self._trouble}")
            return 1
        if self._stopped_by is not None:
            if self._stopped_by != signal.SIGPIPE:
                _say(f"callsheet: stopped by {signal.Signals(self._stopped_by).name}")
            return BY_SIGNAL + self._stopped_by
        return 0 if ended[State.DONE] == ended.total() else 1


def run_batch(request: Request) -> int:
    name = request.words[0] if request.table is None else request.table
    # Left open: a thread may be waiting in it for a pipe's next line until the process exits.
    file = open_text(name, request.encoding, to_read_twice=request.table is not None)
    paths = request.paths()
    rows = (
        Lines(file, paths) if request.table is None else Rows(file, request.words, paths, bool(request.ranks))
    )
    count = _check(rows, request) if file.seekable() else None
    if request.dry_run:
        _show(rows, request)
        return 0
    try:
        return asyncio.run(_Batch(request, rows, count).run())
    except (ValueError, RuntimeError, TimeoutError) as error:  # a refusal, which names its cause and cure
        raise click.ClickException(one_line(str(error))) from None


def _check(rows: Iterable[Row], request: Request) -> int:
    """Read all the rows once, so that a bad one is refused before anything runs. Return their number."""
    count, shared, options = 0, None, request.options()
    with closing(Counts()) as counts:
        for row in rows:
            if not count or request.table is not None:  # lines differ only in their text, which is checked
                commands.command_for(row, options)
            if row.paths and shared is None and (shared := commands.shared_stream(row, counts)):
                _say(
                    f"callsheet: warning: line {row.line:,} and an earlier one both write their output to "
                    f"{one_line(shared)}, so only one's is kept. Give each a path of its own."
                )
            count += 1
    return count


def _show(rows: Iterable[Row], request: Request) -> None:
    for row in rows:
        text = row.text
        for option, sign in (("stdout", ">"), ("stderr", "2>")):
            text += f" {sign} {shlex.quote(row.paths[option])}" if option in row.paths else ""
        if "workdir" in row.paths:
            text = f"cd {shlex.quote(row.paths['workdir'])} && {text}"
        sys.stdout.buffer.write(os.fsencode(f"{text}\n"))
    sys.stdout.flush()
    if request.record is not None:
        _say(
            "callsheet: these are all the commands. A real run would skip those that the record has as done."
        )


def _at_once(runtime: Runtime, request: Request) -> int:
    """Return how many of the commands can run together."""
    hosts = [host for host in runtime._ready().engine.hosts if request.host in (None, host.name)]
    ranks = sum(
        min(host.cores // request.cores, len(host.gpus) // request.gpus if request.gpus else host.cores)
        for host in hosts
    )
    return max(1, ranks // (request.ranks or 1))


def _pass_on(rows: Iterable[Row], arrived: "queue.Queue[Row | None]") -> None:
    try:
        for row in rows:
            arrived.put(row)
    finally:
        arrived.put(None)


def _say(line: str) -> None:
    print(line, file=sys.stderr)
