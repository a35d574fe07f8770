"""Whether a service's attempt is ready: every rank has said so, and any pattern has been in its output."""

import re

from callsheet._model.facts import Output, Ready, StreamName
from callsheet._model.lines import decode
from callsheet._model.serving import Address, ServiceSpec


class Readiness:
    def __init__(self, spec: ServiceSpec, ranks: int, line_bytes: int) -> None:
        self._spec = spec
        self._unready = set(range(ranks))
        self._line_bytes = line_bytes
        self._pattern = spec.pattern and re.compile(spec.pattern.pattern, spec.pattern.flags | re.MULTILINE)
        self._unfinished: dict[tuple[int, StreamName], bytes] = {}
        self.goes_by_output = spec.pattern is not None
        self.address: Address | None = None

    @property
    def reached(self) -> bool:
        return not self._unready and self._pattern is None

    def note_rank(self, fact: Ready) -> None:
        self._unready.discard(fact.rank)
        if fact.rank == 0 and fact.port is not None:
            self.address = fact.host, fact.port

    def note_output(self, fact: Output) -> None:
        if self._pattern is None:
            return
        # A line may come in pieces. One without an end is searched too, since it may be a prompt.
        data = self._unfinished.get((fact.rank, fact.stream), b"") + fact.data
        if self._pattern.search(decode(data).replace("\r\n", "\n")):
            self._pattern = None
        self._unfinished[fact.rank, fact.stream] = data[data.rfind(b"\n") + 1 :][-self._line_bytes :]

    def missing(self, is_program: bool) -> str:
        """Say what has not happened."""
        if self._pattern is not None:
            return f"no line of its output matched {self._pattern.pattern!r}"
        if self._spec.listens:
            return "it did not listen on its PORT"
        return "not all its ranks had started" if is_program else "it was still being built"
