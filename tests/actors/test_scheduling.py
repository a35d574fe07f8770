import runpy
from pathlib import Path

import pytest

from callsheet import Ranks, Task
from callsheet.actors import Submitter
from callsheet.backends import Host
from callsheet.testing import Scenario, explore

benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "scheduler.py"))


@pytest.mark.parametrize("workload", benchmark["WORKLOADS"])
def test_cluster_is_kept_full_with_no_more_work_per_task_for_more_hosts(workload):
    few, many = (benchmark["calls_per_task"](benchmark["full_cluster"](workload, hosts)) for hosts in (4, 60))
    assert many < 1.1 * few


def starts_in_order(*names):
    def invariant(moment):
        started = list(dict.fromkeys(each.task for each in moment.processes if each.task in names))
        assert started == list(names[: len(started)])

    return invariant


@pytest.mark.parametrize(
    "large", [{"cores": 2, "host": "n1"}, {"ranks": [Ranks(2, host="n1"), Ranks(1, host="n2")]}]
)
def test_waiting_job_keeps_the_hosts_it_is_pinned_to(large):
    tasks = [Task(print, name="first", host="n1"), Task(print, name="large", **large)]
    tasks += [Task(print, name="small", host="n1"), Task(print, name="elsewhere", host="n2")]
    scenario = Scenario(tasks, [Host("n1", 2), Host("n2", 1)], warm=False)
    explore(scenario, faults=["slow"], invariants=[starts_in_order("large", "small")], examples=100)


def test_like_tasks_that_are_sent_ahead_in_runs_keep_every_invariant():
    runs = []

    class Counting(Submitter):
        def _follow_with_alike(self, *args):
            before = self._last_launch_id
            super()._follow_with_alike(*args)
            runs.append(self._last_launch_id - before)

    for hosts in ([Host("n1", 1)], [Host("n1", 1), Host("n2", 1)]):
        explore(Scenario([Task(print) for _ in range(8)], hosts), submitter=Counting, examples=200)
    assert sum(run > 1 for run in runs) > 50


def test_host_kept_for_a_waiting_job_is_not_kept_from_a_more_urgent_one():
    class UrgentFirst(Submitter):
        def priority(self, job):
            return job.name == "urgent"

    overtakes = []

    def note(moment):
        overtakes.append({each.task for each in moment.processes if each.alive} == {"first", "urgent"})

    tasks = [Task(print, name="first"), Task(print, name="large", cores=2, host="n1")]
    gate = Task(print, name="gate", host="n2")
    urgent = Task(print, name="urgent", host="n1", after=[gate])
    scenario = Scenario([*tasks, gate, urgent], [Host("n1", 2), Host("n2", 1)], features=set())
    explore(scenario, faults=["slow"], invariants=[note], submitter=UrgentFirst, examples=100)
    assert any(overtakes)
