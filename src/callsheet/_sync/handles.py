"""Handles, streams and iterators whose waits block. Each method only runs its `async` namesake."""

from __future__ import annotations

import threading
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    Self,
    TypeVar,
    cast,
    overload,
)

from callsheet._engine.blocking import Call, run
from callsheet._model.lines import Line
from callsheet._model.service import OnEveryRank
from callsheet._runtime import handle, item_handle, put, services, waiting
from callsheet._runtime.outcomes import outcome
from callsheet._runtime.spawner import HandleClasses
from callsheet.statemachine.lifecycle import TERMINAL, State

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
S = TypeVar("S")
S_co = TypeVar("S_co", covariant=True)
P = ParamSpec("P")


class _Source(Protocol[T_co]):
    def __anext__(self) -> Awaitable[T_co]: ...
    def aclose(self) -> Awaitable[None]: ...


class Items(Generic[T_co]):
    """An iterator that can be closed, by `close()` or by `with`. Threads that share it get each item once."""

    def __init__(self, source: AsyncIterator[T_co], owner: object = None) -> None:
        self._source = cast(_Source[T_co], source)
        self._is_generator = isinstance(source, AsyncGenerator)  # which any exception ends
        self._is_whole = True
        self._reading = threading.RLock()  # the sources are written for the coroutines of one loop
        self._owner = owner  # a runtime, which must stay open for as long as this may spawn on it

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        with self._reading:
            if not self._is_whole:
                raise RuntimeError(
                    "This iterator was interrupted, and may have lost an item. Make a new one."
                )
            call = Call()
            try:
                return run(self._source.__anext__(), call)
            except StopAsyncIteration:
                raise StopIteration from None
            except KeyboardInterrupt:
                self._is_whole = call.is_waiting and not self._is_generator
                raise

    def close(self) -> None:
        """Stop reading. That of a map or a stream cancels its unfinished tasks, and waits for their end."""
        run(self._source.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Handle(handle.Handle[T_co]):
    """A spawned task. `result()` gives its value, any number of times; Ctrl-C in there leaves it alone."""

    __slots__ = ()

    def result(self, timeout: float | None = None) -> T_co:
        """Wait for its value, or raise its exception. After `timeout` seconds, raise `TimeoutError`."""
        if timeout is not None or self._task.state not in TERMINAL:
            run(self._ended() if timeout is None else self._ended_within(timeout))
            if self._task.state not in TERMINAL:
                raise TimeoutError(f'Task "{self.name}" did not end within {timeout:g} s. It goes on.')
        return outcome(self._task)  # type: ignore[no-any-return]

    def wait(self, timeout: float | None = None) -> State:  # type: ignore[override]
        return run(super().wait(timeout))

    def cancel(self, grace: float | None = None) -> bool:  # type: ignore[override]
        return run(super().cancel(grace))

    def stacks(self) -> dict[int, str]:  # type: ignore[override]
        return run(super().stacks())

    def logs(self, follow: bool = True) -> Items[Line]:  # type: ignore[override]
        return Items(super().logs(follow))

    def stream(self: Handle[list[T]]) -> Items[T]:  # type: ignore[override]
        return Items(super().stream())


class ItemHandle(item_handle.ItemHandle, Handle[Any]):
    __slots__ = ()


class ServiceHandle(Handle[Any], services.ServiceHandle[S_co]):
    """A spawned service. A task that depends on it waits until it is ready, and `result()` for its end."""

    __slots__ = ()
    _mistaken_wait = (
        "is asked for its result(), which waits for its end, and it has had no call. "
        "Use its handle as spawn() returns it, or wait with its ready()."
    )

    def result(self, timeout: float | None = None) -> Any:
        if timeout is None:
            run(self._warn_if_awaited_by_habit())
        return super().result(timeout)

    def ready(self) -> None:  # type: ignore[override]
        run(super().ready())

    def stop(self) -> None:  # type: ignore[override]
        run(super().stop())

    if TYPE_CHECKING:  # the method is inherited, and makes handles of this module

        @overload
        def call(self, method: str, /, *args: Any, **kwargs: Any) -> Handle[Any]: ...
        @overload
        def call(
            self: ServiceHandle[OnEveryRank[S]],
            method: Callable[Concatenate[S, P], Coroutine[Any, Any, T]],
            /,
            *args: P.args,
            **kwargs: P.kwargs,
        ) -> Handle[list[T]]: ...
        @overload
        def call(
            self: ServiceHandle[OnEveryRank[S]],
            method: Callable[Concatenate[S, P], T],
            /,
            *args: P.args,
            **kwargs: P.kwargs,
        ) -> Handle[list[T]]: ...
        @overload
        def call(
            self,
            method: Callable[Concatenate[S_co, P], Coroutine[Any, Any, T]],
            /,
            *args: P.args,
            **kwargs: P.kwargs,
        ) -> Handle[T]: ...
        @overload
        def call(
            self,
            method: Callable[Concatenate[S_co, P], Iterator[T] | AsyncIterator[T]],
            /,
            *args: P.args,
            **kwargs: P.kwargs,
        ) -> Handle[list[T]]: ...
        @overload
        def call(
            self, method: Callable[Concatenate[S_co, P], T], /, *args: P.args, **kwargs: P.kwargs
        ) -> Handle[T]: ...
        def call(self, method: Any, /, *args: Any, **kwargs: Any) -> Handle[Any]: ...


class PutHandle(put.PutHandle[T_co], Handle[T_co]):
    __slots__ = ()


class Settlement(waiting.Settlement[T]):
    __slots__ = ()

    if TYPE_CHECKING:
        done: list[Handle[T]]  # type: ignore[assignment]
        failed: list[Handle[T]]  # type: ignore[assignment]
        canceled: list[Handle[T]]  # type: ignore[assignment]


BLOCKING_HANDLES = HandleClasses(Handle, ServiceHandle, PutHandle)
