"""What the code of a simulated rank does before it returns, if it is a parent or a generator.

It spawns all its children, waits for them one by one or all at once, and then yields its items. Whatever
became of a child, it goes on.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from callsheet._model import inside

WINDOW = 2
"""After so many items a generator waits for `MayYield`."""
ITEM_BYTES = 100


@dataclass(slots=True)
class Script:
    children: int
    items: int
    spawned: int = 0
    pending: list[int] = field(default_factory=list)
    """The numbers of the children that it still means to wait for."""
    awaited: set[int] = field(default_factory=set)
    """Those of them that it waits for now."""
    yielded: int = 0
    yielded_nonsense: bool = False
    is_held_back: bool = False

    @property
    def is_over(self) -> bool:
        has_more = self.spawned < self.children or self.pending or self.yielded < self.items
        return not (has_more or self.is_held_back)

    def next_verbs(self) -> tuple[str, ...]:
        if self.awaited or self.is_held_back:
            return ()
        if self.spawned < self.children:
            return ("spawns a child",)
        if len(self.pending) > 1:
            return "waits for a child", "waits for all children"
        return ("waits for a child",) if self.pending else ("yields",)

    def requests(self, verb: str) -> Sequence[inside.Request]:
        """Do something about its children, and return what the rank then says to the application."""
        if verb == "spawns a child":
            self.pending.append(self.spawned)
            self.spawned += 1
            return [inside.SpawnTask(self.pending[-1], b"", b"", (), (), None)]
        if verb == "cancels a child":
            return [inside.CancelTask(self.pending[-1], None)]
        if verb == "gives up waiting":
            given_up, self.awaited = sorted(self.awaited), set()
            self.pending = [number for number in self.pending if number not in given_up]
            return list(map(inside.EndWait, given_up))
        self.awaited = set(self.pending[:1] if verb == "waits for a child" else self.pending)
        return list(map(inside.BeginWait, sorted(self.awaited)))

    def note_item(self) -> None:
        self.yielded += 1
        self.is_held_back = self.yielded % WINDOW == 0

    def take(self, answer: inside.MayYield | inside.TaskEnded | inside.Refused) -> None:
        if isinstance(answer, inside.MayYield):
            self.is_held_back = False
        elif answer.number in self.pending:
            self.awaited.discard(answer.number)
            self.pending.remove(answer.number)


def item(number: int, rank: object) -> list[str]:
    """It can be changed, as a reader's items can."""
    return [f"item {number} of {rank}"]
