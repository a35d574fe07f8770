"""The Dragon process on each node: a `Relay` whose packets travel in Dragon's queues.

Reading one queue and writing the other can each block, and so each has a thread. The main thread decides.
"""

import queue
from functools import partial
from typing import Any

from callsheet.backends.dragon import calls
from callsheet.backends.dragon.messages import (
    RelayConfig,
    RelayReady,
    RelayStopped,
    ReleasePlaceholders,
    StartPlaceholders,
    StopRelay,
)
from callsheet.backends.dragon.placeholders import Placeholders
from callsheet.backends.node.relay import Relay
from callsheet.backends.node.start import AgentProcess
from callsheet.backends.system.allocation import this_host
from callsheet.backends.system.reactor import Reactor
from callsheet.backends.wire.flow import MOST_IN_FLIGHT, Packet


class DragonRelay:
    def __init__(self, config: RelayConfig, agent: AgentProcess) -> None:
        self._config = config
        self._settings = settings = config.settings
        self._reactor = Reactor()
        make_inbox = partial(calls.Inbox, MOST_IN_FLIGHT, afar=not config.beside_application)
        self._inbox = calls.within(settings.start_timeout, "make a queue", make_inbox)
        self._unsent: queue.SimpleQueue[Packet | RelayReady | RelayStopped] = queue.SimpleQueue()
        self._relay = Relay(agent, self._reactor, settings, self._unsent.put)
        self._placeholders = Placeholders(self._reactor, settings, self._relay.tell)
        self._stop: StopRelay | None = None

    def serve(self, pmix_trouble: str | None) -> None:
        relay, placeholders, settings = self._relay, self._placeholders, self._settings
        agent_trouble = relay.await_greeting()
        host = this_host(self._config.host)
        self._unsent.put(
            RelayReady(self._inbox.address, host, placeholders.address, pmix_trouble, agent_trouble)
        )
        writing = relay.run_thread(self._write_to_application)
        relay.start({StartPlaceholders: placeholders.start, ReleasePlaceholders: placeholders.release})
        relay.run_thread(self._read_from_application)
        while self._stop is None:
            self._reactor.run_deferred()
            self._reactor.poll(None)

        # The ranks die before their placeholders, and both before the application is told.
        relay.end_agent(self._stop.kill)
        placeholders.close()
        placeholders.wait(settings.call_timeout)
        calls.within(settings.start_timeout, "remove a queue", self._inbox.close)
        self._unsent.put(RelayStopped())
        # The application need not wait for slow calls, but exiting with one unanswered would end Dragon.
        placeholders.wait(settings.start_timeout)
        writing.result(settings.close_timeout)

    def _write_to_application(self) -> None:
        outbox = calls.Outbox(self._config.address, self._settings, afar=not self._config.beside_application)
        outbox.forward(self._config.relay_id, self._unsent, last=RelayStopped)

    def _read_from_application(self) -> None:
        while True:
            for message in self._next_messages():
                if isinstance(message, StopRelay):
                    self._reactor.call(partial(self._on_stop, message))
                    return
                self._reactor.call(partial(self._relay.receive, message))

    def _next_messages(self) -> list[Any]:
        is_running = partial(calls.is_running, self._config.application)
        while (batch := self._inbox.get(self._settings.host_timeout)) is None:
            # Dragon ends every process with its head process, but the application may be another one.
            if not calls.within(self._settings.start_timeout, "look up the application", is_running):
                return [StopRelay(kill=True)]
        return batch.messages

    def _on_stop(self, request: StopRelay) -> None:
        self._stop = request
