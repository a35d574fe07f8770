"""A task's stack shows the task, whichever of callsheet's own functions is running on top of it."""

import sys

import pytest

from callsheet import Runtime, Task, context
from callsheet.backends.node.probe._callsheet_probe import _own_frames

pytestmark = pytest.mark.anyio


def stacks_during(action):
    """Take one at every call and return."""
    stacks = set()
    sys.setprofile(lambda frame, *_: stacks.add(tuple(each.f_code.co_name for each in _own_frames(frame))))
    try:
        action()
    finally:
        sys.setprofile(None)
    return stacks


ACTIONS = {
    "import": lambda: __import__("colorsys"),
    "print": lambda: print("a line"),
    "heartbeat": lambda: context().heartbeat(),
    "sub-task": lambda: context().spawn(Task(abs, (-1,))).result(),
}


@pytest.mark.parametrize("action", ACTIONS)
async def test_stack_starts_at_the_task_at_every_moment(action):
    async with Runtime(cores=1) as rt:
        stacks = await rt.spawn(Task(stacks_during, (ACTIONS[action],)))
    assert {stack[:1] for stack in stacks} == {("stacks_during",)}
