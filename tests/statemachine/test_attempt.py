from callsheet.statemachine.attempt import BEING_STOPPED, OVER, TABLE, Event, Phase


def reachable_from(phase):
    found = set(TABLE[phase].values())
    return found.union(*map(reachable_from, found))  # which would not end if the table had a circle


def test_every_phase_is_reached_and_leads_to_the_release_of_the_cores():
    assert reachable_from(Phase.LAUNCHED) == set(Phase) - {Phase.LAUNCHED}
    assert [phase for phase in Phase if Phase.RELEASED not in reachable_from(phase)] == [Phase.RELEASED]


def test_attempt_that_is_over_stays_over():
    assert all(reachable_from(phase) <= OVER for phase in OVER)


def test_attempt_can_end_in_every_phase_before_it_is_over():
    assert {phase for phase in Phase if Event.LAST_EXIT in TABLE[phase]} == set(Phase) - OVER


def test_late_start_does_not_undo_a_stop():
    assert all(Phase.RUNNING not in reachable_from(phase) for phase in BEING_STOPPED)
