"""Letting a task use plain `pickle` on the script's classes and functions, as `torch.save` and pools do.

Pickle looks them up in `__main__`, which a worker never runs: they arrive as code, with globals of their own.
A process that the task starts by `spawn` or `forkserver` would run the script to get them, and is sent
them instead.
"""

import pickle
import sys
from collections.abc import Callable, Iterator
from functools import partial, wraps
from types import FrameType
from typing import Any, NoReturn

from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_ID as _CLASS_OF_ID

from callsheet._pickling import places
from callsheet._pickling.picklers import Call, dumps_code
from callsheet._pickling.places import Place


def install() -> None:
    sys.modules["__main__"].__getattr__ = _find  # type: ignore[method-assign]


def pass_on_to_children(spawn: Any, module_state: Callable[[], list[tuple[Place, object]]]) -> None:
    """Add to what `multiprocessing.spawn` sends a new process before anything else."""
    prepare = spawn.get_preparation_data

    @wraps(prepare)
    def prepare_with_script(name: str) -> dict[str, Any]:
        definitions = {
            key: _or_excuse(key, value)
            for key, value in _names()
            if callable(value) and getattr(value, "__module__", None) == "__main__"
        }
        return {
            "path to callsheet": Call(exec, "import sys; sys.path[:] = path", {"path": list(sys.path)}),
            "script": Call(_take_up, dumps_code((definitions, module_state()))),
            **prepare(name),
        }

    spawn.get_preparation_data = prepare_with_script


def _take_up(pickled: bytes) -> None:
    definitions, module_state = pickle.loads(pickled)
    vars(sys.modules["__main__"]).update(definitions)
    for place, value in module_state:
        places.write(place, value)


def _or_excuse(name: str, definition: object) -> object:
    """A pool whose processes cannot find a function waits for ever, so there must be one to call."""
    try:
        dumps_code(definition)
    except Exception as error:
        return partial(_excuse, f"{name} cannot be sent to a process that the task starts: {error}")
    return definition


def _excuse(message: str, *_: object, **__: object) -> NoReturn:
    raise pickle.PicklingError(message)


def _names() -> Iterator[tuple[str, Any]]:
    """Yield the script's names, the one that counts last."""
    for cls in list(_CLASS_OF_ID.values()):  # such as an argument's, which no code names
        if cls.__module__ == "__main__" and isinstance(cls, type):
            yield cls.__qualname__, cls
    for top in sys._current_frames().values():  # a pool pickles in a thread of its own
        frame: FrameType | None = top
        scopes = {}
        while frame is not None:
            if frame.f_globals.get("__name__") == "__main__" and frame.f_globals is not vars(
                sys.modules["__main__"]
            ):
                scopes[id(frame.f_globals)] = frame.f_globals
            frame = frame.f_back
        for scope in reversed(scopes.values()):
            yield from list(scope.items())


def _find(name: str) -> object:
    # `multiprocessing` would run the whole script again if it found a `__file__`.
    if not name.startswith("__") and (found := [value for key, value in _names() if key == name]):
        return found[-1]
    raise AttributeError(f"module '__main__' has no attribute {name!r}")
