"""The stdio collector: bounded output for each attempt, rank and stream.

The monitor ends an attempt only after the collector has answered its `Seal`. That is why a task's output is
complete, and observers have seen all of it, before the task is in a terminal state.
"""

from typing import NamedTuple

from callsheet._model.diagnosis.hints import Hint, HintFinder, likelier
from callsheet._model.facts import StreamName
from callsheet._model.requests import Job, Launch
from callsheet._model.transcript import Transcript
from callsheet.actors.actor import Actor, Stage, expect
from callsheet.actors.messages import BecameReady, Collect, OutputGrew, Seal, Sealed


class _AttemptOutput(NamedTuple):
    launch: Launch
    transcript: Transcript
    finders: dict[tuple[int, StreamName], HintFinder]


class Collector(Actor):
    """Keeps the head and tail of each stream, and watches a command's for its likeliest error."""

    def keep(self, job: Job, rank: int, stream: StreamName, data: bytes) -> bytes:
        """Hook: see each piece of output as it arrives, and return what is to be kept of it."""
        return data

    def _join(self, stage: Stage) -> None:
        super()._join(stage)
        self._open: dict[int, _AttemptOutput] = {}  # by launch id

    def _leftovers(self) -> list[object]:
        return list(self._open)

    def on_collect(self, message: Collect) -> None:
        launch, rank, stream, data = message
        try:
            data = expect(self.keep(launch.job, rank, stream, data), bytes)
        except Exception as error:
            # Not the output as it came, since the hook may be there to hide secrets.
            self._hook_failed("keep", error, "that output is left out")
            data = f"[callsheet: {len(data):,} bytes left out, since keep() failed]\n".encode()
        if not data:
            return
        if launch.attempt not in self._open:
            transcript = Transcript(launch.slots, self.settings.output_bytes)
            self._open[launch.attempt] = _AttemptOutput(launch, transcript, {})
        _, transcript, finders = self._open[launch.attempt]
        transcript.append(rank, stream, data, self._stage.now())
        if launch.reports_by_output:  # the finder reads it now, since the transcript drops the middle
            if (rank, stream) not in finders:
                finders[rank, stream] = HintFinder(self.settings.line_bytes)
            finders[rank, stream].feed(data)
        self._show_observers(launch, rank, stream, data)
        self._stage.tasks.tell(OutputGrew(launch.job.id, launch, transcript))

    def on_became_ready(self, message: BecameReady) -> None:
        output = self._open.get(message.launch.attempt)  # there is none if `keep` has kept nothing
        self._stage.monitor.tell(message._replace(transcript=output.transcript if output else None))

    def on_seal(self, message: Seal) -> None:
        output = self._open.pop(message.launch_id, None)
        if output is None:  # `keep` kept nothing
            self._stage.monitor.tell(Sealed(message.launch_id, None, {}))
            return
        for rank, stream in output.transcript.streams:
            self._show_observers(output.launch, rank, stream, b"")
        hints = _best_hints(output) if message.wants_hints else {}
        self._stage.monitor.tell(Sealed(message.launch_id, output.transcript, hints))

    def _show_observers(self, launch: Launch, rank: int, stream: StreamName, data: bytes) -> None:
        observers = self._stage.observers
        if observers.on_wrote and (task := self._stage.find(launch.job.id)) is not None:
            observers.call(observers.on_wrote, task, rank, stream, data)


def _best_hints(output: _AttemptOutput) -> dict[int, Hint]:
    """Return each rank's likeliest error line, from either of its streams."""
    found = {source: finder.finish() for source, finder in output.finders.items()}
    best: dict[int, Hint] = {}
    for rank in {rank for rank, _ in found}:
        wrote_to_stderr = bool(output.transcript.last(rank, "stderr", 1))
        if hint := likelier(found.get((rank, "stderr")), found.get((rank, "stdout")), wrote_to_stderr):
            best[rank] = hint
    return best
