"""Faults of the real code that the explorer found, each with its story. The built-in rules judge them."""

from callsheet import Command, Ranks, Service, Task
from callsheet.backends import Host
from callsheet.testing import Scenario, replay

AGENT = {"lanes", "ping", "stacks", "agent"}
ELASTIC = {"lanes", "ping", "stacks", "elastic"}


def task(name, **options):
    return Task(print, name=name, **options)


def endings(scenario, story):
    end = replay(scenario, story.replace(";", "\n"))
    assert end.skipped == ()
    return " ".join(
        str(handle.failure.kind if handle.failure else handle.state) for handle in end.handles.values()
    )


def test_ranks_with_exact_gpus_start_whichever_host_is_tried_first():
    hosts = [Host("n1", 1, gpus=("0", "1")), Host("n2", 2, gpus=("0",))]
    story = """
        app spawns a; tasks -> submitter: Job(a); submitter -> submitter: Schedule()
        submitter -> monitor: Launch(a on n1); monitor -> backend: Launch(a on n1); a starts; a returns
        backend -> monitor: Exited(a, code 0); monitor -> submitter: Released(a); app spawns b
    """
    assert endings(Scenario([task("a"), task("b", ranks=2, gpus=["1", "0"])], hosts), story) == "DONE DONE"


def test_task_pinned_to_one_host_starts_when_max_workers_is_freed_on_another():
    hosts = [Host("n1", 1), Host("n2", 1)]
    scenario = Scenario([task("a", host="n2"), task("b", host="n1")], hosts, features=ELASTIC, max_workers=1)
    story = "app spawns a; app spawns b; tasks -> submitter: Job(b); submitter -> submitter: Schedule()"
    assert endings(scenario, story) == "DONE DONE"


def test_jobs_on_spare_cores_keep_their_own_order():
    tasks = [task("a"), task("b", gpus=1), task("c"), task("large", cores=2), task("d")]
    story = """
        app spawns a; app spawns b; tasks -> submitter: Job(b); submitter -> submitter: Schedule()
        app spawns c; app spawns large; app spawns d; tasks -> submitter: Job(d)
        submitter -> submitter: Schedule()
    """
    assert set(endings(Scenario(tasks, [Host("n1", 1, gpus=("0",)), Host("n2", 2)]), story).split()) == {
        "DONE"
    }


def test_job_with_a_host_whose_agent_cannot_start_ends_only_when_its_other_rank_has():
    job = Command(["true"], name="a", ranks=[Ranks(1, host="n1"), Ranks(1, host="n2")])
    story = """
        app spawns a; tasks -> submitter: Job(a); submitter -> submitter: Schedule()
        submitter -> monitor: Launch(a on n1, n2); host n2 restarts; the application hears n2
    """
    assert endings(Scenario([job], [Host("n1", 1), Host("n2", 1)], features=AGENT), story) == "launch"


def test_line_that_makes_a_server_ready_can_be_read_once_it_is():
    story = """
        app spawns a; tasks -> submitter: Job(a); submitter -> submitter: Schedule()
        submitter -> monitor: Launch(a); monitor -> backend: Launch(a); a starts; a gets ready
        backend -> monitor: Output(a); backend -> monitor: Output(a); monitor -> collector: BecameReady(a)
        collector -> monitor: BecameReady(a); monitor -> tasks: BecameReady(a)
    """
    assert endings(Scenario([Service(Command(["true"]), name="a", ready="up")]), story) == "DONE"


def test_task_fails_if_a_process_that_cannot_be_killed_has_used_up_max_workers():
    scenario = Scenario([task("a", timeout=1), task("b")], features=ELASTIC, max_workers=1, warm=False)
    story = """
        app spawns a; tasks -> submitter: Job(a); submitter -> submitter: Schedule()
        submitter -> monitor: Launch(a); monitor -> backend: Launch(a); a starts; a turns unkillable
    """
    assert endings(scenario, story) == "lost lost"


def test_program_that_is_killed_as_its_worker_starts_it_counts_as_started():
    story = """
        app spawns a; tasks -> submitter: Job(a); submitter -> submitter: Schedule()
        submitter -> monitor: Launch(a); monitor -> backend: Launch(a)
        the agent on n1 ends its turn; the application hears n1
        the agent on n1 hears the application; the agent on n1 ends its turn
        the process of worker 1 goes on; the process of worker 1 goes on; the process of worker 1 goes on
        a starts; app kills a; tasks -> submitter: Cancel(a); submitter -> monitor: Halt(a)
        monitor -> reaper: Stop(a); reaper -> monitor: Signal(a, SIGKILL)
        monitor -> backend: Signal(a, SIGKILL); the agent on n1 hears the application
    """
    assert endings(Scenario([Command(["true"], name="a")], features=AGENT), story) == "CANCELED"
