"""A relay needs no Dragon: here it runs on a thread, and its packets travel as pickles."""

import os
import pickle
import signal
import threading
import time
from functools import partial

import anyio
import pytest

from callsheet import Runtime, Settings, Task
from callsheet.backends.agents.backend import AgentBackend
from callsheet.backends.agents.relay_link import RelayLink
from callsheet.backends.node.relay import Relay
from callsheet.backends.node.start import AgentProcess
from callsheet.backends.system.allocation import this_host
from callsheet.backends.system.reactor import Reactor
from callsheet.backends.system.threads import in_thread
from callsheet.testing.conformance.support import FOREVER, alive, failed, lines, states

pytestmark = pytest.mark.anyio

HOST = "far"
SETTINGS = Settings(link_backlog_bytes=2**16, inline_bytes=2**17)


def carrier(reactor, receive):
    return lambda packet: reactor.call(partial(receive, pickle.loads(pickle.dumps(packet))))


class ThreadTransport:
    def __init__(self, reactor):
        self.near = reactor

    def open(self, listener):
        self.listener, self.far, self.serving = listener, Reactor(), True
        to_application = carrier(self.near, lambda packet: link.receive(packet))
        relay = Relay(AgentProcess(HOST, SETTINGS), self.far, SETTINGS, to_application)
        link = self.link = RelayLink(HOST, self.near, SETTINGS, carrier(self.far, relay.receive), listener)
        self.thread = in_thread("relay", partial(self.serve, relay))

    def send(self, message, size=0):
        self.link.send(message, size)

    def withdraw(self, launch_id):
        return self.link.withdraw(launch_id)

    def kill(self):
        self.stop()
        self.thread.add_done_callback(lambda _: self.near.call(partial(self.listener.on_killed, None)))

    def stop(self):
        self.far.call(partial(setattr, self, "serving", False))

    def serve(self, relay):
        assert relay.await_greeting() is None
        self.near.call(self.listener.on_greeting)
        relay.start({})
        while self.serving:
            self.far.run_deferred()
            self.far.poll(None)
        relay.end_agent(kill=True)
        self.far.close()


class RelayedBackend(AgentBackend):
    def start(self):
        self.transport = ThreadTransport(self._reactor)
        self._connect(HOST, self.transport, start_attempts=1, offer_early=False)
        return [this_host(HOST)]

    def stop(self):
        self.transport.stop()
        self.transport.thread.result()


@pytest.fixture
async def rt():
    async with Runtime(RelayedBackend(), cores=2, settings=SETTINGS) as runtime:
        yield runtime
        await runtime.aclose(cancel=True)


async def test_values_of_any_size_errors_and_ranks_cross_a_relay(rt):
    assert [value async for value in rt.map(abs, range(-3000, 0))] == list(range(3000, 0, -1))
    data = os.urandom(2**20)
    assert await rt.spawn(Task(lambda got: got[::-1], (data,), ranks=2)) == [data[::-1]] * 2
    with pytest.raises(KeyError, match="label"):
        await rt.spawn(Task(lambda: {}["label"]))


async def test_task_on_its_way_is_cancelled_without_a_word_from_the_relay():
    backend, thaw = RelayedBackend(), threading.Event()
    async with Runtime(backend, cores=1, settings=SETTINGS) as rt:
        await rt.spawn(Task(int))
        backend.transport.far.call(thaw.wait)
        try:
            arriving = rt.spawn(Task(len, (bytes(2**20),)))
            await anyio.wait_all_tasks_blocked()
            assert await arriving.cancel()
        finally:
            thaw.set()
        assert states(arriving) == ["NEW", "CANCELED"]
        assert await rt.spawn(Task(abs, (-1,))) == 1


async def test_agent_that_dies_behind_a_relay_is_replaced(rt):
    running = rt.spawn(Task(lambda: (print(os.getppid(), os.getpid()), time.sleep(FOREVER))))
    agent, worker = (await lines(running))[0].split()
    os.kill(int(agent), signal.SIGKILL)
    assert "its agent died: killed by SIGKILL" in (await failed(running)).failure.message
    assert await rt.spawn(Task(abs, (-1,))) == 1
    assert not alive(worker)
