"""The one table of what may happen to a task.

A single `transitions` Machine holds the table and says which moves are allowed. `step` asks it once for each
pair of state and event, and remembers the answer. It asks without triggering the Machine, which would
cost tens of microseconds and write to the application's log.

An event that the table does not list changes nothing. That is no error: facts come from other
processes and arrive late, twice or out of order.
"""

from enum import StrEnum
from functools import cache

from transitions import Machine


class State(StrEnum):
    """Where a task is in its life."""

    NEW = "NEW"
    RUNNING = "RUNNING"
    DONE = "DONE"
    FAILED = "FAILED"
    CANCELED = "CANCELED"

    @property
    def terminal(self) -> bool:
        """Whether no event leads out of this state."""
        return self in TERMINAL


class Trigger(StrEnum):
    START = "start"
    SUCCEED = "succeed"
    FAIL = "fail"
    CANCEL = "cancel"


_machine = Machine(
    model=None,
    states=[state.value for state in State],
    initial="NEW",
    transitions=[
        ["start", "NEW", "RUNNING"],
        ["succeed", "RUNNING", "DONE"],
        ["fail", ["NEW", "RUNNING"], "FAILED"],
        ["cancel", ["NEW", "RUNNING"], "CANCELED"],
        # DONE, FAILED and CANCELED are dead ends.
    ],
    auto_transitions=False,  # `to_RUNNING()` would lead out of a dead end
)

TERMINAL = frozenset(state for state in State if not _machine.get_triggers(state.value))


@cache
def step(state: State, trigger: Trigger) -> State | None:
    """Return the state that `trigger` leads to, or None if it is not allowed in `state`."""
    moves = _machine.get_transitions(trigger.value, source=state.value)
    return State(str(moves[0].dest)) if moves else None


def diagram() -> str:
    """Draw the table as a Mermaid state diagram."""
    lines = ["stateDiagram-v2", f"    [*] --> {_machine.initial}"]
    for state in State:
        lines += [f"    {state} --> {to}: {trigger}" for trigger in Trigger if (to := step(state, trigger))]
    return "\n".join(lines)
