"""The recorder: an actor on a thread of its own, which gathers what tasks do and writes it in batches.

It has a thread because the disk may stall, and so it takes its mail from a thread-safe queue and not from an
anyio stream. Changes of state do not even go through that. The loop keeps the latest one of each attempt in a
dictionary, so a brief task's three changes cost one row.
"""

import itertools
import json
import logging
import queue
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from callsheet._engine.engine import Engine
from callsheet._model.facts import StreamName
from callsheet._model.files import Seen
from callsheet._model.requests import Job
from callsheet._model.resources import Host, Slot
from callsheet._model.settings import MIB
from callsheet._record import seen_files, stored
from callsheet._record.backlog import ValueBacklog
from callsheet._record.entries import Entry, Subject, options_json
from callsheet._record.fingerprint import format1
from callsheet._record.fingerprint.taking import Fingerprint, Table
from callsheet._record.folder import RecordError, output_file, values_file
from callsheet._record.judging import Judgement, judge, stored_form
from callsheet._record.resuming import Reason
from callsheet._record.seen_files import FilesRow
from callsheet._record.store import NULL, PLAIN_TASKS, RELATED_TASKS, Earlier, Row, Store, Stored
from callsheet.actors.actor import Actor
from callsheet.actors.view import TaskDetails
from callsheet.statemachine.lifecycle import TERMINAL, State

logger = logging.getLogger("callsheet")

_ROW_BYTES = 500  # roughly, for counting rows that wait towards the backlog
_PIECE_BYTES = MIB
_DESCRIPTIONS_KEPT = 4096
_STATE_NAMES = {state: state.value for state in State}
_RAN = (State.RUNNING,)
_TABLES = (
    "descriptions",
    PLAIN_TASKS,
    RELATED_TASKS,
    "dependencies",
    "attempts",
    "failures",
    "output",
    "parts",
    "results",
    "adopted",
    "changes",
    "files",
    "services",
    "events",
    "memory",
)


_snapshot = attrgetter(
    "job", "cache_entry", "timeline", "slots", "began", "finished", "usage", "verdict", "origin"
)


class Changed(NamedTuple):
    """`_latest` is no longer empty."""


class Depends(NamedTuple):
    task: int
    upstream: list[int]
    inputs: int


class Serves(NamedTuple):
    """A task is a service, or one has become ready. The fields are columns of `services`."""

    task: int
    concurrency: int
    attempt: int | None = None
    ready: float | None = None
    host: str | None = None
    port: int | None = None


class Outlived(NamedTuple):
    """A task is CANCELED because its parent's attempt has ended."""

    task: int


class Befell(NamedTuple):
    """The fields are columns of `events`."""

    time: float
    kind: str
    host: str | None
    detail: str


class Held(NamedTuple):
    """The fields are columns of `memory`."""

    task: int
    attempt: int
    host: str
    time: float
    bytes: int


class HostsGrew(NamedTuple):
    hosts: Sequence[Host]


class Signalled(NamedTuple):
    time: float
    name: str
    slurm_job: str | None


class Wrote(NamedTuple):
    task: int
    attempt: int
    rank: int
    stream: StreamName
    time: float
    size: int
    data: bytes | None
    """None if the backlog had no room for it."""


class Returned(NamedTuple):
    task: int
    fingerprint: Fingerprint
    pickled: bytes
    files: FilesRow | None


class FilesRenewed(NamedTuple):
    """The files of an earlier run's task are the same, but have other stamps."""

    earlier: Earlier
    files: FilesRow


class FilesChanged(NamedTuple):
    task: int
    names: Sequence[str]


class Consult(NamedTuple):
    task: int
    key: str
    fingerprint: Fingerprint
    format_1: format1.Fingerprint | None
    classes: Sequence[type]


class Close(NamedTuple):
    pass


class Answer(NamedTuple):
    """To `Consult`: a reason to run, or else the value. `earlier` is what it was judged by."""

    task: int
    judgement: Judgement
    earlier: Earlier | None = None
    value: object = None
    seen: tuple[Seen, ...] | None = ()
    """The files on which the value still depends. None if it was stored without a look at them."""


