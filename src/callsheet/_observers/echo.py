"""Copying tasks' output to the application's own, in whole lines."""

import contextvars
import logging
import sys
from typing import TypeAlias

from callsheet._model.facts import StreamName
from callsheet._model.lines import LineSplitter
from callsheet._model.requests import Launch

logger = logging.getLogger("callsheet")

_Source: TypeAlias = tuple[int, int, StreamName]
"""An attempt, a rank and a stream."""


class Echo:
    """A tap for the collector. Lines of a task with ranks are labelled."""

    def __init__(self, line_bytes: int) -> None:
        self._line_bytes = line_bytes
        self._splitters: dict[_Source, LineSplitter] = {}
        self._bars: dict[StreamName, tuple[_Source, int]] = {}  # who drew the open bar, and how wide
        self._complained = False
        self.contexts: dict[int, contextvars.Context] = {}
        """Each task's context at `spawn`, from which a notebook knows the cell that it belongs to."""

    def __call__(self, launch: Launch, rank: int, stream: StreamName, data: bytes) -> None:
        source = (launch.attempt, rank, stream)
        label = "" if launch.size is None else f"[{launch.job.name} rank {rank}] "
        if not data:
            text = self._draw(source, label, self._splitters.pop(source).flush(), b"\n")
        else:
            splitter = self._splitters.setdefault(source, LineSplitter(self._line_bytes))
            text = "".join(
                self._draw(source, label, splitter.feed(piece), piece[-1:])
                for piece in (data.splitlines(keepends=True) if self._bars or b"\r" in data else [data])
            )
        if text:
            self.contexts.get(launch.job.id, contextvars.Context()).run(self._write, stream, text)

    def _draw(self, source: _Source, label: str, lines: list[str], last_byte: bytes) -> str:
        """A progress bar ends in CR, and so is drawn over by whatever comes next, as its author meant."""
        stream = source[2]
        owner, width = self._bars.get(stream, (None, 0))
        if not lines:
            if last_byte == b"\n" and owner == source:
                del self._bars[stream]
                return "\n"  # its last state stays in view
            return ""
        drawn = [label + line for line in lines]
        if last_byte == b"\r":
            self._bars[stream] = source, len(drawn[-1])
        else:
            self._bars.pop(stream, None)
        drawn[0] = drawn[0].ljust(width)
        return "\n".join(drawn) + ("\r" if last_byte == b"\r" else "\n")

    def _write(self, stream: StreamName, text: str) -> None:
        file = getattr(sys, stream)  # looked up each time, since it can be redirected
        try:
            encoding = getattr(file, "encoding", None) or "utf-8"
            file.write(text.encode(encoding, "replace").decode(encoding))
            file.flush()
        except Exception as error:  # as after `| head`; the tasks are not at fault
            if not self._complained:
                self._complained = True
                logger.warning("Tasks' output cannot be echoed to sys.%s: %s", stream, error)
