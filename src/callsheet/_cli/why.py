"""`callsheet why`."""

from collections.abc import Iterator
from itertools import islice

from rich.filesize import decimal
from rich.text import Text

from callsheet._cli import text
from callsheet._cli.logs import tail
from callsheet._cli.status import Status, describe_cause
from callsheet._cli.text import counted, duration, lines, one_line, styled
from callsheet._model.diagnosis.wording import story
from callsheet._model.failures import Failure
from callsheet._record.reader import INTERRUPTED, AttemptRow, Record, Run, TaskRow

_LOG_LINES = 20
_NAMES_SHOWN = 5
_CAUSES_SHOWN = 5


def failure_story(task: TaskRow, failures: list[Failure], attempts: list[AttemptRow]) -> str:
    last = attempts[-1] if attempts and attempts[-1].number == task.attempt else None
    seconds = last.ended - last.started if last and last.started and last.ended else None
    return story(one_line(task.name), failures, len(last.ranks) if last else None, seconds, task.attempt)


def _standing(record: Record, run: Run, task: TaskRow) -> str:
    """Say how a task that has not failed stands."""
    if task.reused_from is not None:
        return f"is DONE without running: its value comes from run {task.reused_from}."
    if task.state == INTERRUPTED:
        when = "while it ran" if task.started else "before it started"
        return f"was interrupted {when}: its application was last seen {text.moment(run.seen)} on {run.host}."
    if task.state == "CANCELED":
        return f"was canceled {'while it ran' if task.started else 'before it started'}."
    if task.state == "NEW":
        unfinished = (each for each in record.upstream(run, task) if each.state != "DONE")
        names = [one_line(each.label) for each in islice(unfinished, _NAMES_SHOWN + 1)]
        awaited = ", ".join(names[:_NAMES_SHOWN]) + ", ..." * (len(names) > _NAMES_SHOWN)
        return f"is waiting for {awaited or 'a place to run'}."
    return f"is {task.state}."


def _attempt(record: Record, task: TaskRow, attempt: AttemptRow) -> str:
    facts = ["on " + ", ".join(dict.fromkeys(rank["host"] for rank in attempt.ranks))]
    if attempt.started:
        facts.append(f"from {text.moment(attempt.started)}")
    if attempt.started and attempt.ended:
        facts.append(f"for {duration(attempt.ended - attempt.started)}")
    if attempt.cpu_seconds is not None and attempt.peak_memory is not None:
        facts += f"CPU {duration(attempt.cpu_seconds)}", f"peak memory {decimal(attempt.peak_memory)}"
    outcome = task.state.lower()
    if (attempt.number < task.attempt or task.state != "CANCELED") and (
        failures := record.failures(task, attempt.number)
    ):
        outcome = str(failures[0]).partition("\n")[0]
    return f"Attempt {attempt.number} {', '.join(facts)}: {outcome}"


def _facts(record: Record, task: TaskRow, attempts: list[AttemptRow]) -> Iterator[str]:
    description = record.description(task)
    key = "" if task.key is None else f", key {task.key!r}"
    yield f"Task {task.id} of run {task.run}{key}: {description.call(task)}"
    if description.options:
        yield "Options: " + ", ".join(f"{name}={value}" for name, value in description.options.items())
    if task.reason:
        yield f"Not reused: {one_line(record.why_not_reused(record.run(task.run), task))}"
    yield from (_attempt(record, task, attempt) for attempt in attempts)


def _explain(record: Record, run: Run, task: TaskRow) -> Iterator[Text]:
    failures = record.failures(task, task.attempt) if task.state == "FAILED" else []
    if not failures:
        told = f'Task "{one_line(task.name)}" {_standing(record, run, task)}'
        yield styled(told, text.COLOURS.get(task.state, ""))
        run, task = record.source(run, task)
    elif task.origin is not None and (origin := record.task(run, task.origin)):
        yield styled(f'Task "{one_line(task.name)}" could not run. {failures[0]}', "bold red")
        yield from _explain(record, run, origin)
        return
    attempts = record.attempts(task)
    if failures:
        yield lines(styled(str(failures[0]), "bold red"), failure_story(task, failures, attempts))
    yield lines(*_facts(record, task, attempts))

    several = any(len(attempt.ranks) > 1 for attempt in attempts)
    rank = (failures[0].rank if failures else None) if several else 0
    log = tail(record, task, rank, _LOG_LINES)
    if several and not log:
        rank, log = None, tail(record, task, None, _LOG_LINES)
    if log:
        title = f"The end of rank {rank}'s log" if several and rank is not None else "The end of its log"
        title += f" (all of it: {text.command_for('logs', record, task)}):"
        yield lines(styled(title, "bold"), *(f"  {line}" for line in log))

    function, code, options = record.description(task)
    if failures and task.key and function and code and "version" not in options:
        yield styled(
            f"To edit {function} and keep the tasks that are done, give them version={code!r}.", "dim"
        )


def _explain_run(record: Record, status: Status) -> Iterator[Text]:
    run = status.run
    if not status.causes:
        yield lines(f"No task of run {run.id} has failed.", text.fate(run), status.counts())
        cut_short = (task for task in record.tasks(run) if task.state == INTERRUPTED and task.started)
        if names := [one_line(task.label) for task in islice(cut_short, _NAMES_SHOWN)]:
            yield styled(f"Among those running when it was last seen: {', '.join(names)}")
        return
    first, *others = status.causes
    yield from _explain(record, run, first.tasks[0])
    if alike := first.tasks[1:]:
        names = [one_line(task.label) for task in alike[:_NAMES_SHOWN]] + ["..."] * (
            len(alike) > _NAMES_SHOWN
        )
        yield styled(f"{counted(len(alike), 'other task')} failed likewise: {', '.join(names)}")
    if others:
        more = len(others) - _CAUSES_SHOWN
        shown = map(describe_cause, others[:_CAUSES_SHOWN])
        yield lines(styled("Other causes:", "bold"), *shown, *[f"... and {more:,} more"] * (more > 0))


def show_why(record: Record, name: str | None, number: int | None) -> None:
    if name is None:
        record.verify()
        parts = _explain_run(record, Status.read(record, number))
    else:
        parts = _explain(record, *record.find(name, number))
    text.console().print(Text("\n\n").join(parts))
