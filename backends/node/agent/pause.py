"""While a worker is lent to the application, the agent does not know which rank it runs, if any."""

from collections.abc import Callable


class Pause:
    """What concerns such a worker waits here, and has the agent ask for it back."""

    def __init__(self) -> None:
        self.is_on = False
        self._waiting: list[Callable[[], object]] = []

    def begin(self, recall: Callable[[], None], take_back: Callable[[int], None]) -> None:
        self.is_on, self._recall, self._take_back = True, recall, take_back

    def end_early(self, answered: int) -> None:
        """The worker has come back by itself, unless the application has returned it first."""
        if self.is_on:
            self._take_back(answered)

    def run_after(self, action: Callable[[], object]) -> None:
        """Run it at once if there is no pause."""
        if self.is_on:
            self._waiting.append(action)
            self._recall()
        else:
            action()

    def end(self) -> None:
        waiting, self._waiting, self.is_on = self._waiting, [], False
        for action in waiting:
            action()
