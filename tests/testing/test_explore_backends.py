"""Users' backends, as they are written, against simulated processes."""

import asyncio
import os
import queue
import re
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from callsheet import Command, Service, Settings, Task
from callsheet.backends import Exited, LaunchFailed, Output, Started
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


def launching_after(step, **attributes):
    def on_launch(self, launch):
        step(self, launch)
        wrong.Threaded.on_launch(self, launch)

    return type("Mine", (wrong.Threaded,), {"on_launch": on_launch, **attributes})


def look_for_the_file(backend, launch):
    if not os.path.exists(launch.program.argv[0]):
        backend.report(LaunchFailed(launch.attempt, 0, "no such program"))


def start_a_thread_that_never_ends(backend, launch):
    def serve(calls):
        while True:
            try:  # noqa: SIM105
                calls.get()
            except:  # noqa: E722, S110
                pass

    threading.Thread(target=serve, args=(queue.Queue(),)).start()


@pytest.mark.parametrize(
    ("step", "told"),
    [
        (look_for_the_file, "fails a launch that no simulated fault was in the way of"),
        (lambda *_: os.fork(), "uses os.fork"),
        (lambda _, launch: os.posix_spawnp("true", ["true"], {}), "uses os.posix_spawnp"),
        (lambda *_: os.waitid(os.P_ALL, 0, os.WEXITED), "uses os.waitid"),
        (lambda *_: asyncio.new_event_loop(), "uses an event loop"),
        (lambda *_: ThreadPoolExecutor().submit(os.fork), "uses os.fork"),
        (start_a_thread_that_never_ends, "catches every exception"),
    ],
)
def test_backend_that_would_pass_untested_or_hang_is_refused(step, told):
    with pytest.raises(TypeError, match=f"Mine cannot be explored.*{told}"):
        explore(ONE, backend=launching_after(step), faults=[], examples=3)


def test_backend_on_the_applications_loop_is_refused():
    with pytest.raises(TypeError, match="the application's event loop"):
        explore(ONE, backend=launching_after(lambda *_: asyncio.get_running_loop(), blocking=False))


class OwnPopen(subprocess.Popen):
    def wait(self, timeout=None):
        while self.poll() is None:
            pass
        until = time.monotonic() + 0.5
        while time.monotonic() < until:
            time.sleep(0.01)
        self.has_settled = True
        return self.returncode


class Settling(wrong.Threaded):
    def on_launch(self, launch):
        self.processes[launch.attempt] = process = OwnPopen([shutil.which(launch.program.argv[0])])
        self.report(Started(launch.attempt))
        self.follow(
            launch, lambda: self.report(Exited(launch.attempt, 0, process.wait() * process.has_settled))
        )


def test_backend_may_look_programs_up_subclass_popen_poll_and_wait_by_the_clock():
    assert explore(ONE, backend=Settling, faults=["crash"], examples=20).outcomes.keys() == {
        "DONE",
        "crashed",
    }


def test_story_of_a_backend_with_a_pool_of_threads_fails_again_and_nothing_is_logged(caplog):
    class Forgetful(wrong.Threaded):
        def on_launch(self, launch):
            self.pool = ThreadPoolExecutor(1)
            self.follow(launch, lambda: self.pool.submit(threading.current_thread).result())
            self.processes[launch.attempt] = subprocess.Popen(launch.program.argv)
            self.report(Started(launch.attempt))

    for seed in range(5):
        with pytest.raises(Violation) as found:
            explore(ONE, backend=Forgetful, faults=[], seed=seed)
        assert "did not fail" not in str(found.value.__notes__)
    assert not caplog.records
