"""`callsheet report`: a run as one HTML file that needs no network.

This module gathers the data, and `report.js` draws it in the browser. A run can have hundreds of thousands of
tasks, so the data is kept small: tables are stored by column, each distinct string is stored once and known
by its index, and only some of the tasks bring their traceback and log.
"""

import json
import os
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush
from importlib import resources
from itertools import zip_longest
from operator import itemgetter
from pathlib import Path
from string import Template
from typing import Any

import click

from callsheet._cli import text
from callsheet._cli.harmless import harmless, one_line
from callsheet._cli.logs import tail
from callsheet._cli.status import Status
from callsheet._cli.text import first_line
from callsheet._cli.why import failure_story
from callsheet._model.settings import MIB
from callsheet._record import folder as files
from callsheet._record.reader import STATES, AttemptRow, Record, TaskRow

_DETAIL_CHARACTERS = 4 * MIB
_DETAILED_TASKS = 3000
_LOG_LINES = 40
_TEXT_CHARACTERS = 20_000
_LINE_CHARACTERS = 300
# On the timeline, an attempt that was followed by another has a state of its own, after the tasks' states.
_RETRIED = len(STATES)


def _clipped(whole: str, most: int) -> str:
    """Leave out the middle of a text that is too long."""
    if len(whole) <= most:
        return harmless(whole)
    return harmless(f"{whole[: most // 2]} [...] {whole[-most // 2 :]}")


def _columns(names: str, rows: Iterable[tuple[Any, ...]]) -> dict[str, Any]:
    """Turn rows into named columns. With no rows, each column is there and empty."""
    columns = list(zip(*rows, strict=True))
    if not columns:
        return dict.fromkeys(names.split(), ())
    return dict(zip(names.split(), columns, strict=True))


class _HostRows:
    """One host's rows on the timeline.

    Tasks book cores by count and not by id, so the record cannot say which row is whose. Each attempt is
    drawn on the rows that fell free first.
    """

    def __init__(self, first_row: int, count: int) -> None:
        self._free = [(0.0, row) for row in range(first_row, first_row + count)]
        """A heap of the rows, by the time until which each is busy."""

    def take(self, count: int, until: float) -> list[int]:
        taken = [heappop(self._free) for _ in range(min(count, len(self._free)))]
        for busy_until, row in taken:
            heappush(self._free, (max(busy_until, until), row))
        return [row for _, row in taken]


class _Page:
    def __init__(self, record: Record, status: Status) -> None:
        self._record = record
        self._status = status
        self._run = status.run
        self._strings: dict[str, int] = {"": 0}
        self._tasks = {task.id: task for task in record.tasks(status.run)}
        self._index = {task_id: index for index, task_id in enumerate(self._tasks)}
        """Each task's place in the page's columns."""
        # A live run may have moved on between two queries.
        self._attempts = [each for each in record.all_attempts(status.run) if each.task in self._tasks]

    def data(self) -> dict[str, object]:
        status = self._status
        run = self._run
        causes = [
            {
                "kind": cause.failure.kind,
                "headline": _clipped(first_line(cause.failure), _LINE_CHARACTERS),
                "place": harmless(cause.place),
                "tasks": [self._index[task.id] for task in cause.tasks],
            }
            for cause in status.causes
        ]
        return {
            "title": harmless(self._record.folder.resolve().name),
            "command": harmless(shlex.join(run.argv)),
            "summary": f"{status.title()}. {text.run_summary(run)}.",
            "notes": [note for note in (status.resumption(), run.problem) if note],
            "states": [*STATES, "RETRIED"],
            "hosts": list(run.hosts.items()),
            "causes": causes,
            "tasks": _columns(
                "id name key function arguments state note host seconds cpu memory", self._task_rows()
            ),
            "bars": _columns("task row start length state", self._bars()),
            "details": self._details(),
            "strings": list(self._strings),  # last, since the entries above add to it
        }

    def _string(self, string: str | None) -> int:
        """Return a string's index in the page's table of strings, adding it if it is new."""
        return self._strings.setdefault(harmless(string or ""), len(self._strings))

    def _task_rows(self) -> Iterable[tuple[Any, ...]]:
        descriptions = self._record.descriptions(self._run)
        last_attempts = {attempt.task: attempt for attempt in self._attempts}
        causes = {task.id: failure for task, failure in self._record.root_causes(self._run)}
        for task in self._tasks.values():
            never_ran = AttemptRow(task.id, 0, None, None, [], None, None)
            attempt = last_attempts.get(task.id, never_ran)
            if task.id in causes:
                note = _clipped(first_line(causes[task.id]), _LINE_CHARACTERS)
            elif task.reused_from:
                note = f"Reused from run {task.reused_from}"
            elif task.reason:
                note = f"Not reused: {self._record.why_not_reused(self._run, task)}"
            else:
                note = ""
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
        """Yield a bar for each core that each attempt held."""
        hosts = {}
        next_row = 0
        for name, count in self._run.hosts.items():
            hosts[name] = _HostRows(next_row, count)
            next_row += count
        begun = [(each.started, each) for each in self._attempts if each.started]
        for started, attempt in sorted(begun, key=itemgetter(0)):
            task = self._tasks[attempt.task]
            # One that has not ended is drawn up to the last time that its run was seen alive.
            ended = max(started, attempt.ended or self._run.seen)
            state = _RETRIED if attempt.number < task.attempt else STATES.index(task.state)
            cores: dict[str, int] = defaultdict(int)
            for rank in attempt.ranks:
                cores[rank["host"]] += rank["cores"]
            start = round(started - self._run.started, 6)
            length = round(ended - started, 6)
            for name, count in cores.items():
                for row in hosts[name].take(count, ended):
                    yield self._index[task.id], row, start, length, state

    def _details(self) -> dict[int, tuple[int, int]]:
        """Return the tracebacks and logs of as many tasks as fit."""
        room = _DETAIL_CHARACTERS
        details: dict[int, tuple[int, int]] = {}
        for task in self._most_wanted_first():
            if room <= 0 or len(details) >= _DETAILED_TASKS:
                break
            if self._index[task.id] not in details:
                story, log = self._detail(task)
                details[self._index[task.id]] = self._string(story), self._string(log)
                room -= len(story) + len(log)
        return details

    def _most_wanted_first(self) -> Iterator[TaskRow]:
        """Yield the failed tasks, then the others that wrote anything. A task may come twice."""
        # The causes take turns, so that a rare one is not crowded out by a common one.
        for one_of_each in zip_longest(*(cause.tasks for cause in self._status.causes)):
            yield from filter(None, one_of_each)
        ids = self._record.tasks_with_output(self._run) & self._tasks.keys()
        with_output = [self._tasks[task_id] for task_id in sorted(ids)]
        yield from sorted(with_output, key=lambda task: task.state == "DONE")

    def _detail(self, task: TaskRow) -> tuple[str, str]:
        record = self._record
        attempts = record.attempts(task)
        failures = record.failures(task, task.attempt) if task.state == "FAILED" else []
        story = failure_story(task, failures, attempts) if failures else ""
        if failures and str(failures[0]) not in story:
            story = f"{failures[0]}\n{story}"
        has_several_ranks = any(len(each.ranks) > 1 for each in attempts)
        log = tail(record, task, None if has_several_ranks else 0, _LOG_LINES)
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
    click.echo(f"Wrote {one_line(output)}")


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
