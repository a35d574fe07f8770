"""The real agent, `map`, `Executor` and the record's look-ups take part: faults in them are found."""

import gc
import os
import re
import threading

import pytest

from callsheet import Command, Service, Settings, Task
from callsheet._record.cache import RecordCache
from callsheet._runtime.map_window import Window
from callsheet._sync.executor.withdrawing import WithdrawingSubmitter
from callsheet.actors import Monitor
from callsheet.backends import Host
from callsheet.backends.node.agent.calls import ServiceCalls
from callsheet.backends.node.agent.core_queue import CoreQueue
from callsheet.backends.node.agent.direct import Lending
from callsheet.backends.node.agent.process_tree import Orphans
from callsheet.backends.node.agent.worker_channel import WorkerChannel
from callsheet.backends.node.worker.journal import Journal
from callsheet.backends.node.worker.tickets import TicketIssuer
from callsheet.testing import Scenario, Violation, explore, replay, walk

AGENT = {"lanes", "ping", "stacks", "agent"}
ONE_CORE = [Host("n1", 1)]
TASKS = [Task(print, name=name) for name in "abcd"]
ON_AGENT = Scenario(TASKS, ONE_CORE, features=AGENT)
CHAIN = [Task(print, name="a"), Task(print, name="b", after=["a"]), Task(print, name="c", after=["b"])]
DIRECTLY = {"hosts": ONE_CORE, "features": AGENT, "settings": Settings(calls_before_direct=1)}
DIRECT_TASKS = Scenario(CHAIN, **DIRECTLY)
DIRECT_CALLS = Scenario([Service(object, name="s"), *CHAIN], calls=dict.fromkeys("abc", "s"), **DIRECTLY)
KEYED = [Task(print, name=name, key=name, inputs=["in"]) for name in "ab"]


def takes_back_all(issuer, withdraw=TicketIssuer.withdraw):
    return withdraw(issuer) and issuer._issued


def trusts_the_files(cache, answers):
    for answer in answers:
        if task := cache._engine.find(answer.task):
            cache._answer(task, answer)


def cancels_what_was_sent_too(submitter, request, tasks):
    request.canceled.extend(tasks)


@pytest.mark.parametrize(
    ("owner", "method", "fault", "scenario", "faults"),
    [
        (Journal, "note", lambda *_: True, ON_AGENT, ["crash"]),
        (TicketIssuer, "withdraw", takes_back_all, ON_AGENT, ["cancel", "slow"]),
        (CoreQueue, "_drop", lambda *_: None, ON_AGENT, ["cancel"]),
        (Orphans, "hold_up", lambda *_: False, ON_AGENT, ["crash"]),
        (Lending, "_take_back_call", lambda _: True, DIRECT_TASKS, ["slow"]),
        (ServiceCalls, "adopt", ServiceCalls.add, DIRECT_CALLS, ["slow"]),
        (WorkerChannel, "skip", lambda *_: None, DIRECT_CALLS, ["slow"]),
        (Window, "wake", lambda _: None, Scenario(TASKS, through="map"), []),
        (RecordCache, "deliver", trusts_the_files, Scenario(KEYED, stored=["a"]), ["raise"]),
        (
            WithdrawingSubmitter,
            "_cancel_queued",
            cancels_what_was_sent_too,
            Scenario(TASKS, through="executor"),
            ["cancel"],
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_planted_fault_is_found_and_its_story_fails_only_with_it(
    monkeypatch, owner, method, fault, scenario, faults
):
    with monkeypatch.context() as patch:
        patch.setattr(owner, method, fault)
        with pytest.raises(Violation) as found:
            explore(scenario, faults=faults, examples=1500)
        with pytest.raises(Violation, match=re.escape(found.value.rule)):
            replay(found.value.scenario, found.value.story)
    replay(found.value.scenario, found.value.story)


def test_real_agent_keeps_every_rule_and_leaves_no_thread_or_descriptor():
    tasks = [Service(object, name="s", cores=0), Command(["true"], ranks=2), *TASKS]
    scenario = Scenario(tasks, features=AGENT, calls={"a": "s"}, parents={"c": "b"}, items={"d": 3})
    before = len(os.listdir("/proc/self/fd")), threading.active_count()
    assert {"DONE", "CANCELED", "crashed", "lost"} <= explore(scenario, examples=100).outcomes.keys()
    gc.collect()
    assert (len(os.listdir("/proc/self/fd")), threading.active_count()) <= before


def test_in_every_order_a_stored_value_is_reused_unless_its_files_differ():
    def note(moment):
        if moment.at_rest:
            ran.add(bool(moment.processes))

    scenario, ran = Scenario(KEYED[:1], stored=["a"]), set()
    walk(scenario, invariants=[note])
    assert ran == {False}
    walk(scenario, faults=["raise"], invariants=[note])
    assert ran == {False, True}


def test_replay_says_which_steps_it_skipped():
    story = "app spawns a\napp cancels a\na starts\nb returns"
    end = replay(Scenario(TASKS[:1]), story)
    assert (end.skipped, end.handles["a"].state) == (("a starts", "b returns"), "CANCELED")
    with pytest.raises(Violation) as found:
        replay(Scenario(TASKS[:1]), story, invariants=[lambda moment: not moment.at_rest])
    assert found.value.__notes__ == ["These steps were not possible:\n    a starts\n    b returns"]


def test_story_that_does_not_fail_again_says_so():
    class FailsOnce(Monitor):
        def on_exited(self, fact):
            super().on_exited(fact)
            assert not (chances and chances.pop())

    chances = [True]
    with pytest.raises(Violation) as found:
        explore(Scenario(TASKS[:1]), faults=[], monitor=FailsOnce)
    assert "did not fail when it was followed again" in found.value.__notes__[0]


@pytest.mark.parametrize(
    ("more", "told"),
    [
        ({"through": "pool"}, "through must be one of 'spawn', 'map'"),
        ({"stored": ["a"]}, "no task of the scenario that has a key"),
        ({"stored": "a"}, "such as ['a']"),
        ({"max_workers": 1}, 'needs the feature "elastic"'),
        ({"settings": {}}, "must be a Settings"),
        ({"features": ["agent"]}, 'also has "lanes"'),
        ({"features": [*AGENT, "elastic"]}, "Leave one of the two out"),
    ],
)
def test_mistakes_are_refused_by_name(more, told):
    with pytest.raises((TypeError, ValueError), match=re.escape(told)):
        Scenario(TASKS, **more)
