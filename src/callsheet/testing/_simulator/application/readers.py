"""The application's reading of a generator's stream, by way of the real `ItemReader`."""

from callsheet._runtime.streams import ItemReader
from callsheet._runtime.waiters import Waiters
from callsheet.actors.messages import Cancel
from callsheet.actors.view import TaskDetails


class Reader:
    """It may open the stream at any time, even after the task's end, and takes one item at a step."""

    def __init__(self, task: TaskDetails, waiters: Waiters) -> None:
        self.task = task
        self._waiters = waiters
        self._items: ItemReader | None = None
        self.is_slow = self.is_dropped = self.is_finished = False
        self.gathered = 0
        """How many items had come before the task heard of the stream."""
        self.read: list[object] = []

    @property
    def was_opened(self) -> bool:
        return self._items is not None

    @property
    def is_open(self) -> bool:
        return self._items is not None and not (self.is_dropped or self.is_finished)

    def next_verb(self) -> str | None:
        if self._items is None:
            return "streams"
        items = self.task.items
        has_news = self.task.state.terminal or (items is not None and items.launch and items.unread)
        return "reads from" if self.is_open and has_news else None

    def do(self, verb: str) -> None:
        if self._items is None:
            self._items = ItemReader(self.task, self._waiters)
        elif verb == "turns slow to read from":
            self.is_slow = True
        elif verb == "drops the stream of":
            self.is_dropped = True
            self._waiters.engine.tell_task(Cancel(self.task.id))
        elif (unread := self._items.unread()) is None:
            self.is_finished = True
        else:
            self.read.append(unread.popleft())
            if not unread:
                self._items.note_emptied()
