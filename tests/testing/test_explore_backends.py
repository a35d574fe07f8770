"""Users' backends, as they are written, against simulated processes."""

import os
import queue
import re
import subprocess
import threading
import time

import pytest

from callsheet import Command, Service, Settings, Task
from callsheet.backends import Exited, Output, Started
from callsheet.backends.local import LocalBackend
from callsheet.testing import Scenario, Violation, explore, replay, walk
from testing import wrong_backends as wrong

ONE = Scenario([Command(["solver"], name="a")])


class Polling(wrong.Threaded):
    """It runs a command's own words, and has one thread that looks at all its processes in turn."""

    def start(self):
        self.closing = threading.Event()
        self.new = queue.SimpleQueue()
        self.thread = threading.Thread(target=self.look)
        self.thread.start()
        return super().start()

    def on_launch(self, launch):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.processes[launch.attempt] = process = self.execute(launch.program.argv, **pipes)
        self.report(Started(launch.attempt))
        self.new.put((launch.attempt, process))

    def look(self):
        running = {}
        while not self.closing.is_set():
            while not self.new.empty():
                running.update([self.new.get()])
            for attempt, process in list(running.items()):
                if process.poll() is not None:
                    for name, data in zip(
                        ("stdout", "stderr"), running.pop(attempt).communicate(), strict=True
                    ):
                        self.report(Output(attempt, 0, name, data))
                    self.report(Exited(attempt, 0, process.returncode))
            time.sleep(0.1)

    def stop(self):
        self.closing.set()
        self.thread.join()


def test_example_and_a_backend_with_threads_keep_every_rule_and_leave_the_process_as_it_was():
    real = subprocess.Popen.__init__, os.kill, time.sleep, threading.Lock, threading.Thread.start
    for backend in (wrong.example(), wrong.Threaded):
        search = explore(backend=backend, examples=60)
        assert {"DONE", "CANCELED", "crashed"} <= search.outcomes.keys()
    assert explore(ONE, backend=Polling, faults=["cancel", "output", "crash"], examples=20).outcomes["DONE"]
    assert real == (subprocess.Popen.__init__, os.kill, time.sleep, threading.Lock, threading.Thread.start)


@pytest.mark.parametrize(
    ("backend", "faults", "rule"),
    [
        (wrong.RunsTwice, [], "No task runs twice"),
        (wrong.RerunsFailures, ["raise"], "No task runs twice"),
        (wrong.DropsEarlySignals, ["cancel", "slow"], "A signal reaches its process"),
        (wrong.NeverKills, ["cancel", "ignored_sigterm"], "A signal reaches its process"),
        (wrong.ReportsTheExitEarly, ["output"], "Output is complete"),
        (wrong.MergesStreams, ["output"], "Output is complete"),
        (wrong.LosesTheSignOfASignal, ["crash"], "A rank's own end is reported"),
        (wrong.ReportsTheStartFirst, ["launch_failure"], "RUNNING means that it started"),
        (wrong.ForgetsWhileSignalled, ["cancel"], r"No handler raises \(KeyError"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_mistake_of_a_backend_is_found_and_its_story_fails_again(backend, faults, rule):
    with pytest.raises(Violation, match=f"^{rule}") as found:
        explore(ONE, backend=backend, faults=faults, examples=3000)
    assert f"backend={backend.__name__}, story=" in str(found.value)
    with pytest.raises(Violation, match=f"^{rule}"):
        replay(found.value.scenario, found.value.story, backend=backend)
    replay(found.value.scenario, found.value.story, backend=wrong.Threaded)


def test_what_cannot_be_simulated_is_refused_and_no_real_process_starts(tmp_path):
    class RunsAHelper(wrong.Threaded):
        def on_launch(self, launch):
            subprocess.run(["touch", tmp_path / "ran"])

    class WaitsForAServer(wrong.Threaded):
        def on_launch(self, launch):
            answer.acquire()

    (answer := threading.Lock()).acquire()
    with pytest.raises(TypeError, match=r"RunsAHelper cannot be explored. It starts \['touch'"):
        explore(ONE, backend=RunsAHelper)
    assert not list(tmp_path.iterdir())
    with pytest.raises(TypeError, match=r"(?s)blocked for 0.5 s.*answer.acquire"):
        explore(Scenario(ONE.tasks, settings=Settings(call_timeout=0.5)), backend=WaitsForAServer)
    answer.release()


@pytest.mark.parametrize(
    ("call", "told"),
    [
        (lambda: explore(backend=LocalBackend), 'by the feature "agent"'),
        (lambda: explore(backend=wrong.Threaded()), "every run needs a new one"),
        (lambda: explore(Scenario([Task(print)]), backend=wrong.Threaded), "needs a backend that can"),
        (lambda: explore(Scenario([Service(object)]), backend=wrong.Threaded), "need node agents"),
        (lambda: walk(ONE, backend=wrong.Threaded), "Use explore()"),
    ],
)
def test_mistakes_are_refused_by_name(call, told):
    with pytest.raises((TypeError, ValueError), match=re.escape(told)):
        call()
