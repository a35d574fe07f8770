"""Scenarios with services, calls, sub-tasks and streams."""

import re

import pytest

import callsheet
from callsheet import PORT, Command, Retry, Runtime, Service, Task
from callsheet.actors.table import TaskTable
from callsheet.backends import Host
from callsheet.testing import Scenario, explore, replay, walk

ONE_CORE = [Host("n1", 1)]
S, A, B = Service(object, name="s", retry=Retry(1)), Task(print, name="a"), Task(print, name="b")
SERVER = Service(Command(["server", "--port", PORT]), name="server")
ONE_CALL = Scenario([S, A], calls={"a": "s"})
FAMILY = Scenario([Task(print, name="a", retry=Retry(1)), B], ONE_CORE, parents={"b": "a"})


def counting():
    yield 1


def endings(scenario, *faults):
    print(result := walk(scenario, faults=faults))
    return {" ".join(ending) for ending in result.endings}


def test_in_every_order_a_call_and_a_crash_end_in_a_restart_or_the_services_cause():
    assert endings(ONE_CALL) == {"DONE DONE"}
    # The service is not built again only to be closed.
    assert endings(ONE_CALL, "crash") == {"DONE DONE", "DONE crashed", "crashed DONE"}


@pytest.mark.heavy
def test_in_every_order_a_cancelled_call_that_can_be_interrupted_spares_its_service():
    expected = {"DONE DONE", "DONE CANCELED", "CANCELED DONE", "CANCELED dependency"}
    assert endings(ONE_CALL, "cancel") == expected


@pytest.mark.heavy
def test_in_every_order_a_stop_lets_an_earlier_call_finish_and_refuses_a_later_one():
    of_a_shutdown = {"CANCELED", "CANCELED CANCELED", "CANCELED DONE"}
    assert endings(ONE_CALL, "shutdown") == {"DONE DONE", "DONE dependency", *of_a_shutdown}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("crash", {"DONE DONE DONE", "DONE DONE crashed", "DONE crashed DONE", "crashed DONE DONE"}),
        ("host_loss", {"DONE DONE DONE", "lost DONE DONE", "lost DONE lost", "lost lost lost"}),
    ],
)
def test_in_every_order_a_call_that_was_sent_ahead_fails_only_if_it_may_have_run(fault, expected):
    assert endings(Scenario([S, A, B], calls={"a": "s", "b": "s"}), fault) == expected


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("cancel", {"CANCELED", "CANCELED CANCELED", "CANCELED DONE", "DONE CANCELED", "DONE DONE"}),
        ("crash", {"DONE CANCELED DONE", "DONE DONE", "DONE DONE DONE", "DONE crashed"}),
    ],
)
def test_in_every_order_a_child_ends_with_its_parent(fault, expected):
    assert endings(FAMILY, fault) == expected


def test_in_every_order_a_child_runs_on_the_core_that_its_parent_lends():
    assert endings(FAMILY) == {"DONE DONE"}


def test_parent_waits_for_its_children_in_turn_or_at_once():
    scenario = Scenario([A, B, Task(print, name="c")], ONE_CORE, parents={"b": "a", "c": "a"})
    awaited = set()

    class Noting(TaskTable):
        def receive(self, message):
            super().receive(message)
            if (parent := self.live.get(1)) and parent.family:
                awaited.add(len(parent.family.waits))

    explore(scenario, faults=[], examples=30, tasks=Noting)
    assert awaited == {0, 1, 2}


def test_child_of_a_retried_parent_is_a_new_task():
    story = """
        app spawns a
        tasks -> submitter: Job(a)
        submitter -> submitter: Schedule()
        submitter -> monitor: Launch(a)
        monitor -> backend: Launch(a)
        a starts
        a spawns a child
        a raises
    """
    states = {name: handle.state for name, handle in replay(FAMILY, story).handles.items()}
    assert states == {"a": "DONE", "b": "CANCELED", "b~2": "DONE"}


def test_server_that_never_listens_fails_and_so_does_the_task_that_is_given_it():
    story = """
        app spawns server
        tasks -> submitter: Job(server)
        submitter -> submitter: Schedule()
        submitter -> monitor: Launch(server)
        monitor -> backend: Launch(server)
        server starts
        server turns slow
    """
    scenario = Scenario([SERVER, Task(print, args=(SERVER,), name="a")])
    assert {handle.state for handle in replay(scenario, "").handles.values()} == {"DONE"}
    server, client = replay(scenario, story).handles.values()
    assert "it did not listen on its PORT" in server.failure.message
    assert client.failure.kind == "dependency"


def test_in_every_order_closing_fails_a_task_that_a_service_keeps_from_starting():
    assert endings(Scenario([S, Task(print, after=[S])], ONE_CORE)) == {"DONE launch"}


