import subprocess
import sys

from callsheet.statemachine.worker import ACTIVITY, LIFE, UNDER_WAY, Activity, ActivityEvent, Life


def test_every_state_is_written_out():
    assert (LIFE.keys(), ACTIVITY.keys()) == (set(Life), set(Activity))


def test_worker_never_serves_again_and_is_released_only_when_dead():
    assert {(state, to) for state, moves in LIFE.items() for to in moves.values()} == {
        ("SERVING", "RETIRING"),
        ("SERVING", "DEAD"),
        ("RETIRING", "DEAD"),
        ("DEAD", "RELEASED"),
    }


def test_rank_only_goes_forward_until_its_end_is_reported():
    order = [Activity.STARTING, Activity.IDLE, Activity.CLAIMED, Activity.RUNNING, Activity.FINISHED]
    for state, moves in ACTIVITY.items():
        for event, to in moves.items():
            assert event is ActivityEvent.REPORT_END or order.index(to) > order.index(state)


def test_end_can_be_reported_whether_or_not_the_start_was_heard():
    assert {ACTIVITY[state][ActivityEvent.REPORT_END] for state in Activity} == {Activity.IDLE}


def test_rank_that_is_under_way_is_never_forgotten_without_a_report():
    for state in UNDER_WAY:
        leaving = {event for event, to in ACTIVITY[state].items() if to not in UNDER_WAY}
        assert leaving == {ActivityEvent.REPORT_END}


def test_agent_gets_its_tables_without_loading_a_heavy_library():
    source = """if True:
        import sys, callsheet.backends.node.agent.agent, callsheet.backends.node.relay
        print(*{"anyio", "transitions", "psutil", "callsheet.statemachine.worker"} & sys.modules.keys())
    """
    loaded = subprocess.check_output([sys.executable, "-c", source], text=True, timeout=60)
    assert loaded.split() == ["callsheet.statemachine.worker"]
