"""`callsheet report`: the data for the page, in columns, with each string told once."""

import json
import os
import shlex
from collections import defaultdict
from collections.abc import Iterable
from heapq import heappop, heappush
from importlib import resources
from itertools import chain, zip_longest
from pathlib import Path
from string import Template
from typing import Any

import click

from callsheet._cli import text
from callsheet._cli.logs import tail
from callsheet._cli.status import Status
from callsheet._cli.text import harmless
from callsheet._cli.why import failure_story
from callsheet._model.settings import MIB
from callsheet._record import folder as files
from callsheet._record.reader import STATES, AttemptRow, Record, TaskRow

_DETAIL_CHARACTERS = 4 * MIB
_DETAILED_TASKS = 3000
_LOG_LINES = 40
_TEXT_CHARACTERS = 20_000
_LINE_CHARACTERS = 300
_RETRIED = len(STATES)


def _clipped(told: str, most: int) -> str:
    return harmless(told if len(told) <= most else f"{told[: most // 2]} [...] {told[-most // 2 :]}")


def _columns(names: str, rows: Iterable[tuple[Any, ...]]) -> dict[str, Any]:
    return dict(zip_longest(names.split(), zip(*rows, strict=True), fillvalue=()))  # type: ignore[arg-type]


class _Cores:
    """One host's rows. Tasks book cores by number and not by id, so each gets those that fell free first."""

    def __init__(self, first_row: int, count: int) -> None:
        self._free = [(0.0, row) for row in range(first_row, first_row + count)]

    def take(self, count: int, until: float) -> list[int]:
        taken = [heappop(self._free) for _ in range(min(count, len(self._free)))]
        for busy_until, row in taken:
            heappush(self._free, (max(busy_until, until), row))
        return [row for _, row in taken]


