"""Faults of the real code that the explorer found, each with its story. The built-in rules judge them."""

from testing.policies import FairShare

from callsheet import Command, Ranks, Retry, Service, Settings, Task
from callsheet.backends import Host
from callsheet.testing import Scenario, replay

AGENT = {"lanes", "ping", "stacks", "agent"}
ELASTIC = {"lanes", "ping", "stacks", "elastic"}
A_TIMES_OUT_AND_IS_QUARANTINED = """
    a is seen to run; backend -> monitor: Started(a); clock -> monitor: TimeoutExpired(a)
    monitor -> reaper: Stop(a); clock -> reaper: InspectionExpired(a); clock -> reaper: GraceExpired(a)
    clock -> reaper: KillExpired(a); reaper -> monitor: Inspect(a); reaper -> monitor: Signal(a, SIGTERM)
    reaper -> monitor: Signal(a, SIGKILL); reaper -> monitor: KillUnconfirmed(a)
    monitor -> submitter: Quarantined(a)"""


def task(name, **options):
    return Task(print, name=name, **options)


def endings(scenario, story, **actors):
    end = replay(scenario, story.replace(";", "\n"), **actors)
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


def test_share_of_a_gpu_is_still_usable_beside_a_process_that_cannot_be_killed():
    scenario = Scenario(
        [task("a", cores=0, gpus=0.75, timeout=1), task("b", gpus=0.25, cores=2)],
        hosts=[Host("n1", 2, gpus=("0",))],
    )
    story = f"""
        app spawns a; tasks -> submitter: Job(a); submitter -> submitter: Schedule()
        submitter -> monitor: Launch(a); monitor -> backend: Launch(a); a starts; a turns unkillable
        {A_TIMES_OUT_AND_IS_QUARANTINED}
    """
    assert endings(scenario, story) == "lost DONE"


def test_service_that_cannot_be_killed_does_not_raise_the_limit_on_ranks_without_cores():
    server = Service(Command(["true"]), name="a", cores=0, timeout=10)
    scenario = Scenario([server, task("b", cores=0), task("c", cores=0)], settings=Settings(coreless_ranks=1))
    story = f"""
        app spawns a; tasks -> submitter: Job(a); submitter -> submitter: Schedule()
        submitter -> monitor: Launch(a); monitor -> backend: Launch(a); a starts; a turns unkillable
        {A_TIMES_OUT_AND_IS_QUARANTINED}; app spawns b; app spawns c
        tasks -> submitter: Job(b); tasks -> submitter: Job(c)
    """
    assert endings(scenario, story) == "lost DONE DONE"


def test_task_without_cores_outlives_the_loss_of_every_core():
    seated = {"cores": 0, "resources": {"seat": 1}}
    scenario = Scenario(
        [task("a", timeout=1), task("b", **seated), task("c", **seated)],
        [Host("n1", 1)],
        resources={"seat": 1},
    )
    story = f"""
        app spawns a; tasks -> submitter: Job(a); submitter -> submitter: Schedule()
        submitter -> monitor: Launch(a); monitor -> backend: Launch(a); a starts; a turns unkillable
        app spawns b; app spawns c; tasks -> submitter: Job(b); tasks -> submitter: Job(c)
        {A_TIMES_OUT_AND_IS_QUARANTINED}; submitter -> submitter: Schedule()
    """
    assert endings(scenario, story) == "lost DONE DONE"


def test_service_that_is_retried_is_not_counted_twice_against_a_waiting_task():
    server = Service(Command(["true"]), name="a", ready="up", retry=Retry(1))
    scenario = Scenario([server, task("b", ranks=2)], [Host("n1", 3)])
    story = """
        app spawns a; tasks -> submitter: Job(a); submitter -> submitter: Schedule()
        submitter -> monitor: Launch(a); monitor -> backend: Launch(a); submitter -> submitter: Schedule()
        a starts; a segfaults; backend -> monitor: Exited(a, code -11); monitor -> tasks: Ended(a)
        clock -> tasks: DelayExpired(a); tasks -> submitter: Job(a#2); submitter -> submitter: Schedule()
        app spawns b; tasks -> submitter: Job(b); app closes; tasks -> tasks: BeginClosing()
        tasks -> submitter: FailHeldUp(); submitter -> submitter: Schedule()
    """
    assert endings(scenario, story) == "DONE DONE"


