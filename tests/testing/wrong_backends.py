"""Backends with one plausible mistake each. The conformance suite must name the rule that each breaks."""

import os
import runpy
import signal
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, STDOUT

from callsheet.backends import Backend, Host, LaunchFailed, Output, Started

EXAMPLE = Path(__file__).parents[2] / "examples" / "subprocess_backend.py"


class Threaded(Backend):
    """A right one, in a simpler style than the example's. Each of the others changes one of its methods."""

    features = frozenset({"commands", "stdin", "env", "cwd"})

    def start(self):
        self.processes, self.ever = {}, []
        return [Host("here", 2)]

    def on_launch(self, launch):
        run = self.prepare(launch)
        try:
            with open(run.stdin, "rb") as stdin:
                process = self.execute(
                    run.argv, env=run.env, cwd=run.cwd, stdin=stdin, stdout=PIPE, stderr=PIPE
                )
        except OSError as error:
            run.close()
            self.report(LaunchFailed(launch.attempt, 0, error))
            return
        self.processes[launch.attempt] = process
        self.report(Started(launch.attempt))
        self.follow(launch, self.watch, launch.attempt, process, run)

    def execute(self, argv, **options):
        self.ever.append(process := subprocess.Popen(argv, process_group=0, **options))
        return process

    def watch(self, attempt, process, run):
        streams = [name for name in ("stdout", "stderr") if getattr(process, name)]
        readers = [
            threading.Thread(target=self.relay, args=(attempt, process, name), daemon=True)
            for name in streams
        ]
        for reader in readers:
            reader.start()
        code = process.wait()
        self.wait_for_output(readers)
        self.report(self.end(attempt, run, code))

    def relay(self, attempt, process, name):
        with getattr(process, name) as stream:
            while data := stream.read1():
                self.report(Output(attempt, 0, name, data))

    def wait_for_output(self, readers):
        for reader in readers:
            reader.join()

    def end(self, attempt, run, code):
        return run.exited(code)

    def on_signal(self, request):
        if process := self.processes.get(request.attempt):
            self.send(process, request.number)

    def send(self, process, number):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)

    def stop(self):
        for process in self.ever:
            Threaded.send(self, process, signal.SIGKILL)


class RunsTwice(Threaded):
    """It tries the command, to see whether it can be started."""

    def execute(self, argv, **options):
        super().execute(argv, **options).communicate()
        return super().execute(argv, **options)


class RerunsFailures(Threaded):
    def end(self, attempt, run, code):
        return run.exited(code and self.execute(run.argv, env=run.env).wait())


class DropsEarlySignals(Threaded):
    """It starts the process in a thread, as if it asked a server, and meanwhile does not know the attempt."""

    def on_launch(self, launch):
        self.follow(launch, self.submit, launch)

    def submit(self, launch):
        time.sleep(0.2)
        super().on_launch(launch)


class SignalsOnlyTheLeader(Threaded):
    def send(self, process, number):
        process.send_signal(number)

    def wait_for_output(self, readers):
        pass


class KillsAtOnce(Threaded):
    def send(self, process, number):
        super().send(process, signal.SIGKILL)


class NeverKills(Threaded):
    def send(self, process, number):
        process.terminate()


class ReportsTheExitEarly(Threaded):
    def relay(self, attempt, process, name):
        with getattr(process, name) as stream:
            data = stream.read()
        time.sleep(0.5)  # as if it came by another way than the exit
        self.report(Output(attempt, 0, name, data))

    def wait_for_output(self, readers):
        pass


class HoldsOutputBack(Threaded):
    def relay(self, attempt, process, name):
        with getattr(process, name) as stream:
            self.report(Output(attempt, 0, name, stream.read()))


class MergesStreams(Threaded):
    def execute(self, argv, **options):
        return super().execute(argv, **options | {"stderr": STDOUT})


class IgnoresVariables(Threaded):
    def execute(self, argv, **options):
        return super().execute(argv, **options | {"env": None})


class IgnoresTheDirectory(Threaded):
    def execute(self, argv, **options):
        return super().execute(argv, **options | {"cwd": None})


class IgnoresStdin(Threaded):
    def execute(self, argv, **options):
        return super().execute(argv, **options | {"stdin": subprocess.DEVNULL})


class JoinsTheWords(Threaded):
    """As ssh does with its arguments."""

    def execute(self, argv, **options):
        return super().execute(["sh", "-c", " ".join(argv)], **options)


class LosesTheSignOfASignal(Threaded):
    def end(self, attempt, run, code):
        return run.exited(-code if code < 0 else code)


class ReportsTheStartFirst(Threaded):
    def on_launch(self, launch):
        self.report(Started(launch.attempt))
        super().on_launch(launch)


class BlocksTheLoop(Threaded):
    blocking = False

    def on_launch(self, launch):
        threading.Event().wait()


class ForgetsWhileSignalled(Threaded):
    """Only an explorer finds this: the attempt can end between the handler's look and its lock."""

    def start(self):
        self.lock = threading.Lock()
        return super().start()

    def end(self, attempt, run, code):
        with self.lock:
            del self.processes[attempt]
        return run.exited(code)

    def on_signal(self, request):
        if request.attempt in self.processes:
            with self.lock:
                self.send(self.processes[request.attempt], request.number)


def example():
    return runpy.run_path(str(EXAMPLE))["SubprocessBackend"]


# The check that each must fail
CHECKS = {
    RunsTwice: "test_command_runs_exactly_once[0]",
    RerunsFailures: "test_command_runs_exactly_once[1]",
    DropsEarlySignals: "test_signal_that_comes_before_the_start_is_not_dropped[3600]",
    SignalsOnlyTheLeader: "test_cancel_ends_a_command_and_its_children",
    KillsAtOnce: "test_child_gets_the_grace_although_its_parent_dies_at_once",
    NeverKills: "test_task_that_ignores_sigterm_is_killed_after_the_grace",
    ReportsTheExitEarly: "test_output_is_complete_at_the_exit",
    HoldsOutputBack: "test_logs_are_live_and_replay_from_the_start",
    MergesStreams: "test_command_gives_its_exit_code_and_output",
    IgnoresVariables: "test_command_gets_its_variables_and_its_directory",
    IgnoresTheDirectory: "test_command_gets_its_variables_and_its_directory",
    IgnoresStdin: "test_stdin_is_text_bytes_or_a_file",
    JoinsTheWords: "test_arguments_stay_text",
    LosesTheSignOfASignal: "test_killed_command_names_the_signal",
    ReportsTheStartFirst: "test_missing_executable_fails_at_launch",
    BlocksTheLoop: "test_command_gives_its_exit_code_and_output",
}
