"""What a task brings along of the state of the user's modules.

It is plain data until it is applied, so a worker can tell whether it suits the task before any of the user's
code runs.
"""

from typing import NamedTuple

from callsheet._pickling.places import Place


class Carried(NamedTuple):
    """The application's values of some variables. Those that share objects are pickled together."""

    places: tuple[Place, ...]
    pickled: bytes
    changed: bool
    """Whether the application is known to have changed them. If not, they may well be what the worker has."""
    environment: tuple[tuple[str, str | None], ...] = ()
    """The application's values of the environment variables that they may have been computed from."""
    own_fields: tuple[tuple[str, ...], ...] = ()
    """For each, the attributes or keys that belong to the process, such as a rank."""


class Cache(NamedTuple):
    """A global that may keep results, which are right only for the settings that they were computed with."""

    place: Place
    stamp: bytes
    """A digest of the carried values that it may depend on."""
    inputs: tuple[Place, ...]
    """Where those are."""
    tables: tuple[Place, ...]
    """What can be emptied of it."""


class ModuleState(NamedTuple):
    modules: tuple[str, ...]
    """To be imported before anything is changed."""
    carried: tuple[Carried, ...]
    """Each comes after those that its pickle refers to by name."""
    caches: tuple[Cache, ...]
    generators: tuple[Place, ...]
    """The variables that hold a random generator."""