def test_ranks_with_exact_gpus_keep_their_turn_after_a_host_comes_back():
    hosts = [Host("n1", 1, gpus=("0", "1")), Host("n2", 1, gpus=("0",))]
    tasks = [task("a"), task("b", ranks=2, gpus=["1", "0"]), task("c"), task("d")]
    sweep = "clock -> monitor: Sweep(); monitor -> backend: Ping(n1); monitor -> backend: Ping(n2)"
    answered = f"{sweep}; backend -> monitor: Alive(n2)"
    story = f"""
        app spawns a; tasks -> submitter: Job(a); submitter -> submitter: Schedule(); host n1 falls silent
        submitter -> monitor: Launch(a on n1); submitter -> monitor: Workload()
        monitor -> backend: Launch(a on n1); monitor -> backend: Workload()
        app spawns b; app spawns c; app spawns d
        tasks -> submitter: Job(b); tasks -> submitter: Job(c); tasks -> submitter: Job(d)
        {answered}; {answered}; {answered}; {answered}; clock -> monitor: Sweep()
        monitor -> backend: Abandon(n1)
        monitor -> submitter: HostLost(n1); submitter -> submitter: Schedule(); host n1 comes back
    """
    assert endings(Scenario(tasks, hosts, features=ELASTIC), story) == "lost DONE DONE DONE"


def test_job_that_has_lost_its_gpus_for_now_lets_others_have_the_cores():
    hosts = [Host("n1", 1, gpus=("0",)), Host("n2", 1, gpus=("MIG-0",))]
    tasks = [task("a", host="n1"), task("b", gpus=["0"]), task("c")]
    story = """
        app spawns a; tasks -> submitter: Job(a); submitter -> submitter: Schedule()
        submitter -> monitor: Launch(a on n1); monitor -> backend: Launch(a on n1); a starts
        app spawns b; app spawns c; tasks -> submitter: Job(b); tasks -> submitter: Job(c)
        submitter -> submitter: Schedule(); host n1 restarts; backend -> monitor: HostLost(n1)
        monitor -> submitter: HostLost(n1); submitter -> submitter: Schedule()
    """
    assert endings(Scenario(tasks, hosts, warm=False), story) == "lost DONE DONE"


def test_task_that_leaves_a_child_ends_after_a_forwarded_signal():
    story = """
        the agent on n1 ends its turn; the application hears n1; app spawns a; tasks -> submitter: Job(a)
        submitter -> submitter: Schedule(); submitter -> monitor: Launch(a); monitor -> backend: Launch(a)
        the agent on n1 hears the application; the agent on n1 ends its turn
        the process of worker 1 goes on; the process of worker 1 goes on; the process of worker 1 goes on
        a starts; a forks; the agent on n1 hears worker 1; the agent on n1 ends its turn
        the application hears n1; backend -> monitor: Started(a); app forwards a signal
        tasks -> monitor: Forward(); monitor -> backend: Signal(a, SIGUSR1)
        the agent on n1 hears the application
    """
    assert endings(Scenario([task("a")], [Host("n1", 1)], features=AGENT), story) == "DONE"


def test_groups_take_turns_on_the_cores_that_a_waiting_job_cannot_use():
    tasks = [task("a"), task("b", cores=3), task("d"), task("e"), task("h")]
    story = ";".join(f"app spawns {name}; tasks -> submitter: Job({name})" for name in "abdeh")
    scenario = Scenario(tasks, [Host("n1", 3), Host("n2", 2)])
    assert endings(scenario, story, submitter=FairShare) == "DONE DONE DONE DONE DONE"


def test_group_keeps_its_place_in_the_turns_while_a_service_holds_it_up():
    tasks = [task("a"), Service(object, name="e"), task("d"), task("c")]
    story = """
        app spawns a; app spawns e; app spawns d; app spawns c
        tasks -> submitter: Job(c); submitter -> submitter: Schedule()
        submitter -> monitor: Launch(a); monitor -> backend: Launch(a); a starts; a returns
        backend -> monitor: Exited(a, code 0); monitor -> submitter: Released(a)
        submitter -> submitter: Schedule(); submitter -> submitter: Schedule()
        submitter -> monitor: Launch(e); monitor -> backend: Launch(e); e starts; e segfaults
    """
    assert endings(Scenario(tasks, [Host("n1", 1)]), story, submitter=FairShare) == "DONE crashed DONE DONE"


def test_jobs_that_are_taken_back_for_a_more_urgent_one_come_to_rest():
    tasks = [task("a"), task("b"), task("c"), task("d", priority=0.5), task("e", priority=1)]
    story = """
        app spawns a; app spawns b; app spawns c; app spawns d; app spawns e
        tasks -> submitter: Job(c); submitter -> submitter: Schedule()
        tasks -> submitter: Job(d); submitter -> submitter: Schedule()
        submitter -> monitor: Withdraw(n1); monitor -> backend: Withdraw(n1)
    """
    assert endings(Scenario(tasks, [Host("n1", 1), Host("n2", 1)]), story) == "DONE DONE DONE DONE DONE"