def test_in_every_order_a_call_on_its_own_service_fails_naming_the_circle():
    def names_the_circle(moment):
        return not moment.at_rest or 'the call "a" on "s" waits for' in moment.handles["b"].failure.message

    scenario = Scenario([S, A, B], calls={"a": "s", "b": "s"}, parents={"b": "a"})
    assert walk(scenario, invariants=[names_the_circle]).endings.keys() == {("DONE", "DONE", "dependency")}


def test_generator_function_is_taken_for_one():
    assert "items={'counting': 3}" in repr(Scenario([Task(counting)]))


@pytest.mark.heavy
def test_in_every_order_a_stream_gets_its_items_once_or_its_task_is_given_up():
    scenario = Scenario([Task(counting, retry=Retry(1))])
    assert endings(scenario, "crash") == {"DONE", "crashed"}
    assert endings(scenario, "slow") == {"DONE", "CANCELED"}


def test_scenario_prints_as_code_that_makes_it_again():
    tasks = [
        SERVER,
        Service(Command(["server"], ranks=2), ready="Listening", start_timeout=3, name="other", cores=0),
        Service(dict, kwargs={"dbs": [SERVER]}, concurrency=2, name="s", cores=0),
        Task(counting, name="a", timeout=1),
        B,
    ]
    scenario = Scenario(tasks, calls={"a": "s"}, parents={"b": "a"})
    names = {name: getattr(callsheet, name) for name in callsheet.__all__} | {
        "Scenario": Scenario,
        "Host": Host,
    }
    assert eval(repr(scenario), names)._options() == scenario._options()
    assert repr(eval(repr(scenario), names)) == repr(scenario)
    assert scenario._options()[2] == {"name": "s", "concurrency": 2, "cores": 0, "after": ["server"]}


@pytest.mark.parametrize(
    ("tasks", "more", "told"),
    [
        ([S], {"features": ["ping"]}, 'Only a backend with "lanes"'),
        ([Task(counting)], {"features": []}, 'Only a backend with "lanes"'),
        ([S, A], {"calls": ["a"]}, "calls must be a dict"),
        ([S, A], {"calls": {"b": "s"}}, "calls names 'b', which is no task of the scenario: s, a"),
        ([A, S], {"calls": {"a": "s"}}, "'s', which is not an earlier task"),
        ([A, B], {"calls": {"b": "a"}}, '"a", which is not a Service'),
        ([SERVER, A], {"calls": {"a": "server"}}, "is a program, and takes no calls"),
        ([S, Command(["a"])], {"calls": {"a": "s"}}, "only a Task can be a call"),
        ([S, Task(print, name="a", gpus=0.5)], {"calls": {"a": "s"}}, "A call cannot have `gpus`"),
        ([A, S], {"parents": {"s": "a"}}, "only the application spawns a Service"),
        ([Command(["a"]), B], {"parents": {"b": "a"}}, "since it is a program"),
        ([A, B, Task(print, after=[B])], {"parents": {"b": "a"}}, "Give the two the same parent"),
        ([A, S, B], {"parents": {"b": "a"}, "calls": {"b": "s"}}, "List that service before it"),
        ([Task(print, args=(S,))], {}, "which is not an earlier task"),
        ([S], {"items": {"s": 1}}, "only a Task can yield items"),
        ([A], {"items": {"a": 0}}, "items['a']"),
        (
            [Task(print, name=f"t{depth}") for depth in range(66)],
            {"parents": {f"t{depth + 1}": f"t{depth}" for depth in range(65)}},
            "nested 65 deep",
        ),
    ],
)
def test_what_cannot_be_simulated_is_refused(tasks, more, told):
    with pytest.raises((TypeError, ValueError), match=re.escape(told)):
        Scenario(tasks, **more)


@pytest.mark.anyio
async def test_call_on_a_real_service_is_refused():
    async with Runtime() as rt:
        call = Task(len, name="a", on=rt.spawn(Service(list, name="s")))
        with pytest.raises(ValueError, match=re.escape("give calls={'a': 's'}")):
            Scenario([call])


def test_resource_is_freed_when_its_holders_host_is_given_up_and_no_sooner():
    tasks = [Task(print, name=name, resources={"licence": 1}, host=host) for name, host in ("ax", "by")]
    scenario = Scenario(tasks, [Host("x", 1), Host("y", 1)], resources={"licence": 1})
    seen = set()

    def note(moment):
        if moment.handles.get("b") and moment.handles["b"].state == "DONE":
            seen.add(moment.handles["a"].failure and moment.handles["a"].failure.kind)

    explore(scenario, faults=["silence"], invariants=[note], examples=200)
    assert seen == {None, "lost"}
