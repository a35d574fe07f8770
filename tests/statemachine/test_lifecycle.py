from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from callsheet.statemachine.lifecycle import State, Trigger, diagram, step


def test_table_allows_exactly_the_promised_moves():
    moves = {(state, to) for state in State for trigger in Trigger if (to := step(state, trigger))}
    assert moves == {
        ("NEW", "RUNNING"),
        ("NEW", "FAILED"),
        ("NEW", "CANCELED"),
        ("RUNNING", "DONE"),
        ("RUNNING", "FAILED"),
        ("RUNNING", "CANCELED"),
    }


@given(st.lists(st.sampled_from(Trigger)))
def test_no_order_of_events_leaves_a_terminal_state(triggers):
    history = [State.NEW]
    for trigger in triggers:
        if to := step(history[-1], trigger):
            history.append(to)
    assert len(set(history)) == len(history)
    assert not any(state.terminal for state in history[:-1])


def test_documented_diagram_is_the_machines_own():
    assert f"```mermaid\n{diagram()}\n```" in (Path(__file__).parents[2] / "docs/lifecycle.md").read_text()
