"""Choosing a runtime's backend and actors from what the user passed.

A backend's module is imported only when it is chosen, since Dragon's takes half a second to load.
"""

import os
from inspect import getmembers, iscoroutinefunction
from typing import TypeVar

from callsheet._model import checks
from callsheet._model.features import FEATURES
from callsheet.actors import Actor
from callsheet.backends.base import Backend

A = TypeVar("A", bound=Actor)
ENTRY_POINTS = "callsheet.backends"


def choose_backend(backend: object) -> Backend:
    if backend is None:
        # The launcher sets this. Asking Dragon itself would cost every other program half a second.
        backend = "dragon" if "DRAGON_GS_QD" in os.environ else "local"
    if backend == "dragon":
        from callsheet.backends.dragon.backend import DragonBackend

        return DragonBackend()
    if backend == "local":
        from callsheet.backends.local import LocalBackend

        return LocalBackend()
    if isinstance(backend, str):
        backend = _registered(backend)
    chosen = choose_actor("backend", backend, Backend)
    if isinstance(chosen.features, str):
        raise TypeError(f"{type(chosen).__name__}.features must be a set, such as {{{chosen.features!r}}}.")
    if unknown := sorted(set(chosen.features) - FEATURES.keys()):
        checks.known(f"{type(chosen).__name__}.features", unknown, FEATURES)
    return chosen


def _registered(name: str) -> object:
    from importlib.metadata import entry_points

    found = entry_points(group=ENTRY_POINTS)
    if name not in found.names:
        names = ", ".join(sorted({"dragon", "local", *found.names}))
        raise ValueError(f"There is no backend {name!r}. The backends are: {names}.")
    return found[name].load()


def choose_actor(role: str, given: object, base: type[A]) -> A:
    if given is None:
        return base()
    actor = given() if isinstance(given, type) and issubclass(given, base) else given
    if not isinstance(actor, base):
        raise TypeError(
            f"{role} must be a subclass of {base.__name__}, or an instance of one, not {given!r}."
        )
    for name, method in getmembers(type(actor), iscoroutinefunction):
        if name.startswith("on_") or hasattr(base, name):
            raise TypeError(
                f"{method.__qualname__} cannot be async: an actor's methods are called, never awaited."
            )
    return actor
