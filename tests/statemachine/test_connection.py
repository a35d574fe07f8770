from callsheet.statemachine.connection import CONNECTION, Connection, ConnectionEvent


def reachable(start, without=None):
    found, frontier = set(), [start]
    while frontier:
        for event, to in CONNECTION[frontier.pop()].items():
            if event is not without and to not in found:
                found.add(to)
                frontier.append(to)
    return found


def test_every_state_is_written_out_and_can_be_reached():
    assert CONNECTION.keys() == reachable(Connection.STARTING) == set(Connection)


def test_only_a_host_that_is_gone_can_never_be_up_again():
    assert {state for state in Connection if Connection.UP not in reachable(state)} == {Connection.GONE}
    assert CONNECTION[Connection.GONE] == {}


def test_nothing_is_sent_without_a_greeting():
    for state in Connection:
        assert Connection.UP not in reachable(state, without=ConnectionEvent.GREET)


def test_agent_that_was_given_up_cannot_bring_its_host_back():
    assert {ConnectionEvent.GREET, ConnectionEvent.CLOSE}.isdisjoint(CONNECTION[Connection.LOST])


def test_host_that_the_runtime_uses_can_always_be_abandoned():
    for state in (Connection.STARTING, Connection.UP, Connection.REFUSING):
        assert CONNECTION[state][ConnectionEvent.ABANDON] is Connection.LOST
