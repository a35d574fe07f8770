"""The stdio collector: bounded output for each attempt, rank and stream."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from callsheet._model.diagnosis.hints import Hint, HintFinder, Weight
from callsheet._model.facts import StreamName
from callsheet._model.requests import Job, Launch
from callsheet._model.transcript import Transcript
from callsheet.actors.actor import Actor, Stage, expect
from callsheet.actors.messages import Collect, OutputGrew, Seal, Sealed

Tap: TypeAlias = Callable[[Launch, int, StreamName, bytes], None]
"""Gets all output, unbounded, and then empty bytes for each stream that had any."""


class _Open(NamedTuple):
    launch: Launch
    transcript: Transcript
    finders: dict[tuple[int, StreamName], HintFinder]


class Collector(Actor):
    """Keeps the head and tail of each stream, and watches a command's for its likeliest error."""

    _taps: tuple[Tap, ...] = ()

    def keep(self, job: Job, rank: int, stream: StreamName, data: bytes) -> bytes:
        """Hook: see each piece of output as it arrives, and return what is to be kept of it."""
        return data

    def _join(self, stage: Stage) -> None:
        super()._join(stage)
        self._open: dict[int, _Open] = {}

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
            self._open[launch.attempt] = _Open(
                launch, Transcript(launch.slots, self.settings.output_bytes), {}
            )
        _, transcript, finders = self._open[launch.attempt]
        transcript.append(rank, stream, data, self._stage.now())
        if launch.reports_by_output:
            if (rank, stream) not in finders:
                finders[rank, stream] = HintFinder(self.settings.line_bytes)
            finders[rank, stream].feed(data)
        for tap in self._taps:
            tap(launch, rank, stream, data)
        self._stage.tasks.tell(OutputGrew(launch.job.id, launch, transcript))

    def on_seal(self, message: Seal) -> None:
        if message.attempt not in self._open:  # `keep` kept nothing
            self._stage.monitor.tell(Sealed(message.attempt, None, {}))
            return
        launch, transcript, finders = self._open.pop(message.attempt)
        for tap in self._taps:
            for rank, stream in transcript.streams:
                tap(launch, rank, stream, b"")
        hints: dict[int, Hint] = {}
        # "stderr" sorts first, and so wins a tie.
        for (rank, stream), finder in sorted(finders.items(), key=lambda item: item[0]):
            hint = finder.finish()
            if (
                hint
                and hint.weight is Weight.TROUBLE
                and stream == "stdout"
                and transcript.last(rank, "stderr", 1)
            ):
                continue  # results often speak of errors and failures, so stderr's last line is likelier
            if hint is not None and (rank not in hints or hint.weight > hints[rank].weight):
                hints[rank] = hint
        self._stage.monitor.tell(Sealed(message.attempt, transcript, hints))
