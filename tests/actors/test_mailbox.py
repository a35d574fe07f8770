import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from callsheet.actors import Actor
from callsheet.actors.mailbox import Dispatcher


class Listening(Actor):
    def __init__(self, react=lambda message: None):
        self.heard, self.react = [], react

    def receive(self, message):
        self.heard.append(message)
        self.react(message)


def opened(*actors, wake=lambda: None):
    dispatcher = Dispatcher(wake)
    addresses = [dispatcher.mailbox(actor) for actor in actors]
    dispatcher.open()
    return dispatcher, *addresses


@pytest.fixture
def pair():
    dispatcher, first, second = opened(Listening(), Listening())
    yield dispatcher, first, second
    dispatcher.close()


@given(st.lists(st.integers(0, 150), max_size=8))
def test_messages_arrive_once_and_in_order_however_delivery_is_cut_up(bursts):
    dispatcher, first, second = opened(Listening(lambda message: second.tell(message)), Listening())
    sent = 0
    for burst in bursts:
        for _ in range(burst):
            first.tell(sent)
            sent += 1
        dispatcher.deliver(until=0)
    dispatcher.deliver(math.inf)
    dispatcher.close()
    assert first.actor.heard == second.actor.heard == list(range(sent))


def test_actor_is_fed_from_its_own_stream_in_bounded_batches(pair):
    dispatcher, first, second = pair
    for number in range(100):
        first.tell(number)
    second.tell("other")
    dispatcher.deliver(until=0)
    assert (first.actor.heard, second.actor.heard) == (list(range(64)), [])
    assert first._receiver.receive_nowait() == list(range(64, 100))
    assert second._receiver.receive_nowait() == ["other"]


def test_actor_that_talks_to_itself_starves_no_other(pair):
    dispatcher, first, second = pair
    first.actor.react = lambda message: first.tell(message)
    second.actor.react = lambda message: dispatcher.close()
    first.tell("again")
    second.tell("stop")
    dispatcher.deliver(math.inf)
    assert (first.actor.heard, second.actor.heard) == (["again"], ["stop"])


def test_wake_is_asked_for_once_until_the_mail_is_delivered():
    wakes = []
    dispatcher, first, second = opened(Listening(), Listening(), wake=lambda: wakes.append(1))
    for _ in range(2):
        for address in (first, second, first):
            address.tell("news")
        dispatcher.deliver(math.inf)
    dispatcher.close()
    assert len(wakes) == 2


def test_message_after_closing_is_dropped(pair):
    dispatcher, first, _ = pair
    first.tell("before")
    dispatcher.close()
    first.tell("after")
    dispatcher.deliver(math.inf)
    assert (first.actor.heard, dispatcher.has_mail) == ([], False)
