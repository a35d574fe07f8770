"""A worker's initializer, and globals that last between calls.

A function from a script arrives as code, with a copy of the globals that it uses. In a process pool all
the script's functions share their globals instead, and that is how an initializer leaves its results. So
for an `Executor`, and for a runtime with an initializer, they are bound to one namespace per module.
"""

import os
import pickle
import traceback
from collections.abc import Awaitable, Callable, Sequence
from functools import _lru_cache_wrapper
from types import FunctionType
from typing import Any, TypeAlias

from cloudpickle.cloudpickle import _function_setstate

from callsheet.backends.node.worker import arrivals
from callsheet.backends.node.worker.cleanup import Cleanup
from callsheet.backends.node.worker.script.randomness import Watched
from callsheet.backends.node.worker.script.script_setup import ScriptSetup
from callsheet.backends.wire import payloads

Source: TypeAlias = bytes | tuple[str, int, tuple[tuple[int, int], ...]]
"""A pickled initializer with its arguments, or the path, size and spans of a blob that holds them."""

CACHE_STAMP = "_callsheet_stamp"

_ABSENT = object()
_namespaces: dict[str, dict[str, Any]] = {}
_delivered: dict[tuple[str, str], object] = {}


class InitializerFailed(Exception):
    """Its message is the initializer's traceback."""


def namespace(basics: dict[str, Any]) -> dict[str, Any]:
    return _namespaces.setdefault(basics["__name__"], basics)


def fill_function(fn: FunctionType, state: tuple[Any, dict[str, Any]]) -> None:
    """Bring globals up to date with the application's, except those that this worker has assigned."""
    scope, arrived = fn.__globals__, state[1]["__globals__"]
    for name, value in list(arrived.items()):
        key = (scope["__name__"], name)
        if name in scope and (
            scope[name] is not _delivered.get(key, _ABSENT) or _same_cache(scope[name], value)
        ):
            del arrived[name]
        else:
            _delivered[key] = value
    _function_setstate(fn, state)


def stamped(cache: Any, stamp: bytes) -> Any:
    setattr(cache, CACHE_STAMP, stamp)
    return cache


def _same_cache(old: Any, new: Any) -> bool:
    """Whether both are one function under `lru_cache`, as is usual for loading a model once per worker, and
    all that it uses is as it was."""
    return type(old) is type(new) is _lru_cache_wrapper and vars(old).get(CACHE_STAMP) == vars(new).get(
        CACHE_STAMP, 0
    )


class Initializer:
    def __init__(self, script_setup: ScriptSetup) -> None:
        self._script_setup = script_setup
        self._kept: object = None  # with the classes that it brought, which later calls refer to
        self._failure: str | None = None
        self._moved: tuple[str, str] | None = None
        self.generators: list[Watched] = []
        """Those that came with it, and so are in every later task's reach."""

    def prepare(self, source: Source, state: bytes) -> None:
        """Run it, unless this worker has, and go to the directory that it chose."""
        if self._kept is None and self._failure is None:
            self._run(source, state)
        if self._failure is not None:
            raise InitializerFailed(self._failure)
        if self._moved is not None and os.getcwd() == self._moved[0]:  # else the task has one of its own
            os.chdir(self._moved[1])

    def _run(self, source: Source, state: bytes) -> None:
        script_setup, directory = self._script_setup, os.getcwd()
        try:
            script_setup.state.apply(state)
            initializer, args = self._kept = _load(source)
            script_setup.state.share(arrivals.shared)
            self.generators = list(arrivals.generators)
            script_setup.imports.loading = False
            with script_setup.initializing():
                initializer(*args)
        except BaseException as error:
            frames = error.__traceback__ and error.__traceback__.tb_next
            self._failure = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
        else:
            self._moved = None if os.getcwd() == directory else (directory, os.getcwd())
            Cleanup.current.accept()
        finally:
            script_setup.imports.loading = True
            arrivals.shared.clear()
            arrivals.generators.clear()


def _load(source: Source) -> Any:
    if isinstance(source, bytes):
        return pickle.loads(source)
    path, size, spans = source
    return payloads.loads(payloads.Blob(os.open(path, os.O_RDONLY), size, spans))


def call_each(fn: Callable[..., Any], *chunk: Sequence[Any]) -> list[Any]:
    return [fn(*args) for args in chunk]


async def await_each(fn: Callable[..., Awaitable[Any]], *chunk: Sequence[Any]) -> list[Any]:
    return [await fn(*args) for args in chunk]
