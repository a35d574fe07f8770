"""Races and deadlocks of services and sub-tasks, each as the steps that lead to it."""

from dataclasses import replace

import pytest

from callsheet import Retry, Service, Task
from callsheet.backends import Host
from callsheet.testing import Scenario
from callsheet.testing._simulator.rules.moments import ending
from callsheet.testing._simulator.scenario import USUAL_SETTINGS
from callsheet.testing._simulator.story import follow
from callsheet.testing._simulator.subject import Subject

ONE_GPU = [Host("n1", 2, gpus=("0",))]
TWO_HOSTS = [Host("n1", 1), Host("n2", 1)]
S_SERVES = "app spawns s; s starts; s gets ready; monitor -> tasks: BecameReady(s)"


def task(name, **options):
    return Task(print, name=name, **options)


def service(name, **options):
    return Service(object, name=name, **options)


def waits(name):
    return f"{name} starts; {name} spawns a child; {name} waits for a child"


def tell(scenario, *story):
    """Take every step, delivering other messages only until it is possible."""
    steps = [step.strip() for line in story for step in line.split(";")]
    told = follow(scenario, Subject.of({}, ()), steps, patient=True)
    if told.broken:
        raise told.violation()
    taken = iter(told.lines)
    assert [step for step in steps if step not in taken] == []
    return told


def run(scenario, *story):
    return tell(scenario, *story).world.app.handles


def endings(handles):
    return {name: ending(handle) for name, handle in handles.items()}


def test_sub_task_fails_if_its_parent_holds_the_only_gpu_that_was_not_lost():
    hosts = [Host(name, 1, gpus=("0",)) for name in ("n1", "n2")]
    scenario = Scenario([task("a", gpus=1), task("b", gpus=0.5)], hosts, parents={"b": "a"})
    end = run(
        scenario, "host n1 is lost for good; monitor -> submitter: HostLost(n1); app spawns a", waits("a")
    )
    assert endings(end) == {"a": "DONE", "b": "launch"}
    assert '"a" holds what it needs of what has not been lost' in end["b"].failure.message


def test_task_is_held_up_by_a_service_on_the_only_host_that_was_not_lost():
    story = "app spawns s; s starts; s gets ready; host n2 is lost for good; app spawns a"
    end = run(Scenario([service("s", host="n1"), task("a", after=["s"])], TWO_HOSTS), story)
    assert endings(end) == {"s": "DONE", "a": "launch"}


def test_task_is_held_up_by_a_service_beside_a_process_that_cannot_be_killed():
    scenario = Scenario([service("s"), task("a", timeout=1), task("b")], warm=False)
    end = run(scenario, S_SERVES, "app spawns a; a starts; a turns unkillable; app spawns b")
    assert endings(end) == {"s": "DONE", "a": "lost", "b": "launch"}


def test_release_of_a_sub_task_may_overtake_its_quarantine():
    end = run(
        Scenario([task("a"), task("b")], parents={"b": "a"}),
        "app spawns a; a starts; a spawns a child; b starts; app kills b",
        "clock -> reaper: KillExpired(b); reaper -> monitor: KillUnconfirmed(b)",
        "monitor -> backend: Signal(b, SIGKILL); b dies of the signal",
        "backend -> monitor: Exited(b, code -9)",
        "monitor -> tasks: ReleasedChild(b); tasks -> submitter: Released(b)",
        "monitor -> submitter: Quarantined(b)",
    )
    assert endings(end) == {"a": "DONE", "b": "lost"}


def test_ranks_that_cannot_be_killed_do_not_use_up_the_places_without_cores():
    tight = replace(USUAL_SETTINGS, coreless_ranks=1)
    scenario = Scenario([task("a", cores=0, timeout=1), task("b", cores=0)], settings=tight)
    assert endings(run(scenario, "app spawns a; a starts; a turns unkillable")) == {"a": "lost", "b": "DONE"}


def test_service_that_outlives_the_kill_of_its_call_is_lost():
    scenario = Scenario([service("s"), task("a", timeout=1), task("b")], calls={"a": "s", "b": "s"})
    end = run(scenario, S_SERVES, "s turns unkillable; app spawns a; a starts; a turns deaf")
    assert endings(end) == {"s": "lost", "a": "lost", "b": "lost"}
    assert 'Its call "a" did not end when it was interrupted' in end["b"].failure.message


def test_call_that_is_stopped_because_its_service_is_lost_has_that_cause():
    end = run(
        Scenario([service("s", timeout=1), task("a")], calls={"a": "s"}),
        S_SERVES,
        "s turns unkillable; app spawns a; clock -> monitor: TimeoutExpired(s)",
        "clock -> reaper: InspectionExpired(s); clock -> reaper: GraceExpired(s)",
        "clock -> reaper: KillExpired(s); monitor -> backend: Signal(a, SIGKILL)",
    )
    assert end["a"].failure == end["s"].failure
    assert end["s"].failure.kind == "lost"


def test_call_with_a_rank_that_may_still_run_says_so():
    end = run(
        Scenario([service("s", ranks=2), task("a")], TWO_HOSTS, calls={"a": "s"}),
        "app spawns s; s[0] starts; s[1] starts; s[0] gets ready; s[1] gets ready",
        "app spawns a; a[0] starts; a[1] starts; a[1] turns deaf; s[1] turns unkillable; s[0] segfaults",
    )
    assert (end["a"].failure.kind, end["a"].failure.rank) == ("lost", 1)


