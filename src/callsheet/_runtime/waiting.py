"""Waiting for many tasks at once: `as_completed` and `settle`. Neither starts a coroutine for each task."""

from collections import deque
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from textwrap import indent
from typing import Any, Generic, TypeVar

from callsheet._engine.loops import Flag
from callsheet._model.diagnosis.wording import cause_key, story
from callsheet._runtime.handle import Handle
from callsheet._runtime.outcomes import mark_seen
from callsheet.actors.view import TaskDetails
from callsheet.statemachine.lifecycle import TERMINAL, State

T = TypeVar("T")
_NAMES_SHOWN = 5
_CAUSES_SHOWN = 20


def checked_handles(what: str, handles: Iterable[Any]) -> list[Handle[Any]]:
    if not isinstance(handles, Iterable):
        raise TypeError(f"{what} takes a list of handles, not {type(handles).__name__}.")
    listed = list(handles)
    for handle in listed:
        if not isinstance(handle, Handle):
            raise TypeError(f"{what} takes handles, which rt.spawn() returns, not {type(handle).__name__}.")
    return listed


async def as_completed(handles: list[Handle[T]]) -> AsyncIterator[Handle[T]]:
    waiting = {handle._task: handle for handle in handles}
    already_ended = {task: task.timeline[-1] for task in waiting if task.state in TERMINAL}
    ended = deque(sorted(already_ended, key=already_ended.__getitem__))
    flag = Flag()

    def note(task: TaskDetails) -> None:
        ended.append(task)
        flag.set()

    try:
        for task, handle in waiting.items():
            if task not in already_ended and not handle._waiters.for_end.add(task, note):
                ended.append(task)  # perhaps twice, which does no harm below
        while waiting:
            if not ended:
                flag = Flag()
                if not ended:  # another thread may have used the old flag meanwhile
                    await flag.wait()
            elif (task := ended.popleft()) in waiting:
                yield waiting.pop(task)
    finally:
        for task, handle in waiting.items():
            handle._waiters.for_end.remove(task, note)


@dataclass(frozen=True, slots=True, repr=False)
class Settlement(Generic[T]):
    """Ended tasks by outcome, each in the order given. Printing it shows the failures, grouped by cause."""

    done: list[Handle[T]]
    failed: list[Handle[T]]
    canceled: list[Handle[T]]

    def __str__(self) -> str:
        groups: dict[object, list[Handle[T]]] = {}
        for handle in self.failed:
            groups.setdefault(cause_key(handle.failures[0]), []).append(handle)
        parts = [f"{len(self.done)} done, {len(self.failed)} failed, {len(self.canceled)} canceled"]
        commonest_first = sorted(groups.values(), key=len, reverse=True)
        parts += map(_describe, commonest_first[:_CAUSES_SHOWN])
        if len(groups) > _CAUSES_SHOWN:
            parts.append(f"... and {len(groups) - _CAUSES_SHOWN} other causes")
        return "\n\n".join(parts)

    __repr__ = __str__


def _describe(group: list[Handle[Any]]) -> str:
    first = group[0]
    lines = [story(first.name, first.failures, len(first._task.slots))]
    if len(group) > 1:
        more = len(group) - 1 - _NAMES_SHOWN
        names = ", ".join(f"{handle.name} (id {handle.id})" for handle in group[1 : _NAMES_SHOWN + 1])
        lines.append(f"Likewise: {names}" + (f" and {more} more" if more > 0 else ""))
    return f"{len(group)} x {first.failures[0].kind}: {first.failure}\n" + indent("\n".join(lines), "    ")


async def settle(handles: list[Handle[T]]) -> Settlement[T]:
    by_state: dict[State, list[Handle[T]]] = {state: [] for state in TERMINAL}
    for handle in handles:
        if handle.state not in TERMINAL:
            await handle._ended()
        if handle.state is State.FAILED:
            mark_seen(handle._task)
        by_state[handle.state].append(handle)
    return Settlement(by_state[State.DONE], by_state[State.FAILED], by_state[State.CANCELED])
