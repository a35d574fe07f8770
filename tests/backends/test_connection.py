"""A connection's promises, with the test as the transport."""

import pickle

import pytest

from callsheet._model.facts import Alive, HostLost, HostUp, LaunchFailed, Withdrawn
from callsheet._model.requests import Ping, Withdraw
from callsheet._model.resources import Slot
from callsheet.backends.agents.connection import AgentConnection
from callsheet.backends.wire.messages import ReservePort, Setup, StartRank

HOST = "node1"


class Transport:
    def __init__(self):
        self.opened, self.killed, self.sent = 0, 0, []

    def open(self, listener):
        self.opened += 1

    def send(self, message, size=0):
        self.sent.append(message)

    def withdraw(self, launch_id):
        return True

    def kill(self):
        self.killed += 1


def connect(offer_early=True):
    transport, facts = Transport(), []
    connection = AgentConnection(
        HOST, transport, lambda _, said: facts.extend(said), start_attempts=3, offer_early=offer_early
    )
    connection.open()
    return connection, transport, facts


def rank(launch_id):
    setup = Setup(None, Slot(1, HOST), 2, is_program=False, fresh=False)
    return StartRank(launch_id, 1, pickle.dumps(setup), None, b"", b"", launch_id, 1)


def kinds(facts):
    """Named tuples with equal fields are equal, whatever their class."""
    return [type(fact) for fact in facts]


def test_held_messages_go_in_order_to_the_first_agent_that_greets():
    connection, transport, facts = connect()
    connection.send(rank(1), 0)
    connection.on_closed("no memory")
    connection.send(rank(2), 0)
    assert (transport.opened, transport.sent, connection.withdraw(1)) == (2, [], False)
    connection.on_greeting()
    connection.send(rank(3), 0)
    assert (transport.sent, facts) == ([rank(1), rank(2), rank(3)], [])


def test_every_request_is_answered_when_no_agent_will_start():
    connection, transport, facts = connect()
    connection.send(rank(1), 0)
    for _ in range(3):
        connection.on_closed("no memory")
    for message in (ReservePort(2), Withdraw(HOST, 7), Ping(HOST)):
        connection.send(message, 0)
    why = "the node agent failed to start 3 times: no memory"
    assert kinds(facts) == [LaunchFailed, LaunchFailed, Withdrawn, Alive]
    assert facts == [(1, 1, why), (2, None, why), ((), 7), (HOST,)]
    assert (transport.opened, transport.sent) == (3, [])


def test_loss_is_reported_once_and_nothing_is_replaced_until_the_monitor_says_so():
    connection, transport, facts = connect()
    connection.on_greeting()
    connection.on_closed("its agent died")
    connection.on_closed("and so did its queue")
    assert facts == [HostLost(HOST, "its agent died", returning=True)]
    assert (transport.opened, transport.killed) == (1, 0)


@pytest.mark.parametrize("greeted", [False, True])
def test_nothing_for_an_old_agent_reaches_the_new_one(greeted):
    connection, transport, facts = connect()
    if greeted:
        connection.on_greeting()
    connection.send(rank(1), 0)
    connection.abandon()
    connection.on_greeting()  # the old agent's, which crossed the kill
    connection.send(rank(2), 0)
    assert (transport.opened, transport.killed, facts) == (1, 1, [])
    transport.sent.clear()
    connection.on_killed(None)
    assert kinds(facts) == [HostUp]
    connection.send(rank(3), 0)
    connection.on_greeting()
    assert (transport.opened, transport.sent, kinds(facts)) == (2, [rank(3)], [HostUp])


def test_one_host_of_several_is_offered_only_when_its_new_agent_has_greeted():
    connection, _, facts = connect(offer_early=False)
    connection.on_greeting()
    connection.abandon()
    connection.on_killed(None)
    connection.on_closed("no memory")
    assert facts == []
    connection.on_greeting()
    assert kinds(facts) == [HostUp]


@pytest.mark.parametrize(("doubt", "opened"), [("no answer", 1), (None, 4)])
def test_host_is_given_up_if_the_old_agent_may_live_or_no_new_one_starts(doubt, opened):
    connection, transport, facts = connect(offer_early=False)
    connection.on_greeting()
    connection.abandon()
    connection.on_killed(doubt)
    for _ in range(5):
        connection.on_closed("no answer")
    connection.send(rank(1), 0)
    assert facts == [HostLost(HOST, "it stopped answering, and could not be brought back: no answer")]
    assert (transport.opened, transport.sent) == (opened, [])
