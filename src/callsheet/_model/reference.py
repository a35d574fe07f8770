"""What the layers below the runtime know of a handle."""

from abc import abstractmethod


class TaskReference:
    """Stands for another task's value among a task's arguments. `Handle` is the one kind.

    A record has to tell these from ordinary arguments, and may not import the runtime that defines `Handle`.
    """

    __slots__ = ()

    @property
    @abstractmethod
    def name(self) -> str: ...
