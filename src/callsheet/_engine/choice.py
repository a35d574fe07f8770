"""Choosing a runtime's backend and actors from what the user passed.

A backend's module is imported only when it is chosen, since Dragon's takes half a second to load.
"""

import logging
import os
import re
from functools import cache
from inspect import getmembers, iscoroutinefunction
from typing import Any, TypeVar

from callsheet._engine.near_misses import warn_of_near_misses
from callsheet._model import checks
from callsheet._model.environment import BACKEND
from callsheet._model.features import FEATURES
from callsheet.actors import Actor
from callsheet.backends.base import Backend
from callsheet.backends.node.worker.context import is_in_a_task
from callsheet.backends.system.allocation import unused_nodes

A = TypeVar("A", bound=Actor)
ENTRY_POINTS = "callsheet.backends"
_OURS = ("dask", "dragon", "local", "slurm")
_HOOKS = (
    *("priority", "group_of", "group_limit", "group_priority", "blame", "stop_signal", "keep"),
    *("start", "stop", "on_launch", "on_signal", "on_inspect", "on_ping", "on_abandon"),
    *("find_hosts", "start_agent", "describe", "address"),
)
_SLURMS_NUMBERS = {"nodes", "max_jobs", "idle"}


def choose_backend(backend: object) -> Backend:
    if backend is None:
        backend = _default()
    if isinstance(backend, str):
        backend = _named(backend)
    chosen = choose_actor("backend", backend, Backend)
    if isinstance(chosen.features, str):
        raise TypeError(f"{type(chosen).__name__}.features must be a set, such as {{{chosen.features!r}}}.")
    if unknown := sorted(set(chosen.features) - FEATURES.keys()):
        checks.known(f"{type(chosen).__name__}.features", unknown, FEATURES)
    return chosen


def _default() -> object:
    if named := os.environ.get(BACKEND, "").strip():
        try:
            return _named(named)
        except (ValueError, TypeError) as error:
            raise type(error)(f"{BACKEND} is {named!r}. {error}") from error
    # The launcher sets this. Asking Dragon itself would cost every other program half a second.
    if "DRAGON_GS_QD" in os.environ:
        return "dragon"
    if "SLURM_JOB_ID" in os.environ:
        _mention_unused_nodes()
    return "local"


@cache  # which makes it once in a process
def _mention_unused_nodes() -> None:
    if (unused := unused_nodes()) and not is_in_a_task():
        logging.getLogger("callsheet").warning(
            'callsheet %s. To use the whole allocation, set %s=slurm, or give Runtime("slurm") or '
            '--backend slurm. To keep to this machine without this notice, name "local" in the same way.',
            unused,
            BACKEND,
        )


def _named(text: str) -> object:
    """Make the backend of a text such as "local" or "slurm:partition=gpu,max_jobs=4"."""
    name, _, rest = (part.strip() for part in text.partition(":"))
    if name in ("local", "dragon") and rest:
        raise ValueError(f"The backend {name!r} takes no options. Leave out {rest!r}.")
    if name == "local":
        from callsheet.backends.local import LocalBackend

        return LocalBackend()
    if name == "dragon":
        from callsheet.backends.dragon.backend import DragonBackend

        return DragonBackend()
    if name == "dask":
        from callsheet.backends.dask.backend import Dask

        return Dask(rest.removeprefix("address=") or None)
    if name == "slurm" and rest:
        from callsheet.backends.slurm.on_demand import Slurm

        options = _options(rest)
        return Slurm(
            **options | {key: _number(key, options[key]) for key in options.keys() & _SLURMS_NUMBERS}
        )
    if name == "slurm":
        from callsheet.backends.slurm.inside import SlurmAllocation

        return SlurmAllocation()
    found = _registered()
    if text in found:  # a name may itself have a colon
        return found[text].load()
    if name not in found:
        raise ValueError(
            f"There is no backend {name!r}. The backends are: {', '.join(sorted({*_OURS, *found}))}."
        )
    return found[name].load()(**_options(rest)) if rest else found[name].load()


def _registered() -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {each.name: each for each in entry_points(group=ENTRY_POINTS)}


def _options(text: str) -> dict[str, Any]:
    """A comma parts two options only before a name and its `=`, so a value may be a list such as "a,b"."""
    options: dict[str, Any] = {}
    for option in re.split(r"\s*,\s*(?=-{0,2}[a-z][\w-]*\s*=)", text.rstrip(", ")):
        name, equals, value = (part.strip() for part in option.partition("="))
        name = name.lstrip("-").replace("-", "_")
        if not (equals and value and name.isidentifier()):
            raise ValueError(
                f"{option!r} is no option. Write name=value, as in partition=gpu or exclusive=true."
            )
        if name in options:
            raise ValueError(f"The option {name} is given twice. Give it once.")
        options[name] = {"true": True, "false": False}.get(value.lower(), value)
    return options


def _number(name: str, text: object) -> Any:
    try:
        number = float(str(text))
    except ValueError:
        raise ValueError(f"{name} must be a number, such as {name}=2, not {text!r}.") from None
    return int(number) if number.is_integer() else number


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
    check_hooks(type(actor), base)
    return actor


def check_hooks(cls: type, base: type) -> None:
    # The nearest class of ours, since `AgentBackend` has hooks of its own.
    base = next(
        each for each in cls.__mro__ if each.__module__.startswith("callsheet.") and issubclass(each, base)
    )
    warn_of_near_misses(cls, base, (hook for hook in _HOOKS if hasattr(base, hook)))
