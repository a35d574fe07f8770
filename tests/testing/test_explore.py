import asyncio
import re
from functools import partial

import pytest
from hypothesis import strategies as st

import callsheet
from callsheet import Command, Ranks, Retry, State, Task
from callsheet.actors import Collector, Reaper, Submitter, messages
from callsheet.backends import Host
from callsheet.testing import FAULTS, Scenario, Violation, explore, replay, walk
from testing.planted_bugs import (
    BUGS,
    CROSSED,
    CROWD,
    RETRIED,
    SELF_CALLING,
    ExpectsTheStartFirst,
    KillsDirectly,
    TimesTasksNotAttempts,
)
from testing.test_explore_hosts import SCENARIOS

NEW, RUNNING, DONE, FAILED, CANCELED = State
ONE_CORE = [Host("n1", 1)]
A_THEN_B = Scenario([Task(print, name="a", timeout=1), Task(print, name="b")], ONE_CORE)
A_IS_LAUNCHED = """
    app spawns a
    tasks -> submitter: Job(a)
    submitter -> submitter: Schedule()
    submitter -> monitor: Launch(a)
    monitor -> backend: Launch(a)
"""


def states(handle):
    return [state for state, _ in handle.history]


def test_no_drawn_order_of_messages_and_faults_breaks_an_invariant():
    search = explore(examples=1000)
    # Few drawn runs ask for stacks just as a task runs, so that gets a search of its own.
    search.messages += explore(A_THEN_B, faults=["stacks", "slow"], examples=150).messages
    with_outputs = [Task(print, name="a", outputs=["a"], retry=Retry(1)), Command(["true"], after=["a"])]
    search.messages += explore(Scenario(with_outputs), examples=150).messages
    search.messages += explore(SELF_CALLING, faults=["timeout"], examples=30).messages
    search.messages += explore(CROSSED, faults=["crash"], examples=20).messages
    licensed = [Task(print, name=name, resources={"licence": 1}) for name in "ab"]
    paused = Scenario(licensed, items={"a": 5}, resources={"licence": 1})
    search.messages += explore(paused, faults=["slow"], examples=50).messages
    search.messages += explore(SCENARIOS["spanning"], faults=["host_loss"], examples=20).messages
    # A search proves something only about what it reached.
    assert search.faults.keys() == set(FAULTS)
    private = {
        name for name, kind in vars(messages).items() if getattr(kind, "__module__", "") == messages.__name__
    }
    # These reach a task directly, or are no message.
    assert private - search.messages.keys() == {
        "AskStacks",
        "Loan",
    }
    assert search.messages["Withdraw"] > 50


@pytest.mark.parametrize("bug", BUGS)
def test_planted_bug_is_found_and_its_story_replays(bug):
    rule, arguments = BUGS[bug]
    with pytest.raises(Violation, match=f"^({rule})") as found:
        explore(seed=0, examples=3000, **arguments)
    assert len(found.value.story.splitlines()) <= 45
    actors = {role: actor for role, actor in arguments.items() if role not in ("scenario", "faults")}
    with pytest.raises(Violation) as again:
        replay(found.value.scenario, found.value.story, **actors)
    assert (again.value.rule, again.value.story) == (found.value.rule, found.value.story)
    replay(found.value.scenario, found.value.story)  # and the real actors get through it


def test_violation_prints_code_that_can_be_pasted():
    scenario = Scenario(
        [
            first := Command(
                ["solver"], ranks=[Ranks(1, gpus=["0"]), Ranks(1)], retry=Retry(1, on=[OSError, "lost"])
            ),
            Task(print, after=[first], env={"A": "1"}, cores=[1]),
        ],
        [Host("n1", 2, cpus=(0, 1), gpus=("0",))],
        features=set(),
        warm=False,
    )
    names = {name: getattr(callsheet, name) for name in callsheet.__all__} | {
        "Scenario": Scenario,
        "Host": Host,
    }
    assert repr(eval(repr(scenario), names)) == repr(scenario)

    with pytest.raises(Violation) as found:
        explore(scenario, reaper=KillsDirectly, faults=["cancel_without_grace"])
    with pytest.raises(Violation, match=found.value.rule) as again:
        eval(str(found.value).split("\n\n")[1], names | {"replay": replay, "KillsDirectly": KillsDirectly})
    (task,) = again.value.scenario.tasks  # either of the two will do, without its options
    assert (task.ranks, task.retry, task.env, task.after, again.value.scenario.hosts[0].gpus) == (
        None,
        None,
        None,
        (),
        (),
    )


