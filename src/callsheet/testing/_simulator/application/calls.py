"""What the application does of its own accord. Each verb reads in a story."""

from typing import NamedTuple

from callsheet.actors.view import TaskDetails
from callsheet.testing._simulator.stage import Step

VERBS = (
    *("spawns", "cancels", "kills", "asks for the stacks of", "shuts down", "forwards a signal"),
    *("closes", "goes on closing", "stops", "loses its loop", "breaks down"),
    *("streams", "reads from", "turns slow to read from", "drops the stream of"),
    *("waits for its record", "has room in its record", "hears from its record", "hears all from its record"),
    *("reads its map", "turns slow to read its map", "closes its map", "drops its map"),
    *("takes a call from another thread", "cancels the future of", "is answered about"),
)


class Call(NamedTuple):
    verb: str
    task: int | None = None
    name: str = ""


def call(verb: str, task: TaskDetails | None = None, fault: str | None = None) -> Step:
    return Step("app", "tasks", Call, Call(verb) if task is None else Call(verb, task.id, task.name), fault)
