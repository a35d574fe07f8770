"""`callsheet status`."""

import dataclasses
import json
import shlex
import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import click
from rich.live import Live
from rich.text import Text

from callsheet._cli import text
from callsheet._cli.causes import Cause, causes_of
from callsheet._cli.text import counted, lines, one_line, styled
from callsheet._model.failures import FailureKind
from callsheet._record.reader import Record, Run
from callsheet._record.resuming import summary

_WATCH_SECONDS = 1.0
_CAUSES_SHOWN = 20
_NAMES_SHOWN = 5
_MESSAGE_COLUMNS = 300


class Status(NamedTuple):
    run: Run
    runs: int
    states: Counter[str]
    reused: int
    reasons: Counter[str]
    causes: list[Cause]
    changed: list[str]

    @classmethod
    def read(cls, record: Record, number: int | None) -> "Status":
        run = record.run(number)
        return cls(run, len(record.runs()), *record.tally(run), causes_of(record, run), record.changes(run))

    def counts(self) -> Text:
        parts = [
            Text(f"{count:,} {'waiting' if state == 'NEW' else state.lower()}", text.COLOURS.get(state, ""))
            for state, count in self.states.items()
            if count
        ]
        return Text.assemble(counted(self.states.total(), "task"), ": " * bool(parts), Text(", ").join(parts))

    def resumption(self) -> str:
        told = summary(self.reused, self.reasons, self.changed)
        return f"Resumed: {told}." if self.reused or self.reasons else ""

    def as_json(self) -> dict[str, object]:
        run = self.run._asdict() | {"state": self.run.state}
        del run["live"]
        return {
            "run": run,
            "runs": self.runs,
            "total": self.states.total(),
            "counts": self.states,
            "reused": self.reused,
            "ran_again": self.reasons,
            "changed": self.changed,
            "failures": [
                {
                    "count": len(cause.tasks),
                    **dataclasses.asdict(cause.failure),
                    "tasks": [{"id": task.id, "name": task.name, "key": task.key} for task in cause.tasks],
                }
                for cause in self.causes
            ],
        }


def describe_cause(cause: Cause) -> Text:
    headline = str(cause.failure).partition("\n")[0]
    if cause.failure.kind is FailureKind.DEPENDENCY and len(cause.tasks) > 1:  # each may have another
        headline = f"for {one_line(cause.tasks[0].label)}, {headline[0].lower()}{headline[1:]}"
    headline = headline[:_MESSAGE_COLUMNS] + "..." * (len(headline) > _MESSAGE_COLUMNS)
    names = ", ".join(one_line(task.label) for task in cause.tasks[:_NAMES_SHOWN])
    more = len(cause.tasks) - _NAMES_SHOWN
    return lines(
        Text.assemble((f"{len(cause.tasks):,} x {cause.failure.kind}: ", "red"), styled(headline, "bold")),
        *[styled(f"    {cause.place}", "dim")] * bool(cause.place),
        f"    {names}" + f" and {more:,} more" * (more > 0),
    )


def _render(record: Record, status: Status) -> Text:
    run, causes = status.run, status.causes
    title = f"Run {run.id}" + f" of {status.runs}" * (status.runs > 1)
    parts: list[Text | str] = [
        Text.assemble((f"{title}: ", "bold"), one_line(shlex.join(run.argv))),
        text.fate(run),
        status.counts(),
        *[status.resumption()] * bool(status.resumption()),
        *[styled(run.problem or "", "yellow")] * bool(run.problem),
    ]
    for cause in causes[:_CAUSES_SHOWN]:
        parts += "", describe_cause(cause)
    if len(causes) > _CAUSES_SHOWN:
        parts += "", f"... and {counted(len(causes) - _CAUSES_SHOWN, 'other cause')}; --json lists them all."
    if causes:
        parts += "", styled(f"More: {text.command_for('why', record, causes[0].tasks[0])}", "dim")
    return lines(*parts)


def _updates(record: Record, status: Status) -> Iterator[Status]:
    while status.run.live:
        yield status
        time.sleep(_WATCH_SECONDS)  # the writer may be on another host, which sends no notice
        status = Status.read(record, status.run.id)
    yield status


def show_status(record: Record, number: int | None, as_json: bool, watch: bool) -> None:
    record.verify()
    status, console = Status.read(record, number), text.console()
    if as_json:
        for each in _updates(record, status) if watch else [status]:
            click.echo(json.dumps(each.as_json(), indent=None if watch else 2))
        return
    if watch and console.is_interactive:
        with Live(console=console, auto_refresh=False, transient=True) as live:
            for status in _updates(record, status):  # noqa: B020
                live.update(_render(record, status), refresh=True)
    elif watch:
        shown = None
        for status in _updates(record, status):  # noqa: B020
            if status.run.live and status.states != shown:
                shown = status.states
                console.print(status.counts())
    console.print(_render(record, status))