def test_cancelling_a_future_does_not_wait_for_a_host_that_is_already_lost():
    story = """
        app spawns a; app spawns b; tasks -> submitter: Job(b); submitter -> submitter: Schedule()
        host n1 is lost for good; backend -> monitor: HostLost(n1); monitor -> submitter: HostLost(n1)
        app cancels the future of b; app takes a call from another thread
        tasks -> submitter: CancelUnstarted()
    """
    assert (
        endings(Scenario([task("a"), task("b")], [Host("n1", 1)], through="executor"), story) == "lost lost"
    )


def test_sub_task_is_not_failed_for_a_deadlock_that_a_crash_has_just_broken():
    tasks = [task(name, resources={"licence": 1}) for name in "abcd"]
    scenario = Scenario(tasks, parents={"c": "a", "d": "b"}, resources={"licence": 2}, warm=False)
    story = """
        app spawns a; app spawns b; tasks -> submitter: Job(b); submitter -> submitter: Schedule()
        submitter -> monitor: Launch(b); monitor -> backend: Launch(b); a starts; b starts
        a spawns a child; a waits for a child; b spawns a child; b waits for a child
        backend -> monitor: Requested(b, BeginWait); monitor -> tasks: RequestArrived(b, BeginWait)
        tasks -> tasks: Waits(b, d); tasks -> submitter: Lend(b, FOR_SUB_TASKS)
        submitter -> submitter: Schedule(); submitter -> tasks: HeldByWaiters()
        b segfaults; backend -> monitor: Exited(b, code -11); monitor -> submitter: Released(b)
        tasks -> submitter: BreakDeadlock(c)
    """
    assert endings(scenario, story) == "DONE crashed DONE CANCELED"


def test_task_without_cores_keeps_off_a_host_that_ends_within_its_timeout():
    story = """
        host n1 nears its end; backend -> monitor: HostEnds(n1); monitor -> submitter: HostEnds(n1)
        backend -> monitor: HostEnds(n1); monitor -> submitter: HostEnds(n1); app spawns a
    """
    assert endings(Scenario([task("a", cores=0, timeout=10)], features=ELASTIC), story) == "launch"


def test_host_that_falls_silent_as_it_leaves_is_reported_gone_once():
    story = """
        app spawns a; tasks -> submitter: Job(a); submitter -> submitter: Schedule()
        submitter -> monitor: Launch(a); monitor -> backend: Launch(a)
        host n1 is taken away; host n1 falls silent; backend -> monitor: HostLeaving(n1)
    """
    story += "clock -> monitor: Sweep();" * 6
    assert endings(Scenario([task("a")], [Host("n1", 1)], features=ELASTIC), story) == "lost"


def test_task_whose_start_is_heard_after_its_death_has_not_run_for_less_than_no_time():
    both = "the agent on n1 hears the application; the agent on n1 ends its turn"
    takes_it = "; ".join(["the process of worker 1 goes on"] * 3)
    story = f"""
        app spawns a; app spawns b; the agent on n1 ends its turn; the application hears n1
        tasks -> submitter: Job(a); submitter -> submitter: Schedule()
        submitter -> monitor: Launch(a); monitor -> backend: Launch(a); {both}; {takes_it}
        a starts; a returns; the process of worker 1 goes on; the agent on n1 hears worker 1
        the agent on n1 ends its turn; the application hears n1; backend -> monitor: Exited(a, code 0)
        monitor -> submitter: Released(a); tasks -> submitter: Job(b); submitter -> submitter: Schedule()
        submitter -> monitor: Launch(b); monitor -> backend: Launch(b); {both}; {both}; {takes_it}
        b starts; b segfaults; the agent on n1 hears worker 1; the agent on n1 ends its turn
        the agent on n1 reaps; the application hears n1; {both}
    """
    settings = Settings(calls_before_direct=1)
    scenario = Scenario([task("a"), task("b")], [Host("n1", 1)], features=AGENT, settings=settings)
    assert endings(scenario, story) == "DONE crashed"


def test_world_ends_after_a_bad_item_though_its_ranks_then_fail_alike():
    tasks = [Service(object, name="a", ranks=2, mpi=True), task("b")]
    story = """
        app spawns a; app spawns b; tasks -> submitter: Job(a); submitter -> submitter: Schedule()
        submitter -> monitor: Launch(a); monitor -> backend: Launch(a); a[0] starts; a[0] gets ready
        backend -> monitor: Ready(a[0]); monitor -> tasks: Began(a); a[1] starts; a[1] gets ready
        backend -> monitor: Ready(a[1]); monitor -> tasks: BecameReady(a); tasks -> monitor: Launch(b)
        monitor -> backend: Launch(b); b[0] starts; b[0] yields nonsense; backend -> monitor: Yielded(b[0])
        b[1] starts; b[0] raises; b[1] raises
        backend -> monitor: Exited(b[0], code 1); backend -> monitor: Exited(b[1], code 1)
    """
    scenario = Scenario(tasks, [Host("n1", 2)], calls={"b": "a"}, items={"b": 3})
    assert endings(scenario, story) == "crashed serialization"
