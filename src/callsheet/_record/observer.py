"""The part of recording that is on the event loop. It copies what may change, and tells the recorder.

Nothing here touches the disk, so a slow file system never holds up the application or its tasks.
"""

import os
import signal
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import cast

from callsheet._engine.engine import Engine
from callsheet._engine.file_checks import FileChecks
from callsheet._model.facts import StreamName
from callsheet._model.resources import Host
from callsheet._model.serving import Address
from callsheet._record.cache import RecordCache
from callsheet._record.keys import Keys
from callsheet._record.recorder import (
    Answer,
    Befell,
    Close,
    Depends,
    HostsGrew,
    Outlived,
    Recorder,
    Serves,
    Signalled,
    Wrote,
)
from callsheet._record.store import Store
from callsheet.actors.observer import HostChange, Observer
from callsheet.actors.view import TaskDetails, TaskView
from callsheet.statemachine.lifecycle import TERMINAL, State


class Recording(Observer):
    """One run of a record. It lasts as long as the engine."""

    def __init__(
        self,
        store: Store,
        engine: Engine,
        hosts: Sequence[Host],
        keys: Keys,
        file_checks: FileChecks,
        remembers_keys: bool,
    ) -> None:
        self._engine = engine
        self._folder = store.folder
        self._recorder = Recorder(store, hosts, engine, self._pass_answers_to_loop)
        self.cache = RecordCache(self._recorder, engine, keys, file_checks, store, remembers_keys)
        self.tell = self._recorder.tell
        """From any thread."""
        self._output_sent = 0
        self._was_signalled = False
        self._slurm_job = os.environ.get("SLURM_JOB_ID")
        if self._slurm_job is not None:
            self._recorder.tell(Befell(engine.now(), "job", None, f"Slurm job {self._slurm_job}"))

    def changed(self, view: TaskView) -> None:
        task: TaskDetails = view  # type: ignore[assignment]  # `cast` is a call, and this runs for each change
        if task.previous_state is None:
            if task.upstream:
                self._recorder.tell(Depends(task.id, [each.id for each in task.upstream], task.inputs))
            if (spec := task.job.plan.service) is not None:
                self._recorder.tell(Serves(task.id, spec.concurrency))
        elif task.cancel_requested and self._outlived_its_parent(task):
            self._recorder.tell(Outlived(task.id))
        if task.cache_entry.key is not None and task.state in TERMINAL:
            self.cache.note_change(task)  # first, so that no task is written as DONE without its value
        self._recorder.post(task)

    def wrote(self, view: TaskView, rank: int, stream: StreamName, data: bytes) -> None:
        if not data:
            return
        waiting = self._output_sent - self._recorder.output_done
        kept = data if waiting < self._engine.settings.record_backlog_bytes else None
        self._output_sent += len(kept or b"")
        job = cast(TaskDetails, view).job
        self._recorder.tell(Wrote(job.id, job.attempt, rank, stream, self._engine.now(), len(data), kept))

    def close(self) -> Future[None] | None:
        self._recorder.tell(Close())
        self._recorder.hurry.set()
        self.cache.log_summary(self._folder)
        # A runtime that nobody holds is stopped by the garbage collector, in whichever thread that runs.
        return None if threading.current_thread() is self._recorder.thread else self._recorder.closed

    def __repr__(self) -> str:
        return f"The record in {self._folder}"

    def _service_ready(self, view: TaskView, address: Address | None) -> None:
        job = cast(TaskDetails, view).job
        assert job.plan.service is not None
        host, port = address or (None, None)
        concurrency = job.plan.service.concurrency
        self._recorder.tell(Serves(job.id, concurrency, job.attempt, self._engine.now(), host, port))

    def _host_changed(self, host: str, change: HostChange, reason: str) -> None:
        if change is HostChange.JOINED:
            self._recorder.tell(HostsGrew(self._engine.hosts))
        self._recorder.tell(Befell(self._engine.now(), change.value, host, reason))

    def _signalled(self, number: int, time: float) -> None:
        if not self._was_signalled:
            self._was_signalled = True
            job = self._slurm_job if number == signal.SIGTERM else None
            self._recorder.tell(Signalled(time, signal.Signals(number).name, job))

    def _outlived_its_parent(self, task: TaskDetails) -> bool:
        if task.state is not State.CANCELED or (lineage := task.job.lineage) is None:
            return False
        parent = self._engine.find(lineage.parent)
        # A parent is gone before its children only when all tasks are ended at once.
        return parent is None or (parent.family is not None and parent.family.ended is not None)

    def _pass_answers_to_loop(self, answers: list[Answer]) -> None:
        self._engine.call(partial(self.cache.deliver, answers))
