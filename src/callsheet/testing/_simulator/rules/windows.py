"""How many brief tasks or calls one worker may hold: half a lookahead of work, by the recent durations."""

from callsheet.testing._simulator.stage import SimulatedStage

_TASKS_AVERAGED = 8
_SECONDS_AROUND_A_TASK = 0.0002


class Window:
    def __init__(self, stage: SimulatedStage, typical: float | None) -> None:
        self._stage = stage
        self.typical = typical

    def note(self, seconds: float) -> None:
        typical = seconds if self.typical is None else self.typical
        self.typical = typical + (seconds - typical) / _TASKS_AVERAGED

    @property
    def size(self) -> int:
        """It counts the one that runs."""
        if self.typical is None:
            return 1
        behind = int(self._stage.lookahead / 2 / (self.typical + _SECONDS_AROUND_A_TASK))
        return min(1 + behind, self._stage.settings.send_ahead)
