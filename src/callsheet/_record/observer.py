"""The part of recording that is on the loop: it copies what may change, and tells the recorder."""

import logging
import threading
from collections import Counter
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from callsheet._model.facts import StreamName
from callsheet._model.options import Options
from callsheet._model.requests import Launch
from callsheet._model.tasks import Command
from callsheet._record import stored
from callsheet._record.entries import Entry, Subject, abridge, command_line, qualified_name
from callsheet._record.folder import storable
from callsheet._record.judging import Judgement, identity_of
from callsheet._record.keys import Keys
from callsheet._record.recorder import Answer, Close, Consult, Depends, Recorder, Returned, Wrote
from callsheet._record.resuming import Reason, listed, summary
from callsheet._record.store import Earlier, Store
from callsheet._runtime.handle import Handle
from callsheet._runtime.spawner import Call, Spawner
from callsheet.actors.messages import CacheAnswered
from callsheet.actors.task import Dependencies, TaskActor
from callsheet.statemachine.lifecycle import State

logger = logging.getLogger("callsheet")


class Recording:
    """One run of a record. It lasts as long as the engine."""

    def __init__(self, store: Store, spawner: Spawner) -> None:
        self._spawner, self._engine = spawner, spawner.engine
        self._folder, self._resuming = store.folder, store.has_keys
        self._recorder = Recorder(store, self._engine.hosts, self._engine.settings, self._hand_over)
        self._tell = self._recorder.tell
        self._fingerprints = Keys(spawner, store.has_format_1_values)
        self._keys: dict[str, int] = {}
        """Of the tasks that are unfinished or DONE."""
        self._spoilt: dict[str, Reason] = {}
        """Keys whose task has run and not succeeded, and so may have undone what an earlier run left."""
        self._changed: dict[str, None] = {}
        self._libraries: dict[str, None] = {}
        self._unchecked = 0
        self._last_subject = Subject(None, Options())
        self._output_sent = self._reused = 0
        self._reasons: Counter[str] = Counter()
        self._warned: set[str] = set()
        self._closing = False

    def attach(self) -> None:
        spawner, table = self._spawner, self._engine.table
        spawner.intake = self
        spawner.collector._taps += (self._tap,)
        spawner.on_closing += (self._close,)
        table.observers += (self._observe,)
        table.retry_observers += (self._observe,)
        table.on_settled += (self._close_now,)

    # In the spawning thread

    def subject(self, what: Any, options: Options, keyed: bool) -> Subject:
        if isinstance(what, Command):
            subject = Subject(None, options, command_line(what))
        else:
            name, last = qualified_name(what), self._last_subject
            same = last.options is options and last.function == name
            subject = self._last_subject = last if same else Subject(name, options)
        return self._fingerprints.with_code(subject, what, options) if keyed else subject

    def enter(self, task: TaskActor, call: Call, inputs: list[Handle[Any]]) -> None:
        subject, key, args, kwargs = call
        arguments = abridge(args, kwargs) if args or kwargs else subject.command_line
        if key is None:
            task.entry = Entry(subject, arguments)
            return
        stored_key, number = storable(key), task.job.id
        if (first := self._keys.setdefault(stored_key, number)) != number:
            raise ValueError(f"Duplicate key {key!r}: task {first} of this run has it. Give each its own.")
        task.entry = Entry(subject, arguments, stored_key)
        if task.verdict is None:
            task.entry = self._fingerprints.with_arguments(task.entry, call, inputs)
        if self._resuming or task.dependencies:
            task.dependencies = task.dependencies or Dependencies([])
            task.dependencies.consult = self._consult

    # On the engine's loop

    def _observe(self, task: TaskActor) -> None:
        entry, waits = task.entry, task.dependencies
        if waits is not None and waits.upstream and task.state is State.NEW:
            self._tell(Depends(task.job.id, [each.job.id for each in waits.upstream], waits.inputs))
        if entry.fingerprint and task.state is State.DONE and entry.reused_from is None:
            self._keep_value(task)
        elif entry.key is not None and task.state in (State.FAILED, State.CANCELED):
            self._keys.pop(entry.key, None)  # so that it can be spawned again, as in a notebook
            if task.slots or task.earlier:
                self._spoilt[entry.key] = Reason.FAILED if task.state is State.FAILED else Reason.CANCELED
        self._recorder.post(task)

    def _keep_value(self, task: TaskActor) -> None:
        try:  # now, before whoever awaits the value can change it
            self._tell(Returned(task.job.id, task.entry.fingerprint, stored.dumps(task.value)))
        except Exception as error:
            self._warn("unstored", f'The value of "{task.entry.key}" cannot be stored ({error!r}).')

    def _tap(self, launch: Launch, rank: int, stream: StreamName, data: bytes) -> None:
        if data:
            fits = self._output_sent - self._recorder.output_done < self._engine.settings.record_backlog_bytes
            self._output_sent += len(data) * fits
            job, now = launch.job, self._engine.now()
            self._tell(Wrote(job.id, job.attempt, rank, stream, now, len(data), data if fits else None))

    def _consult(self, task: TaskActor) -> bool:
        """Finish the fingerprint of a task that could run now, and return whether the record is asked."""
        if task.dependencies and task.dependencies.upstream:
            task.entry = self._fingerprints.with_inputs(task.entry, task.dependencies)
        entry = task.entry
        if not self._resuming:
            return False
        if reason := Reason.UNHASHABLE if entry.fingerprint is None else self._spoilt.get(entry.key):
            self._note_reason(task, reason)
            return False
        classes = [each for each in task.handle._classes or () if isinstance(each, type)]
        self._tell(Consult(task.job.id, entry.key, entry.fingerprint, entry.format_1, classes))
        if not self._recorder.hurry.is_set():
            self._recorder.hurry.set()
        return True

    def _hand_over(self, answers: list[Answer]) -> None:
        self._engine.call(partial(self._deliver, answers))

    def _deliver(self, answers: list[Answer]) -> None:
        for number, judgement, earlier, value in answers:
            if (task := self._engine.table.live.get(number)) is None:
                continue  # cancelled meanwhile
            if judgement.reason is not None:
                self._note_reason(task, judgement.reason)
                self._note_change(task, judgement, earlier)
            elif earlier is not None:
                self._note_reuse(task, judgement, earlier)
            # Not by mailbox, where a `Cancel` could come between the entry and the task.
            self._engine.table.receive(CacheAnswered(number, judgement.reason is None, value))

    def _note_reuse(self, task: TaskActor, judgement: Judgement, earlier: Earlier) -> None:
        self._reused += 1
        self._unchecked += judgement.by_format_1
        self._libraries.update(dict.fromkeys(judgement.libraries))
        identity = earlier.stored and identity_of(task.entry.key, earlier.stored)
        task.entry = task.entry._replace(reused_from=earlier.run, identity=identity)

    def _note_change(self, task: TaskActor, judgement: Judgement, earlier: Earlier | None) -> None:
        self._changed.update(dict.fromkeys(judgement.changed))
        if judgement.reason is Reason.CODE and earlier is not None and task.job.options.version is None:
            version = (earlier.stored or earlier.format_1 or ("",))[0]
            where = f" in {listed(judgement.changed)}" if judgement.changed else ""
            # At once, since there may be hours of results to save.
            self._warn(
                "code",
                f'The code of "{task.job.name}" has changed{where}, so tasks that were done run again. '
                f"To keep their values, give them version={version!r}.",
            )

    def _note_reason(self, task: TaskActor, reason: Reason) -> None:
        task.entry = task.entry._replace(reason=reason.value)
        self._reasons[reason.value] += 1

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logger.warning("%s", message)

    def _close(self) -> Future[None]:
        if not self._closing:
            self._closing = True
            self._tell(Close())
            self._recorder.hurry.set()
            if self._reused or self._reasons:
                logger.warning("Resumed from %s: %s.", self._folder, self._summary())
        return self._recorder.closed

    def _summary(self) -> str:
        told = [summary(self._reused, self._reasons, self._changed)]
        if self._libraries:
            told.append(f"Reused values were computed with {listed(self._libraries)}")
        if self._unchecked:
            told.append(
                f"An earlier callsheet stored {self._unchecked:,} of the values, and did not record helpers "
                "or globals. If you have edited those since, give the tasks a new version"
            )
        return ". ".join(told)

    def _close_now(self) -> None:
        patience = 0 if self._closing else self._engine.settings.record_timeout
        closed = self._close()
        # A runtime that nobody holds is stopped by the garbage collector, in whichever thread that runs.
        if threading.current_thread() is not self._recorder.thread and not wait([closed], patience).done:
            logger.error("The record in %s is still being written, and may stay incomplete.", self._folder)
