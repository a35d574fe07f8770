"""A record as the runtime's result cache: a task with a key is reused if its fingerprint is unchanged.

The look-up itself reads the disk, so it is the recorder's. If the task has files, their host then compares
them with what was stored. The task waits meanwhile, and gets the answer as a message.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from callsheet._engine.engine import Engine
from callsheet._engine.file_checks import FileChecks
from callsheet._model.abridging import abridge, qualified_name
from callsheet._model.files import After, Comparison, Role
from callsheet._model.options import Options
from callsheet._model.reference import TaskReference
from callsheet._model.requests import make
from callsheet._model.serving import ServiceLocation
from callsheet._model.tasks import Command
from callsheet._record import stored
from callsheet._record.entries import Entry, Subject, command_line
from callsheet._record.file_comparisons import FileComparisons
from callsheet._record.folder import storable
from callsheet._record.judging import Judgement, identity_of, stored_form
from callsheet._record.keys import Keys
from callsheet._record.recorder import Answer, Consult, FilesChanged, FilesRenewed, Recorder, Returned
from callsheet._record.resuming import Reason, listed, summary
from callsheet._record.seen_files import FilesRow
from callsheet._record.store import Earlier, Store
from callsheet.actors.dependencies import Dependencies
from callsheet.actors.messages import CacheAnswered
from callsheet.actors.result_cache import Call
from callsheet.actors.view import TaskDetails
from callsheet.statemachine.lifecycle import State

logger = logging.getLogger("callsheet")

_NAMES_KEPT = 1000  # for one task, and for the summary; a folder may have millions
_DONE = State.DONE  # reaching a member through its enum is slow
_REASON_AFTER = {State.FAILED: Reason.FAILED, State.CANCELED: Reason.CANCELED}


class RecordCache:
    """A `ResultCache`. Every task gets an `Entry`, with or without a key, since every task is recorded."""

    def __init__(
        self,
        recorder: Recorder,
        engine: Engine,
        keys: Keys,
        file_checks: FileChecks,
        store: Store,
        remembers_keys: bool,
    ) -> None:
        self._remembers_keys = remembers_keys
        self.folder = str(store.folder)
        self._recorder = recorder
        self._engine = engine
        self._keys = keys
        self._comparisons = FileComparisons(engine, file_checks, self._on_compared)
        self._resuming = store.has_keys  # whether any earlier run had keys
        self._last_subject = Subject(None, Options())
        # The id of the task that has each key, while it is unfinished or DONE.
        self._taken: dict[str, int] = {}
        # Keys whose task has run and not succeeded, and so may have undone what an earlier run left.
        self._spoilt: dict[str, Reason] = {}
        self._warned: set[str] = set()
        # For the summary
        self._reused = 0
        self._judged_by_format_1 = 0
        self._reasons: Counter[str] = Counter()
        self._changed: dict[str, None] = {}
        self._libraries: dict[str, None] = {}
        self._unchecked: dict[str, None] = {}

    # In the spawning thread

    def describe(self, what: Any, options: Options, keyed: bool) -> Subject:
        if isinstance(what, Command):
            subject = Subject(None, options, command_line(what))
        else:
            name, subject = qualified_name(what), self._last_subject
            # Like tasks share one object, by which the recorder knows that it has described them.
            if subject.options is not options or subject.function != name:
                subject = self._last_subject = Subject(name, options)
        return self._keys.with_code(subject, what, options) if keyed else subject

    def enter(
        self, task: TaskDetails, call: Call, inputs: Sequence[TaskReference], classes: Sequence[object]
    ) -> tuple[Entry, bool]:
        subject, key, args, kwargs = call
        arguments = abridge(args, kwargs) if args or kwargs else subject.command_line
        if key is None:
            return Entry(subject, arguments), False
        stored_key, task_id = storable(key), task.job.id
        if self._remembers_keys and (first := self._taken.setdefault(stored_key, task_id)) != task_id:
            raise ValueError(f"Duplicate key {key!r}: task {first} of this run has it. Give each its own.")
        # A task with a verdict cannot be pickled, and is about to fail.
        taken, old = self._keys.with_arguments(call, inputs) if task.verdict is None else (None, None)
        known = classes if self._resuming else ()
        entry = make(Entry, (subject, arguments, stored_key, taken, None, None, old, None, known, None))
        # Even with nothing to look up, the fingerprint must be finished once the inputs are known.
        return entry, self._resuming or bool(task.upstream)

    # On the engine's loop

    def consult(self, task: TaskDetails, dependencies: Dependencies) -> tuple[Entry, bool]:
        entry = task.cache_entry
        if dependencies.upstream:
            if service := next((v for v in dependencies.values if isinstance(v, ServiceLocation)), None):
                return self._never_reused(entry, service), False
            entry = self._keys.with_inputs(entry, dependencies)
        if not self._resuming:
            return entry, False
        if entry.fingerprint is None:
            return self._with_reason(entry, Reason.UNHASHABLE), False
        if entry.key in self._spoilt:
            return self._with_reason(entry, self._spoilt[entry.key]), False
        classes = [each for each in entry.classes if isinstance(each, type)]
        self._recorder.tell(Consult(task.id, entry.key, entry.fingerprint, entry.format_1, classes))
        if not self._recorder.hurry.is_set():  # looking is far cheaper than setting
            self._recorder.hurry.set()
        return entry, True

    def deliver(self, answers: list[Answer]) -> None:
        with_files = []
        for answer in answers:
            if (task := self._engine.find(answer.task)) is None:
                continue  # it was cancelled meanwhile
            if answer.judgement.reason is None and task.job.files is not None:
                with_files.append((task, answer))
            else:
                self._answer(task, answer)
        if with_files:
            self._comparisons.start(with_files)

    def with_files(self, task: TaskDetails, after: After | str) -> Entry:
        entry: Entry = task.cache_entry
        if entry.key is None or entry.fingerprint is None:
            return entry
        if isinstance(after, str):
            self._warn(
                "files", f'The files of "{entry.key}" could not be looked at, so it is not stored. {after}'
            )
            return entry._replace(fingerprint=None)
        if not after.seen:
            return entry
        identity = identity_of(entry.key, stored_form(entry.fingerprint), after.seen)
        return entry._replace(identity=identity, files=FilesRow(task.slots[0].host, after.seen))

    def note_change(self, task: TaskDetails) -> None:
        """Follow a task that has a key."""
        entry = task.cache_entry
        if task.state is _DONE:
            if entry.reused_from is not None:
                self._reused += 1
            elif entry.fingerprint:
                self._keep_value(task)
        elif task.state in _REASON_AFTER:
            self._taken.pop(entry.key, None)  # so that it can be spawned again, as in a notebook
            if self._remembers_keys and (task.slots or task.earlier):
                self._spoilt[entry.key] = _REASON_AFTER[task.state]

    def log_summary(self, folder: Path) -> None:
        if not (self._reused or self._reasons):
            return
        told = [summary(self._reused, self._reasons, self._changed)]
        if self._libraries:
            told.append(f"Reused values were computed with {listed(self._libraries)}")
        if self._unchecked:
            told.append(
                "Folders, and files that tasks changed in place, were not checked: "
                f"{listed(self._unchecked)}. Declare those that matter as inputs or outputs"
            )
        if self._judged_by_format_1:
            told.append(
                f"An earlier callsheet stored {self._judged_by_format_1:,} of the values, and did not record "
                "helpers, globals or files. If you have edited those since, give the tasks a new version"
            )
        logger.warning("Resumed from %s: %s.", folder, ". ".join(told))

    def _on_compared(
        self, task: TaskDetails, answer: Answer, host: str, comparison: Comparison | str
    ) -> None:
        earlier = answer.earlier
        assert earlier is not None
        if isinstance(comparison, str):
            self._warn(
                "compare", f"Files could not be compared on {host}, so their tasks run again. {comparison}"
            )
            answer = answer._replace(judgement=Judgement(Reason.UNCHECKED))
        elif comparison.changed:
            names = comparison.changed[:_NAMES_KEPT]
            self._recorder.tell(FilesChanged(task.id, names))
            answer = answer._replace(judgement=Judgement(Reason.FILES, names))
        elif comparison.renewed:
            self._recorder.tell(FilesRenewed(earlier, FilesRow(host, comparison.renewed)))
            answer = answer._replace(seen=comparison.renewed)
        self._answer(task, answer)

    def _answer(self, task: TaskDetails, answer: Answer) -> None:
        judgement = answer.judgement
        if judgement.reason is None:
            entry = self._as_reused(task.cache_entry, answer)
        else:
            entry = self._with_reason(task.cache_entry, judgement.reason)
            self._note_what_changed(task, judgement, answer.earlier)
        self._engine.tasks.tell(CacheAnswered(task.id, entry, judgement.reason is None, answer.value))

    def _keep_value(self, task: TaskDetails) -> None:
        entry = task.cache_entry
        if self._recorder.backlog.has_stalled:
            self._warn(
                "stalled",
                f"The record's disk has taken nothing for {self._engine.settings.record_timeout:g} s. "
                f'Tasks go on, but values are not stored until it does, starting with "{entry.key}".',
            )
            return
        try:  # now, before whoever awaits the value can change it
            pickled = stored.dumps(task.value)
        except Exception as error:
            self._warn("unstored", f'The value of "{entry.key}" cannot be stored ({error!r}).')
        else:
            self._recorder.backlog.add(len(pickled))
            self._recorder.tell(make(Returned, (task.job.id, entry.fingerprint, pickled, entry.files)))

    def _as_reused(self, entry: Entry, answer: Answer) -> Entry:
        _, judgement, earlier, _, seen = answer
        assert entry.key is not None and entry.fingerprint is not None and earlier is not None
        self._judged_by_format_1 += judgement.by_format_1
        self._libraries.update(dict.fromkeys(judgement.libraries))
        for each in seen or ():
            if each.role in (Role.CHANGED, Role.FOLDER) and len(self._unchecked) < _NAMES_KEPT:
                self._unchecked[each.name] = None
        identity = identity_of(entry.key, earlier.stored or stored_form(entry.fingerprint), seen or ())
        return entry._replace(reused_from=earlier.run, identity=identity)

    def _never_reused(self, entry: Entry, service: ServiceLocation) -> Entry:
        self._warn(
            "service",
            f'"{entry.key}" is given the service "{service.name}", so it will never be reused: its value '
            "may depend on that service's state.",
        )
        entry = entry._replace(fingerprint=None)
        return self._with_reason(entry, Reason.SERVICE) if self._resuming else entry

    def _with_reason(self, entry: Entry, reason: Reason) -> Entry:
        self._reasons[reason.value] += 1
        return entry._replace(reason=reason.value)

    def _note_what_changed(self, task: TaskDetails, judgement: Judgement, earlier: Earlier | None) -> None:
        if len(self._changed) < _NAMES_KEPT:
            self._changed.update(dict.fromkeys(judgement.changed))
        if judgement.reason is Reason.CODE and earlier is not None and task.options.version is None:
            version = (earlier.stored or earlier.format_1 or ("",))[0]
            where = f" in {listed(judgement.changed)}" if judgement.changed else ""
            # At once, since there may be hours of results to save.
            self._warn(
                "code",
                f'The code of "{task.name}" has changed{where}, so tasks that were done run again. '
                f"To keep the values of those that have not started, stop and give them version={version!r}.",
            )

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logger.warning("%s", message)
