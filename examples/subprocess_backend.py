"""A complete backend: each task is a child process of the application, in a process group of its own.

Run it: python examples/subprocess_backend.py
"""

import asyncio
import ctypes
import os
import select
import signal
import socket
from contextlib import suppress
from subprocess import PIPE, Popen

import psutil

from callsheet import Command, Runtime, Task
from callsheet.backends import Backend, Host, LaunchFailed, Output, Started


class SubprocessBackend(Backend):
    features = frozenset({"commands", "functions", "stdin", "env", "cwd", "files"})

    def start(self):
        self.groups = {}  # by attempt
        self.asked_to_stop = set()
        return [Host(socket.gethostname(), cores=len(os.sched_getaffinity(0)))]

    def on_launch(self, launch):
        run = self.prepare(launch)
        try:
            with open(run.stdin, "rb") as stdin:
                pipes = {"stdin": stdin, "stdout": PIPE, "stderr": PIPE}
                process = Popen(run.argv, env=run.env, cwd=run.cwd, process_group=0, **pipes)
        except OSError as error:
            run.close()
            self.report(LaunchFailed(launch.attempt, 0, error))
            return
        self.groups[launch.attempt] = process.pid
        self.report(Started(launch.attempt))
        self.follow(launch, self.watch, launch.attempt, process, run)

    def on_signal(self, request):
        if group := self.groups.get(request.attempt):
            if request.stopping:
                self.asked_to_stop.add(request.attempt)
            signal_group(group, request.number)

    def stop(self):
        for group in list(self.groups.values()):
            signal_group(group, signal.SIGKILL)

    def watch(self, attempt, process, run):
        streams = {process.stdout.fileno(): "stdout", process.stderr.fileno(): "stderr"}
        with process:
            self.relay_until_death(attempt, streams, process.pid)
            if attempt not in self.asked_to_stop:  # else its children get the grace, too
                signal_group(process.pid, signal.SIGKILL)
            while member := live_member(process.pid):
                self.relay_until_death(attempt, streams, member)
            self.relay(attempt, streams, timeout=0)
            del self.groups[attempt]
            self.asked_to_stop.discard(attempt)
        self.report(run.exited(process.returncode))  # last: nothing runs, and all output is reported

    def relay_until_death(self, attempt, streams, pid):
        with suppress(ProcessLookupError), open(pidfd_open(pid)) as death:
            while death.fileno() not in self.relay(attempt, streams, death):
                pass

    def relay(self, attempt, streams, *others, timeout=None):
        """Wait for output or for one of `others`, report the output, and return what was ready."""
        poller = select.poll()
        for each in (*streams, *others):
            poller.register(each, select.POLLIN)
        ready = dict(poller.poll(timeout))
        for fd in ready.keys() & streams.keys():
            if data := os.read(fd, 2**20):
                self.report(Output(attempt, 0, streams[fd], data))
            else:
                del streams[fd]
        return ready


def pidfd_open(pid):
    if built_in := getattr(os, "pidfd_open", None):  # conda-forge's Python lacks it
        return built_in(pid)
    if (fd := ctypes.CDLL(None, use_errno=True).syscall(434, pid, 0)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def signal_group(group, number):
    with suppress(ProcessLookupError):
        os.killpg(group, number)


def live_member(group):
    for pid in psutil.pids():
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getpgid(pid) == group and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return pid
    return None


async def main():
    async with Runtime(SubprocessBackend()) as rt:
        print((await rt.spawn(Command(["tr", "a-z", "A-Z"], stdin="hello"))).stdout)
        print(await rt.spawn(Task(pow, args=(2, 10))))


if __name__ == "__main__":
    asyncio.run(main())
