"""Messages keep their names on the way, and a worker's news is heard once, by whichever way it comes."""

import os
import pickle
import socket
import weakref
from contextlib import ExitStack

from hypothesis import given
from hypothesis import strategies as st

from callsheet import Settings
from callsheet._model.facts import Alive, Output, Started
from callsheet.backends.node.agent.pause import Pause
from callsheet.backends.node.agent.worker_channel import WorkerChannel
from callsheet.backends.node.worker.journal import create_journal
from callsheet.backends.node.worker.reporter import Reporter
from callsheet.backends.system.reactor import Reactor
from callsheet.backends.wire import payloads
from callsheet.backends.wire.messages import (
    CLAIMED,
    NOT_BEGUN,
    STARTED,
    Finished,
    Greeting,
    ReleasePort,
    ReservePort,
    Returned,
    StartRank,
)
from callsheet.backends.wire.rows import FAST_KINDS, from_rows, to_rows

KINDS = [StartRank, Returned, Finished, Started, Output, Alive, ReservePort, ReleasePort, Greeting]


@given(st.lists(st.sampled_from(KINDS)))
def test_any_mixture_of_kinds_arrives_in_order_and_named(kinds):
    sent = [kind._make([number] * len(kind._fields)) for number, kind in enumerate(kinds)]
    arrived = from_rows(pickle.loads(pickle.dumps(to_rows(sent))))
    assert (arrived, list(map(type, arrived))) == (sent, kinds)


def test_fast_kinds_travel_without_their_classes():
    sent = [kind._make([0] * len(kind._fields)) for kind in FAST_KINDS]
    assert b"callsheet" not in pickle.dumps(to_rows(sent))


class Listener:
    def __init__(self):
        self.results, self.phase = [], NOT_BEGUN

    def on_news(self, messages, phase):
        assert messages or phase > self.phase
        self.results += messages
        self.phase = phase

    def on_file(self):
        raise AssertionError("no result is that large")

    def on_closed(self, error):
        raise AssertionError(error)


# Whether it looks brief, the phases that it enters, the size of its result, and whether the agent looks.
RANKS = st.tuples(
    st.booleans(),
    st.sampled_from([[STARTED], [CLAIMED], [CLAIMED, STARTED]]),
    st.sampled_from([0, 10, 5000]),
    st.booleans(),
)


@given(st.lists(RANKS, max_size=20))
def test_agent_knows_every_earlier_result_and_the_culprit_whenever_a_task_could_crash(ranks):
    with ExitStack() as stack:
        agents, workers = map(stack.enter_context, socket.socketpair())
        stack.callback((reactor := Reactor()).close)
        stack.callback(os.close, journal := create_journal())
        listener, results = Listener(), []
        reporter = Reporter(workers, journal, batch_seconds=3600, queue=())
        channel = WorkerChannel(reactor, Settings(), agents, journal, listener, lambda: None, Pause())
        for number, (brief, phases, size, looks) in enumerate(ranks):
            reporter.expects_brief = brief
            for phase in phases:
                reporter.enter(phase)
                if looks:
                    channel.catch_up()
                    assert (listener.results, listener.phase) == (results, phase)
            results.append(Finished(0.0, number, 0, bytes(size), False, STARTED in phases, False))
            reporter.finish(tuple(results[-1]))
        reporter.send()
        channel.catch_up()
        assert (listener.results, listener.phase) == (results, NOT_BEGUN)


def test_blob_cannot_be_found_by_a_weak_reference_while_its_file_is_closed(monkeypatch):
    found, close = [], os.close
    monkeypatch.setattr(os, "close", lambda fd: (found.append(reference()), close(fd)))
    blob = payloads.Blob(os.open(os.devnull, os.O_RDONLY), 0, ())
    reference = weakref.ref(blob)
    monkeypatch.undo()
    del blob
    assert found == [None]