class _Page:
    def __init__(self, record: Record, status: Status) -> None:
        self._record, self._status, self._run = record, status, status.run
        self._strings: dict[str, int] = {"": 0}
        self._tasks = {task.id: task for task in record.tasks(status.run)}
        self._index = {number: index for index, number in enumerate(self._tasks)}
        # A live run may have moved on between two queries.
        self._attempts = [each for each in record.all_attempts(status.run) if each.task in self._tasks]

    def data(self) -> dict[str, object]:
        status, run = self._status, self._run
        causes = [
            {
                "kind": cause.failure.kind,
                "headline": _clipped(str(cause.failure).partition("\n")[0], _LINE_CHARACTERS),
                "place": harmless(cause.place),
                "tasks": [self._index[task.id] for task in cause.tasks],
            }
            for cause in status.causes
        ]
        return {
            "title": harmless(self._record.folder.resolve().name),
            "command": harmless(shlex.join(run.argv)),
            "fate": f"Run {run.id}{f' of {status.runs}' * (status.runs > 1)}. {text.fate(run)}.",
            "notes": list(filter(None, [status.resumption(), run.problem])),
            "states": [*STATES, "RETRIED"],
            "hosts": list(run.hosts.items()),
            "causes": causes,
            "tasks": _columns(
                "id name key function arguments state note host seconds cpu memory", self._task_rows()
            ),
            "bars": _columns("task row start length state", self._bars()),
            "details": self._details(),
            "strings": list(self._strings),
        }

    def _string(self, told: str | None) -> int:
        return self._strings.setdefault(harmless(told or ""), len(self._strings))

    def _task_rows(self) -> Iterable[tuple[Any, ...]]:
        descriptions = self._record.descriptions(self._run)
        last = {attempt.task: attempt for attempt in self._attempts}
        causes = {task.id: failure for task, failure in self._record.root_causes(self._run)}
        for task in self._tasks.values():
            attempt = last.get(task.id, AttemptRow(task.id, 0, None, None, [], None, None))
            note = f"Not reused: {self._record.why_not_reused(self._run, task)}" if task.reason else ""
            if task.id in causes:
                note = _clipped(str(causes[task.id]).partition("\n")[0], _LINE_CHARACTERS)
            elif task.reused_from:
                note = f"Reused from run {task.reused_from}"
            yield (
                task.id,
                self._string(task.name),
                self._string(task.key),
                self._string(descriptions[task.description].function),
                self._string(_clipped(task.arguments, _LINE_CHARACTERS)),
                STATES.index(task.state),
                self._string(note),
                self._string(", ".join(dict.fromkeys(rank["host"] for rank in attempt.ranks))),
                round(attempt.ended - attempt.started, 6) if attempt.started and attempt.ended else None,
                attempt.cpu_seconds and round(attempt.cpu_seconds, 6),
                attempt.peak_memory,
            )

    def _bars(self) -> Iterable[tuple[Any, ...]]:
        hosts, rows = {}, 0
        for name, count in self._run.hosts.items():
            hosts[name], rows = _Cores(rows, count), rows + count
        begun = [(each.started, each) for each in self._attempts if each.started]
        for started, attempt in sorted(begun, key=lambda pair: pair[0]):
            task, ended = self._tasks[attempt.task], max(started, attempt.ended or self._run.seen)
            state = _RETRIED if attempt.number < task.attempt else STATES.index(task.state)
            cores: dict[str, int] = defaultdict(int)
            for rank in attempt.ranks:
                cores[rank["host"]] += rank["cores"]
            start, length = round(started - self._run.started, 6), round(ended - started, 6)
            for name, count in cores.items():
                for row in hosts[name].take(count, ended):
                    yield self._index[task.id], row, start, length, state

    def _details(self) -> dict[int, tuple[int, int]]:
        """Return tracebacks and logs, as many as fit: one of each cause's in turn, then other tasks'."""
        record, room = self._record, _DETAIL_CHARACTERS
        failed = chain.from_iterable(zip_longest(*(cause.tasks for cause in self._status.causes)))
        talkers = [self._tasks[number] for number in sorted(record.talkers(self._run) & self._tasks.keys())]
        details: dict[int, tuple[int, int]] = {}
        for task in filter(None, chain(failed, sorted(talkers, key=lambda task: task.state == "DONE"))):
            if room <= 0 or len(details) >= _DETAILED_TASKS:
                break
            if self._index[task.id] not in details:
                story, log = self._detail(task)
                details[self._index[task.id]] = self._string(story), self._string(log)
                room -= len(story) + len(log)
        return details

    def _detail(self, task: TaskRow) -> tuple[str, str]:
        record = self._record
        attempts = record.attempts(task)
        failures = record.failures(task, task.attempt) if task.state == "FAILED" else []
        story = failure_story(task, failures, attempts) if failures else ""
        if failures and str(failures[0]) not in story:
            story = f"{failures[0]}\n{story}"
        log = tail(record, task, None if any(len(each.ranks) > 1 for each in attempts) else 0, _LOG_LINES)
        return _clipped(story, _TEXT_CHARACTERS), _clipped("\n".join(log), _TEXT_CHARACTERS)


def render(record: Record, number: int | None) -> str:
    data = json.dumps(_Page(record, Status.read(record, number)).data(), separators=(",", ":"))
    parts = {
        kind: resources.files(__package__).joinpath(f"report.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    }
    # Without "<", nothing that a task wrote can close the element that holds it.
    return Template(parts["html"]).substitute(parts, data=data.replace("<", "\\u003c"))


def write_report(record: Record, number: int | None, output: str) -> None:
    path = Path(output).expanduser().resolve()
    if files.is_part_of(record.folder, path):
        raise files.RecordError(f"{output} is part of the record. Choose another name, such as report.html.")
    record.verify()
    page = render(record, number)
    if output == "-":
        click.echo(page)
        return
    try:
        _replace(path, page)
    except OSError as error:
        raise files.RecordError(f"{output} cannot be written: {error.strerror}.") from None
    click.echo(f"Wrote {text.one_line(output)}")


def _replace(path: Path, page: str) -> None:
    """Write by way of a draft, so that a full disk does not cost the report that was there."""
    if path.exists() and not path.is_file():  # such as a pipe
        path.write_text(page, "utf-8")
        return
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(page, "utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