def test_same_seed_gives_the_same_search_and_none_a_fresh_one():
    assert explore(examples=30, seed=5) == explore(examples=30, seed=5) != explore(examples=30, seed=6)
    assert explore(examples=1, seed=None).seed != explore(examples=1, seed=None).seed


@pytest.mark.parametrize("search", [partial(explore, examples=100), walk], ids=["explore", "walk"])
@pytest.mark.parametrize("asserts", [False, True])
def test_users_invariant_is_checked_on_the_way_and_at_rest(search, asserts):
    rests = []

    def one_at_a_time(moment):
        rests.append(moment.at_rest)
        alone = sum(process.alive for process in moment.processes) <= 1
        assert alone or not asserts
        return alone

    first = Task(print, name="first")
    search(Scenario([first, Task(print, after=first)]), faults=[], invariants=[one_at_a_time])
    assert set(rests) == {False, True}
    with pytest.raises(Violation, match=r"^one_at_a_time"):
        search(Scenario([first, Task(print)]), faults=[], invariants=[one_at_a_time])


def test_users_workloads_can_be_drawn_too():
    sizes = set()
    drawn = st.integers(1, 3).map(lambda count: Scenario([Task(print, ranks=2)] * count))
    explore(drawn, examples=50, invariants=[lambda moment: sizes.add(len(moment.handles))])
    assert sizes >= {1, 2, 3}


def test_hook_that_raises_is_a_violation_with_its_traceback():
    class Broken(Reaper):
        def stop_signal(self, job):
            return {}[job.name]

    with pytest.raises(Violation, match=r"stop_signal\(\) did: KeyError") as found:
        explore(reaper=Broken)
    assert isinstance(found.value.__cause__, KeyError)


@pytest.mark.parametrize(
    ("call", "told"),
    [
        (lambda: explore([Task(print)]), "Give a Scenario"),
        (lambda: explore(faults=["cancle"]), "There is no fault 'cancle'. The faults are: cancel"),
        (lambda: explore(submiter=Submitter), "Did you mean 'submitter'?"),
        (lambda: explore(submitter=Submitter()), "every run needs a new one"),
        (lambda: explore(invariants=[asyncio.sleep]), "cannot be async"),
        (lambda: explore(examples=0), "examples"),
        (lambda: Scenario([print]), "list of Task and Command"),
        (lambda: Scenario([Task(print, ranks=3)]), "needs 3 cores"),
        (lambda: Scenario([Task(print, after=["load"])]), "'load', which is not an earlier task"),
        (lambda: Scenario([Task(print, name="a")] * 2), "Two tasks are named 'a'"),
        (lambda: walk(CROWD, max_states=100), "more than 100 states"),
        (lambda: replay(CROWD, "app spawns a\napp spwans b"), "'app spwans b' is not a step"),
    ],
)
def test_mistakes_are_refused_by_name(call, told):
    with pytest.raises((TypeError, ValueError), match=re.escape(told)):
        call()


def test_collector_that_changes_the_output_is_no_race():
    class Shouting(Collector):
        def keep(self, job, rank, stream, data):
            return data.upper()

    assert explore(collector=Shouting, examples=50).faults["output"]


@pytest.mark.parametrize(("name", "package"), [("explore", "hypothesis"), ("BackendConformance", "pytest")])
def test_missing_extra_gives_the_install_command(run_script, name, package):
    said = run_script(f"""
        import sys
        sys.modules["{package}"] = None
        try:
            from callsheet.testing import {name}
        except ImportError as error:
            print(error)
    """)
    assert (
        said == f'callsheet.testing needs {package}. In callsheet\'s folder, run: pip install ".[testing]"\n'
    )


def test_walk_finds_a_race_and_a_task_that_never_ends():
    with pytest.raises(Violation, match="No timer fires early"):
        walk(RETRIED, faults=["crash", "late"], monitor=TimesTasksNotAttempts)
    with pytest.raises(Violation, match="Every task ends: print stays NEW"):
        walk(Scenario([Task(print)]), monitor=ExpectsTheStartFirst)


