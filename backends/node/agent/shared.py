"""What all the workers of one agent have in common.

It lies below the core queues, the pool and the workers, so that none of them needs one above itself.
"""

import os
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from callsheet._model.facts import Shortage
from callsheet._model.requests import ModuleText
from callsheet._model.serving import CallsOf
from callsheet.backends.node.agent.calls import ServiceCalls
from callsheet.backends.node.agent.machine import Machine
from callsheet.backends.node.worker.descriptors import Inheritance
from callsheet.backends.node.worker.setup import setup_resolver
from callsheet.backends.system import limits
from callsheet.backends.wire.channel import Channel
from callsheet.backends.wire.messages import AgentConfig, StartRank

if TYPE_CHECKING:
    from callsheet.backends.node.agent.servers import Server


class Shared:
    def __init__(self, machine: Machine, link: Channel, config: AgentConfig) -> None:
        settings = config.settings
        self._host = config.host
        self.machine = machine
        self.reactor = machine.reactor
        self.link = link
        """To the application."""
        self.settings = settings
        self.grace = config.grace
        self.texts: dict[int, list[ModuleText]] = {}
        """The user's modules, by edition."""
        self.calls: dict[CallsOf, ServiceCalls] = {}
        """For each rank of a service that is ready."""
        self.servers: dict[Hashable, Server] = {}
        """The services that are programs, by the key of their core queue."""
        self.paused: set[Callable[[], None]] = set()
        """What to call to read output again, for each worker whose output waits for the application."""
        link.on_caught_up = self._resume
        self.lines = 0
        """How many workers have opened one."""
        self.is_short = False
        """Whether ranks wait because the host is short of descriptors or processes."""
        self.on_room: Callable[[], None] = lambda: None
        """To be called while they do, when a worker falls free, is released, or may have begun to wait."""
        self._reported_shortage = False
        self.is_leaving = False
        """Whether the host is being taken away, so that nothing more may start."""

        host_env = dict(os.environ) if config.remote else None
        self.resolve = setup_resolver(host_env)
        self.memory = machine.memory
        self.on_work: Callable[[bool], None] = lambda is_measured: None
        """To be called when a worker that had no ranks is given some."""
        self.inheritance = Inheritance(settings, host_env, machine.descriptor_limits, machine.pid)

    @property
    def is_behind(self) -> bool:
        """Whether so much waits for the application that output should wait too."""
        return self.link.backlog > self.settings.link_backlog_bytes and self.link.open

    def rank_of(self, start: StartRank) -> int:
        return self.resolve(start.setup).setup.slot.rank

    def report_shortage(self, error_number: int | None) -> None:
        if not self._reported_shortage:
            self._reported_shortage = True
            self.link.send(Shortage(self._host, limits.describe_shortage(error_number)))

    def _resume(self) -> None:
        while self.paused:
            self.paused.pop()()
