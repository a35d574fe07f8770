"""A run's setup as this host sees it."""

import os
import pickle
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache
from typing import NamedTuple

from callsheet._model.environment import rank_directory, rank_environment
from callsheet.backends.wire.messages import Setup


class Profile(NamedTuple):
    setup: Setup
    env: dict[str, str]
    cwd: str
    path: list[str]
    kind: Hashable
    """Runs of one kind can share a worker. Modules read variables when imported, so all of them count."""


def profile_reader(host_env: Mapping[str, str] | None) -> Callable[[bytes], Profile]:
    @lru_cache(maxsize=256)
    def read(data: bytes) -> Profile:
        setup: Setup = pickle.loads(data)
        surroundings, slot = setup.surroundings, setup.slot
        env = rank_environment(surroundings, slot, setup.size, host_env)
        own = {**surroundings.overlay, **(slot.env or {})}
        env |= {name: value for name, value in setup.rendezvous if name not in own}
        cwd = rank_directory(surroundings, slot)
        added = [
            os.path.join(cwd, entry) for entry in (own.get("PYTHONPATH") or "").split(os.pathsep) if entry
        ]
        path = [*added, *surroundings.path]
        kind = slot.cpus if setup.is_program else repr((slot.cpus, sorted(env.items()), path, setup.edition))
        return Profile(setup, env, cwd, path, kind)

    return read