def test_call_does_not_lend_the_cores_of_its_restarted_service():
    scenario = Scenario(
        [service("s", retry=Retry(1)), task("a"), task("b")],
        [Host("n1", 1)],
        calls={"a": "s"},
        parents={"b": "a"},
    )
    told = tell(
        scenario,
        S_SERVES,
        "app spawns a; a starts; a spawns a child; a waits for a child; s segfaults",
        "backend -> monitor: Exited(s, code -11); monitor -> tasks: Ended(s)",
        "clock -> tasks: DelayExpired(s)",
        "monitor -> submitter: Released(s); tasks -> submitter: Job(s#2); submitter -> submitter: Schedule()",
        "tasks -> tasks: Waits(a, b)",
    )
    assert "tasks -> submitter: Lend(s, FOR_SUB_TASKS)" not in told.lines


TWO_CALLS_ON_THEIR_OWN_SERVICE = Scenario(
    [service("s", concurrency=2), task("a"), task("x", retry=Retry(1)), task("b"), task("y")],
    calls=dict.fromkeys("axby", "s"),
    parents={"x": "a", "y": "b"},
)


def test_call_that_finds_a_place_as_its_circle_is_found_is_left_to_run():
    end = run(
        TWO_CALLS_ON_THEIR_OWN_SERVICE,
        S_SERVES,
        "app spawns a; app spawns b; a starts; b starts; b spawns a child; monitor -> backend: Launch(y)",
        "a spawns a child; a waits for a child; b waits for a child; a raises; y starts; y turns slow",
        "backend -> monitor: Requested(b, BeginWait); monitor -> tasks: RequestArrived(b, BeginWait)",
        "tasks -> tasks: Waits(b, y)",
    )
    assert (end["b"].state, end["y"].state) == ("DONE", "DONE")


def test_circle_that_a_retry_closes_is_found():
    end = run(
        TWO_CALLS_ON_THEIR_OWN_SERVICE,
        S_SERVES,
        "app spawns a",
        waits("a"),
        "x starts; x raises; monitor -> tasks: Ended(x); app spawns b",
        waits("b"),
        "tasks -> tasks: Waits(b, y); clock -> tasks: DelayExpired(x)",
    )
    assert "wait for each other in a circle" in end["x"].failure.message
    assert {end[name].state for name in "saby"} == {"DONE"}


def test_sub_task_of_a_call_fails_if_its_gpu_is_held_by_a_task_that_waits_behind_that_call():
    scenario = Scenario(
        [service("s"), task("a"), task("x", gpus=1), task("b", gpus=1), task("y")],
        ONE_GPU,
        calls={"a": "s", "y": "s"},
        parents={"x": "a", "y": "b"},
    )
    end = run(scenario, S_SERVES, "app spawns a; app spawns b; b starts", waits("a"))
    assert endings(end) == {"s": "DONE", "a": "DONE", "b": "DONE", "x": "launch", "y": "DONE"}
    assert 'the waiting task "b" holds what it needs' in end["x"].failure.message


def test_restart_fails_if_its_gpu_was_taken_by_a_task_that_waits_for_it():
    scenario = Scenario(
        [service("s", gpus=1, retry=Retry(1)), task("a", gpus=1), task("x")],
        ONE_GPU,
        calls={"x": "s"},
        parents={"x": "a"},
    )
    end = run(
        scenario,
        S_SERVES,
        "app spawns a; s segfaults",
        waits("a"),
        "clock -> tasks: DelayExpired(s)",
    )
    assert endings(end) == {"s": "launch", "a": "DONE", "x": "launch"}
    assert 'the waiting task "a" holds what it needs' in end["x"].failure.message


@pytest.mark.parametrize(
    ("held", "needed", "awaited"),
    [({"gpus": 1}, {"gpus": 2}, {"gpus": 1}), ({"cores": [0]}, {"cores": [0]}, {})],
    ids=["GPU", "CPU"],
)
def test_sub_task_that_needs_what_a_waiter_holds_lets_that_waiters_child_go_first(held, needed, awaited):
    scenario = Scenario(
        [task("a", **held), task("b"), task("x", **needed), task("y", **awaited)],
        [Host("n1", 2, cpus=(0, 1), gpus=("0", "1"))],
        parents={"x": "b", "y": "a"},
    )
    end = run(
        scenario, "app spawns a; app spawns b; a starts", waits("b"), "a spawns a child; a waits for a child"
    )
    assert set(endings(end).values()) == {"DONE"}


def test_one_of_two_sub_tasks_fails_if_each_needs_the_gpu_of_the_others_parent():
    scenario = Scenario(
        [task(name, gpus=1) for name in "abxy"],
        [Host("n1", 2, gpus=("0", "1"))],
        parents={"x": "a", "y": "b"},
    )
    end = run(scenario, "app spawns a; app spawns b", waits("a"), waits("b"))
    assert endings(end) == {"a": "DONE", "b": "DONE", "x": "launch", "y": "DONE"}


@pytest.mark.parametrize(("cores", "expected"), [(1, "DONE"), (2, "launch")])
def test_sub_task_that_its_service_does_not_wait_for_keeps_no_other_task_waiting(cores, expected):
    scenario = Scenario([service("s"), task("x", cores=2), task("a", cores=cores)], parents={"x": "s"})
    end = run(
        scenario, "app spawns s; s starts; s spawns a child; s returns early; tasks -> submitter: Job(x)"
    )
    assert endings(end) == {"s": "DONE", "x": "CANCELED", "a": expected}
