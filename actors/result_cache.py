"""What a store of earlier results must do to spare tasks from running. A run record is one.

Unlike an observer, a cache changes what runs. It takes part at two moments. At `spawn` it looks at what the
task is made of, while that is still at hand. Later, when the task's dependencies are DONE and so its inputs
are known, it is asked whether it has the value.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from callsheet._model.files import After
from callsheet._model.options import Options
from callsheet._model.reference import TaskReference
from callsheet.actors.dependencies import Dependencies
from callsheet.actors.view import TaskDetails


class Call(NamedTuple):
    """What one task is made of."""

    subject: Any
    """What `ResultCache.describe` returned for its function or command."""
    key: str | None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None


class ResultCache(Protocol):
    folder: str
    """Where hosts may keep the digests of files."""

    def describe(self, what: object, options: Options, keyed: bool) -> Any:
        """Describe a function or a `Command`, for any number of tasks. Called in the spawning thread."""

    def enter(
        self, task: TaskDetails, call: Call, inputs: Sequence[TaskReference], classes: Sequence[object]
    ) -> tuple[Any, bool]:
        """Return a new task's entry, and whether to `consult` about it. Called in the spawning thread.

        `inputs` are the handles among its arguments, and `classes` those that its value may refer to.
        """

    def consult(self, task: TaskDetails, dependencies: Dependencies) -> tuple[Any, bool]:
        """Return the entry of a task that could run now, and whether to wait for `CacheAnswered`."""

    def with_files(self, task: TaskDetails, after: After | str) -> Any:
        """Return the entry of a task that has run, given its files or why they could not be looked at."""