@pytest.mark.heavy
def test_every_order_of_two_ranks_with_a_cancel_a_timeout_and_a_crash():
    print(result := walk(Scenario([Task(print, ranks=2, timeout=1)]), faults=["cancel", "timeout", "crash"]))
    assert result.endings.keys() == {("DONE",), ("CANCELED",), ("timeout",), ("crashed",)}


def test_exit_before_its_start_and_a_second_exit_leave_one_forward_history():  # C1
    def is_done_once(moment):
        return not moment.at_rest or states(moment.handles["print"]) == [NEW, RUNNING, DONE]

    assert walk(Scenario([Task(print)]), faults=["late", "duplicate"], invariants=[is_done_once]).states > 100


@pytest.mark.parametrize(
    ("fault", "endings"),
    [
        ("cancel", {("CANCELED", "DONE"), ("DONE", "CANCELED")}),
        ("timeout", {("timeout", "DONE")}),
    ],
)
@pytest.mark.heavy
def test_in_every_order_stopping_one_task_on_a_worker_leaves_the_other_to_complete(fault, endings):  # C2
    print(result := walk(A_THEN_B, faults=[fault]))
    assert result.endings.keys() == {("DONE", "DONE"), *endings}


def test_cancel_around_the_start_is_recorded_as_running_exactly_if_it_ran():  # C3
    seen = set()

    def note(moment):
        if moment.at_rest:
            seen.add((*states(moment.handles["print"]), bool(moment.processes)))

    walk(Scenario([Task(print)]), faults=["cancel"], invariants=[note])
    assert seen == {(NEW, CANCELED, False), (NEW, RUNNING, CANCELED, True), (NEW, RUNNING, DONE, True)}


def test_cancel_of_a_running_task_is_never_retried():  # C4
    story = A_IS_LAUNCHED + "a starts\napp cancels a\na raises"
    end = replay(Scenario([Task(print, name="a", retry=Retry(3))]), story)
    assert (end.handles["a"].state, len(end.handles["a"].attempts), len(end.processes)) == (CANCELED, 1, 1)
    endings = walk(Scenario([Task(print, retry=Retry(3))]), faults=["cancel", "raise"]).endings
    assert endings.keys() == {("DONE",), ("CANCELED",)}


@pytest.mark.parametrize("features", [set(), {"ping"}])
@pytest.mark.parametrize(
    ("story", "told"),
    [
        (A_IS_LAUNCHED + "a starts\na turns unkillable\napp cancels a", "SIGKILL was not confirmed"),
        ("host n1 blocks in its next call" + A_IS_LAUNCHED, "did not start it within"),
    ],
    ids=["unconfirmed kill", "blocked launch"],
)
def test_backend_that_never_answers_meets_a_deadline_while_results_flow(story, told, features):  # C5
    end = replay(Scenario([Task(print, name=name) for name in "abc"], features=features), story)
    assert told in end.handles["a"].failure.message
    assert [handle.state for handle in end.handles.values()] == [FAILED, DONE, DONE]


def test_task_that_completes_as_its_host_is_lost_stays_done():  # C6
    names = [f"t{number}" for number in range(50)]
    story = [f"app spawns {name}" for name in names]
    story += ["tasks -> submitter: Job(t49)", "submitter -> submitter: Schedule()"]
    story += ["submitter -> monitor: Launch(t49)", "monitor -> backend: Launch(t49)"]
    story += [f"{name} starts" for name in names] + ["t7 returns", "host n1 is lost for good"]
    end = replay(Scenario([Task(print, name=name) for name in names], [Host("n1", 50)]), "\n".join(story))
    assert end.handles["t7"].state is DONE
    assert [handle.failure.kind for name, handle in end.handles.items() if name != "t7"] == ["lost"] * 49


def test_core_queues_of_a_dead_host_are_not_reviewed_for_ever():
    story = """
        host n1 falls silent
        app spawns a
        app spawns b
        tasks -> submitter: Job(b)
        submitter -> submitter: Schedule()
        app shuts down
    """
    assert [handle.failure.kind for handle in replay(A_THEN_B, story).handles.values()] == ["lost", "lost"]


def test_hook_that_fails_its_task_is_named_as_the_fault():
    class ByKind(Submitter):
        def group_of(self, job):
            return job.name.split("/")[1]

    with pytest.raises(Violation, match=r"^No hook raises.*ByKind.group_of.*IndexError"):
        explore(submitter=ByKind)