class Recorder(Actor):
    """A write that fails is tried again with the next batch. Tasks go on whatever becomes of the record."""

    def __init__(
        self, store: Store, hosts: Sequence[Host], engine: Engine, reply: Callable[[list[Answer]], None]
    ) -> None:
        self._store, self._settings, self._reply = store, engine.settings, reply
        self._now = engine.now
        self.backlog = ValueBacklog(engine)
        self._handlers = {}
        self._mailbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.tell = self._mailbox.put
        self.hurry = threading.Event()
        """Cuts short the wait for a batch to fill."""
        self.closed: Future[None] = Future()
        self.output_done = 0
        """Bytes of output that no longer wait in memory."""
        self._run: dict[str, object] = {}
        self.on_hosts_grew(HostsGrew(hosts))
        self._event_numbers = itertools.count(1)
        self._rows: dict[str, list[Row]] = {table: [] for table in _TABLES}
        self._latest: dict[object, tuple[Any, ...]] = {}
        self._output: dict[int, list[list[Wrote]]] = {}
        self._values: deque[Returned] = deque()
        self._outlived: set[int] = set()
        self._questions: list[Consult] = []
        self._descriptions: dict[object, int] = {}
        self._last_description = 0
        self._last_subject: tuple[Subject | None, str | None, int] = None, None, 0
        self._parts_written: set[str] = set()
        self._complaints: set[str] = set()
        self._closing = self._given_up = self._asleep = False
        self.thread = threading.Thread(target=self._serve, name="callsheet-recorder", daemon=True)
        self.thread.start()

    def post(self, task: TaskDetails) -> None:
        """From the loop: note a task as it is now, in place of what is still unwritten of this attempt."""
        job = task.job
        self._latest[job.id if job.attempt == 1 else (job.id, job.attempt)] = _snapshot(task)
        if self._asleep:
            self._asleep = False
            self.tell(Changed())

    def on_changed(self, message: Changed) -> None:
        pass  # it only wakes the thread, which reads the changes when a batch is due

    def on_depends(self, message: Depends) -> None:
        # Backwards, so that a task that is waited for twice counts as passing its value.
        upstream = reversed(list(enumerate(message.upstream)))
        run = self._store.run
        self._rows["dependencies"] += [(run, message.task, up, at < message.inputs) for at, up in upstream]

    def on_serves(self, message: Serves) -> None:
        self._rows["services"].append((self._store.run, *message))

    def on_outlived(self, message: Outlived) -> None:
        self._outlived.add(message.task)

    def on_hosts_grew(self, message: HostsGrew) -> None:
        self._run["hosts"] = json.dumps({host.name: host.cores for host in message.hosts})

    def on_befell(self, message: Befell) -> None:
        self._rows["events"].append((self._store.run, next(self._event_numbers), *message))

    def on_held(self, message: Held) -> None:
        self._rows["memory"].append((self._store.run, *message))

    def on_signalled(self, message: Signalled) -> None:
        detail = message.name
        if message.slurm_job is not None:  # now, since Slurm forgets a job minutes after its end
            from callsheet.backends.slurm.commands import fate_of

            detail += f", as {fate_of(message.slurm_job, self._settings.exit_timeout)}"
        self.on_befell(Befell(message.time, "signalled", None, detail))

    def on_wrote(self, message: Wrote) -> None:
        pieces = self._output.setdefault(message.task, [])
        if pieces and _continues(pieces[-1], message):
            pieces[-1].append(message)
        else:
            pieces.append([message])

    def on_returned(self, message: Returned) -> None:
        self._values.append(message)

    def on_files_renewed(self, message: FilesRenewed) -> None:
        self._keep_files(message.earlier.run, message.earlier.task, message.files)

    def on_files_changed(self, message: FilesChanged) -> None:
        self._rows["changes"].append((self._store.run, message.task, json.dumps(message.names)))

    def on_consult(self, message: Consult) -> None:
        self._questions.append(message)

    def on_close(self, message: Close) -> None:
        self._closing = True

    def _serve(self) -> None:
        due = 0.0
        last = False
        while not last:
            with self._surviving_bugs():
                self._wait(due)
                self._read_mail()
            if self._questions:
                questions, self._questions = self._questions, []
                self._reply(self._answer(questions))
            last = self._closing
            if last or time.monotonic() >= due:
                due = time.monotonic() + self._settings.record_interval
                with self._surviving_bugs():
                    self._flush(last)
        with self._surviving_bugs():
            self._store.close()
        self.closed.set_result(None)

    @contextmanager
    def _surviving_bugs(self) -> Iterator[None]:
        """Tasks wait for this thread's answers, so it must outlive its own mistakes."""
        try:
            yield
        except Exception as error:
            if not self._given_up:
                logger.exception("The recorder failed")
                self._give_up(f"The recorder failed: {error!r}.")

    def _wait(self, due: float) -> None:
        self._asleep = True  # before looking, so that `post` either is seen here or sees this
        if not (self._latest or self._output or self._values or self._questions or self._closing):
            with suppress(queue.Empty):  # then the batch says only that the run is alive
                self.receive(self._mailbox.get(timeout=self._settings.record_heartbeat))
        self._asleep = False
        if not (self._questions or self._closing):
            self.hurry.wait(due - time.monotonic())
        self.hurry.clear()

    def _read_mail(self) -> None:
        for _ in range(self._mailbox.qsize()):
            self.receive(self._mailbox.get())

    def _answer(self, questions: list[Consult]) -> list[Answer]:
        try:
            found = self._store.earlier([question.key for question in questions])
            return [self._look_up(question, found.get(question.key)) for question in questions]
        except Exception as error:
            self._complain(f"{error} Tasks that it has values for run again.")
            return [Answer(question.task, Judgement(Reason.UNREADABLE)) for question in questions]

    def _look_up(self, question: Consult, earlier: Earlier | None) -> Answer:
        if earlier is None:
            return Answer(question.task, Judgement(Reason.NEW))
        judgement = judge(earlier, question.fingerprint, question.format_1, self._store.table)
        if judgement.changed:
            self._rows["changes"].append((self._store.run, question.task, json.dumps(judgement.changed)))
        if judgement.reason:
            return Answer(question.task, judgement, earlier)
        position, size, checksum = earlier.place
        try:
            if zlib.crc32(data := self._store.value(earlier.run, position, size)) != checksum:
                raise ValueError(f"{values_file(self._store.folder, earlier.run)} is damaged")
            value = stored.loads(data, question.classes)
        except BaseException as error:  # unpickling runs the user's code, which may even exit
            why = f"{type(error).__name__}: {error}"
            self._complain(f'The stored value of "{question.key}" cannot be loaded ({why}).', "unreadable")
            return Answer(question.task, Judgement(Reason.UNREADABLE), earlier)
        if judgement.by_format_1:  # from now on, an edit to a helper is noticed
            self._rows["adopted"].append((earlier.run, earlier.task, *self._kept(question.fingerprint)))
        seen = None if judgement.by_format_1 else seen_files.loads(earlier.seen, self._store.table)
        return Answer(question.task, judgement, earlier, value, seen)

    def _kept(self, fingerprint: Fingerprint) -> Stored:
        """Return a fingerprint's row, and see to it that its parts are written."""
        for table in (fingerprint.code, fingerprint.variables, fingerprint.libraries):
            self._keep_part(table)
        return stored_form(fingerprint)

    def _keep_part(self, table: Table) -> None:
        if table.digest and table.digest not in self._parts_written:
            if len(self._parts_written) >= _DESCRIPTIONS_KEPT:
                self._parts_written.clear()
            self._parts_written.add(table.digest)
            self._rows["parts"].append((table.digest, table.text))

    def _keep_files(self, run: int, task: int, files: FilesRow) -> None:
        self._rows["files"].append((run, task, files.host, seen_files.dumps(files.seen, self._keep_part)))

    def _flush(self, last: bool) -> None:
        changes = list(map(self._latest.pop, list(self._latest)))
        self._read_mail()  # afterwards, so that no task is written as ended without its output and value
        pieces, values = [piece for each in self._output.values() for piece in each], self._values
        self._output, self._values = {}, deque()
        for batch in self.backlog.batches(values, lambda value: len(value.pickled)):
            if not self._given_up:
                self._keep_values(batch)
        if not self._given_up:
            self._keep_output(pieces)
            self._keep_changes(changes)
        self.output_done += sum(len(each.data or b"") for piece in pieces for each in piece)
        self._commit(last)

    def _commit(self, last: bool) -> None:
        now = self._now()
        try:
            self._store.commit(self._rows, self._run | {"seen": now, "ended": now if last else None})
        except RecordError as error:
            waiting = sum(map(len, self._rows.values())) * _ROW_BYTES
            if last or waiting > self._settings.record_backlog_bytes:
                self._give_up(str(error))
            else:
                self._complain(f"{error} The tasks go on, and the write will be tried again.")
        else:
            self._rows = {table: [] for table in _TABLES}

    def _give_up(self, why: str) -> None:
        self._given_up, self._rows = True, {table: [] for table in _TABLES}
        self._lose(f"{why} The rest of the run is missing from it.")

    def _lose(self, message: str) -> None:
        self._run["problem"] = message
        self._complain(message)

    def _complain(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self._complaints:
            self._complaints.add(topic or message)
            logger.error("%s", message)

    def _append(self, path: Path, parts: list[bytes], what: str, sync: bool = True) -> int | None:
        try:
            return self._store.append(path, b"".join(parts), sync) if parts else None
        except RecordError as error:
            self._lose(f"{error} Some tasks' {what} missing from it.")
            return None

    def _keep_values(self, values: list[Returned]) -> None:
        run = self._store.run
        position = self._append(
            values_file(self._store.folder, run), [v.pickled for v in values], "values are"
        )
        if position is not None:
            results, like = self._rows["results"], None
            for task, fingerprint, data, files in values:
                if files is not None:
                    self._keep_files(run, task, files)
                if fingerprint[:4] != like:  # the version and the tables, which a sweep's tasks share
                    like, (code, _, _, _, *tables) = fingerprint[:4], self._kept(fingerprint)
                place = position, len(data), zlib.crc32(data)
                results.append((run, task, code, *fingerprint[4:], *place, *tables))
                position += len(data)

    def _keep_output(self, pieces: list[list[Wrote]]) -> None:
        run, parts = self._store.run, [each.data for piece in pieces for each in piece if each.data]
        flooded = sum(map(len, parts)) > _PIECE_BYTES  # then waiting for the disk would fill the backlog
        position = self._append(output_file(self._store.folder, run), parts, "output is", not flooded)
        for piece in pieces:
            first, size = piece[0], sum(each.size for each in piece)
            kept = first.data is not None
            source = first.task, first.attempt, first.rank, first.stream
            self._rows["output"].append(
                (next(self._store.output_ids), run, *source, first.time, position if kept else None, size)
            )
            if not kept:
                self._lose("Output came faster than the record's disk took it, and some is missing.")
            elif position is not None:
                position += size

    def _keep_changes(self, changes: list[tuple[Any, ...]]) -> None:
        run, tasks, attempts = self._store.run, self._rows[PLAIN_TASKS], self._rows["attempts"]
        for job, entry, timeline, slots, began, finished, usage, verdict, origin in changes:
            task, attempt = job.id, job.attempt
            state = timeline[-2]
            ran = timeline[2:3] == _RAN
            started = timeline[3] if ran else NULL
            ended = timeline[-1] if state in TERMINAL else NULL
            row = (
                run, task, job.name, entry.key or NULL, self._describe(entry), entry.arguments,
                _STATE_NAMES[state], timeline[1], started, ended, attempt, origin.job.id if origin else NULL,
                entry.reused_from or NULL, entry.reason or NULL,
            )  # fmt: skip
            if job.lineage is None and job.plan.options.on is None:
                tasks.append(row)
            else:
                self._rows[RELATED_TASKS].append(row + self._relations(job, state))
            if slots:
                cpu, peak = usage or (NULL, NULL)
                attempts.append((run, task, attempt, began, finished or ended, _ranks(slots), cpu, peak))
            if verdict is not None:
                self._rows["failures"] += [
                    (
                        run, task, attempt, position, str(f.kind), f.message, f.rank, f.host, f.type_name,
                        "" if origin else f.traceback,  # the origin's, which is kept once
                        f.exit_code, f.signal, f.stderr_tail, f.suspect,
                    )
                    for position, f in enumerate(verdict.failures)
                ]  # fmt: skip

    def _relations(self, job: Job, state: State) -> Row:
        """Return the columns that only sub-tasks and calls have."""
        lineage, service = job.lineage, job.plan.options.on
        outlived = state is State.CANCELED and job.id in self._outlived
        if outlived:
            self._outlived.remove(job.id)
        parent_id = NULL if lineage is None else lineage.parent
        return parent_id, NULL if service is None else service.id, outlived or NULL

    def _describe(self, entry: Entry) -> int:
        subject = entry.subject
        # `why` offers this as a version, so it must include the code that the arguments lead to.
        taken = entry.fingerprint or subject.fingerprint
        code = None if taken is None else taken.code_digest
        if subject is not self._last_subject[0] or code != self._last_subject[1]:
            shared = subject.function, code, subject.options._replace(name=None, key=None)
            if shared not in self._descriptions:
                if len(self._descriptions) >= _DESCRIPTIONS_KEPT:
                    self._descriptions.clear()
                self._descriptions[shared] = self._last_description = self._last_description + 1
                row = self._store.run, self._last_description, subject.function, code, options_json(shared[2])
                self._rows["descriptions"].append(row)
            self._last_subject = subject, code, self._descriptions[shared]
        return self._last_subject[2]


def _continues(piece: list[Wrote], message: Wrote) -> bool:
    """Whether output can share the row of the output before it. Rows stay small enough to read whole."""
    last = piece[-1]
    same_stream = (last.attempt, last.rank, last.stream) == (message.attempt, message.rank, message.stream)
    if not same_stream or (last.data is None) != (message.data is None):
        return False
    return last.data is None or max(last.size, message.size) * len(piece) < _PIECE_BYTES


@lru_cache(maxsize=1024)
def _ranks(slots: tuple[Slot, ...]) -> str:
    ranks = []
    for slot in slots:
        given = {
            name: getattr(slot, name)
            for name in ("cpus", "gpus", "gpu_share", "memory")
            if getattr(slot, name)
        }
        ranks.append({"host": slot.host, "cores": slot.cores, **given})
    return json.dumps(ranks, separators=(",", ":"))
