"""Stories that long explorations found, and stories in the words of the first release."""

from pathlib import Path

import pytest

from callsheet import Command, Retry, Task
from callsheet.backends import Host
from callsheet.testing import Scenario, replay
from callsheet.testing._simulator.story import follow
from callsheet.testing._simulator.subject import Subject

# Each is a scenario, its tasks' final states, and a random run of commit 205d154 that led to them.
RELEASED = (Path(__file__).parent / "released_stories.txt").read_text().strip().split("\n\n")

TWO_ATTEMPTS_OUTLIVE_THEIR_KILLS = """
    app spawns a
    tasks -> submitter: Job(a)
    app spawns c
    tasks -> submitter: Job(c)
    submitter -> submitter: Schedule()
    submitter -> monitor: Launch(a on n1)
    submitter -> monitor: Launch(c on n2)
    monitor -> backend: Launch(a on n1)
    monitor -> backend: Launch(c on n2)
    a starts
    a is seen to run
    backend -> monitor: Started(a)
    monitor -> tasks: Began(a)
    a turns unkillable
    c starts
    c turns unkillable
    c is seen to run
    backend -> monitor: Started(c)
    monitor -> tasks: Began(c)
    clock -> monitor: TimeoutExpired(c)
    monitor -> reaper: Stop(c)
    reaper -> monitor: Inspect(c)
    monitor -> backend: Inspect(c)
    clock -> reaper: InspectionExpired(c)
    clock -> reaper: GraceExpired(c)
    reaper -> monitor: Signal(c, SIGTERM)
    reaper -> monitor: Signal(c, SIGKILL)
    monitor -> backend: Signal(c, SIGTERM)
    monitor -> backend: Signal(c, SIGKILL)
    clock -> reaper: KillExpired(c)
    reaper -> monitor: KillUnconfirmed(c)
    monitor -> reaper: Answered(c)
    monitor -> tasks: Ended(c)
    clock -> tasks: DelayExpired(c)
    tasks -> submitter: Job(c#2)
    submitter -> submitter: Schedule()
    submitter -> monitor: Launch(c#2 on n1)
    monitor -> backend: Signal(c, SIGKILL)
    monitor -> backend: Launch(c#2 on n1)
    c#2 starts
    c#2 is seen to run
    backend -> monitor: Started(c#2)
    monitor -> tasks: Began(c#2)
    clock -> monitor: TimeoutExpired(c#2)
    monitor -> reaper: Gone(c)
    monitor -> reaper: Stop(c#2)
    reaper -> monitor: Inspect(c#2)
    monitor -> backend: Inspect(c#2)
    backend -> monitor: Inspected(c#2)
    monitor -> reaper: Answered(c#2)
    reaper -> monitor: Signal(c#2, SIGTERM)
    monitor -> backend: Signal(c#2, SIGTERM)
    c#2 dies of the signal
    backend -> monitor: Exited(c#2, code -15)
    monitor -> reaper: Gone(c#2)
    monitor -> submitter: Quarantined(c)
    monitor -> submitter: Released(c#2)
    monitor -> tasks: Ended(c#2)
    clock -> tasks: DelayExpired(c)
    tasks -> submitter: Job(c#3)
    submitter -> submitter: Schedule()
    submitter -> monitor: Launch(c#3 on n1)
    monitor -> backend: Launch(c#3 on n1)
    c#3 starts
    c#3 turns unkillable
    app spawns d
"""


def test_each_live_attempt_of_one_task_holds_a_core():
    retried = Task(print, name="c", timeout=10, retry=Retry(2, on=["timeout", "lost"]))
    scenario = Scenario(
        [Task(print, name="a"), retried, Task(print, name="d")], [Host("n1", 2), Host("n2", 1)]
    )
    end = replay(scenario, TWO_ATTEMPTS_OUTLIVE_THEIR_KILLS)
    assert [handle.state for handle in end.handles.values()] == ["DONE", "FAILED", "DONE"]


@pytest.mark.parametrize("stored", RELEASED, ids=range(len(RELEASED)))
def test_story_of_the_first_release_is_followed_without_skipping_a_step(stored):
    source, endings, *lines = stored.splitlines()
    scenario = eval(source, {kind.__name__: kind for kind in (Scenario, Task, Command, Retry, Host)})
    told = follow(scenario, Subject.of({}, ()), lines)
    renamed = [line.replace("Recall(", "Withdraw(").replace("Lanes(", "CoreQueues(") for line in lines]
    assert (told.broken, told.lines) == (None, renamed)
    handles = replay(scenario, "\n".join(lines)).handles
    assert [handle.state for handle in handles.values()] == endings.split()
