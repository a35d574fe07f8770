"""What all the workers of one agent have in common.

It lies below the core queues, the pool and the workers, so that none of them needs one above itself.
"""

import os
import resource
from collections.abc import Callable

from callsheet._model.requests import ModuleText
from callsheet._model.settings import Settings
from callsheet.backends.node.worker.descriptors import Inheritance
from callsheet.backends.node.worker.setup import setup_resolver
from callsheet.backends.system.allocation import out_of_memory_kills
from callsheet.backends.system.reactor import Reactor
from callsheet.backends.wire.channel import Channel
from callsheet.backends.wire.messages import StartRank


class Shared:
    def __init__(self, reactor: Reactor, link: Channel, settings: Settings, remote: bool) -> None:
        self.reactor = reactor
        self.link = link
        """To the application."""
        self.settings = settings
        self.texts: dict[int, list[ModuleText]] = {}
        """The user's modules, by edition."""
        self.paused: set[Callable[[], None]] = set()
        """What to call to read output again, for each worker whose output waits for the application."""
        link.on_caught_up = self._resume

        host_env = dict(os.environ) if remote else None
        self.resolve = setup_resolver(host_env)
        self._memory_kills = out_of_memory_kills()

        # A worker takes ten of the agent's descriptors. Tasks get the usual limit back.
        usual, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self.inheritance = Inheritance(settings, host_env, (usual, most), os.getpid())

    def rank_of(self, start: StartRank) -> int:
        return self.resolve(start.setup).setup.slot.rank

    def killed_for_memory(self) -> bool:
        """Whether the kernel has made a kill for want of memory that no other death accounts for."""
        unexplained = out_of_memory_kills() > self._memory_kills
        if unexplained:
            self._memory_kills += 1
        return unexplained

    def _resume(self) -> None:
        while self.paused:
            self.paused.pop()()
