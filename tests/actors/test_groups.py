"""Policies by subclassing `Submitter`, explored and in real runtimes, and hooks whose names are misspelt."""

import warnings

import pytest
from testing import policies

from callsheet import CallsheetWarning, Command, Observer, Runtime, Task, context
from callsheet.actors import Collector, Monitor, Reaper, Submitter
from callsheet.backends import Backend, Host
from callsheet.testing import Scenario, Violation, explore, walk
from callsheet.testing.conformance.support import failed

FairShare, AtMost = policies.EXAMPLES["FairShare"], policies.EXAMPLES["AtMost"]


def named(*names, cores=2):
    return Scenario([Task(print, name=name) for name in names], [Host("n1", cores)])


@pytest.mark.parametrize("policy", [policies.FairShare, policies.AtMost])
def test_policy_keeps_every_rule_with_drawn_tasks(policy):
    assert explore(submitter=policy, examples=200).outcomes["DONE"] > 200


def test_no_more_of_a_kind_run_than_its_limit_and_other_kinds_go_past():
    together = set()

    def one_fetch(moment):
        running = sorted(each.task.split("/")[1] for each in moment.processes if each.alive)
        together.add(tuple(running))
        return running.count("fetch") <= 1

    scenario = named("a/fetch/1", "a/fetch/2", "a/fit/1")
    explore(scenario, submitter=lambda: AtMost(fetch=1), invariants=[one_fetch], examples=100)
    assert ("fetch", "fit") in together
    walk(named("a/fetch/1", "a/fetch/2"), submitter=lambda: AtMost(fetch=1), invariants=[one_fetch])
    with pytest.raises(Violation, match="one_fetch"):
        explore(scenario, submitter=lambda: AtMost(fetch=2), invariants=[one_fetch])


@pytest.mark.anyio
async def test_users_take_turns_by_what_they_have_running_and_their_weights():
    async with Runtime(cores=3, submitter=FairShare({"b": 2})) as rt:
        handles = [rt.spawn(Command(["sleep", 3600], name=f"{user}/{n}")) for user in "ab" for n in range(3)]
        events = rt.events()
        running = [(await anext(events)) for _ in range(3)]
        assert sorted(each.name for each in running) == ["a/0", "b/0", "b/1"]
        await handles[0].cancel()
        assert await anext(each.name async for each in events if each.state == "RUNNING") == "a/1"
        await rt.aclose(cancel=True)


@pytest.mark.anyio
async def test_sub_task_that_its_parent_leaves_no_place_in_the_group_fails_and_does_not_wait():
    def parent():
        return context().spawn(Task(print, name="a/fetch/child")).result()

    async with Runtime(cores=2, submitter=AtMost(fetch=1)) as rt:
        with pytest.raises(Exception, match='the waiting ancestor "a/fetch/parent" holds what it needs'):
            await rt.spawn(Task(parent, name="a/fetch/parent"))


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("submitter", "name", "told"),
    [
        (AtMost(), "no-slash", "AtMost.group_of() failed, not the task: IndexError"),
        (AtMost(fit=0), "a/fit", "AtMost.group_limit() failed, not the task: ValueError"),
        (AtMost(fit="2"), "a/fit", "AtMost.group_limit() failed, not the task: TypeError"),
    ],
)
async def test_hook_that_fails_for_a_task_fails_only_that_task(submitter, name, told):
    async with Runtime(submitter=submitter) as rt:
        assert told in str(await failed(rt.spawn(Command(["true"], name=name))))
        await rt.spawn(Command(["true"], name="a/other"))


@pytest.mark.anyio
async def test_group_priority_that_fails_is_logged_once_and_tasks_go_on(caplog):
    async with Runtime(submitter=FairShare({"a": 0})) as rt:
        assert [await rt.spawn(Task(abs, (-n,), name="a/x")) for n in range(3)] == [0, 1, 2]
    assert caplog.messages == ["FairShare.group_priority() failed: it counts as 0"]


@pytest.mark.parametrize(
    ("role", "base", "source", "meant"),
    [
        ("submitter", Submitter, "priorty(self, job)", "priority"),
        ("submitter", Submitter, "get_priority(self, job)", "priority"),
        ("submitter", Submitter, "groupLimit(self, group)", "group_limit"),
        ("monitor", Monitor, "on_blame(self, job, failures)", "blame"),
        ("reaper", Reaper, "stop_signals(self, job)", "stop_signal"),
        ("collector", Collector, "kepe(self, job, rank, stream, data)", "keep"),
        ("backend", Backend, "on_signals(self, signal)", "on_signal"),
        ("observers", Observer, "on_change(self, task)", "changed"),
    ],
)
def test_near_miss_of_a_hook_is_warned_of_at_the_users_line(role, base, source, meant):
    members = {}
    exec(f"def {source}: pass", members)
    mine = type("Mine", (base,), members)()
    with pytest.warns(
        CallsheetWarning, match=rf"Mine\.\w+\(\) is never called. Did you mean {meant}\(\)"
    ) as said:
        Runtime(**{role: [mine] if role == "observers" else mine})
    assert [each.filename for each in said] == [__file__]


def test_helper_with_a_like_name_is_no_near_miss():
    class Mine(Submitter):
        def priority(self, job):
            return self.group_off(job)

        def group_off(self, job):  # which the class calls
            return 0

        def priorities(self, job):  # beside the hook itself
            return 0

        def group_limits(self):  # with other arguments
            return {}

    with warnings.catch_warnings(action="error"):
        assert Runtime(submitter=Mine)
