"""Speaking for a run (`_model/runs.py`) whose worker has crashed, or is held up by an item."""

from collections.abc import Callable

from callsheet._model.facts import Requested
from callsheet._model.runs import BATCHES_PER_RUN, ItemsDone
from callsheet.backends.node.agent.shared import Shared
from callsheet.backends.node.worker.run_log import RunLogReader
from callsheet.backends.system.reactor import Timer


class RunWatch:
    def __init__(self, shared: Shared, log: int, catch_up: Callable[[], None]) -> None:
        self._shared = shared
        self._log = RunLogReader(log)
        self._catch_up = catch_up
        self._timer: Timer | None = None
        self._launch_id = 0  # of a run whose `ItemsDone` has yet to be sent
        self._began = 0.0

    def begin(self, launch_id: int) -> None:
        """The worker has said that a run has started, so its deadline is at most this far off."""
        reactor = self._shared.reactor
        self._launch_id, self._began = launch_id, reactor.now()
        self._timer = reactor.after(BATCHES_PER_RUN * self._shared.settings.batch_seconds, self._look)

    def end_with_this_item(self) -> None:
        if self._launch_id:
            self._log.end(self._launch_id)

    def pass_on(self, news: Requested) -> None:
        """Take the worker's own `ItemsDone`, which may be no news."""
        if news.attempt == self._launch_id:
            assert self._timer is not None
            self._timer.cancel()
            self._launch_id = 0
            self._shared.link.send(news, news.size)

    def note_death(self) -> None:
        if self._launch_id:
            values, _ = self._log.read(self._launch_id)
            self._speak(values)

    def _look(self) -> None:
        launch_id = self._launch_id
        values, is_settled = self._log.read(launch_id)
        self._catch_up()  # after reading, since a run that has ended may have left the log to the next
        if self._launch_id != launch_id:
            return
        if is_settled:
            self._speak(values)
        else:
            self._timer = self._shared.reactor.after(self._shared.settings.batch_seconds, self._look)

    def _speak(self, values: list[bytes]) -> None:
        news = ItemsDone(values, self._shared.reactor.now() - self._began)
        self.pass_on(Requested(self._launch_id, 0, news, sum(map(len, values))))
